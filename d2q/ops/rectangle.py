"""The minimum-area rectangle of a point set, in operators that export to ONNX."""

import torch
from torch import Tensor


def min_area_rect(points: Tensor) -> Tensor:
    """Corners `[..., 4, 2]` of the minimum-area rectangles that enclose `points` `[..., K, 2]`.

    They are clockwise in image coordinates, and the first edge is within 45° of +x, so that their order does
    not depend on rounding.
    """
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    origin = points[..., :1, :]
    local = points - origin
    # One edge of the rectangle is collinear with a hull edge, so the point pairs' directions include it.
    edges = torch.cat([local[..., k + 1 :, :] - local[..., k : k + 1, :] for k in range(local.shape[-2])], -2)
    length = edges.square().sum(-1).sqrt()
    cos = torch.where(length > 1e-12, edges[..., 0] / length.clamp(min=1e-12), 1.0)
    sin = torch.where(length > 1e-12, edges[..., 1] / length.clamp(min=1e-12), 0.0)
    is_steep = sin.abs() > cos.abs()
    cos, sin = torch.where(is_steep, sin, cos), torch.where(is_steep, -cos, sin)
    cos, sin = cos.abs(), sin * cos.sign()

    x, y = local[..., :1], local[..., 1:]
    u, v = x * cos[..., None, :] + y * sin[..., None, :], y * cos[..., None, :] - x * sin[..., None, :]
    left, right, top, bottom = u.amin(-2), u.amax(-2), v.amin(-2), v.amax(-2)
    best_index = ((right - left) * (bottom - top)).argmin(-1, keepdim=True)

    candidates = cos, sin, left, right, top, bottom
    cos, sin, left, right, top, bottom = (values.gather(-1, best_index) for values in candidates)
    u, v = torch.cat([left, right, right, left], -1), torch.cat([top, top, bottom, bottom], -1)
    return origin + torch.stack([u * cos - v * sin, u * sin + v * cos], -1)
