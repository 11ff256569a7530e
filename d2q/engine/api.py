"""`d2q.train`: the job of the command `d2q train`, run from Python."""

import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig

from d2q.engine.launch import build_training_job
from d2q.engine.process_state import isolate_process_state
from d2q.engine.runner import MODEL_FILE_NAME
from d2q.engine.trusted_config import build_saved_network
from d2q.errors import UserError
from d2q.inference.detector import Detector
from d2q.serialization.metadata import read_model_metadata


def train(
    data: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | DictConfig | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    initial_weights: str | os.PathLike[str] | None = None,
    resume: bool = False,
    num_gpus: int = 1,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    hooks: Sequence[HookBase] = (),
    writers: Sequence[EventWriter] = (),
) -> Detector:
    """Train a detector on the dataset `data`, as `d2q train` does, and return the model that the run kept.

    `config` is a built-in config's name, a file, or a loaded config, which is not modified.
    `epochs` or `minutes` sets the run's length. `initial_weights` is a model file to fine-tune.
    `overrides` maps config keys to values, as in `{"optimizer.lr": 1e-3}`, or lists `KEY=VALUE` strings.
    `hooks` and `writers` run after `train.hooks` and `train.writers`, and are not saved in `config.yaml`.

    Raises `UserError` for invalid input. Ctrl-C saves a checkpoint, and then raises `KeyboardInterrupt`.
    """
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a dict or a list of KEY=VALUE strings, got {overrides!r}")
    with isolate_process_state():
        job = build_training_job(
            Path(data),
            Path(output_directory),
            os.fspath(config) if isinstance(config, os.PathLike) else config,
            epochs,
            minutes,
            Path(initial_weights) if initial_weights else None,
            list(overrides.items() if isinstance(overrides, Mapping) else overrides),
            resume,
        )
        job = replace(job, hooks=hooks, writers=writers)
        if "card" not in job.config.model.keys():  # noqa: SIM118 (`in model` would resolve it)
            raise UserError("d2q.train needs a detector's config; train other models with train_net.py")
        try:
            job.launch_workers(num_gpus)
        except SystemExit as error:
            if error.code == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            if num_gpus > 1 and error.code != 128 + signal.SIGTERM:
                raise UserError("a rank has failed; its message is on standard error") from None
            raise
        path = Path(job.config.train.output_dir, MODEL_FILE_NAME)
        # The config's code has just run in this process, so it needs no further permission.
        has_custom_code = "custom_code" in read_model_metadata(path)
        builder = partial(build_saved_network, job.config) if has_custom_code else None
        return Detector.load(path, job.config.train.device, trusted_config=builder)
