"""Builds the C++ and CUDA ops on first use, and loads them."""

import functools
import hashlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from d2q.errors import UserError
from d2q.filesystem.locks import hold_lock
from d2q.ops.toolchain import check_compilers, describe_build_error, link_cuda_runtime

logger = logging.getLogger(__name__)

SOURCE_DIRECTORY = Path(__file__).parent / "csrc"
_INSTRUCTION_SET_FLAGS = {
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
    "AVX2": ["-mavx2", "-mfma", "-mf16c"],
}


def require_extension() -> None:
    """Load the extension, or raise a `UserError` with the build error."""
    if error_message := try_load_extension():
        raise UserError(error_message)


def load_extension_or_warn() -> None:
    """Load the extension, or log a warning. Inference has a slower fallback."""
    if error_message := try_load_extension():
        logger.warning("running without the compiled ops, which is slower: %s", error_message)


def supports_tensor(tensor: torch.Tensor) -> bool:
    """Whether the extension is available for `tensor`'s device."""
    return tensor.device.type in ("cpu", "cuda") and not try_load_extension()


def mark_constant_result[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Like `torch.compiler.assume_constant_result`, but avoids importing Dynamo, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@mark_constant_result
def try_load_extension() -> str:
    """Build and load the extension once. Returns the error message, or an empty string on success."""
    return _load_extension()


@functools.cache
def _load_extension() -> str:
    with_cuda = torch.cuda.is_available()
    sources = sorted([*SOURCE_DIRECTORY.glob("*.cpp"), *(SOURCE_DIRECTORY.glob("*.cu") if with_cuda else [])])
    flags = ["-O3", "-fopenmp-simd", "-fno-trapping-math", "-fno-strict-aliasing", "-Wno-psabi"]
    flags += _INSTRUCTION_SET_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    try:
        torch.ops.load_library(build_extension(sources, [*flags, *(["-DUSE_CUDA"] if with_cuda else [])]))
    except (UserError, OSError) as error:
        return str(error)
    return ""


def build_extension(sources: list[Path], flags: list[str]) -> Path:
    """The path of the cached shared library of `sources`, built if missing. Safe across processes."""
    with_cuda = any(source.suffix == ".cu" for source in sources)
    architectures = _list_gpu_architectures() if with_cuda else []
    digest = hashlib.sha256(repr((torch.__version__, sys.prefix, flags, architectures)).encode())
    for file in [*sorted(SOURCE_DIRECTORY.iterdir()), *sources]:
        digest.update(file.read_bytes())
    cache_root = Path(os.environ.get("TORCH_EXTENSIONS_DIR", Path.home() / ".cache" / "torch_extensions"))
    library = cache_root / f"d2q_{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    check_compilers(with_cuda)
    cache_root.mkdir(parents=True, exist_ok=True)
    # A killed build leaves PyTorch's lock file behind, so each attempt uses a new build directory.
    with hold_lock(library.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=cache_root) as directory:
        if not library.exists():
            _compile_extension(library.stem, sources, flags, with_cuda, Path(directory)).replace(library)
    return library


def _list_gpu_architectures() -> list[str]:
    """The settings that determine nvcc's target architectures, for the cache key."""
    capabilities = {str(torch.cuda.get_device_capability(i)) for i in range(torch.cuda.device_count())}
    return [os.environ.get("TORCH_CUDA_ARCH_LIST", ""), *sorted(capabilities)]


def _compile_extension(
    name: str, sources: list[Path], flags: list[str], with_cuda: bool, directory: Path
) -> Path:
    from torch.utils import cpp_extension

    logger.info("Compiling the ops; this happens once")
    try:
        cpp_extension.load(
            name,
            [str(source) for source in sources],
            extra_cflags=flags,
            # PyTorch's default flags disable conversions between half types and float.
            extra_cuda_cflags=["-O3", "-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"],
            extra_ldflags=link_cuda_runtime(directory) if with_cuda else [],
            build_directory=str(directory),
            is_python_module=False,
        )
    except (RuntimeError, ValueError) as error:  # ValueError: an unknown architecture
        raise UserError(describe_build_error(str(error))) from None
    return directory / f"{name}.so"
