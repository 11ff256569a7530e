"""Intersection and IoU of simple quadrilaterals, convex or not, and a spatial index of boxes."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.geometry.boxes import FloatArray, compute_axis_aligned_bounds, compute_signed_areas

IndexArray = NDArray[np.int64]

_GROUP_OFFSET = 2.0**22  # px; x offset per group, which separates the groups within one tree
_PAIR_CHUNK_SIZE = 100_000
_INTERSECTION_CHUNK_SIZE = 512  # pairs; keeps the intermediate arrays in the CPU cache
_RELATIVE_AREA_TOLERANCE = 1e-9
_EPSILON = 1e-100


def compute_polygon_iou(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the element-wise IoU `[N]` of quadrilaterals `[N, 4, 2]`; 0 where either has zero area."""
    intersection = compute_intersection_areas(first, second)
    union = np.abs(compute_signed_areas(first)) + np.abs(compute_signed_areas(second)) - intersection
    return intersection / np.maximum(union, _EPSILON)


def compute_intersection_areas(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the element-wise intersection areas `[N]`, in px², of quadrilaterals `[N, 4, 2]`."""
    intersection = np.empty(len(first))
    for start in range(0, len(first), _INTERSECTION_CHUNK_SIZE):
        chunk = slice(start, start + _INTERSECTION_CHUNK_SIZE)
        intersection[chunk] = np.abs(_compute_signed_intersections(first[chunk], second[chunk]))
    smaller_area = np.minimum(np.abs(compute_signed_areas(first)), np.abs(compute_signed_areas(second)))
    intersection[intersection < _RELATIVE_AREA_TOLERANCE * smaller_area] = 0  # rounding error
    return np.minimum(intersection, smaller_area)


def _compute_signed_intersections(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute signed intersection areas `[N]` by trapezoid decomposition.

    A polygon is a signed sum of the trapezoids under its edges, and two trapezoids intersect under the
    minimum of their edges f and g. Since min(f, g) = (f + g - |f - g|) / 2, and f + g cancels over closed
    rings, the intersection is half a signed sum of the areas between all pairs of edges. The result is
    continuous in the corners, so shared edges and repeated corners need no special case.
    """
    origin = first[:, :1]
    left, right, y, slope, direction = (array[:, None] for array in _compute_edge_parameters(first - origin))
    other_left, other_right, other_y, other_slope, other_direction = _compute_edge_parameters(second - origin)

    start = np.maximum(left, other_left)  # [4, 4, N]
    width = np.maximum(np.minimum(right, other_right) - start, 0)
    start_gap = y + slope * (start - left) - other_y - other_slope * (start - other_left)
    end_gap = start_gap + (slope - other_slope) * width
    gaps = np.abs(start_gap) + np.abs(end_gap)
    # Edges that cross enclose two triangles rather than a trapezoid.
    crossing = np.minimum(start_gap * end_gap, 0) / (gaps + _EPSILON)
    enclosed_area = width * (gaps / 2 + crossing)
    return (enclosed_area * (direction * other_direction)).sum(axis=(0, 1)) / 2


def _compute_edge_parameters(
    corners: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return each edge's left x, right x, y at the left x, slope and sign of delta x, all `[4, N]`."""
    x, y = np.ascontiguousarray(corners.T)
    next_x, next_y = x[[1, 2, 3, 0]], y[[1, 2, 3, 0]]
    delta_x = next_x - x
    slope = (next_y - y) / np.where(np.abs(delta_x) < _EPSILON, np.inf, delta_x)
    left_y = np.where(delta_x > 0, y, next_y)
    return np.minimum(x, next_x), np.maximum(x, next_x), left_y, slope, np.sign(delta_x)


class BoxIndex:
    """A spatial index of boxes `[N, 4, 2]`. Boxes in different `groups` `[N]` are never paired."""

    def __init__(self, corners: FloatArray, groups: IndexArray) -> None:
        self.corners, self.groups = corners, groups
        self.areas = np.abs(compute_signed_areas(corners))
        self.bounds = np.ascontiguousarray(compute_axis_aligned_bounds(corners).T)  # [4, N]

    def build_diagonals(self, indices: IndexArray | slice) -> NDArray[np.object_]:
        """Build the diagonals of the boxes' bounds, the cheapest geometries with those bounds."""
        endpoints = self.bounds[:, indices].T.copy().reshape(-1, 2, 2)
        endpoints[..., 0] += self.groups[indices, None] * _GROUP_OFFSET
        return np.asarray(shapely.linestrings(endpoints))

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.build_diagonals(slice(None)))

    def query_candidate_pairs(
        self, other: "BoxIndex", indices: IndexArray
    ) -> Iterator[tuple[IndexArray, IndexArray]]:
        """Yield index pairs (among `indices`, into `other`) of boxes whose axis-aligned bounds intersect.

        The pairs come in batches of bounded size. All pairs of one query box are in the same batch.
        """
        start, batch_size = 0, 256
        while start < len(indices):
            batch = indices[start : start + batch_size]
            query_indices, other_indices = other._tree.query(self.build_diagonals(batch))
            start += batch_size
            batch_size = compute_next_batch_size(batch_size, len(query_indices), _PAIR_CHUNK_SIZE)
            query_indices = batch[query_indices]
            same_group = self.groups[query_indices] == other.groups[other_indices]
            yield query_indices[same_group], other_indices[same_group]

    def compute_intersection_areas(
        self, other: "BoxIndex", query_indices: IndexArray, other_indices: IndexArray, min_area: FloatArray
    ) -> FloatArray:
        """Return each pair's intersection area in px², or 0 if its upper bound is below `min_area`."""
        first, second = self.bounds.take(query_indices, axis=1), other.bounds.take(other_indices, axis=1)
        width, height = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0)
        smaller_area = np.minimum(self.areas[query_indices], other.areas[other_indices])
        max_area = np.minimum(width * height, smaller_area)
        candidates = np.flatnonzero((max_area >= min_area) & (max_area > 0))
        intersection = np.zeros(len(query_indices))
        intersection[candidates] = compute_intersection_areas(
            self.corners[query_indices[candidates]], other.corners[other_indices[candidates]]
        )
        return intersection

    def compute_ious(
        self, other: "BoxIndex", query_indices: IndexArray, other_indices: IndexArray, min_iou: float
    ) -> FloatArray:
        """Return each pair's IoU, or 0 if its upper bound is below `min_iou`."""
        area_sum = self.areas[query_indices] + other.areas[other_indices]
        min_area = area_sum * (min_iou / (1 + min_iou))
        intersection = self.compute_intersection_areas(other, query_indices, other_indices, min_area)
        return np.divide(intersection, area_sum - intersection, out=intersection, where=intersection > 0)


def compute_next_batch_size(batch_size: int, pair_count: int, target_pair_count: int) -> int:
    """Return the batch size that should give `target_pair_count`, given the last batch's `pair_count`."""
    return max(16, min(2 * batch_size, 2048, batch_size * target_pair_count // max(pair_count, 1)))


def compute_grouped_argmax(keys: IndexArray, values: FloatArray, tie_breakers: IndexArray) -> IndexArray:
    """Return the index of the maximum of `values` per distinct key. The lowest tie breaker wins ties."""
    order = np.lexsort((tie_breakers, -values, keys))
    return order[np.diff(keys[order], prepend=-1) != 0]
