"""Tracing a detector into an ONNX graph with dynamic axes.

This uses PyTorch's TorchScript-based exporter, although it is deprecated. With a dynamic height and width,
`torch.export` spends over a minute on symbolic shapes for the smallest model. A trace does not prove that it
generalizes to other shapes, so the caller must test that.
"""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from d2q.inference.backends.interface import TileOutputs

OPSET_VERSION = 18


def trace_onnx_model(network: nn.Module, tiles: Tensor, has_dynamic_size: bool) -> onnx.ModelProto:
    """Return a model from `tiles` `[batch, height, width, channels]` to `TileOutputs`."""
    input_axes = {0: "batch", 1: "height", 2: "width"} if has_dynamic_size else {0: "batch"}
    output_axes = {0: "batch", 1: "detections"} if has_dynamic_size else {0: "batch"}
    contents = io.BytesIO()
    with (
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.no_grad(),
        _RewriteOperators(),
    ):
        torch.onnx.export(
            network,
            (tiles,),
            contents,  # type: ignore[arg-type]
            input_names=["tiles"],
            output_names=list(TileOutputs._fields),
            dynamic_axes={"tiles": input_axes} | dict.fromkeys(TileOutputs._fields, output_axes),
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    return onnx.load_from_string(contents.getvalue())


def _unflatten(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= tensor.dim()
    return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    # The exporter lacks `mT`.
    Tensor.mT.__get__: lambda tensor: tensor.transpose(-1, -2),  # type: ignore[attr-defined]
    Tensor.unflatten: _unflatten,  # the exporter loses the result's rank
    Tensor.__floordiv__: lambda left, right: torch.div(left, right, rounding_mode="floor"),  # it truncates
}


class _RewriteOperators(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REWRITES.get(func, func)(*args, **kwargs or {})
