"""Device selection, mixed precision and memory allocation."""

import ctypes
import functools
import logging
import platform

import torch

from d2q.errors import UserError
from d2q.ops.toolchain import check_gpu

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")


def choose_device(name: str | None = None) -> torch.device:
    """Validate and return the device `name`. The default is CUDA if it is available, else the CPU."""
    if not name and torch.cuda.device_count() and not torch.cuda.is_available():
        _warn_of_unusable_gpu()
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise UserError(f"invalid device {name!r}; use cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device {name!r} is not available: PyTorch sees {torch.cuda.device_count()} GPUs")
    if device.type == "cuda":
        check_gpu(device)
    elif not torch.get_device_module(device).is_available():
        raise UserError(f"device {name!r} is not available")
    return device


@functools.cache
def _warn_of_unusable_gpu() -> None:
    try:
        check_gpu(torch.device("cuda"))
    except UserError as error:
        logger.warning("running on the CPU: %s", error)


def get_amp_dtype(device: torch.device) -> torch.dtype | None:
    """The half-precision dtype that `device` supports in hardware, or None."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else None


def configure_malloc() -> None:
    """Make glibc retain freed memory. Page faults otherwise take a tenth of a small network's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` or its cause is an allocation failure in PyTorch, CUDA or a CUDA library."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    cause = getattr(error, "inner_exception", error.__cause__)  # Dynamo wraps the backend's errors
    has_message = any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
    return has_message or bool(cause and is_out_of_memory(cause))


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Autocast to `dtype`; None disables it. The weight cache is off: it goes stale in a CUDA graph."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
