"""Oriented box geometry, IoU, NMS and coordinate reference systems, in float64 NumPy and Shapely."""

from d2q.geometry.nms import apply_polygon_nms
from d2q.geometry.overlap import compute_intersection_areas, compute_polygon_iou

__all__ = ["apply_polygon_nms", "compute_intersection_areas", "compute_polygon_iou"]
