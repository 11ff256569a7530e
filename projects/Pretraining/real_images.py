"""The real images of pretraining, and what is known about their contents without any box labels."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2q.data.raster.reader import read_image
from d2q.data.structures import Detections
from d2q.engine import DataSource
from d2q.errors import UserError
from d2q.geometry.boxes import convert_to_corner_array
from projects.Pretraining.pseudo_labels import erase_uncertain_objects, get_scene_class
from projects.Pretraining.scenes.scene import CLASS_NAMES, NO_HEADING_OFFSET, LabeledImage


class ImageSource(NamedTuple):
    pattern: str  # relative to the source's directory
    gsd: float  # meters per pixel
    labeling_scale: float  # the resize factor at which a model labels the images
    scale_range: tuple[float, float]  # of the resize factor in training
    sampling_weight: float


# By directory name. Training mostly shrinks the images, so small objects get labels from a finer view.
UNLABELED_SOURCES = {
    "ucmerced": ImageSource("**/*[0-9][0-9].[jt][pi][gf]", 0.3, 1.25, (0.55, 1.7), 0.58),
    "naip": ImageSource("**/*_2020_*.tif", 0.6, 2.0, (0.9, 2.2), 0.2),
    "kit": ImageSource("**/*MOS*.png", 0.15, 0.8, (0.35, 1.0), 0.06),
}
RADAR_SOURCE_NAME, RADAR_SOURCE = "ssdd", ImageSource("", 0, 1.0, (0.4, 1.4), 0.16)
SOURCES = UNLABELED_SOURCES | {RADAR_SOURCE_NAME: RADAR_SOURCE}


def list_unlabeled_images(root: Path, source_name: str) -> list[str]:
    """Return the image paths of one of `UNLABELED_SOURCES`, relative to `root`."""
    pattern = UNLABELED_SOURCES[source_name].pattern
    if not (paths := sorted((root / source_name).glob(pattern))):
        raise UserError(f"{root / source_name} has no {pattern}; see projects/Pretraining/README.md")
    return [path.relative_to(root).as_posix() for path in paths]


def read_rgb_image(path: Path) -> np.ndarray:
    return read_image(path, (1, 2, 3) if path.suffix == ".tif" else None)  # NAIP's fourth band is infrared


def load_real_images(root: Path, labels_path: Path) -> dict[str, list[LabeledImage]]:
    """Load the images of each of `SOURCES`. `labels_path` is the output of `label_images.py`."""
    images: dict[str, list[LabeledImage]] = {name: [] for name in UNLABELED_SOURCES}
    annotations: Mapping[str, dict[str, list]] = json.loads(labels_path.read_text())
    for path, objects in annotations.items():
        corners = convert_to_corner_array(objects["corners"])
        labels = np.array([CLASS_NAMES.index(name) for name in objects["classes"]], np.int64)
        candidates = Detections(corners, np.array(objects["scores"]), labels, CLASS_NAMES)
        image, confident = erase_uncertain_objects(
            read_rgb_image(root / path), candidates, get_scene_class(path)
        )
        images[path.partition("/")[0]].append(
            LabeledImage(path, image, confident.corners, confident.labels + NO_HEADING_OFFSET)
        )
    return images | {RADAR_SOURCE_NAME: _load_radar_images(root / RADAR_SOURCE_NAME)}


def _load_radar_images(directory: Path) -> list[LabeledImage]:
    """SSDD's train split, with its authors' labels and without its copies of test images."""
    label = CLASS_NAMES.index("ship") + NO_HEADING_OFFSET
    return [
        LabeledImage(
            scene.name, read_image(scene.image_path), scene.corners, np.full(len(scene.labels), label)
        )
        for scene in DataSource(root=str(directory)).split_selection.training_collection.scenes
    ]
