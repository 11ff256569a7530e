"""The Ultralytics YOLO-OBB baseline, trained from scratch and tuned for a short run on one core."""

import os
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.accuracy.datasets import BenchmarkDataset, get_evaluation_scenes
from d2q.data import Dataset, load_dataset
from d2q.data.raster.reader import read_image_size
from d2q.data.structures import Detections
from d2q.data.tiling.grid import Tiling
from d2q.data.tools.convert import write_dataset
from d2q.data.tools.split import write_tiles

# The defaults accumulate 64 images per step, warm up for 3 epochs, and lower the LR as classes are added.
HYPERPARAMETERS = dict(
    batch=8, nbs=8, warmup_epochs=0.3, warmup_bias_lr=0.0, optimizer="AdamW", lr0=2e-3, flipud=0.5
)
MAX_DETECTIONS = 2000  # per scene


def train_model(
    name: str, spec: BenchmarkDataset, dataset: Dataset, run_directory: Path, minutes: float
) -> Path:
    """Train and return the last checkpoint's path. `minutes` excludes startup and dataset caching."""
    run_directory.mkdir(parents=True)
    os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(run_directory))
    from ultralytics import YOLO
    from ultralytics.engine import trainer

    trainer.time = SimpleNamespace(time=time.process_time)  # CPU time is independent of machine load
    model = YOLO(f"{name}-obb.yaml")
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(1))
    options = dict(device="cpu", amp=False, cache="ram", val=False, plots=False, **HYPERPARAMETERS)
    options |= dict(time=minutes / 60, imgsz=spec.baseline_input_size, project=run_directory, name="run")
    model.train(data=_write_training_data(spec, dataset, run_directory), **options)
    return run_directory / "run" / "weights" / "last.pt"


def detect_objects(weights: Path, spec: BenchmarkDataset, dataset: Dataset) -> dict[str, Detections]:
    """Run inference on each evaluation scene without tiling; return detections by scene name."""
    from ultralytics import YOLO

    model, detections = YOLO(weights), {}
    for scene in get_evaluation_scenes(dataset):
        size = spec.baseline_input_size
        if spec.baseline_scale:
            size = 32 * round(max(read_image_size(scene.image_path)) * spec.baseline_scale / 32)
        (result,) = model.predict(scene.image, conf=0.001, imgsz=size, max_det=MAX_DETECTIONS, verbose=False)
        boxes = result.obb.cpu().numpy()
        detections[scene.name] = Detections(
            boxes.xyxyxyxy.astype(float), boxes.conf, boxes.cls.astype(np.int64), dataset.class_names
        )
    return detections


def _write_training_data(spec: BenchmarkDataset, dataset: Dataset, run_directory: Path) -> Path:
    scenes = dataset.get_split("train")
    if spec.baseline_scale:
        tiling = Tiling(spec.baseline_input_size, spec.baseline_input_size // 4, (spec.baseline_scale,))
        write_tiles(replace(dataset, splits={"train": scenes}), run_directory / "tiles", tiling)
        tiles = load_dataset(run_directory / "tiles")
        label_map = np.array([dataset.class_names.index(name) for name in tiles.class_names])
        scenes = [tile for tile in tiles.get_split("train") if len(tile.labels)]
        scenes = [replace(scene, labels=label_map[scene.labels]) for scene in scenes]
    # Ultralytics drops an image if any corner is out of bounds.
    scenes = [
        replace(scene, corners=scene.corners.clip(0, read_image_size(scene.image_path))) for scene in scenes
    ]
    # Ultralytics requires a val split, although only the last checkpoint is evaluated.
    splits = {"train": scenes, "val": scenes[:8]}
    write_dataset(Dataset(dataset.class_names, splits), run_directory / "data", "yolo", link=True)
    return run_directory / "data" / "data.yaml"
