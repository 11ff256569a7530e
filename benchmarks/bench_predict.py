"""Benchmarks prediction from GeoTIFF to GeoJSON, against network-only inference and YOLO26x-OBB with SAHI.

All weights are random. Scenes are small on a CPU, to finish in a minute. To measure one input's time and
peak memory:

    python -m benchmarks.bench_predict tiny scene 40000
    python -m benchmarks.bench_predict tiny mosaic 40000      # a VRT over GeoTIFFs of 4,000 px
    python -m benchmarks.bench_predict tiny chips 10000 gpkg  # adjacent GeoTIFFs of 256 px
"""

import math
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import rasterio
from detectron2.config import instantiate
from rasterio.windows import Window

from benchmarks.timing import BenchmarkResult, measure_seconds
from benchmarks.workloads import DEVICE, TILE_SIZE
from d2q.cli.logging_setup import configure_garbage_collector
from d2q.data.tiling.grid import Tiling
from d2q.engine.launch import TrainingJob
from d2q.inference.backends.interface import TileOutputs
from d2q.inference.backends.pytorch import TorchNetwork
from d2q.inference.batch.catalog import LoadedModel
from d2q.inference.batch.inputs import PredictionOptions
from d2q.inference.batch.runner import predict_files
from d2q.inference.detector import Detector
from d2q.modeling import OrientedDETR, TimmBackbone
from d2q.serialization.metadata import ModelMetadata
from d2q.threads import get_cpu_count

METADATA = ModelMetadata(tuple(f"class-{label}" for label in range(15)), Tiling(TILE_SIZE, 200))
# On one core, wall-clock time would include the time slices of the reader and writer threads.
USES_CPU_TIME = DEVICE == "cpu" and get_cpu_count() == 1
CLOCK, TOTAL_CLOCK = (time.thread_time, time.process_time) if USES_CPU_TIME else (time.perf_counter,) * 2
CHIP_SIZE = 256  # pixels
DEMO_OVERRIDES = ["data.overlap=104", "data.queries=100"]  # as `tiny` resolves them on the demo dataset


class FixedScoreNetwork(TorchNetwork):
    """Overrides the scores to yield 50 detections per tile, since random weights yield none to merge."""

    seconds, tile_count = 0.0, 0

    def __call__(self, tiles: np.ndarray) -> TileOutputs:
        start = CLOCK()
        outputs = super().__call__(tiles)
        self.seconds, self.tile_count = self.seconds + CLOCK() - start, self.tile_count + len(tiles)
        scores = 0.9 * (1 / 3) ** (np.arange(outputs.scores.shape[1], dtype=np.float32) / 50)
        return outputs._replace(scores=np.broadcast_to(scores, outputs.scores.shape))


def build_network(model_name: str, tile_size: int | None = None) -> FixedScoreNetwork:
    if model_name == "R50":
        backbone, options = TimmBackbone("resnet50", pretrained=False, norm="frozen"), {"last_queries": 600}
        return FixedScoreNetwork(OrientedDETR(backbone, 15, first_queries=900, **options), METADATA, DEVICE)
    tiling_overrides = [f"data.tile_size={tile_size}", "data.overlap=52"] if tile_size else []
    detector = instantiate(TrainingJob("tiny", DEMO_OVERRIDES + tiling_overrides).config.model)
    return FixedScoreNetwork(detector.network, detector.card, DEVICE)


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    for model_name, cpu_size in (("tiny", (6000, 6000)), ("R50", (1848, 1024))):
        size = (20_000, 20_000) if DEVICE == "cuda" else cpu_size
        with tempfile.TemporaryDirectory() as directory:
            scene = Path(directory) / "scene.tif"
            write_scene(scene, size)
            description = f"a GeoTIFF of {size[0]:,} x {size[1]:,} px"
            result = benchmark_pipeline(build_network(model_name), model_name, scene, description)
            yield result
            if model_name == "R50":
                sahi_seconds = measure_sahi_seconds(scene)
                yield result._replace(baseline="YOLO26x-OBB through SAHI", baseline_seconds=sahi_seconds)


def benchmark_pipeline(
    network: FixedScoreNetwork,
    model_name: str,
    input_path: Path,
    description: str,
    output_format: str = "geojson",
) -> BenchmarkResult:
    """Time `predict_files` end to end. The baseline is the network's time within the same run."""
    network(np.zeros((network.batch_size, *[network.card.tiling.size] * 2, 3), np.uint8))
    network.seconds, network.tile_count, start = 0.0, 0, TOTAL_CLOCK()
    with tempfile.TemporaryDirectory() as output_directory:
        options = PredictionOptions(Path(output_directory), output_format)
        summary = predict_files(LoadedModel(Detector(network), model_name), [input_path], options)
        seconds = TOTAL_CLOCK() - start
    counts = f"{network.tile_count:,} tiles, {summary.object_counts.total():,} objects"
    workload = f"{model_name}, {description} to {output_format}, {counts}"
    return BenchmarkResult(workload, seconds, "network-only inference", network.seconds)


