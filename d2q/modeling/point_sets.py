"""Point sets `[..., K, 2]` in pixels. Avoids matrix products, which autocast would run in half precision."""

import torch
from torch import Tensor


def build_squares(centers: Tensor, sizes: Tensor) -> Tensor:
    """Corners `[..., 4, 2]` of axis-aligned squares with `centers` `[..., 2]` and `sizes` `[...]`."""
    return build_rectangles(centers, sizes, sizes, torch.zeros_like(sizes))


def build_rectangles(centers: Tensor, widths: Tensor, heights: Tensor, angles: Tensor) -> Tensor:
    """Corners `[..., 4, 2]`. Corner order and `angles` (radians) are clockwise in image coordinates."""
    cos, sin = angles.cos(), angles.sin()
    u = torch.stack([cos, sin], -1) * widths[..., None] / 2
    v = torch.stack([-sin, cos], -1) * heights[..., None] / 2
    return centers[..., None, :] + torch.stack([-u - v, u - v, u + v, v - u], -2)


def compute_rectangle_parameters(corners: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The inverse of `build_rectangles`."""
    u, v = corners[..., 1, :] - corners[..., 0, :], corners[..., 2, :] - corners[..., 1, :]
    widths, heights = ((edge.square().sum(-1) + 1e-6).sqrt() for edge in (u, v))
    return corners.mean(-2), widths, heights, torch.atan2(u[..., 1], u[..., 0] + 1e-6)


def build_point_grid(corners: Tensor) -> Tensor:
    """The 3 x 3 grid `[..., 9, 2]` of `corners` `[..., 4, 2]`: the corners, edge midpoints and center."""
    return torch.cat([corners, (corners + corners.roll(-1, -2)) / 2, corners.mean(-2, keepdim=True)], dim=-2)


def compute_areas(corners: Tensor) -> Tensor:
    """The areas `[...]`, in px², of quadrilaterals `[..., 4, 2]`."""
    first, second = corners[..., 2, :] - corners[..., 0, :], corners[..., 3, :] - corners[..., 1, :]
    return (first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]).abs() / 2


def compute_rms_radii(points: Tensor) -> Tensor:
    """`[..., 1, 1]`: the root-mean-square distance of `points` from their centroid, at least 1 px."""
    variances = (points - points.mean(-2, keepdim=True)).square().mean(-2, keepdim=True)
    return (variances.sum(-1, keepdim=True) + 1).sqrt()


def compute_covariance_frames(points: Tensor) -> Tensor:
    """Affine matrices `[..., 2, 3]`: the square root of the covariance of `points`, and their centroid.

    They represent a set's scale and orientation without an angle parameter.
    """
    centers = points.mean(-2)
    x, y = (points - centers[..., None, :]).unbind(-1)
    xx, xy, yy = x.square().mean(-1) + 1, (x * y).mean(-1), y.square().mean(-1) + 1
    root_determinant = (xx * yy - xy * xy).clamp(min=1).sqrt()
    root = torch.stack([xx + root_determinant, xy, xy, yy + root_determinant], dim=-1)
    root = root / (xx + yy + 2 * root_determinant).sqrt()[..., None]
    return torch.cat([root.unflatten(-1, (2, 2)), centers[..., None]], dim=-1)
