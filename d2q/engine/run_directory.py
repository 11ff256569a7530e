"""A run's output directory: its lock, its saved config and its log."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from detectron2.config import LazyConfig
from detectron2.utils import comm
from omegaconf import DictConfig

from d2q.engine.training.callbacks import omit_unserializable_callbacks
from d2q.errors import UserError
from d2q.filesystem.atomic import write_atomically
from d2q.filesystem.locks import hold_lock
from d2q.progress import StderrHandler

RUN_ARTIFACT_PATTERNS = ("config.yaml", "metrics.json", "last_checkpoint", "model*.pth", "model.safetensors")
_UNRESOLVED_CONFIG_NAME = ".starting.yaml"  # exists until config.yaml, the resolved config, is written


def find_saved_config(directory: Path) -> Path | None:
    """Return the config of the run in `directory`, even if it was interrupted before its first step."""
    paths = (directory / name for name in ("config.yaml", _UNRESOLVED_CONFIG_NAME))
    return next(filter(Path.is_file, paths), None)


def save_config(config: DictConfig, directory: Path, is_resolved: bool) -> None:
    if comm.is_main_process():
        unresolved_path = directory / _UNRESOLVED_CONFIG_NAME
        with write_atomically(
            directory / "config.yaml" if is_resolved else unresolved_path
        ) as temporary_path:
            LazyConfig.save(
                omit_unserializable_callbacks(config, should_warn=is_resolved), str(temporary_path)
            )
        if is_resolved:
            unresolved_path.unlink(missing_ok=True)


def check_directory_unused(directory: Path) -> None:
    if any(any(directory.glob(pattern)) for pattern in RUN_ARTIFACT_PATTERNS):
        raise UserError(
            f"{directory} holds an earlier run. Pass --resume to continue it, or choose another directory."
        )


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, and delete the temporary files that a killed run left."""
    if not comm.is_main_process():
        yield
        return
    with ExitStack() as stack:
        try:
            # A killed run's loader workers take a few seconds to exit.
            stack.enter_context(hold_lock(directory / ".lock", timeout=15))
        except TimeoutError:
            raise UserError(f"another run is writing to {directory}") from None
        for path in directory.glob(".*.partial*"):
            path.unlink()
        yield


@contextmanager
def redirect_logging(directory: Path, show_metrics: bool) -> Iterator[None]:
    """Log everything to log.txt. Standard error gets d2q's messages and, with `show_metrics`, the metrics."""
    file_handler = logging.FileHandler(directory / "log.txt", encoding="utf-8", delay=True)
    file_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    with ExitStack() as stack:
        stack.callback(file_handler.close)
        for name in ("d2q", "detectron2", "fvcore", "detectron2.utils.events"):
            logger = logging.getLogger(name)
            stack.callback(_configure_logger, logger, logger.level, logger.handlers, logger.propagate)
            handlers: list[logging.Handler] = [file_handler]
            if name == "d2q" or (show_metrics and name.endswith("events")):
                handlers.append(StderrHandler())
            handlers = handlers if comm.is_main_process() else [logging.NullHandler()]
            _configure_logger(logger, logging.INFO, handlers, propagate=False)
        yield


def _configure_logger(
    logger: logging.Logger, level: int, handlers: list[logging.Handler], propagate: bool
) -> None:
    logger.setLevel(level)
    logger.handlers, logger.propagate = handlers, propagate
