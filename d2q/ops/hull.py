"""Overlap between the convex hulls of point sets and of quadrilaterals."""

from typing import Any

import torch
from torch import Tensor

from d2q.ops import native


def convex_iou(points: Tensor, polygons: Tensor, aligned: bool = False) -> Tensor:
    """IoU of the hulls of `points` `[..., N, K, 2]`, K from 3 to 16, and of `polygons` `[..., M, 4, 2]`.

    Returns `[..., N, M]`; with `aligned`, N equals M and it returns `[..., N]`, differentiable in `points`.
    The order of points and corners does not matter. The result is fp32, or fp64 for fp64 points. Shapes
    with zero area give 0, and a non-finite point gives NaN.
    """
    return _compute_overlap(points, polygons, aligned, generalized=False)


def convex_giou(points: Tensor, polygons: Tensor, aligned: bool = False) -> Tensor:
    """`convex_iou` minus (C - union) / C, where C is the enclosing convex hull's area. Eq. 4 is 1 - GIoU."""
    return _compute_overlap(points, polygons, aligned, generalized=True)


def _compute_overlap(points: Tensor, polygons: Tensor, aligned: bool, generalized: bool) -> Tensor:
    native.require_extension()
    end_dim = -2 if aligned else -3
    if min(points.dim(), polygons.dim()) < 3 or points.shape[:end_dim] != polygons.shape[:end_dim]:
        raise ValueError(f"incompatible shapes: points {list(points.shape)}, polygons {list(polygons.shape)}")
    dtype = torch.promote_types(points.dtype, torch.float32)
    sets, boxes = points.to(dtype), polygons.detach().to(dtype)
    if aligned:
        values, _ = torch.ops.d2q.hull_aligned(sets.flatten(0, -3), boxes.flatten(0, -3), generalized)
        return values.view(points.shape[:-2])
    sets, boxes = sets.detach()[None].flatten(0, -4), boxes[None].flatten(0, -4)
    values = torch.ops.d2q.hull_pairwise(sets, boxes, generalized)
    return values.view(*polygons.shape[:-2], points.shape[-3]).mT


torch.library.define("d2q::hull_pairwise", "(Tensor points, Tensor corners, bool generalized) -> Tensor")
torch.library.define(
    "d2q::hull_aligned", "(Tensor points, Tensor corners, bool generalized) -> (Tensor, Tensor)"
)


@torch.library.register_fake("d2q::hull_pairwise")
def _fake_hull_pairwise(points: Tensor, corners: Tensor, generalized: bool) -> Tensor:
    return points.new_empty(points.shape[0], corners.shape[1], points.shape[1])


@torch.library.register_fake("d2q::hull_aligned")
def _fake_hull_aligned(points: Tensor, corners: Tensor, generalized: bool) -> tuple[Tensor, Tensor]:
    return points.new_empty(points.shape[0]), points.new_empty(points.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1])


def _compute_gradients(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    return grad_output[:, None, None] * ctx.saved_tensors[0], None, None


torch.library.register_autograd("d2q::hull_aligned", _compute_gradients, setup_context=_setup_context)
