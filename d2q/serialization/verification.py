"""Verifying that a network rebuilt from its saved metadata and weights equals the original."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from d2q.serialization.metadata import ModelMetadata

REFERENCE_ROW_COUNT = 16  # the number of detections that a model file stores
_COMPARED_ROW_COUNT = 100
_LIBRARY_PACKAGES = frozenset({"d2q", "torch", "torchvision", "timm", *sys.stdlib_module_names})
_BLOCK_SIZE = 8  # px


class Tolerance(NamedTuple):
    score: float  # relative
    corner: float  # px
    min_match_fraction: float  # of the compared detections


SAME_DEVICE_TOLERANCE = Tolerance(1e-4, 0.005, 0.9)
CROSS_DEVICE_TOLERANCE = Tolerance(5e-3, 0.1, 0.5)  # also between PyTorch and ONNX Runtime


def build_probe_tile(card: ModelMetadata) -> NDArray[np.uint8]:
    """Return fixed random blocks `[1, size, size, channels]`. Stored `reference_outputs` depend on them."""
    size = card.tiling.size
    block_count = -(-size // _BLOCK_SIZE)
    # Unlike `default_rng`, `RandomState` gives the same stream in every NumPy version.
    blocks = np.random.RandomState(0).randint(0, 256, (1, block_count, block_count, card.channel_count))
    return blocks.repeat(_BLOCK_SIZE, 1).repeat(_BLOCK_SIZE, 2)[:, :size, :size].astype(np.uint8)


def compute_probe_outputs(network: nn.Module, card: ModelMetadata) -> NDArray[np.float64]:
    """Return `stack_outputs` `[N, 10]` of `network` on the probe tile, in evaluation mode and fp32."""
    device = next(network.parameters()).device
    with _use_fp32_inference(network, device):
        outputs = network(torch.from_numpy(build_probe_tile(card)).to(device))
    return stack_outputs([output.cpu().numpy() for output in outputs])


def stack_outputs(outputs: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    """Convert the `TileOutputs` of one tile to rows `[N, 10]` of score, label and corners in px."""
    corners, scores, labels, _ = (output[0] for output in outputs)
    return np.column_stack([scores, labels, corners.reshape(-1, 8)]).astype(np.float64)


def are_outputs_equal(expected: ArrayLike, actual: NDArray[np.float64], tolerance: Tolerance) -> bool:
    """Return whether enough of the top rows of `expected` `[M, 10]` match a row of `actual` `[N, 10]`.

    Rows are matched in any order, because rounding reorders near ties and can replace a few queries.
    """
    rows = np.asarray(expected)[:_COMPARED_ROW_COUNT, None]
    is_same_class = np.isclose(actual[:, :2], rows[..., :2], tolerance.score, equal_nan=True).all(axis=2)
    is_same_box = np.isclose(actual[:, 2:], rows[..., 2:], 0, tolerance.corner, equal_nan=True).all(axis=2)
    return bool((is_same_class & is_same_box).any(axis=1).mean() >= tolerance.min_match_fraction)


def find_external_code(network: nn.Module) -> list[str]:
    """Return the qualified names of user-defined module classes in `network`, and of monkeypatches of d2q.

    A rebuild in this process would not reveal a monkeypatch, because it would use it too.
    """
    names = set()
    for module_class in {type(module) for module in network.modules()}:
        if _is_external(module_class.__module__):
            names.add(f"{module_class.__module__}.{module_class.__qualname__}")
        elif module_class.__module__.startswith("d2q."):
            members = [*vars(module_class).values(), *vars(sys.modules[module_class.__module__]).values()]
            # `__globals__`, because `functools.wraps` copies `__module__` from the replaced function.
            names.update(
                f"{function.__globals__['__name__']}.{function.__code__.co_qualname}"
                for function in filter(inspect.isfunction, members)
                if _is_external(function.__globals__.get("__name__", "builtins"))
            )
    return sorted(names)


def find_structure_difference(network: nn.Module, rebuilt: nn.Module) -> str | None:
    """Describe the first submodule whose name or class differs, if there is one."""
    for actual, expected in zip_longest(network.named_modules(), rebuilt.named_modules()):
        if actual is None:
            return f"it has no {expected[0]}"
        if expected is None or (actual[0], type(actual[1])) != (expected[0], type(expected[1])):
            return f"{actual[0] or 'the network'} is a {type(actual[1]).__name__}"
    return None


def _is_external(module_name: str) -> bool:
    return module_name.partition(".")[0] not in _LIBRARY_PACKAGES


@contextmanager
def _use_fp32_inference(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Restores each module's mode, the random state and the precision, so that training can continue."""
    training_flags = {module: module.training for module in network.modules()}
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autocast(device.type, enabled=False),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            torch.set_float32_matmul_precision("highest")
            torch.default_generator.manual_seed(0)
            network.eval()
            yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        for module, is_training in training_flags.items():
            module.training = is_training
