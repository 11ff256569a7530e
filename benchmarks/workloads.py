"""DOTA-like benchmark inputs, and timing with CUDA synchronization."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import TIMING_LOCK_VARIABLE, measure_median_seconds
from d2q.geometry.boxes import convert_boxes_to_corners

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TILE_SIZE = 1024


def measure_device_seconds(function: Callable, repeat_count: int = 5, warmup_count: int = 1) -> float:
    def run_and_synchronize() -> None:
        function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    for _ in range(warmup_count):
        run_and_synchronize()
    # `make gpu-check` compiles in parallel processes, but must time them serially.
    if TIMING_LOCK_VARIABLE in os.environ:
        fcntl.flock(int(os.environ[TIMING_LOCK_VARIABLE]), fcntl.LOCK_EX)
    return measure_median_seconds(run_and_synchronize, repeat_count, warmup_count=0)


def sample_tile_boxes(data_directory: Path | None, count: int) -> torch.Tensor:
    """Return `[count, 4, 2]` corners in tile pixels, of DOTA val boxes or, without data, random ones."""
    rng = np.random.default_rng(0)
    if data_directory is None:
        sizes = rng.lognormal(3.5, 0.6, (count, 1)) * [1, 0.45]
        corners = convert_boxes_to_corners(
            np.column_stack([np.zeros((count, 2)), sizes, rng.uniform(0, np.pi, count)])
        )
    else:
        from d2q.data import load_labels

        splits = load_labels(data_directory / "dota-val" / "labelTxt").splits.values()
        corners = rng.choice(np.concatenate([scene.corners for split in splits for scene in split]), count)
    centers = rng.uniform(0, TILE_SIZE, (count, 1, 2))
    return torch.tensor(corners - corners.mean(1, keepdims=True) + centers).float()


def sample_point_sets(boxes: torch.Tensor, count: int, shuffle: bool = True) -> torch.Tensor:
    """Return `[count, 9, 2]` noisy point sets on `[N, 4, 2]` boxes, like a partly trained model's."""
    torch.manual_seed(0)
    boxes = boxes[torch.randint(len(boxes), (count,))] if shuffle else boxes
    points = torch.cat([boxes, (boxes + boxes.roll(1, 1)) / 2, boxes.mean(1, keepdim=True)], dim=1)
    return points + 3 * torch.randn_like(points) + 5 * torch.randn_like(points[:, :1])
