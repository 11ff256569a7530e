"""Benchmarks each task through the command line and through Python, on a small and a large real input.

Each figure is the CPU time of a new process, imports included: `python -m benchmarks interfaces`.
"""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.timing import BenchmarkResult

TRAINING_ITERATIONS = 100


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    if data_directory is None:
        return
    for workload, arguments, source in _list_workloads(data_directory.resolve()):
        command_seconds = _measure_cpu_seconds(["-m", "d2q", *arguments])
        python_seconds = _measure_cpu_seconds(["-c", f"import d2q; {source}"])
        yield BenchmarkResult(f"`d2q {arguments[0]}`, {workload}", command_seconds, "Python", python_seconds)


def _list_workloads(root: Path) -> Iterator[tuple[str, list[str], str]]:
    """Yield a description, the command's arguments, and the equivalent Python source."""
    detector, length = "d2q.Detector.load('aerial')", f"train.max_iter={TRAINING_ITERATIONS}"
    for name in ("dota-sample", "ssdd"):
        data = str(root / name)
        source = f"d2q.train({data!r}, 'run', overrides=[{length!r}])"
        yield f"{name}, {TRAINING_ITERATIONS} iterations", ["train", data, "--out", "run", length], source
        yield name, ["eval", "aerial", data, "--out", "scores"], f"{detector}.evaluate({data!r})"
    for name in ("geotiff/bridge_cars.tif", "dota-sample/train/images"):
        path = root / name
        images = [str(image) for image in (sorted(path.iterdir()) if path.is_dir() else [path])]
        source = f"[task.detections() for task in {detector}.scan({images!r})]"
        yield name, ["predict", "aerial", str(path), "--out", "results"], source
    for name in ("tiny", "aerial"):
        model = str(Path(__file__).parents[1] / "d2q" / "weights" / f"{name}.safetensors")
        yield name, ["export", model, "model.onnx"], f"d2q.export_onnx({model!r}, 'model.onnx')"


def _measure_cpu_seconds(arguments: Sequence[str]) -> float:
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
