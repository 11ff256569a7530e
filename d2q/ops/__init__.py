"""Tensor operators. The C++ and CUDA ones are compiled on first use."""

from d2q.ops.assignment import assign
from d2q.ops.attention import deformable_attention
from d2q.ops.hull import convex_giou, convex_iou
from d2q.ops.rectangle import min_area_rect

__all__ = ["assign", "convex_giou", "convex_iou", "deformable_attention", "min_area_rect"]
