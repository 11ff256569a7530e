"""Oriented boxes and their box-local frames, in which a box spans -1 to 1 on both axes (u, v).

This module avoids matrix products, which autocast would compute in half precision.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MIN_HALF_SIDE = 0.5  # px


def build_unit_grid(device: torch.device) -> tuple[Tensor, Tensor]:
    """Box-local u `[9]` and v `[9]` of `point_sets.build_point_grid`, computed without a host copy."""
    angles = torch.arange(4, device=device) * (torch.pi / 2)
    angles = torch.cat([angles - 3 * torch.pi / 4, angles - torch.pi / 2])
    u, v = (torch.cat([values.round(), values.new_zeros(1)]) for values in (angles.cos(), angles.sin()))
    return u, v


def double_angle(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and sine of twice the angle."""
    return cos * cos - sin * sin, 2 * cos * sin


class OrientedBoxes(NamedTuple):
    """The center, the u axis's direction and the half-sides. All fields have one shape; lengths are in px."""

    x: Tensor
    y: Tensor
    cos: Tensor
    sin: Tensor
    half_width: Tensor
    half_height: Tensor

    @classmethod
    def from_points(cls, points: Tensor) -> "OrientedBoxes":
        """Least-squares fit to grids `[..., 9, 2]` or corners `[..., 4, 2]` in `build_unit_grid`'s order."""
        x, y = points.unbind(-1)
        center_x, center_y = x.mean(-1), y.mean(-1)
        x, y = x - center_x[..., None], y - center_y[..., None]
        u, v = (local[: x.shape[-1]] for local in build_unit_grid(points.device))
        ux, uy, vx, vy = ((xy * uv).sum(-1) / uv.square().sum() for uv in (u, v) for xy in (x, y))
        # The fitted axes may not be orthogonal. The longer one has more weight in the direction.
        u_length, v_length = (ux * ux + uy * uy).sqrt(), (vx * vx + vy * vy).sqrt()
        cos, sin = u_length * ux + v_length * vy + 1e-6, u_length * uy - v_length * vx
        length = (cos * cos + sin * sin).sqrt()
        cos, sin = cos / length, sin / length
        sides = ux * cos + uy * sin, vy * cos - vx * sin
        return cls(center_x, center_y, cos, sin, *(side.abs().clamp(min=MIN_HALF_SIDE) for side in sides))

    def gather_boxes(self, indices: Tensor) -> "OrientedBoxes":
        """Select `indices` `[B, N]` from boxes `[B, M]`."""
        return OrientedBoxes(*(field.gather(1, indices) for field in self))

    def clamp_half_sides(self, minimum: float) -> "OrientedBoxes":
        half_width, half_height = self.half_width.clamp(min=minimum), self.half_height.clamp(min=minimum)
        return self._replace(half_width=half_width, half_height=half_height)

    def add_point_dim(self) -> "OrientedBoxes":
        """Boxes `[..., 1]`, which broadcast against several points per box."""
        return OrientedBoxes(*(field[..., None] for field in self))

    def to_local_frame(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Convert image coordinates in px to box-local (u, v)."""
        x, y = x - self.x, y - self.y
        u = x * (self.cos / self.half_width) + y * (self.sin / self.half_width)
        return u, y * (self.cos / self.half_height) - x * (self.sin / self.half_height)

    def to_image_frame(self, u: Tensor, v: Tensor) -> Tensor:
        """The inverse of `to_local_frame`, as points `[..., 2]`."""
        u, v = u * self.half_width, v * self.half_height
        return torch.stack([self.x + self.cos * u - self.sin * v, self.y + self.sin * u + self.cos * v], -1)

    def compute_corners(self) -> Tensor:
        """`[..., 4, 2]` px, clockwise in image coordinates."""
        u, v = build_unit_grid(self.x.device)
        return self.add_point_dim().to_image_frame(u[:4], v[:4])

    def compute_affine_matrices(self) -> Tensor:
        """`to_image_frame` as matrices `[..., 2, 3]`."""
        x, y, cos, sin, half_width, half_height = self
        elements = [cos * half_width, -sin * half_height, x, sin * half_width, cos * half_height, y]
        return torch.stack(elements, -1).unflatten(-1, (2, 3))
