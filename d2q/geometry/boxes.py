"""Oriented boxes as corner arrays: format conversion, normalization and conversion to Shapely polygons.

A box is four corners, `[N, 4, 2]`, in px with y down. Only this module converts to and from angles.
"""

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]

_UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def convert_to_corner_array(corners: ArrayLike) -> FloatArray:
    """Convert any array-like with 8 coordinates per box to float64 `[N, 4, 2]`."""
    return np.asarray(corners, dtype=np.float64).reshape(-1, 4, 2)


def compute_signed_areas(corners: FloatArray) -> FloatArray:
    """Return areas `[...]` in px² of quadrilaterals `[..., 4, 2]`, positive if clockwise on screen."""
    diagonal = corners[..., 2, :] - corners[..., 0, :]
    other_diagonal = corners[..., 3, :] - corners[..., 1, :]
    return (diagonal[..., 0] * other_diagonal[..., 1] - diagonal[..., 1] * other_diagonal[..., 0]) / 2


def orient_clockwise(corners: FloatArray) -> FloatArray:
    """Reorder the corners of boxes `[N, 4, 2]` clockwise on screen, keeping the first edge first."""
    return np.where(compute_signed_areas(corners)[:, None, None] < 0, corners[:, [1, 0, 3, 2]], corners)


def compute_axis_aligned_bounds(corners: FloatArray) -> FloatArray:
    """Return `[N, 4]` (x min, y min, x max, y max) for boxes `[N, 4, 2]`."""
    a, b, c, d = corners.transpose(1, 0, 2)  # several times faster than reducing over a short axis
    low, high = np.minimum(np.minimum(a, b), np.minimum(c, d)), np.maximum(np.maximum(a, b), np.maximum(c, d))
    return np.concatenate([low, high], axis=1)


def compute_axis_aligned_extents(corners: FloatArray) -> FloatArray:
    """Return the longer side `[N]` of the axis-aligned bounds of boxes `[N, 4, 2]`."""
    left, top, right, bottom = compute_axis_aligned_bounds(corners).T
    return np.maximum(right - left, bottom - top)


def are_axis_aligned(corners: FloatArray) -> NDArray[np.bool_]:
    """Return `[N]`, true for the boxes `[N, 4, 2]` whose first two edges are parallel to an axis."""
    first, second = corners[:, 1] == corners[:, 0], corners[:, 2] == corners[:, 1]
    return (first[:, 0] | first[:, 1]) & (second[:, 0] | second[:, 1])


def convert_boxes_to_corners(boxes: ArrayLike) -> FloatArray:
    """Convert `[N, 5]` (center x, center y, width, height, radians clockwise on screen) to `[N, 4, 2]`."""
    x, y, width, height, angle = np.asarray(boxes, dtype=np.float64).reshape(-1, 5).T[..., None]
    local_x, local_y = _UNIT_SQUARE[:, 0] * width, _UNIT_SQUARE[:, 1] * height
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([x + local_x * cos - local_y * sin, y + local_x * sin + local_y * cos], axis=-1)


def convert_corners_to_boxes(rectangles: FloatArray, has_heading: ArrayLike = False) -> FloatArray:
    """The inverse of `convert_boxes_to_corners`. The width is the long side; the angle is in [-π/2, π/2).

    Where `has_heading` `[N]` is true, the width is the first edge, and the angle is the heading, in [-π, π].
    """
    first_edge, second_edge = rectangles[:, 1] - rectangles[:, 0], rectangles[:, 2] - rectangles[:, 1]
    first_length, second_length = np.hypot(*first_edge.T), np.hypot(*second_edge.T)
    is_first_width = (first_length >= second_length) | np.asarray(has_heading, bool)
    width_edge = np.where(is_first_width[:, None], first_edge, second_edge)
    angle = np.arctan2(width_edge[:, 1], width_edge[:, 0])
    angle = np.where(has_heading, angle, (angle + np.pi / 2) % np.pi - np.pi / 2)
    width, height = np.where(is_first_width, (first_length, second_length), (second_length, first_length))
    return np.column_stack([rectangles.mean(axis=1), width, height, angle])


def convert_detectron2_to_corners(boxes: ArrayLike) -> FloatArray:
    """Convert `XYWHA_ABS` boxes `[N, 5]`, in degrees counterclockwise, to corners `[N, 4, 2]`."""
    return convert_boxes_to_corners(np.reshape(boxes, (-1, 5)) * np.array([1, 1, 1, 1, -np.pi / 180]))


def convert_corners_to_detectron2(rectangles: FloatArray, has_heading: ArrayLike = False) -> FloatArray:
    """Convert rectangles `[N, 4, 2]` to `XYWHA_ABS` boxes `[N, 5]`, in degrees counterclockwise."""
    return convert_corners_to_boxes(rectangles, has_heading) * np.array([1, 1, 1, 1, -180 / np.pi])


