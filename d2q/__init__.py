"""Oriented object detection in aerial images."""

import contextlib
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from d2q.engine.api import train as train
    from d2q.inference.detector import Detector
    from d2q.inference.onnx_export import export_onnx as export_onnx
    from d2q.keypoints.matcher import Matcher

__version__ = "0.3.0.dev0"
__all__ = ["Detector", "Matcher"]  # without `train`, so that `import *` does not need Detectron2

_EXPORT_MODULES = {
    "Detector": "d2q.inference.detector",
    "Matcher": "d2q.keypoints.matcher",
    "export_onnx": "d2q.inference.onnx_export",
    "train": "d2q.engine.api",
}
_PACKAGES = (
    "geometry",
    "ops",
    "data",
    "modeling",
    "keypoints",
    "results",
    "evaluation",
    "inference",
    "engine",
)

if Path(sys.base_prefix, "conda-meta").is_dir():
    import ctypes

    # Some PyPI wheels would load the system's older libstdc++, with which conda's sqlite3 fails to import.
    # Loaded from here, it is the one beside conda's Python.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libstdc++.so.6")


def __dir__() -> list[str]:
    return sorted({*_EXPORT_MODULES, *_PACKAGES, "__version__"})


def __getattr__(name: str) -> Any:
    """Import on first use: PyTorch alone takes seconds, and most commands do without it."""
    if name in _EXPORT_MODULES:
        return getattr(importlib.import_module(_EXPORT_MODULES[name]), name)
    if name in _PACKAGES:
        return importlib.import_module(f"d2q.{name}")
    raise AttributeError(f"module 'd2q' has no attribute {name!r}")
