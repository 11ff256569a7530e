import gc
import itertools
import multiprocessing
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from d2q.data import Scene
from d2q.data.cache import SceneCache
from d2q.data.tiling.grid import Tiling
from d2q.data.tiling.sampling import TileIndex
from d2q.engine import TrainingMapper, build_train_loader
from d2q.engine.augmentations import RandomPlacement
from d2q.engine.detection.datasets import TrainingTileDataset
from d2q.geometry.boxes import convert_boxes_to_corners

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def read_memory_megabytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1024


def test_memory_does_not_grow_during_training(start_training, tmp_path):
    overrides = (
        "data.largest_tile=64 model.decoder_layers=1 dataloader.train.total_batch_size=1 train.log_period=100"
    )
    process = start_training(
        tmp_path, "train.max_iter=1000000", "train.checkpointer.period=500", *overrides.split()
    )
    megabytes = []
    for iteration in (599, 1299):
        process.wait_for_output(f"iter: {iteration} ")
        megabytes.append(read_memory_megabytes(process.pid, "Rss"))
    os.kill(process.pid, signal.SIGTERM)
    process.wait_for_exit(expect_success=False)
    assert megabytes[1] - megabytes[0] < 6


def test_loader_workers_share_the_annotations(dataset_root):
    gc.collect()  # memory freed after the fork would count as the worker's private memory
    image, count = dataset_root / "train" / "images" / "train0000.png", 20_000
    corners = convert_boxes_to_corners(
        np.random.default_rng(0).uniform(0, [9000, 9000, 20, 20, 3], (count, 5))
    )
    labeled_scenes = [
        Scene(str(i), image, corners + i, np.zeros(count, int), np.zeros(count, bool)) for i in range(200)
    ]
    assert sum(scene.corners.nbytes for scene in labeled_scenes) > 250e6
    tiles = TileIndex(labeled_scenes, np.full((200, 2), 128), Tiling(128, 0))
    tiles = TrainingTileDataset(tiles, np.ones(len(tiles)), mosaic_probability=0)
    batches = iter(
        build_train_loader(tiles, TrainingMapper(SceneCache(), RandomPlacement()), 4, num_workers=1)
    )
    assert len(list(itertools.islice(batches, 60))) == 60  # more than an epoch
    assert (
        max(
            read_memory_megabytes(worker.pid, "Private_Dirty") for worker in multiprocessing.active_children()
        )
        < 80
    )
