"""Training and evaluation on Detectron2. No other package imports it."""

from unittest.mock import patch

import torch

from d2q.errors import DETECTRON2_INSTALL_HINT, UserError

try:
    # Detectron2 and fvcore call `torch.jit.script` at import time, and PyTorch 2.16 has removed it.
    with patch.object(torch.jit, "script", getattr(torch.jit, "script", lambda func: func), create=True):
        import detectron2.modeling  # noqa: F401 (its extension fails to load after a PyTorch upgrade)
except (ImportError, OSError) as error:
    raise UserError(
        f"training needs Detectron2, which does not import ({error}). {DETECTRON2_INSTALL_HINT}"
    ) from None

from d2q.engine.config import get_config
from d2q.engine.detection.catalogs import register_dataset
from d2q.engine.detection.datasets import evaluation_scenes, training_tiles
from d2q.engine.detection.evaluator import RotatedEvaluator
from d2q.engine.detection.mappers import EvaluationMapper, TrainingMapper
from d2q.engine.detection.meta_arch import D2QDETR, add_d2q_config
from d2q.engine.detection.optimizer import muon_groups, parameter_groups
from d2q.engine.muon import Muon
from d2q.engine.sources import DataSource, build_data_reference
from d2q.engine.training.data_loader import build_test_loader, build_train_loader

evaluation_tiles = evaluation_scenes  # its name in the config.yaml of release 0.1.0's runs

__all__ = [
    "D2QDETR",
    "DataSource",
    "EvaluationMapper",
    "Muon",
    "RotatedEvaluator",
    "TrainingMapper",
    "add_d2q_config",
    "build_data_reference",
    "build_test_loader",
    "build_train_loader",
    "evaluation_scenes",
    "get_config",
    "muon_groups",
    "parameter_groups",
    "register_dataset",
    "training_tiles",
]
