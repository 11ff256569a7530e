"""Checks that all ranks have the same settings. Otherwise they could deadlock in different collectives."""

from collections.abc import Iterator, Mapping
from typing import Any

from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from d2q.errors import UserError

# These may differ between machines: no collective depends on them, or the ranks negotiate them.
_PATH_KEYS = {
    "root",
    "test_root",
    "cache_dir",
    "output_dir",
    "init_checkpoint",
    "import_path",
    "weights_path",
}
_RESOURCE_KEYS = {"num_workers", "timeout", "micro_batch_size", "checkpointing", "compile", "cuda_graphs"}
_MACHINE_KEYS = _PATH_KEYS | _RESOURCE_KEYS | {"progress_bar"}


def check_same_config(config: DictConfig) -> None:
    check_same_values(dict(_flatten_config(OmegaConf.to_container(config, resolve=False))))


def check_same_values(values: Mapping[str, object]) -> None:
    """Raise on every rank if any rank's `values` differ from rank 0's. All ranks must call it."""
    expected, *other_rank_values = comm.all_gather(values)
    for rank, actual in enumerate(other_rank_values, start=1):
        for key in [*expected, *actual]:
            if expected.get(key) != actual.get(key):
                raise UserError(
                    f"{key} is {expected.get(key)} on rank 0 and {actual.get(key)} on rank {rank}; "
                    "use the same command and the same data on every machine"
                )


def _flatten_config(node: Any, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield (dotted key, value). Other objects yield their name, because their repr contains an address."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if key not in _MACHINE_KEYS:
                yield from _flatten_config(child, f"{path}.{key}".lstrip("."))
    elif isinstance(node, str | int | float | None):
        yield path, node
    else:
        yield path, getattr(node, "__qualname__", type(node).__qualname__)
