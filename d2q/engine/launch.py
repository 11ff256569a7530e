"""The entry point through which `train_net.py`, the `d2q` commands and `d2q.train` start a run."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig
from torch import distributed

from d2q.distributed import DistributedContext, create_process_group, launch_ranks
from d2q.engine import run_directory, runner
from d2q.engine.config import escape_interpolation, load_config
from d2q.engine.overrides import Override, apply_overrides, parse_override
from d2q.engine.sources import cache_dataset_reads
from d2q.engine.training.checkpoints import find_last_checkpoint, load_checkpoint
from d2q.errors import UserError
from d2q.ops import native
from d2q.runtime.devices import choose_device
from d2q.serialization.detector import format_custom_code
from d2q.serialization.metadata import FORMAT_VERSION
from d2q.serialization.saved_model import SavedModel


@dataclass(frozen=True)
class TrainingJob:
    """A config name with overrides. Each rank loads the config, so its datasets are registered there."""

    config_name: str | DictConfig
    overrides: Sequence[Override] = ()
    resume: bool = False
    eval_only: bool = False
    hooks: Sequence[HookBase] = ()  # in addition to the config's
    writers: Sequence[EventWriter] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainingJob, tuple(getattr(self, field.name) for field in fields(self))  # no cached config

    @cached_property
    def config(self) -> DictConfig:
        config = apply_overrides(load_config(self.config_name), self.overrides)
        directory = Path(config.train.output_dir)
        checkpoint = find_last_checkpoint(directory) if self.resume and config.model.get("own_axes") else None
        if checkpoint and load_checkpoint(checkpoint).checkpoint_format not in (None, FORMAT_VERSION):
            # Its weights and optimizer state belong to an earlier version of the default recipe.
            config = apply_overrides(load_config(str(directory / "config.yaml")), self.overrides)
            config.train.output_dir = escape_interpolation(str(directory))
        return config

    def launch_workers(
        self, num_gpus: int = 1, num_machines: int = 1, machine_rank: int = 0, dist_url: str = "auto"
    ) -> None:
        """Run the job in `num_gpus` processes per machine, like Detectron2's `launch`."""
        is_cuda = choose_device(self.config.train.device).type == "cuda"
        if "criterion" in self.config.model:
            (native.load_extension_or_warn if self.eval_only else native.require_extension)()
        launch_ranks(self, is_cuda, num_gpus, num_machines, machine_rank, dist_url)

    def __call__(self, context: DistributedContext) -> None:
        if distributed.is_initialized():
            comm._LOCAL_PROCESS_GROUP = create_process_group(context.local_world_size)
        with cache_dataset_reads():
            if self.eval_only:
                runner.run_evaluation(self.config, self.resume)
            else:
                runner.run_training(self.config, self.resume, self.hooks, self.writers)


def build_training_job(
    data_root: Path,
    output_directory: Path,
    config_name: str | DictConfig | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    initial_model: Path | None = None,
    overrides: Sequence[Override] = (),
    resume: bool = False,
) -> TrainingJob:
    """Translate the options of `d2q train` into a config name and overrides."""
    if epochs and minutes is not None:
        raise UserError(f"give --epochs or --minutes, not both; got {epochs} and {minutes:g}")
    if epochs is not None and not epochs > 0:
        raise UserError(f"epochs must be positive, got {epochs}")
    defaults: list[Override] = [("data.root", data_root), ("train.output_dir", output_directory)]
    if resume and config_name is None and (saved_config := run_directory.find_saved_config(output_directory)):
        config_name = str(saved_config)  # it includes the original command's overrides
    else:
        config_name = config_name or _select_default_config(initial_model, overrides)
        defaults += ["train.keep_best=null", "train.progress_bar=true"]
    if epochs or minutes is not None:
        defaults += [("train.epochs", epochs), ("train.minutes", minutes), "train.max_iter=null"]
    if initial_model:
        defaults += [("train.init_checkpoint", initial_model), "train.score_start=true"]
    return TrainingJob(config_name, [*defaults, *overrides], resume)


def _select_default_config(initial_model: Path | None, overrides: Sequence[Override]) -> str:
    """Select by the initial model's backbone, or else by the device."""
    saved = load_checkpoint(initial_model) if initial_model else SavedModel()
    if saved.custom_code:
        raise UserError(
            f"{initial_model} {format_custom_code(saved.to_metadata())}, so --from needs --config, with the "
            "config file that builds its network"
        )
    if saved.backbone:
        return "tiny" if saved.backbone["kind"] == "small" else "base"
    values = dict(map(parse_override, overrides))
    return "tiny" if choose_device(values.get("train.device")).type == "cpu" else "base"
