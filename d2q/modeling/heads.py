"""The classification head, and the base class of both decoders' box heads."""

import math

import torch
from torch import Tensor, nn

from d2q.modeling import point_sets
from d2q.ops import min_area_rect

PRIOR_PROBABILITY = 0.01


def build_class_head(embed_dim: int, num_classes: int) -> nn.Linear:
    head = nn.Linear(embed_dim, num_classes)
    nn.init.constant_(head.bias, math.log(PRIOR_PROBABILITY / (1 - PRIOR_PROBABILITY)))
    return head


class BoxHead(nn.Module):
    """Represents boxes as point sets: by default K = 9 points whose convex hull is the object.

    `points` are `[..., K, 2]` and `corners` are `[..., 4, 2]`, in pixels.
    """

    point_count = 9

    @staticmethod
    def corners_to_points(corners: Tensor) -> Tensor:
        """A 3 x 3 grid over each box, since a collapsed point set has no GIoU gradient."""
        return point_sets.build_point_grid(corners)

    @staticmethod
    def points_to_corners(points: Tensor) -> Tensor:
        return min_area_rect(points)

    @staticmethod
    def encode_predictions(points: Tensor, image_size: int) -> Tensor:
        """The L1 loss's input `[..., 2]`, Λ of Eq. 3: the center, normalized by `image_size`."""
        return points.mean(-2) / image_size

    @classmethod
    def encode_targets(cls, corners: Tensor, image_size: int) -> Tensor:
        return cls.encode_predictions(corners, image_size)

    @classmethod
    def compute_point_loss(cls, points: Tensor, corners: Tensor) -> Tensor:
        """`[...]`: the mean L1 distance to the target's point set, minimized over its four corner orders.

        It is normalized by the target's size, so that small and large objects have equal weight.
        """
        target_points = torch.stack([cls.corners_to_points(corners.roll(k, -2)) for k in range(4)])
        distances = (points - target_points).abs().mean((-2, -1)).amin(0)
        return distances / point_sets.compute_areas(corners).clamp(min=16).sqrt()
