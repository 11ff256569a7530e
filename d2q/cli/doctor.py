"""The `doctor` command."""

import importlib
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

import typer

import d2q
from d2q.errors import DETECTRON2_INSTALL_HINT, UserError

REQUIRED_PACKAGES = {
    "torch": "torch",
    "timm": "timm",
    "cv2": "opencv-python-headless",
    "shapely": "shapely",
    "rasterio": "rasterio",
}
ONNX_INSTALL_HINT = "Only for ONNX: pip install onnx onnxruntime"


class CheckResult(NamedTuple):
    component: str
    detail: str
    hint: str = ""  # empty if the check passed
    is_required: bool = False  # for prediction


def check_environment() -> Iterator[CheckResult]:
    yield CheckResult("d2q", f"{d2q.__version__}, Python {platform.python_version()}, {platform.platform()}")
    required_results = [
        _check_package(module, f"pip install {name}")._replace(is_required=True)
        for module, name in REQUIRED_PACKAGES.items()
    ]
    yield from required_results
    yield _check_package(
        "detectron2", f"Only for training. {DETECTRON2_INSTALL_HINT}", via_module="d2q.engine"
    )
    yield from (_check_package(module, ONNX_INSTALL_HINT) for module in ("onnx", "onnxruntime"))
    if not any(result.hint for result in required_results):
        yield from _check_devices_and_ops()


def _check_package(module: str, hint: str, via_module: str | None = None) -> CheckResult:
    try:
        importlib.import_module(via_module or module)
    except (ImportError, OSError, UserError) as error:
        return CheckResult(module, str(error.__context__ if isinstance(error, UserError) else error), hint)
    return CheckResult(module, importlib.import_module(module).__version__)


def _check_gpu_device(index: int) -> CheckResult:
    import torch

    from d2q.ops.toolchain import check_gpu

    try:
        check_gpu(torch.device("cuda", index))
    except UserError as error:
        return CheckResult(f"GPU {index}", "not usable", str(error))
    return CheckResult(f"GPU {index}", torch.cuda.get_device_name(index))


def _check_devices_and_ops() -> Iterator[CheckResult]:
    import torch

    from d2q.ops import convex_iou, native, toolchain

    yield CheckResult("CPU", f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    gpus = [_check_gpu_device(index) for index in range(torch.cuda.device_count())]
    yield from gpus
    if not gpus:
        has_unused_gpu = not torch.version.cuda and shutil.which("nvidia-smi")
        gpu_hint = "This PyTorch cannot use the GPU; install a CUDA build." if has_unused_gpu else ""
        yield CheckResult("GPU", "none", gpu_hint)
    build_error = native.try_load_extension()
    programs = {"C++ compiler": os.environ.get("CXX", "c++"), "nvcc": str(toolchain.find_nvcc() or "")}
    for name, program in programs.items():
        if shutil.which(program):
            text = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
            yield CheckResult(name, next((line for line in text.splitlines() if "." in line), program))
    if build_error:
        ops_hint = f"Training needs them, and prediction is slower without: {build_error}"
        yield CheckResult("ops", "not built", ops_hint)
        return
    for device in ["cpu", *(["cuda"] if gpus and not gpus[0].hint else [])]:
        square = torch.tensor([[[0.0, 0], [2, 0], [2, 2], [0, 2]]], device=device)
        is_correct = abs(convex_iou(square + 1, square).item() - 1 / 7) < 1e-6
        ops_hint = "" if is_correct else "They give a wrong result; please report it."
        yield CheckResult("ops", f"built for {device}", ops_hint, is_required=True)


def run_doctor() -> None:
    """Show versions, devices and compilers, build the ops, and suggest a fix for anything missing."""
    has_failed = False
    for result in check_environment():
        status = "ok" if not result.hint else "FAILED" if result.is_required else "missing"
        print(f"{status:8}{result.component:14}{result.detail}", flush=True)
        if result.hint:
            print(f"{'':8}{result.hint}")
        has_failed |= status == "FAILED"
    raise typer.Exit(int(has_failed))
