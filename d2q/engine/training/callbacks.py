"""The user's hooks and event writers, from `train.hooks` and `train.writers` or from `d2q.train`."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from detectron2.config import instantiate
from detectron2.engine import HookBase
from detectron2.engine.hooks import PeriodicWriter
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf

from d2q.errors import UserError

logger = logging.getLogger(__name__)

CALLBACK_KEYS = ("hooks", "writers")


class UserWriterHook(PeriodicWriter):
    """Leaves its writers open after the last step, so that they also receive the final evaluation."""

    def after_train(self) -> None:
        pass

    def write_final_results(self, results: dict[str, Any]) -> None:
        with self.trainer.storage as storage:
            storage.put_scalars(**flatten_results_dict({"final": results}), smoothing_hint=False)
            for writer in self._writers:
                writer.write()


class Callbacks(NamedTuple):
    hooks: list[HookBase]
    writer_hook: UserWriterHook | None  # on rank 0, if there are writers


@contextmanager
def open_callbacks(
    train: DictConfig, extra_hooks: Sequence[HookBase], extra_writers: Sequence[EventWriter]
) -> Iterator[Callbacks]:
    """Instantiate the hooks and writers of the config's `train` section, and close the writers on exit."""
    hooks = _instantiate_callbacks("hooks", train.hooks, extra_hooks, HookBase)
    is_main = comm.is_main_process()
    writers = _instantiate_callbacks("writers", train.writers, extra_writers, EventWriter) if is_main else []
    with ExitStack() as stack:
        for writer in writers:
            stack.callback(writer.close)
        yield Callbacks(hooks, UserWriterHook(writers, train.log_period) if writers else None)


def omit_unserializable_callbacks(config: DictConfig, should_warn: bool) -> DictConfig:
    """Return a copy of `config` without the hooks and writers that another process could not instantiate."""
    config = copy.deepcopy(config)
    for key in CALLBACK_KEYS:
        nodes = config.train[key]
        values: Any = OmegaConf.to_container(nodes) if isinstance(nodes, ListConfig) else []
        for index in reversed(range(len(values))):
            if not _is_serializable(values[index]):
                del nodes[index]
                if should_warn:
                    logger.warning(
                        "config.yaml omits train.%s[%d], which is not a LazyCall of an importable class with "
                        "plain arguments. To resume with it, give the original config again.",
                        key,
                        index,
                    )
    return config


def _instantiate_callbacks(key: str, nodes: Any, extra: Any, base_class: type) -> list[Any]:
    callbacks = []
    for name, items in ((f"train.{key}", [] if nodes is None else nodes), (key, extra)):
        if not isinstance(items, list | tuple | ListConfig):
            raise UserError(f"{name} must be a list, got {items!r}")
        for index, item in enumerate(items):
            try:
                callback = instantiate(item)
            except (ImportError, TypeError) as error:
                raise UserError(f"cannot instantiate {name}[{index}]: {error}") from error
            if not isinstance(callback, base_class):
                raise UserError(
                    f"{name}[{index}] must be an instance or a LazyCall of a subclass of "
                    f"{base_class.__module__}.{base_class.__name__}, got {callback!r}"
                )
            callbacks.append(callback)
    return callbacks


def _is_serializable(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_serializable, value.values() if isinstance(value, dict) else value))
    if not hasattr(value, "__qualname__"):
        return isinstance(value, str | int | float | os.PathLike | None)
    try:
        return value.__module__ != "__main__" and locate(f"{value.__module__}.{value.__qualname__}") is value
    except ImportError:
        return False
