"""The training loader with the default recipe's augmentation, on 512 px mosaics."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
from detectron2.config import instantiate

from benchmarks.timing import BenchmarkResult
from d2q.demo import generate_dataset
from d2q.engine.launch import TrainingJob
from d2q.engine.sources import cache_dataset_reads
from d2q.engine.training.data_loader import iterate_collated_batches

BATCH_SIZE, BATCH_COUNT = 16, 20


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    with tempfile.TemporaryDirectory() as directory:
        root = data_directory / "dota-sample" if data_directory else Path(directory, "scenes")
        if data_directory is None:
            generate_dataset(root, 4, 1, size=2500)
        overrides = [f"data.root={root}", f"data.cache_dir={directory}", "data.crop_size=512"]
        yield BenchmarkResult(
            "loader, CPU time of one 512 px mosaic", measure_batch_seconds(overrides, 0) / BATCH_SIZE
        )
        yield BenchmarkResult(
            f"loader, main thread's CPU time for a batch of {BATCH_SIZE}", measure_batch_seconds(overrides, 1)
        )


def measure_batch_seconds(overrides: list[str], num_workers: int) -> float:
    """Return the calling thread's CPU seconds per batch, which is the total cost if `num_workers` is 0."""
    config = TrainingJob("base", [*overrides, "model.backbone.pretrained=false"]).config
    config.dataloader.train.update(total_batch_size=BATCH_SIZE, num_workers=num_workers)
    with cache_dataset_reads():
        batches = iterate_collated_batches(instantiate(config.dataloader.train), instantiate(config.model), 0)
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    for _ in range(2):  # the first pass fills the cache of downscaled images
        start = time.thread_time()
        for _ in itertools.islice(batches, BATCH_COUNT):
            pass
    seconds = time.thread_time() - start
    cv2.setNumThreads(thread_count)
    return seconds / BATCH_COUNT
