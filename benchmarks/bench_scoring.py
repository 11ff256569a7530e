"""Benchmarks scoring and merging of DOTA result files against dotadevkit."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.timing import BenchmarkResult, measure_median_seconds, measure_seconds
from d2q.data.structures import Detections
from d2q.data.tiling.grid import Tiling
from d2q.evaluation.tile_merging import merge_result_files
from d2q.geometry import apply_polygon_nms
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.postprocessing import merge_tile_detections
from d2q.results.dota import DotaResults, read_results, write_results

BASELINE = "dotadevkit"
DEVKIT_SCORE_SCRIPT = "import sys; from dotadevkit.evaluate.task1 import evaluate; evaluate(*sys.argv[1:])"


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    yield BenchmarkResult("d2q --help", measure_median_seconds(lambda: run_python("-m", "d2q", "--help"), 3))
    with tempfile.TemporaryDirectory() as directory:
        if data_directory:
            yield from benchmark_scoring(data_directory / "dota-val", Path(directory))
            results = read_results(data_directory / "dota-val" / "detections")
        else:
            results = generate_results(100_000, 20)
        yield from benchmark_merging(results, Path(directory))
    yield from benchmark_single_scene()


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def benchmark_scoring(data_root: Path, directory: Path) -> Iterator[BenchmarkResult]:
    results, labels = data_root / "detections", data_root / "labelTxt"
    seconds = measure_median_seconds(lambda: run_python("-m", "d2q", "score", results, labels), 3, 0)
    baseline_seconds = None
    if find_spec(BASELINE):
        (directory / "scenes.txt").write_text("\n".join(path.stem for path in labels.glob("*.txt")))
        arguments = (results / "Task1_{:s}.txt", labels / "{:s}.txt", directory / "scenes.txt")
        baseline_seconds = measure_seconds(run_python, "-c", DEVKIT_SCORE_SCRIPT, *arguments)
    workload = "d2q score, DOTA val, 102,242 detections, the whole command"
    yield BenchmarkResult(workload, seconds, BASELINE, baseline_seconds)

    (directory / "labelTxt").mkdir()
    for path in labels.glob("*.txt"):
        for copy_index in range(10):
            (directory / "labelTxt" / f"{copy_index}{path.name}").write_bytes(path.read_bytes())
    replicated_results = replicate_results(results, directory / "tenfold", 10)
    seconds = measure_seconds(run_python, "-m", "d2q", "score", replicated_results, directory / "labelTxt")
    yield BenchmarkResult("d2q score, ten times that", seconds)


def benchmark_merging(results: DotaResults, directory: Path) -> Iterator[BenchmarkResult]:
    tiles, output_directory = directory / "tiles", directory / "out"
    write_results(split_into_tiles(results, 100_000), tiles)
    seconds = measure_median_seconds(lambda: merge_result_files(tiles, output_directory, 0.3), 3, 0)
    process_count = min(os.cpu_count() or 1, 2)
    baseline, baseline_seconds = f"{BASELINE}, {process_count} processes", None
    if find_spec(BASELINE):
        from dotadevkit.ops.ResultMerge import mergebypoly

        baseline_seconds = measure_seconds(mergebypoly, tiles, directory / "baseline", process_count, 0.3)
    yield BenchmarkResult("d2q merge, 100,000 tile detections", seconds, baseline, baseline_seconds)
    tiles = replicate_results(tiles, directory / "million", 10)
    seconds = measure_median_seconds(lambda: merge_result_files(tiles, output_directory, 0.3), 3, 0)
    yield BenchmarkResult("d2q merge, 1,000,000 tile detections", seconds)


def benchmark_single_scene() -> Iterator[BenchmarkResult]:
    """Time the worst cases: all boxes in one scene, and tiles full of low-confidence candidates."""
    for count in (100_000, 1_000_000):
        detections = generate_results(count, 1).detections
        seconds = measure_seconds(apply_polygon_nms, detections.corners, detections.scores, 0.3)
        yield BenchmarkResult(f"polygon_nms, {count:,} boxes in one scene", seconds)
    rng, windows = np.random.default_rng(0), Tiling().compute_windows(4000, 4000)
    class_names, tiles = tuple("abcdefghijklmno"), []
    for _ in windows:
        corners = generate_boxes(rng, 2000, 1024)
        tiles.append(Detections(corners, rng.random(2000) ** 8, rng.zipf(2, 2000) % 15, class_names))
    seconds = measure_median_seconds(lambda: merge_tile_detections(tiles, windows, 1024, (4000, 4000)), 3, 0)
    yield BenchmarkResult(f"merge_tile_detections, {len(tiles)} tiles of 2,000 candidates", seconds)


def generate_boxes(rng: np.random.Generator, count: int, image_size: float) -> np.ndarray:
    sizes = rng.lognormal(3.5, 0.6, (count, 1)) * [1, 0.45]
    centers, angles = rng.uniform(0, image_size, (count, 2)), rng.uniform(0, np.pi, count)
    return convert_boxes_to_corners(np.column_stack([centers, sizes, angles]))


def generate_results(count: int, scene_count: int) -> DotaResults:
    rng = np.random.default_rng(0)
    corners = generate_boxes(rng, count, 40 * (count / scene_count) ** 0.5)
    detections = Detections(corners, rng.random(count), rng.integers(0, 2, count), ("ship", "small-vehicle"))
    scene_names = tuple(f"P{index}" for index in range(scene_count))
    return DotaResults(detections, rng.integers(0, scene_count, count), scene_names)


def split_into_tiles(results: DotaResults, count: int) -> DotaResults:
    """Copy each detection, with noise, to every tile that contains its center, up to `count` in total."""
    rng, tiles = np.random.default_rng(0), {}
    for name, detections in results.group_by_scene().items():
        centers = detections.corners.mean(axis=1)
        for x, y, tile_size in Tiling().compute_windows(*centers.max(axis=0).astype(int) + 1):
            is_inside = ((centers >= (x, y)) & (centers < (x + tile_size, y + tile_size))).all(axis=1)
            visible = detections[is_inside][:count]
            count -= len(visible)
            corners = visible.corners - (x, y) + rng.normal(0, 0.5, (len(visible), 1, 2))
            scores = visible.scores * rng.uniform(0.9, 1, len(visible))
            tiles[f"{name}__1__{x}___{y}"] = Detections(corners, scores, visible.labels, visible.class_names)
    return DotaResults.from_scene_detections(tiles, results.detections.class_names)


def replicate_results(results: Path, output_directory: Path, copy_count: int) -> Path:
    """Write result files in which each scene occurs `copy_count` times, under distinct names."""
    output_directory.mkdir()
    for path in results.glob("Task1_*.txt"):
        lines = path.read_text().splitlines()
        text = "".join(f"{copy_index}{line}\n" for copy_index in range(copy_count) for line in lines)
        (output_directory / path.name).write_text(text)
    return output_directory
