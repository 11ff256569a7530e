"""The interface between the runner and one kind of model."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import HookBase
from omegaconf import DictConfig
from torch import nn

from d2q.engine.training.checkpoints import load_weights_strict
from d2q.engine.training.trainer import Trainer
from d2q.errors import UserError
from d2q.serialization.saved_model import SavedModel


@dataclass
class Task[Model: nn.Module]:
    """The model-specific steps of a run. The `apply_*` and `resolve_*` methods modify `config` in place."""

    config: DictConfig

    def apply_saved_config(self, saved: SavedModel) -> None:
        """Set the config values that `saved` determines."""

    def resolve_evaluation_config(self, saved: SavedModel) -> None:
        self.apply_saved_config(saved)

    def resolve_training_config(self, saved: SavedModel, is_resumed: bool) -> dict[str, Any]:
        """Resolve the config's unset values, and return the extra entries that every checkpoint stores."""
        if self.config.train.keep_best is None:
            self.config.train.keep_best = True
        return {}

    def load_weights(self, model: Model, saved: SavedModel) -> None:
        """Load the weights to resume from or to evaluate."""
        load_weights_strict(model, saved.weights, saved.location)

    def load_initial_weights(self, model: Model, saved: SavedModel) -> None:
        """Initialize a new run's model. `saved` is `train.init_checkpoint`, or is empty."""
        if saved.checkpoint_format:
            self.load_weights(model, saved)
        elif saved.location:
            load_external_weights(model, saved.location)

    def prepare_training(self, model: Model, saved: SavedModel, is_resumed: bool) -> None:
        """Called once the model has its weights and the hooks are built, before the first step."""

    def build_hooks(self, trainer: Trainer) -> list[HookBase]:
        return []

    def build_validation_task(self) -> Self:
        """Return the task of periodic validation, whose evaluator writes no files and runs no baselines."""
        config = copy.deepcopy(self.config)
        if isinstance(evaluator := config.dataloader.evaluator, DictConfig):
            overrides: dict[str, Any] = {"output_dir": None, "baselines": []}
            evaluator.update({key: value for key, value in overrides.items() if key in evaluator})
        return type(self)(config)

    def check_evaluation_data(self, validation_task: Self) -> None:
        """Raise `UserError` before training if validation or the final evaluation would fail on its data."""

    def estimate_evaluation_cost(self, model: Model) -> float:
        """Return the duration of one evaluation, in training steps."""
        return 0.0

    def estimate_metric_standard_error(self) -> float:
        """Return the approximate standard error of the validation metric, in percentage points."""
        return 0.0

    def is_validation_required(self) -> bool:
        """Return whether even the shortest run must validate once."""
        return False


def load_external_weights(model: nn.Module, location: str) -> None:
    """Load the matching weights from a checkpoint that d2q did not write."""
    initial_weights = {key: weight.clone() for key, weight in model.state_dict().items()}
    DetectionCheckpointer(model).load(location, checkpointables=[])
    if all(weight.equal(initial_weights[key]) for key, weight in model.state_dict().items()):
        raise UserError(f"none of the weights in {location} match the config's model")
