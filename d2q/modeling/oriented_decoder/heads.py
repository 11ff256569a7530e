"""The oriented decoder's box head."""

import torch
from torch import Tensor

from d2q.modeling.heads import BoxHead
from d2q.modeling.layers import build_zero_init_mlp
from d2q.modeling.oriented_decoder.boxes import OrientedBoxes, build_unit_grid

MIN_LOSS_HALF_SIDE = 3.0  # px: losses are normalized by half-sides, but labels are not more precise than this


class GridHead(BoxHead):
    """Predicts box-local offsets for an ordered 3 x 3 grid of points, to which a box is then fitted."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.moves = build_zero_init_mlp(embed_dim, embed_dim, 2 * self.point_count)

    def forward(self, features: Tensor, boxes: OrientedBoxes, clamped_boxes: OrientedBoxes) -> Tensor:
        """The grids `[B, N, 9, 2]` px of `boxes` `[B, N]`, plus offsets in half-sides of `clamped_boxes`."""
        du, dv = (self.moves(features).float() / 2).chunk(2, dim=-1)
        (u, v), boxes, clamped_boxes = (
            build_unit_grid(features.device),
            boxes.add_point_dim(),
            clamped_boxes.add_point_dim(),
        )
        u = u + du * (clamped_boxes.half_width / boxes.half_width)
        v = v + dv * (clamped_boxes.half_height / boxes.half_height)
        return boxes.to_image_frame(u, v)

    @staticmethod
    def points_to_corners(points: Tensor) -> Tensor:
        return OrientedBoxes.from_points(points).compute_corners()

    @classmethod
    def compute_point_loss(cls, points: Tensor, corners: Tensor) -> Tensor:
        """L1 in the target's box-local frame, so that both axes of an elongated object have equal weight."""
        boxes = OrientedBoxes.from_points(corners).add_point_dim()
        clamped_boxes, (u, v) = boxes.clamp_half_sides(MIN_LOSS_HALF_SIDE), build_unit_grid(points.device)
        predicted_u, predicted_v = clamped_boxes.to_local_frame(*points.unbind(-1))
        shape = 4, *[1] * (predicted_u.dim() - 1), -1  # one target grid per 90° rotation
        u, v = torch.stack([u, -v, -u, v]).view(shape), torch.stack([v, u, -v, -u]).view(shape)
        u_errors = (predicted_u - u * (boxes.half_width / clamped_boxes.half_width)).abs()
        v_errors = (predicted_v - v * (boxes.half_height / clamped_boxes.half_height)).abs()
        return (u_errors + v_errors).mean(-1).amin(0) / 2
