"""Learning a constant subpixel offset between labels and objects, which many labeling tools introduce."""

import json

import cv2
import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from scipy.spatial import KDTree

from d2q import Detector
from d2q.data import Scene, load_dataset
from d2q.data.formats.dota import format_dota_labels
from d2q.data.tiling.sampling import Tile
from d2q.engine import TrainingMapper
from d2q.engine.augmentations import RandomPlacement
from d2q.engine.launch import TrainingJob
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.modeling.label_offset import MAX_LABEL_OFFSET, LabelOffset

OFFSET = np.array([1.0, -0.6])


def write_scenes(root, count, seed):
    """Render with 8x supersampling, so that each bar matches its corners to subpixel accuracy."""
    rng = np.random.default_rng(seed)
    root.mkdir(parents=True)
    for index in range(count):
        centers = np.mgrid[24:192:48, 24:192:48].reshape(2, -1).T + rng.uniform(-8, 8, (16, 2))
        corners = convert_boxes_to_corners([[*center, 26, 12, rng.uniform(0, 3.2)] for center in centers])
        supersampled = cv2.fillPoly(
            np.full((1536, 1536), 60, np.uint8), list((corners * 8).astype(np.int32)), 220
        )
        cv2.imwrite(
            str(root / f"{index}.png"), cv2.resize(supersampled, (192, 192), interpolation=cv2.INTER_AREA)
        )
        (root / f"{index}.txt").write_text(format_dota_labels(corners + OFFSET, ["bar"] * 16))


@pytest.fixture(scope="module")
def experiment_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("offset")
    write_scenes(root / "data" / "train", 8, seed=0)
    write_scenes(root / "data" / "val", 3, seed=1)
    overrides = ["train.max_iter=160", "data.crop_size=96", "data.scales=0.8", "train.device=cpu"]
    TrainingJob(
        "tiny", [f"data.root={root / 'data'}", f"train.output_dir={root / 'run'}", *overrides]
    ).launch_workers()
    return root


@pytest.mark.parametrize("file_name", ["model.safetensors", "model_final.pth"])
def test_model_learns_the_offset_and_applies_it_to_detections(experiment_directory, file_name):
    detector, errors = Detector.load(experiment_directory / "run" / file_name, device="cpu"), []
    assert detector.card.label_offset == pytest.approx(OFFSET, abs=0.2)
    for scene in load_dataset(experiment_directory / "data").splits["val"]:
        detections, expected_centers = detector(scene.image), scene.corners.mean(axis=1)
        centers = detections.corners.mean(axis=1)
        np.testing.assert_allclose(detections.points.mean(axis=1), centers, atol=0.01)
        errors += list(centers[KDTree(centers).query(expected_centers)[1]] - expected_centers)
    assert np.median(errors, axis=0) == pytest.approx([0, 0], abs=0.2)


def test_evaluating_a_model_file_keeps_its_offset(experiment_directory, tmp_path):
    overrides = [
        f"data.root={experiment_directory / 'data'}",
        f"train.output_dir={tmp_path}",
        "train.device=cpu",
    ]
    overrides += [
        f"train.init_checkpoint={experiment_directory / 'run' / 'model.safetensors'}",
        "model.learns_label_offset=false",
    ]
    TrainingJob("tiny", overrides, eval_only=True).launch_workers()
    actual, expected = (
        json.loads((directory / "eval/scores.json").read_text())
        for directory in (tmp_path, experiment_directory / "run")
    )
    assert actual["AP50:95"] == pytest.approx(expected["AP50:95"], abs=0.01)


@pytest.mark.parametrize(
    "augmentations", [[], [T.RandomFlip(), T.RandomRotation([-20, 20]), T.Resize((90, 150))]]
)
@pytest.mark.parametrize("seed", range(4))
def test_offset_is_removed_under_any_geometric_augmentation(augmentations, seed):
    mapper = TrainingMapper(None, RandomPlacement(rotation=0.5, zoom=1.25), augmentations)

    def map_instances(offset):
        np.random.seed(seed)
        corners = convert_boxes_to_corners([100, 90, 30, 12, 0.4]) + offset
        scene = Scene("a", None, corners, np.array([0]), np.array([False]))
        tile = Tile(scene, (200, 200), (0, 0, 200), 128, pixels=np.zeros((200, 200, 3), np.uint8))
        return mapper([tile])["instances"]

    exact, shifted = map_instances(0), map_instances(OFFSET)
    corrected = LabelOffset(OFFSET.tolist())(shifted.gt_corners, shifted.gt_augmentation_matrix)
    assert len(exact) == 1 and (shifted.gt_corners - exact.gt_corners).abs().max() > 0.2
    torch.testing.assert_close(corrected, exact.gt_corners, atol=1e-3, rtol=0)


def test_offset_is_bounded():
    offset = LabelOffset()
    offset.weight.data.fill_(100)
    assert offset.compute_offset().tolist() == [MAX_LABEL_OFFSET, MAX_LABEL_OFFSET]
    assert LabelOffset(offset.compute_offset().tolist()).compute_offset().tolist() == pytest.approx(
        [MAX_LABEL_OFFSET] * 2, abs=1e-3
    )
