"""The datasets of the accuracy benchmark, which d2q and the baselines both train on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cv2

from d2q.data import Dataset, Scene, create_holdout_split, load_dataset
from d2q.data.raster.reader import read_image_size
from d2q.data.tools.convert import write_dataset
from d2q.evaluation import DetectionMetrics


class BenchmarkDataset(NamedTuple):
    directory: str  # under $D2Q_DATA
    baseline_input_size: int  # pixels
    baseline_scale: float | None = None  # scale of the baseline's tiles; None resizes whole images instead
    upsample_factor: int = 1
    classes: tuple[str, ...] = ()  # classes with enough objects to evaluate (default: all)
    scene_stride: int = 1  # subsamples the training scenes
    minutes: float = 10
    quick_minutes: float = 2
    quick_max_pixels: float = math.inf  # --quick skips larger scenes

    def compute_mean_aps(self, metrics: DetectionMetrics) -> list[float]:
        """Return the all-point interpolated AP50, AP75 and AP50:95 in percent, averaged over `classes`."""
        class_names = self.classes or metrics.class_metrics
        rows = [row for name, row in metrics.class_metrics.items() if name in class_names]
        return [fmean(getattr(row, key) for row in rows) for key in ("ap50", "ap75", "ap50_95")]


DATASETS = {
    "ssdd": BenchmarkDataset("ssdd", 416),
    "ssdd-x4": BenchmarkDataset("ssdd", 416, upsample_factor=4),
    "ssdd-20": BenchmarkDataset("ssdd", 416, scene_stride=47, minutes=2),
    "isaid-tiles": BenchmarkDataset("isaid-tiles", 512),
    "dota-sample": BenchmarkDataset("dota-sample", 320, 0.625, classes=("small-vehicle", "large-vehicle")),
    "dota": BenchmarkDataset("DOTA", 1024, 1.0, minutes=60, quick_minutes=10, quick_max_pixels=4e6),
}


def prepare_dataset(
    spec: BenchmarkDataset, data_directory: Path, output_directory: Path, quick: bool
) -> Path:
    """Return the dataset's root. With `quick`, its val split is a holdout of the training scenes."""
    if not quick and spec.upsample_factor == spec.scene_stride == 1:
        return data_directory / spec.directory
    if output_directory.exists():
        return output_directory
    dataset = load_dataset(data_directory / spec.directory)
    splits = dataset.splits | {"train": dataset.splits["train"][:: spec.scene_stride]}
    if quick:
        max_pixels = spec.quick_max_pixels
        scenes = [
            scene for scene in splits["train"] if math.prod(read_image_size(scene.image_path)) <= max_pixels
        ]
        splits = dict(zip(("train", "val"), create_holdout_split(scenes, 0.2), strict=True))
    with TemporaryDirectory() as directory:
        if (factor := spec.upsample_factor) > 1:
            splits = {
                name: _upsample_scenes(scenes, factor, Path(directory)) for name, scenes in splits.items()
            }
        write_dataset(Dataset(dataset.class_names, splits), output_directory, "dota", link=factor == 1)
    return output_directory


def get_evaluation_scenes(dataset: Dataset) -> list[Scene]:
    return dataset.splits.get("val") or dataset.splits["test"]


def _upsample_scenes(scenes: Sequence[Scene], factor: int, directory: Path) -> list[Scene]:
    upsampled_scenes = []
    for scene in scenes:
        path, image = directory / f"{scene.name}.jpg", cv2.imread(str(scene.image))
        assert image is not None
        cv2.imwrite(str(path), cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC))
        upsampled_scenes.append(replace(scene, image=path, corners=scene.corners * factor))
    return upsampled_scenes
