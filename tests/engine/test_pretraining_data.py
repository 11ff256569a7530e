import json

import cv2
import numpy as np
import pytest
import torch
from detectron2.config import instantiate

from d2q.data.structures import Detections
from d2q.engine.launch import TrainingJob
from d2q.geometry.boxes import are_axis_aligned, convert_boxes_to_corners
from d2q.modeling import OrientedDETR, SmallConvNet
from projects.Pretraining import datasets
from projects.Pretraining.grow_network import copy_into_larger_network
from projects.Pretraining.pseudo_labels import erase_uncertain_objects, get_scene_class, select_candidates
from projects.Pretraining.scenes.scene import CLASS_NAMES


def build_detections(rows):
    """Each row is a class name, a score, and a box's center and size in px."""
    corners = convert_boxes_to_corners([[*row[2:], 0] for row in rows])
    labels = np.array([CLASS_NAMES.index(row[0]) for row in rows])
    return Detections(corners, np.array([row[1] for row in rows]), labels, CLASS_NAMES)


def test_candidates_must_fit_the_scene_class_and_their_physical_size():
    detections = build_detections(
        [
            ("car", 0.9, 20, 20, 15, 7),
            ("car", 0.9, 100, 20, 60, 25),  # 18 m long
            ("ship", 0.95, 20, 20, 15, 7),
            ("car", 0.05, 20, 80, 15, 7),
        ]
    )
    actual = select_candidates(detections, get_scene_class("ucmerced/train/parkinglot/parkinglot07.jpg"), 0.3)
    np.testing.assert_array_equal(actual.corners, detections.corners[:1])
    assert actual.labels.tolist() == [CLASS_NAMES.index("car")]


def test_uncertain_objects_are_inpainted_and_parts_are_dropped():
    image = np.full((128, 128, 3), 50, np.uint8)
    image[10:50, 10:50] = image[82:98, 82:98] = 250
    rows = [("plane", 0.9, 30, 30, 44, 44), ("plane", 0.6, 25, 25, 14, 14), ("plane", 0.3, 90, 90, 20, 20)]
    erased, confident = erase_uncertain_objects(image, build_detections(rows), "airplane")
    assert confident.scores.tolist() == [0.9]
    assert (erased[10:50, 10:50] == 250).all() and erased[82:98, 82:98].max() < 60


def test_loader_workers_never_generate_the_same_scene():
    scenes, batch_size = datasets.SyntheticScenes(64, 2, 0, batch_size=8), 8
    scenes._get_scene = lambda seed: seed
    seeds_by_worker = [
        {
            scenes[batch * batch_size + offset]
            for batch in range(worker, 400, 4)
            for offset in range(batch_size)
        }
        for worker in range(4)
    ]
    assert len(set.union(*seeds_by_worker)) == sum(map(len, seeds_by_worker))


def test_real_objects_have_no_heading_and_round_ones_are_axis_aligned(tmp_path, monkeypatch):
    (tmp_path / "ucmerced").mkdir()
    objects = {"scores": [0.9, 0.9], "classes": ["storage-tank", "car"]}
    objects["corners"] = convert_boxes_to_corners([[90, 90, 40, 40, 0.5], [140, 140, 15, 7, 0.5]]).tolist()
    paths = [f"ucmerced/storagetanks0{index}.jpg" for index in range(4)]
    for path in paths:
        cv2.imwrite(str(tmp_path / path), np.zeros((256, 256, 3), np.uint8))
    (tmp_path / "labels.json").write_text(json.dumps(dict.fromkeys(paths, objects)))
    monkeypatch.setattr("projects.Pretraining.real_images._load_radar_images", lambda _: [])
    overrides = [f"train.real_images.root={tmp_path}", f"train.real_images.labels={tmp_path / 'labels.json'}"]
    overrides += ["dataloader.train.dataset.real_fraction=1", "dataloader.train.num_workers=0"]
    loader = instantiate(
        TrainingJob("projects/Pretraining/configs/tiny_start.py", overrides).config.dataloader.train
    )
    for sample in next(iter(loader)):
        instances = sample["instances"]
        names = np.array(CLASS_NAMES)[instances.gt_classes.numpy()]
        assert set(names) <= {"storage-tank", "car"} and not instances.gt_has_heading.any()
        is_aligned = are_axis_aligned(instances.gt_corners.numpy())
        assert len(names) and is_aligned.tolist() == (names == "storage-tank").tolist()


@pytest.mark.parametrize("symmetric", [True, False])
def test_wider_and_deeper_network_reproduces_the_source(symmetric):
    def build_network(widths, depths):
        backbone = SmallConvNet(widths, depths, "batch", symmetric)
        options = dict(strides=[8, 16], width=16, hidden=16, heads=2, encoder_layers=0, decoder_layers=1)
        return OrientedDETR(backbone, 3, own_axes=True, last_queries=5, **options).eval()

    torch.manual_seed(0)
    source, target = build_network([12, 16, 16], [0, 1, 1]), build_network([12, 24, 32], [0, 2, 2])
    images = torch.randint(256, (1, 64, 64, 3))
    assert not torch.allclose(target(images)[1], source(images)[1])
    copy_into_larger_network(source, target)
    torch.testing.assert_close(target(images), source(images))
