"""The checks of `make gpu-check`. Each runs in a subprocess, so PyTorch and d2q are imported lazily."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import find_data_directory

RESULT_PREFIX = "result: "
CPU_TILE_SIZE = 128
DOTA_MINUTES, PAPER_MAP = 30, 74.57


class CheckResult(NamedTuple):
    check: str
    result: str
    target: str = ""
    status: str = "passed"  # or "missed" (the target), "not run" or "FAILED"


def build_ops(on_gpu: bool) -> Iterator[CheckResult]:
    import torch

    from d2q.ops import native

    device = torch.cuda.get_device_name() if on_gpu else "a CPU, with reduced inputs"
    native.require_extension()
    yield CheckResult("the ops build", f"PyTorch {torch.__version__} on {device}")


def run_tests(check: str, path: str, keyword_expression: str, on_gpu: bool) -> Iterator[CheckResult]:
    selection = f"{keyword_expression} and not {'cpu' if on_gpu else 'cuda'}"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path, "-k", selection]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(process.stdout)
    summary = process.stdout.splitlines()[-1]
    has_failed = process.returncode or (on_gpu and "no GPU" in process.stdout)
    status = "FAILED" if has_failed else "passed" if "passed" in summary else "not run"
    yield CheckResult(check, summary, status=status)


def _compare_with_target(check: str, seconds: float, target_ms: float, on_gpu: bool) -> CheckResult:
    status = ("passed" if 1000 * seconds <= target_ms else "missed") if on_gpu else "not run"
    return CheckResult(check, f"{1000 * seconds:.3g} ms", f"{target_ms} ms", status)


def time_ops(on_gpu: bool) -> Iterator[CheckResult]:
    from benchmarks.bench_ops import SPATIAL_SHAPES, measure_attention_seconds
    from benchmarks.workloads import DEVICE, measure_device_seconds, sample_point_sets, sample_tile_boxes
    from d2q.ops import convex_giou, deformable_attention

    boxes, aligned_boxes = (sample_tile_boxes(None, count).to(DEVICE) for count in (100, 12_000))
    points = sample_point_sets(boxes, 900)
    aligned_inputs = sample_point_sets(aligned_boxes, len(aligned_boxes), shuffle=False), aligned_boxes
    for check, function in {
        "pairwise hull GIoU, 900 x 100": lambda: convex_giou(points, boxes),
        "hull GIoU with gradient, 12,000 pairs": lambda: convex_giou(*aligned_inputs, aligned=True),
    }.items():
        # Amortize the synchronization, which would dominate a single kernel launch.
        seconds = measure_device_seconds(lambda function=function: [function() for _ in range(20)]) / 20
        yield _compare_with_target(check, seconds, 0.03, on_gpu)
    shapes = SPATIAL_SHAPES if on_gpu else [(8, 8), (4, 4), (2, 2), (1, 1)]
    forward_seconds, total_seconds = (
        measure_attention_seconds(deformable_attention, backward, shapes) for backward in (False, True)
    )
    yield _compare_with_target("deformable attention, forward", forward_seconds, 0.31, on_gpu)
    yield _compare_with_target("deformable attention, backward", total_seconds - forward_seconds, 1.9, on_gpu)


def time_inference(
    check: str, config: str, batch_size: int, target_ms: float, on_gpu: bool
) -> Iterator[CheckResult]:
    from benchmarks.bench_model import BENCHMARK_OVERRIDES, measure_inference_seconds

    if on_gpu:
        overrides = BENCHMARK_OVERRIDES if config == "r50_dota10" else []
        seconds = measure_inference_seconds(config, overrides, batch_size, compiled=True)
    else:
        seconds = measure_inference_seconds("tiny", [], batch_size, compiled=False, tile_size=CPU_TILE_SIZE)
    yield _compare_with_target(check, seconds, target_ms, on_gpu)


def time_step(
    check: str, object_count: int, batch_size: int, target_ms: float, on_gpu: bool
) -> Iterator[CheckResult]:
    from benchmarks.bench_model import BENCHMARK_OVERRIDES, measure_step_seconds
    from benchmarks.workloads import TILE_SIZE, sample_tile_boxes

    config, tile_size = ("r50_dota10", TILE_SIZE) if on_gpu else ("tiny", CPU_TILE_SIZE)
    overrides = BENCHMARK_OVERRIDES if on_gpu and object_count <= 600 else []
    boxes = sample_tile_boxes(None, object_count) * tile_size / TILE_SIZE
    seconds = measure_step_seconds(config, overrides, boxes, batch_size, on_gpu, tile_size)
    yield _compare_with_target(check, seconds, target_ms, on_gpu)


def time_base_step(on_gpu: bool) -> Iterator[CheckResult]:
    from benchmarks.bench_model import measure_step_seconds
    from benchmarks.workloads import TILE_SIZE, sample_tile_boxes

    config, batch_size, crop_size = ("base", 16, 384) if on_gpu else ("tiny", 2, CPU_TILE_SIZE)
    boxes = sample_tile_boxes(None, 100) * crop_size / TILE_SIZE
    seconds = measure_step_seconds(config, [], boxes, batch_size, cuda_graphs=on_gpu, tile_size=crop_size)
    status = "passed" if on_gpu else "not run"
    yield CheckResult("base, step, 16 crops of 384 px", f"{1000 * seconds:.3g} ms", status=status)


def train_base(output_directory: Path, overrides: list[str]) -> tuple[dict[str, float], bool]:
    """Train `base`; return its metrics, and whether it fell back to eager mode."""
    command = [sys.executable, "train_net.py", "--config-file", "base"]
    subprocess.run([*command, f"train.output_dir={output_directory}", *overrides], check=True)
    metrics = json.loads((output_directory / "eval" / "scores.json").read_text())
    return metrics, "in eager mode" in (output_directory / "log.txt").read_text()


def train_on_dota(on_gpu: bool) -> Iterator[CheckResult]:
    minutes, data_directory = float(os.environ.get("D2Q_DOTA_MINUTES", DOTA_MINUTES)), find_data_directory()
    check, target = f"base, {minutes:g} minutes on DOTA", f"mAP {PAPER_MAP} in {DOTA_MINUTES} minutes"
    if not (on_gpu and data_directory and (data_directory / "DOTA").is_dir()):
        yield CheckResult(check, "needs a GPU and $D2Q_DATA/DOTA", target, "not run")
        return
    Path("output").mkdir(exist_ok=True)
    output_directory = Path(tempfile.mkdtemp(prefix="gpu-check-dota-", dir="output"))
    overrides = [f"data.root={data_directory / 'DOTA'}", f"train.minutes={minutes}", "train.cuda_graphs=true"]
    metrics, used_fallback = train_base(output_directory, overrides)
    status = "FAILED" if used_fallback else "passed" if metrics["mAP"] >= PAPER_MAP else "missed"
    result = f"mAP {metrics['mAP']:.2f}, AP75 {metrics['AP75']:.1f}; see {output_directory}"
    yield CheckResult(check, result, target, status)


def run_training_smoke_test(on_gpu: bool) -> Iterator[CheckResult]:
    from d2q.demo import generate_dataset

    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory, data_directory = Path(temporary_directory, "run"), find_data_directory()
        if on_gpu and data_directory and (data_directory / "ssdd").is_dir():
            root, source = data_directory / "ssdd", "SSDD"
        else:
            root, source = Path(temporary_directory, "scenes"), "generated scenes"
            generate_dataset(root, *((100, 12) if on_gpu else (2, 1)), size=512 if on_gpu else 256)
        overrides = [f"data.root={root}", f"data.cache_dir={temporary_directory}", "train.compile=false"]
        if on_gpu:
            overrides += ["train.minutes=2", "train.cuda_graphs=true"]
        else:
            overrides += ["train.minutes=0.05", "model.backbone.pretrained=false"]
            overrides += [f"data.largest_tile={CPU_TILE_SIZE}", "data.scales=0.5"]
            overrides += ["dataloader.train.total_batch_size=1", "dataloader.train.num_workers=0"]
        metrics, used_fallback = train_base(output_directory, overrides)
    has_failed = used_fallback or metrics["AP50"] < 50
    status = ("FAILED" if has_failed else "passed") if on_gpu else "not run"
    result = f"AP50 {metrics['AP50']:.1f}, AP75 {metrics['AP75']:.1f}"
    yield CheckResult(f"base, two minutes on {source}, CUDA graphs", result, "AP50 50", status)


CheckFunction = Callable[[bool], Iterator[CheckResult]]
_COMPILATION_TESTS = "tests/engine/test_compilation.py"
# Each phase is a timeout in seconds and checks that run in parallel. Without DOTA, the total is under 9 min.
PHASES: list[tuple[int, dict[str, CheckFunction]]] = [
    (90, {"build": build_ops}),
    (
        280,
        {
            "step 1": partial(time_step, "benchmark model, step, batch 1", 100, 1, 30),
            "step 4": partial(time_step, "benchmark model, step, batch 4", 100, 4, 75),
            "crowded step": partial(time_step, "the paper's R50, step, 2,000 objects", 2000, 1, 100),
            "inference": partial(time_inference, "benchmark model, inference", "r50_dota10", 1, 5),
            "base inference": partial(time_inference, "base, inference, batch 8", "base", 8, 18),
            "base step": time_base_step,
            "op times": time_ops,
            "op tests": partial(run_tests, "ops against references", "tests/ops", "not (emulat or native)"),
            "compiled": partial(run_tests, "compiled against eager", _COMPILATION_TESTS, "compiled_steps"),
            "replayed": partial(run_tests, "CUDA graphs against eager", _COMPILATION_TESTS, "replayed_steps"),
            "fp16": partial(run_tests, "fp16, no host syncs", _COMPILATION_TESTS, "(fp16 or never_waits)"),
            "detections": partial(run_tests, "GPU against CPU", _COMPILATION_TESTS, "gpu_predicts"),
        },
    ),
    (165, {"training": run_training_smoke_test}),
    (90 * DOTA_MINUTES, {"dota": train_on_dota}),
]

if __name__ == "__main__":
    (check_function,) = (checks[sys.argv[1]] for _, checks in PHASES if sys.argv[1] in checks)
    for result in check_function(sys.argv[2] == "cuda"):
        print(f"\n{RESULT_PREFIX}{json.dumps(result)}", flush=True)
