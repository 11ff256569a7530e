"""Compiler discovery for the ops and `torch.compile`, and installation hints for unsupported GPUs."""

import logging
import os
import re
import shutil
import sys
from pathlib import Path

import torch

from d2q.errors import UserError

# Compute capabilities are written as in sm_75.
_MIN_CUDA_13_CAPABILITY = 75
_MIN_PYPI_CUDA_12_CAPABILITY = 70
_CUDA_12_INSTALL_HINT = (
    'PyTorch 2.10 and CUDA 12 with `pip install "torch==2.10.*" torchvision` and '
    "`conda install -c conda-forge cuda-nvcc cuda-cudart-dev cuda-version=12.8`"
)
_PYPI_NVCC = '"cuda-toolkit[nvcc,cccl]"'


def configure_toolchain_environment() -> None:
    """Expose this Python environment's compilers to the build and to Triton, even if it is not activated."""
    bin_path, path = Path(sys.executable).parent, os.environ.get("PATH", "").split(os.pathsep)
    if str(bin_path) not in path:
        # Prepend, as activation does: nvcc calls both gcc and c++, whose versions must match.
        os.environ["PATH"] = os.pathsep.join([str(bin_path), *path])
    pypi_toolkits = [Path(entry, "nvidia", f"cu{_get_cuda_major_version()}") for entry in sys.path]
    for toolkit in [bin_path.parent, *pypi_toolkits]:
        if (toolkit / "bin" / "nvcc").exists():
            os.environ.setdefault("CUDA_HOME", str(toolkit))
    if (bin_path / "ptxas").exists():
        # conda's Triton requires ptxas-blackwell, which only Triton's wheels include.
        os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", str(bin_path / "ptxas"))


def find_nvcc() -> Path | None:
    """The nvcc that builds the ops: that of $CUDA_HOME, else this environment's, else the system's."""
    configure_toolchain_environment()
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns if there is no GPU
    from torch.utils import cpp_extension

    # It reads CUDA_HOME only on import, and another library may have imported it earlier.
    cuda_home = cpp_extension.CUDA_HOME = os.environ.get("CUDA_HOME", cpp_extension.CUDA_HOME)
    return nvcc if cuda_home and (nvcc := Path(cuda_home, "bin", "nvcc")).exists() else None


def check_compilers(with_cuda: bool) -> None:
    nvcc = find_nvcc()
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]) or not shutil.which("ninja"):
        raise UserError(
            "d2q's ops need a C++ compiler and ninja. Install them with "
            "`conda install -c conda-forge cxx-compiler ninja` or `apt install g++ ninja-build`."
        )
    if with_cuda and not nvcc:
        version = torch.version.cuda
        # PyPI's packages of earlier releases have no nvcc executable.
        command = (
            f'pip install "cuda-toolkit[nvcc,cccl]=={version}.*"'
            if _get_cuda_major_version() >= 13
            else f"conda install -c conda-forge cuda-nvcc cuda-cudart-dev cuda-version={version}"
        )
        cuda_home = os.environ.get("CUDA_HOME")
        alternative = f"correct or unset CUDA_HOME={cuda_home}" if cuda_home else "set CUDA_HOME"
        raise UserError(
            f"d2q's GPU ops need nvcc for CUDA {version}. Install it with `{command}`, or {alternative}."
        )


def link_cuda_runtime(build_directory: Path) -> list[str]:
    """Linker flags that resolve `-lcudart`. PyPI's toolkit has libcudart.so.13 and no unversioned link."""
    nvcc = find_nvcc()
    runtime = nvcc and min(nvcc.parents[1].glob("lib/libcudart.so*"), default=None)
    if not runtime:
        return []
    (build_directory / "libcudart.so").symlink_to(runtime.absolute())
    return ["-L."]  # the linker runs in the build directory


def check_gpu(device: torch.device) -> None:
    """Raise a `UserError` that says what to install if PyTorch cannot run kernels on the CUDA `device`."""
    if not torch.version.cuda:  # ROCm
        return
    if not torch.cuda.is_available():
        alternative = f", or install {_CUDA_12_INSTALL_HINT}" if _get_cuda_major_version() >= 13 else ""
        raise UserError(
            f"PyTorch {torch.__version__} cannot initialize CUDA {torch.version.cuda}. If nvidia-smi shows "
            f"an older CUDA version, upgrade the NVIDIA driver{alternative}."
        )
    major, minor = torch.cuda.get_device_capability(device)
    capability, architectures = 10 * major + minor, " ".join(torch.cuda.get_arch_list())
    # Machine code (sm) runs on later GPUs of its major version, and PTX (compute) on all later GPUs.
    if not any(
        int(version) <= capability and (kind == "compute" or int(version) // 10 == major)
        for kind, version in re.findall(r"(sm|compute)_(\d+)", architectures)
    ):
        raise UserError(
            f"PyTorch {torch.__version__} is built for {architectures}, and does not support the "
            f"{torch.cuda.get_device_name(device)} (sm_{capability}). {_get_install_hint(capability)}"
        )


def describe_build_error(compiler_output: str) -> str:
    if match := re.search(r"Unsupported gpu architecture '(?:compute|sm)_(\d+)", compiler_output):
        return (
            f"{find_nvcc()} does not support sm_{match[1]} GPUs. {_get_install_hint(int(match[1]))} "
            "If CUDA_HOME is set, it chooses the nvcc."
        )
    return f"the ops did not compile:\n{compiler_output}"


def _get_install_hint(capability: int) -> str:
    if capability >= _MIN_CUDA_13_CAPABILITY:
        packages = f"the latest PyTorch and nvcc with `pip install --upgrade torch torchvision {_PYPI_NVCC}`"
    elif capability >= _MIN_PYPI_CUDA_12_CAPABILITY:
        packages = _CUDA_12_INSTALL_HINT
    else:
        packages = "a CUDA 12.6 build of PyTorch from pytorch.org, and CUDA 12.6's nvcc"
    return f"Install {packages}, or hide that GPU with CUDA_VISIBLE_DEVICES."


def _get_cuda_major_version() -> int:
    """The CUDA major version of PyTorch's build, or 0 for a build without CUDA."""
    return int((torch.version.cuda or "0").split(".")[0])
