"""Paths and names of the pretrained weights. README.md in this directory describes them."""

import logging
import os
from pathlib import Path

logger = logging.getLogger(__name__)

AERIAL_WEIGHTS_PATH = Path(__file__).with_name("aerial.safetensors")
TINY_WEIGHTS_PATH = Path(__file__).with_name("tiny.safetensors")
MATCHER_WEIGHTS_PATH = Path(__file__).with_name("d2former.safetensors")


def resolve_model_path(model: str | os.PathLike[str]) -> Path:
    """Return the built-in model's file for the name `aerial`, and any other `model` as a path.

    A file named `aerial` takes precedence. A directory does not, because a model is never a directory.
    """
    path = Path(model)
    if path != Path("aerial") or path.is_file():
        return path
    if (run_model_path := path / "model.safetensors").is_file():
        logger.warning("using the built-in model `aerial`; for that run's model, give %s", run_model_path)
    return AERIAL_WEIGHTS_PATH
