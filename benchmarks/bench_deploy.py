"""Benchmarks a real scene in PyTorch and ONNX Runtime, against YOLO26n-OBB in its fastest installed runtime.

d2q's times are from an array to merged detections, at three scales. YOLO's is its fused network alone, with
random weights, on 1,024 px tiles at one scale. All are CPU times, so pin the process to one core:

    taskset -c 0 python -m benchmarks.bench_deploy [MODEL...]
"""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.timing import BenchmarkResult, find_data_directory
from d2q import Detector
from d2q.data.tiling.grid import Tiling
from d2q.demo import generate_scene
from d2q.inference.onnx_export import export_onnx
from d2q.threads import get_cpu_count

SCALES = (1.0, 0.4, 0.16)  # as `tiny` resolves them on DOTA
YOLO_TILING = Tiling(1024, 200)
SCENE_SIZE = 3496  # px: YOLO's 4 x 4 tiles cover it exactly, which is their best case
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "d2q" / "weights"
ROUND_COUNT = 3


def run_benchmarks(
    data_directory: Path | None, model_paths: Sequence[Path] = ()
) -> Iterator[BenchmarkResult]:
    if not find_spec("onnxruntime"):
        return
    scene = _read_scene(data_directory)
    shipped_paths = [WEIGHTS_DIRECTORY / f"{name}.safetensors" for name in ("tiny", "aerial")]
    model_paths = model_paths or [path for path in shipped_paths if path.exists()]
    with tempfile.TemporaryDirectory() as directory:
        yolo_functions = _build_yolo_functions(scene, Path(directory)) if find_spec("ultralytics") else {}
        for model_path in model_paths:
            export_onnx(model_path, onnx_path := Path(directory, "model.onnx"))
            functions = {
                runtime + suffix: partial(
                    Detector.load(path, "cpu", large_tiles=bool(suffix)), scene, scales=SCALES
                )
                for runtime, path in (("PyTorch", model_path), ("ONNX Runtime", onnx_path))
                for suffix in ("", " with large tiles")
            }
            seconds = _measure_min_cpu_seconds(functions | yolo_functions)
            tile_count = len(YOLO_TILING.compute_windows(SCENE_SIZE, SCENE_SIZE))
            yolo_name = min(yolo_functions, key=seconds.__getitem__, default="YOLO26n-OBB")
            yolo_seconds = tile_count * seconds[yolo_name] if yolo_functions else None
            workload = f"{model_path.stem}, a {SCENE_SIZE:,} px scene at three scales"
            for runtime in functions:
                yield BenchmarkResult(f"{workload}, {runtime}", seconds[runtime], yolo_name, yolo_seconds)
            yield BenchmarkResult("the same", seconds["ONNX Runtime"], "d2q in PyTorch", seconds["PyTorch"])


def _read_scene(data_directory: Path | None) -> np.ndarray:
    paths = sorted(data_directory.glob("dota-sample/train/images/P0000.*")) if data_directory else []
    if not paths:
        return generate_scene(np.random.default_rng(0), SCENE_SIZE, SCENE_SIZE)[0]
    return np.array(cv2.imread(str(paths[0]), cv2.IMREAD_COLOR_RGB))[:SCENE_SIZE, :SCENE_SIZE].copy()


def _build_yolo_functions(scene: np.ndarray, directory: Path) -> dict[str, Callable[[], object]]:
    """One function per runtime, which runs the network on one tile."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(directory))
    os.environ["YOLO_AUTOINSTALL"] = "false"
    import onnxruntime

    thread_count, size = torch.get_num_threads(), YOLO_TILING.size
    from ultralytics import YOLO

    yolo = YOLO("yolo26n-obb.yaml", task="obb")
    with contextlib.chdir(directory):
        onnx_path = directory / yolo.export(format="onnx", imgsz=size, simplify=False, device="cpu")
    torch.set_num_threads(thread_count)  # Ultralytics changes it
    channels_last_tile = torch.from_numpy(scene[None, :size, :size]).permute(0, 3, 1, 2) / 255
    tile = channels_last_tile.contiguous().numpy()
    network = yolo.model.fuse().eval().requires_grad_(False).to(memory_format=torch.channels_last)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()
    session = onnxruntime.InferenceSession(onnx_path, options, ["CPUExecutionProvider"])
    functions: dict[str, Callable[[], object]] = {
        "YOLO26n-OBB in PyTorch": partial(network, channels_last_tile),
        "YOLO26n-OBB in ONNX Runtime": partial(session.run, None, {"images": tile}),
    }
    if find_spec("openvino"):
        import openvino

        model = openvino.Core().compile_model(onnx_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        functions["YOLO26n-OBB in OpenVINO"] = partial(model, tile)
    return functions


def _measure_min_cpu_seconds(functions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The functions alternate, so that a change in the machine's speed affects all of them."""
    seconds = dict.fromkeys(functions, float("inf"))
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            start = time.process_time()
            function()
            seconds[name] = min(seconds[name], time.process_time() - start)
    return seconds


if __name__ == "__main__":
    for result in run_benchmarks(find_data_directory(), [Path(argument) for argument in sys.argv[1:]]):
        baseline = result.baseline_seconds
        comparison = f"{baseline:.2f} s, {baseline / result.seconds:.2f}x" if baseline else "not installed"
        print(f"{result.workload}: {result.seconds:.2f} s; {result.baseline}: {comparison}", flush=True)
