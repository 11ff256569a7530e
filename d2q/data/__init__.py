"""Label formats, rasters and tiling: from files to scenes, and from scenes to tiles."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from d2q.data.holdout import create_holdout_split
    from d2q.data.loading.dataset import load_dataset, load_labels
    from d2q.data.raster.reader import read_image
    from d2q.data.structures import Dataset, Scene

__all__ = ["Dataset", "Scene", "create_holdout_split", "load_dataset", "load_labels", "read_image"]

_MODULES = {
    "Dataset": "structures",
    "Scene": "structures",
    "create_holdout_split": "holdout",
    "load_dataset": "loading.dataset",
    "load_labels": "loading.dataset",
    "read_image": "raster.reader",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Import lazily, so that importing one submodule does not import every reader."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"d2q.data.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'd2q.data' has no attribute {name!r}")
