"""Benchmarks label loading and scene tiling against the DOTA devkit (`pip install dotadevkit`)."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyogrio.raw
import rasterio.warp
import shapely

from benchmarks.timing import BenchmarkResult, measure_median_seconds, measure_seconds
from d2q.data import dota, load_labels
from d2q.data.formats.dota import format_dota_labels
from d2q.demo import generate_dataset
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.threads import get_thread_count

_OBJECTS_PER_SCENE = 200
_IMAGE_SIZE = 4000  # pixels
_DEVKIT_SPLIT_SCRIPT = """
import sys
from pathlib import Path
from dotadevkit.ops.ImgSplit import DataSplitter
DataSplitter(Path(sys.argv[1]), Path(sys.argv[2]), gap=200, num_process=int(sys.argv[3])).splitdata(1)
"""


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    for count in (400_000, 4_000_000):
        with TemporaryDirectory() as directory:
            yield _benchmark_dota_labels(Path(directory), count)
    for suffix in ("geojson", "gpkg", "shp", "fgb"):
        with TemporaryDirectory() as directory:
            yield _benchmark_vector_labels(Path(directory), suffix, 400_000, 20)
    with TemporaryDirectory() as directory:
        data_root = data_directory / "dota-sample" if data_directory else Path(directory, "generated")
        if not data_directory:
            generate_dataset(data_root, 4, 2, size=1800)
        yield _benchmark_split(data_root, Path(directory), "20 DOTA" if data_directory else "6 generated")


def _generate_boxes(count: int) -> np.ndarray:
    low, high = [0, 0, 10, 10, 0], [_IMAGE_SIZE, _IMAGE_SIZE, 120, 60, np.pi]
    return convert_boxes_to_corners(np.random.default_rng(0).uniform(low, high, (count, 5)))


def _benchmark_dota_labels(directory: Path, count: int) -> BenchmarkResult:
    boxes = _generate_boxes(_OBJECTS_PER_SCENE)
    class_names = np.random.default_rng(0).choice(dota.CLASSES["dota-v1.0"], len(boxes))
    text = format_dota_labels(boxes.round(), class_names.tolist())
    paths = [directory / f"P{index:05}.txt" for index in range(count // _OBJECTS_PER_SCENE)]
    paths[0].write_text(text)
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    workload = f"read {count:,} DOTA labels"
    if count >= 1e6:  # too slow to repeat, or to run the baseline
        return BenchmarkResult(workload, measure_seconds(load_labels, directory))
    seconds, baseline_seconds = measure_median_seconds(lambda: load_labels(directory), 3, 0), None
    if find_spec("dotadevkit"):
        from dotadevkit.misc.dota_utils import parse_dota_poly

        baseline_seconds = measure_seconds(lambda: [parse_dota_poly(path) for path in paths])
    return BenchmarkResult(workload, seconds, "dotadevkit", baseline_seconds)


def _benchmark_vector_labels(directory: Path, suffix: str, count: int, scene_count: int) -> BenchmarkResult:
    """Load WGS84 vector layers that must be reprojected to their GeoTIFFs' UTM zone."""
    georeference = dict(crs="EPSG:32631", transform=rasterio.Affine(0.3, 0, 5e5, 0, -0.3, 5.7e6))
    profile = dict(width=_IMAGE_SIZE, height=_IMAGE_SIZE, count=1, dtype="uint8", sparse_ok=True)
    rasterio.open(directory / "0.tif", "w", "GTiff", **profile, **georeference).close()
    pixel_rings = _generate_boxes(count // scene_count)[:, [0, 1, 2, 3, 0]]
    x, y = (pixel_rings.reshape(-1, 2) * (0.3, -0.3) + (5e5, 5.7e6)).T
    rings = np.transpose(rasterio.warp.transform(georeference["crs"], "EPSG:4326", x, y)).reshape(-1, 5, 2)
    geometries, class_names = shapely.to_wkb(shapely.polygons(rings)), np.full(len(rings), "car", object)
    options = {"layer_options": {"COORDINATE_PRECISION": 8}} if suffix == "geojson" else {}
    options |= dict(crs="EPSG:4326", geometry_type="Polygon")
    pyogrio.raw.write(directory / f"0.{suffix}", geometries, [class_names], ["class"], **options)
    for path in list(directory.iterdir()):
        for index in range(1, scene_count):
            path.with_stem(str(index)).hardlink_to(path)
    seconds = measure_seconds(load_labels, directory)
    return BenchmarkResult(f"read {count:,} labels from .{suffix} files on {scene_count} GeoTIFFs", seconds)


def _benchmark_split(data_root: Path, directory: Path, description: str) -> BenchmarkResult:
    """Time both tools as subprocesses that use every core and write PNG tiles."""

    def measure_command(*arguments: object) -> tuple[float, int]:
        shutil.rmtree(directory / "out", ignore_errors=True)
        command = [sys.executable, *map(str, arguments)]
        seconds = measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))
        return seconds, sum(path.stat().st_size for path in directory.glob("out/*/images/*"))

    command = "-m", "d2q", "split", data_root, directory / "out"
    measure_command(*command)  # warms the page cache for both tools
    seconds, byte_count = measure_command(*command)
    workload = f"split {description} scenes into PNG tiles"
    if not find_spec("dotadevkit"):
        return BenchmarkResult(workload, seconds, "dotadevkit")
    # The devkit requires one directory of .png files. OpenCV detects a renamed JPEG by its content.
    for image in data_root.glob("*/images/*"):
        for source in (image, image.parents[1] / "labelTxt" / f"{image.stem}.txt"):
            link = directory / "in" / source.parent.name / source.name.replace(".jpg", ".png")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source.resolve())
    arguments = directory / "in", directory / "out" / "all", get_thread_count()
    baseline_seconds, baseline_byte_count = measure_command("-c", _DEVKIT_SPLIT_SCRIPT, *arguments)
    workload += f" ({byte_count / 1e6:.0f} MB; baseline {baseline_byte_count / 1e6:.0f} MB)"
    return BenchmarkResult(workload, seconds, "dotadevkit", baseline_seconds)