def measure_sahi_seconds(scene: Path) -> float | None:
    if not (find_spec("ultralytics") and find_spec("sahi")):
        return None
    os.environ.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(scene.parent))
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from ultralytics import YOLO

    yolo = YOLO("yolo26x-obb.yaml", task="obb")
    yolo.overrides["half"] = DEVICE == "cuda"
    model = AutoDetectionModel.from_pretrained("ultralytics", model=yolo, device=DEVICE, image_size=TILE_SIZE)
    model.perform_inference(np.zeros((TILE_SIZE, TILE_SIZE, 3), np.uint8))
    options = dict(overlap_height_ratio=200 / TILE_SIZE, overlap_width_ratio=200 / TILE_SIZE)
    options |= dict(perform_standard_pred=False, batch_size=8 if DEVICE == "cuda" else 1, verbose=0)
    return measure_seconds(lambda: get_sliced_prediction(str(scene), model, TILE_SIZE, TILE_SIZE, **options))


def write_scene(path: Path, size: tuple[int, int], block_size: int = 512) -> None:
    """Write a tiled DEFLATE GeoTIFF of `size` (width, height), with a photograph's compression ratio."""
    width, height = size
    rng = np.random.default_rng(0)
    patch = cv2.resize(rng.integers(0, 240, (16, 64, 3), np.uint8), (2048, 512))
    patch += rng.integers(0, 8, patch.shape, np.uint8)
    strip = np.tile(patch.transpose(2, 0, 1), (1, 1, width // 2048 + 1))[..., :width]
    profile = dict(dtype="uint8", compress="deflate", zlevel=1, bigtiff="if_safer")
    profile |= dict(tiled=True, blockxsize=block_size, blockysize=block_size)
    profile |= dict(crs="EPSG:32631", transform=rasterio.Affine(0.3, 0, 5e5, 0, -0.3, 5.7e6))
    with rasterio.open(path, "w", "GTiff", width, height, 3, **profile) as raster:
        for y in range(0, height, 512):
            raster.write(strip[:, : height - y], window=Window(0, y, width, min(512, height - y)))


def get_peak_memory_gb() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def write_grid(directory: Path, size: int, count: int) -> list[Path]:
    """Write a grid of `count` adjacent GeoTIFFs of `size` x `size` pixels."""
    paths = [directory / f"{index:05}.tif" for index in range(count)]
    write_scene(paths[0], (size, size), min(size, 512))
    for index, path in enumerate(paths[1:], 1):
        with rasterio.open(shutil.copyfile(paths[0], path), "r+") as raster:
            row, column = divmod(index, math.isqrt(count))
            raster.transform @= rasterio.Affine.translation(column * size, row * size)
    return paths


def write_input(directory: Path, input_type: str, size_or_count: int) -> None:
    if input_type == "scene":
        write_scene(directory / "input", (size_or_count, size_or_count))
    elif input_type == "chips":
        (directory / "input").mkdir()
        write_grid(directory / "input", CHIP_SIZE, size_or_count)
    else:
        grid_size = math.ceil(size_or_count / 4000)
        paths = write_grid(directory, size_or_count // grid_size, grid_size**2)
        subprocess.run(["gdalbuildvrt", "-q", directory / "input.vrt", *paths], check=True)


def main(model_name: str, input_type: str, size_or_count: str, output_format: str = "geojson") -> None:
    configure_garbage_collector()  # as `d2q predict` does
    with tempfile.TemporaryDirectory() as directory:
        # A subprocess keeps input generation out of the peak memory measurement.
        writer = multiprocessing.Process(
            target=write_input, args=(Path(directory), input_type, int(size_or_count))
        )
        writer.start()
        writer.join()
        network = build_network(model_name, CHIP_SIZE if input_type == "chips" else None)
        Detector(network)(np.zeros((2 * TILE_SIZE, 2 * TILE_SIZE, 3), np.uint8))
        initial_memory_gb = get_peak_memory_gb()
        input_path = Path(directory, "input.vrt" if input_type == "mosaic" else "input")
        result = benchmark_pipeline(
            network, model_name, input_path, f"{input_type} {size_or_count}", output_format
        )
    print(f"{result.workload}: {result.seconds:.1f} s; {result.baseline}: {result.baseline_seconds:.1f} s")
    added_memory_gb = get_peak_memory_gb() - initial_memory_gb
    print(f"peak memory: {added_memory_gb:.2f} GB above the running model's {initial_memory_gb:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
