"""Building a saved detector from its run's config, for a network that contains custom code."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import instantiate
from omegaconf import DictConfig

from d2q.engine.config import load_config
from d2q.engine.tasks import build_task
from d2q.engine.training.checkpoints import load_checkpoint, load_weights_strict
from d2q.errors import UserError
from d2q.modeling import OrientedDETR


@dataclass(frozen=True)
class TrustedConfig:
    """Permits `Detector.load` to execute the config file at `path` and import the code that it names."""

    path: str | os.PathLike[str]

    def __call__(self, model_path: Path) -> OrientedDETR:
        config_path = Path(self.path)
        if not config_path.is_file():
            raise UserError(f"--trust-config needs the run's config file, and {config_path} is not a file")
        if (config_directory := str(config_path.resolve().parent)) not in sys.path:
            sys.path.insert(0, config_directory)  # takes precedence over `train.import_path`
        try:
            return build_saved_network(load_config(str(config_path)), model_path)
        except ImportError as error:
            raise UserError(
                f"{config_path} names code that does not import ({error}). Put its module in "
                f"{config_directory}, or on PYTHONPATH."
            ) from None


def build_saved_network(config: DictConfig, model_path: Path) -> OrientedDETR:
    """Build the network of `config`, which is modified, with the weights of `model_path`. No data is read."""
    saved = load_checkpoint(model_path)
    build_task(config).apply_saved_config(saved)
    network = instantiate(config.model).network
    load_weights_strict(network, saved.network_weights, model_path)
    return network
