"""The paper's box head and its angle regression baseline. Both refine point sets `[B, N, K, 2]`, in px."""

import math

import torch
from torch import Tensor

from d2q.modeling import point_sets
from d2q.modeling.heads import BoxHead
from d2q.modeling.layers import build_zero_init_mlp
from d2q.ops import min_area_rect


class PointsHead(BoxHead):
    """Predicts an offset for each of nine points, in units of the set's RMS radius (§2.1)."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.moves = build_zero_init_mlp(embed_dim, embed_dim, embed_dim, 2 * self.point_count)

    def forward(self, features: Tensor, points: Tensor) -> Tensor:
        offsets = self.moves(features).float().unflatten(-1, (-1, 2))
        return points + offsets * point_sets.compute_rms_radii(points)


class AngleHead(BoxHead):
    """Table 3's baseline: regresses center, size and angle deltas. Its point set is the four corners."""

    point_count = 4

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.changes = build_zero_init_mlp(embed_dim, embed_dim, embed_dim, 5)

    def forward(self, features: Tensor, corners: Tensor) -> Tensor:
        deltas = self.changes(features).float()
        centers, widths, heights, angles = point_sets.compute_rectangle_parameters(corners)
        centers = centers + deltas[..., :2] * point_sets.compute_rms_radii(corners)[..., 0]
        width_scales, height_scales = deltas[..., 2:4].clamp(-4, 4).exp().unbind(-1)
        widths, heights = widths * width_scales, heights * height_scales
        return point_sets.build_rectangles(centers, widths, heights, angles + deltas[..., 4])

    @staticmethod
    def corners_to_points(corners: Tensor) -> Tensor:
        return corners

    @staticmethod
    def encode_predictions(corners: Tensor, image_size: int) -> Tensor:
        """`[..., 5]`: center, width and height divided by `image_size`, and the angle divided by π."""
        centers, widths, heights, angles = point_sets.compute_rectangle_parameters(corners)
        lengths = torch.cat([centers, widths[..., None], heights[..., None]], dim=-1)
        return torch.cat([lengths / image_size, angles[..., None] / math.pi], dim=-1)

    @classmethod
    def encode_targets(cls, corners: Tensor, image_size: int) -> Tensor:
        """Encode the minimum-area rectangle in the long-edge convention: width >= height, angle in ±90°."""
        x, y, width, height, angle = cls.encode_predictions(min_area_rect(corners), image_size).unbind(-1)
        angle = (angle + torch.where(width < height, 1.0, 0.5)) % 1 - 0.5
        return torch.stack([x, y, width.maximum(height), width.minimum(height), angle], dim=-1)
