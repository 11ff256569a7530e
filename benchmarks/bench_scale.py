"""Benchmarks startup and evaluation without the network, on synthetic labels at 1x and 10x DOTA's size."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.timing import BenchmarkResult
from d2q.data import Scene
from d2q.data.structures import Detections
from d2q.data.tiling.grid import Tiling
from d2q.data.tiling.sampling import TileIndex
from d2q.evaluation import score
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.postprocessing import merge_tile_detections

SCENE_COUNT, OBJECTS_PER_SCENE, IMAGE_SIZE = 2800, 70, 2200  # approximately DOTA-v1.0
CLASS_NAMES = tuple(f"class-{index}" for index in range(15))


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    for count in (SCENE_COUNT, 10 * SCENE_COUNT):
        rng = np.random.default_rng(0)
        low, high = [0, 0, 10, 10, 0], [IMAGE_SIZE, IMAGE_SIZE, 80, 30, 3]
        boxes = rng.uniform(low, high, (count, OBJECTS_PER_SCENE, 5))
        labels, difficult = rng.integers(15, size=OBJECTS_PER_SCENE), np.zeros(OBJECTS_PER_SCENE, bool)
        scenes = [
            Scene(str(index), None, convert_boxes_to_corners(scene_boxes), labels, difficult)
            for index, scene_boxes in enumerate(boxes)
        ]
        description = f"{count:,} scenes, {count * OBJECTS_PER_SCENE:,} objects"

        start = time.perf_counter()
        tiles = TileIndex(scenes, np.full((count, 2), IMAGE_SIZE), Tiling())
        tiles.compute_repeat_factors(rare_fraction=0.1, empty_fraction=0.1)
        yield BenchmarkResult(f"tiling and sampling weights, {description}", time.perf_counter() - start)

        start = time.perf_counter()
        windows = tiles.tiling.compute_windows(IMAGE_SIZE, IMAGE_SIZE)
        score({scene.name: _simulate_detections(scene, windows) for scene in scenes}, scenes, CLASS_NAMES)
        yield BenchmarkResult(f"merging tiles and scoring, {description}", time.perf_counter() - start)


def _simulate_detections(scene: Scene, windows: np.ndarray) -> Detections:
    """Detect each ground-truth object in every tile that contains its center, and merge the tiles."""
    centers, tiles = scene.corners.mean(axis=1), []
    scores = centers[:, 0] / IMAGE_SIZE
    for x, y, tile_size in windows:
        is_inside = ((centers >= (x, y)) & (centers < (x + tile_size, y + tile_size))).all(axis=1)
        tiles.append(Detections(scene.corners - (x, y) + 1, scores, scene.labels, CLASS_NAMES)[is_inside])
    return merge_tile_detections(tiles, windows, 1024, (IMAGE_SIZE, IMAGE_SIZE))
