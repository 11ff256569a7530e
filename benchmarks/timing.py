"""Timing utilities. Each `bench_*.py` module defines `run_benchmarks`, which yields `BenchmarkResult`s."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

TIMING_LOCK_VARIABLE = "D2Q_TIMING_LOCK"  # holds a file descriptor to lock exclusively before timing


class BenchmarkResult(NamedTuple):
    workload: str
    seconds: float  # d2q's time
    baseline: str = ""
    baseline_seconds: float | None = None  # None if the baseline is not installed


def find_data_directory() -> Path | None:
    """Return the dataset root, `$D2Q_DATA`, or None if it does not exist."""
    directory = Path(os.environ.get("D2Q_DATA", Path(__file__).parents[2] / "shared" / "data"))
    return directory if directory.is_dir() else None


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Return the wall-clock time of one call to `function(*arguments)`."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_median_seconds(function: Callable, repeat_count: int = 5, warmup_count: int = 1) -> float:
    for _ in range(warmup_count):
        function()
    return statistics.median(measure_seconds(function) for _ in range(repeat_count))