def align_corner_order(references: FloatArray, boxes: FloatArray) -> FloatArray:
    """Cyclically shift the corners of `boxes` to minimize the distance to `references`, both `[N, 4, 2]`."""
    candidates = np.stack([np.roll(boxes, shift, axis=1) for shift in range(4)])
    distances = np.square(candidates - references).sum(axis=(2, 3))
    return candidates[distances.argmin(axis=0), np.arange(len(boxes))]


def rectify_boxes(parallelograms: FloatArray) -> FloatArray:
    """Convert parallelograms `[N, 4, 2]` to rectangles.

    They have the same centers, side lengths and long axes and, if clockwise, the same first edges.
    """
    rectangles = convert_boxes_to_corners(convert_corners_to_boxes(parallelograms))
    return align_corner_order(parallelograms, rectangles)


def normalize_quadrilaterals(corners: FloatArray) -> FloatArray:
    """Reorder corners `[N, 4, 2]` into simple, clockwise polygons. A simple one keeps its first edge."""
    edges = np.roll(corners, -1, axis=1) - corners
    previous_edges = np.roll(edges, 1, axis=1)
    cross_signs = np.sign(previous_edges[..., 0] * edges[..., 1] - previous_edges[..., 1] * edges[..., 0])
    corners = corners.copy()
    # If edges cross, the cross product is positive at two adjacent corners and negative at the others.
    for sign_pattern, order in (((1, -1, -1, 1), [0, 2, 1, 3]), ((1, 1, -1, -1), [0, 1, 3, 2])):
        mask = np.abs(cross_signs @ sign_pattern) == 4
        corners[mask] = corners[mask][:, order]
    return orient_clockwise(corners)


def compute_min_area_rectangles(points: FloatArray, counts: ArrayLike) -> FloatArray:
    """Return the minimum-area rectangles `[N, 4, 2]` of N polygons; collinear points give zero area.

    Args:
        points: The concatenated vertices `[P, 2]` of all polygons.
        counts: The vertex count `[N]` of each polygon.
    """
    counts = np.asarray(counts)
    starts, polygon_indices = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
    origins = points[starts]  # GEOS loses precision far from the origin
    # LineStrings are faster to build than MultiPoints, but need two points, so the first is repeated.
    point_indices = np.insert(np.arange(len(points)), starts, starts)
    local_points = points - origins[polygon_indices]
    lines = shapely.linestrings(local_points[point_indices], indices=polygon_indices[point_indices])
    envelopes = shapely.oriented_envelope(lines)
    vertex_counts = shapely.get_num_coordinates(envelopes)[:, None]  # 5, or fewer for a line or a point
    offsets = np.cumsum(vertex_counts)[:, None] - vertex_counts
    corner_indices = offsets + np.minimum(np.arange(4), vertex_counts - 1)
    return shapely.get_coordinates(envelopes)[corner_indices] + origins[:, None]


def compute_enclosing_boxes(points: FloatArray, counts: ArrayLike) -> FloatArray:
    """As `compute_min_area_rectangles`, but polygons with four vertices are returned unchanged."""
    counts = np.asarray(counts)
    is_quadrilateral = counts == 4
    point_mask = np.repeat(is_quadrilateral, counts)
    boxes = np.empty((len(counts), 4, 2))
    boxes[is_quadrilateral] = points[point_mask].reshape(-1, 4, 2)
    if not is_quadrilateral.all():
        boxes[~is_quadrilateral] = compute_min_area_rectangles(points[~point_mask], counts[~is_quadrilateral])
    return boxes


def compute_enclosing_box(points: ArrayLike) -> FloatArray:
    """As `compute_enclosing_boxes`, for one open or closed polygon `[K, 2]`. Returns `[4, 2]`."""
    polygon = np.asarray(points, np.float64).reshape(-1, 2)
    count = 4 if len(polygon) == 5 and (polygon[0] == polygon[4]).all() else len(polygon)
    return compute_enclosing_boxes(polygon[:count], [count])[0]


def repair_geometry(geometry: shapely.Geometry) -> shapely.Geometry:
    """Make a geometry, or an array of geometries, valid, dropping the parts with zero area."""
    return shapely.make_valid(geometry, method="structure", keep_collapsed=False)


def merge_polygon_parts(collection: shapely.Geometry) -> shapely.Geometry:
    """Return the union, possibly empty, of a geometry collection's polygons, without points and lines."""
    parts = shapely.get_parts(shapely.get_parts(collection))
    return shapely.union_all(repair_geometry(parts[shapely.get_dimensions(parts) == 2]))


def build_valid_polygon(points: ArrayLike) -> shapely.Geometry:
    return repair_geometry(shapely.Polygon(np.reshape(points, (-1, 2))))


def convert_corners_to_polygons(corners: ArrayLike) -> NDArray[np.object_]:
    """Convert boxes `[N, 4, 2]` to valid geometries `[N]`. A zero-area box becomes a line or a point."""
    return np.asarray(shapely.make_valid(shapely.polygons(corners), method="structure"))


def convert_bounds_to_corners(bounds: FloatArray) -> FloatArray:
    """Convert axis-aligned `bounds` `[N, 4]` (x min, y min, x max, y max) to corners `[N, 4, 2]`."""
    return bounds[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
