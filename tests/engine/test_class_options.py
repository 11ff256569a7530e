"""`data.class_names` and `data.ignore_classes`, from label files to training samples."""

from dataclasses import replace

import numpy as np
from PIL import Image

from d2q.data.tiling.grid import PAD_COLOR
from d2q.engine.augmentations import build_identity_crop
from d2q.engine.detection.mappers import TrainingMapper
from d2q.engine.sources import DataSource, cache_dataset_reads

LABELS = "4 4 24 4 24 14 4 14 Car\n4 30 24 30 24 40 4 40 Bus\n40 4 60 4 60 24 40 24 DontCare\n"


def test_ignored_objects_are_padding_and_unselected_objects_are_background(tmp_path):
    for split in ("train", "val"):
        (directory := tmp_path / "data" / split).mkdir(parents=True)
        Image.new("RGB", (64, 64), (250, 0, len(split))).save(directory / f"{split}_scene.png")
        (directory / f"{split}_scene.txt").write_text(LABELS)
    with cache_dataset_reads():
        unselected = DataSource(
            root=str(tmp_path / "data"), ignore_classes=["DontCare"], tile_size=64, scales=[1.0]
        )
        assert replace(unselected, class_names=["Bus", "Car"]).dataset is unselected.dataset
        source = replace(unselected, class_names=["Car"], cache_dir=str(tmp_path / "cache"))
        tile = source.training_tiles[0]
        source.cache.populate([tile.scene.image_path])
        sample = TrainingMapper(source.cache, build_identity_crop)([tile])
    is_padding = (sample["image"].permute(1, 2, 0).numpy() == PAD_COLOR).all(axis=2)
    assert is_padding[4:24, 40:60].all() and is_padding.sum() == 400
    assert source.card.class_names == ("Car",) and sample["instances"].gt_classes.tolist() == [0]
    for corners in (sample["instances"].gt_corners.numpy(), source.evaluation_scenes[0].corners):
        np.testing.assert_allclose(corners.mean(axis=1), [[14, 9]])
