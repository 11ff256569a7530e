"""Greedy non-maximum suppression (NMS) of quadrilaterals."""

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray, convert_to_corner_array
from d2q.geometry.overlap import BoxIndex, IndexArray, compute_next_batch_size

_PAIRS_PER_ITERATION = 4000
_BOXES_PER_TREE = 16_384  # approximate, as groups are not split; larger trees exceed the CPU cache


def apply_polygon_nms(
    corners: ArrayLike, scores: ArrayLike, iou: float, groups: ArrayLike | None = None
) -> IndexArray:
    """Return the indices of the boxes that NMS keeps, in order of decreasing score.

    Args:
        corners: Boxes `[N, 4, 2]`.
        scores: `[N]`. Ties are resolved in favor of the lower index.
        iou: A box is suppressed if its IoU with a higher-scoring kept box exceeds this threshold.
        groups: Optional integers `[N]`, such as class labels. NMS is applied within each group.
    """
    corners, scores = convert_to_corner_array(corners), np.asarray(scores, dtype=np.float64).reshape(-1)
    groups = np.zeros(len(scores), np.int64) if groups is None else np.asarray(groups, dtype=np.int64)
    if not len(corners) == len(scores) == len(groups):
        lengths = len(corners), len(scores), len(groups)
        raise UserError(f"corners, scores and groups must have equal lengths, not {lengths}")
    keep = np.flatnonzero(compute_nms_mask(corners, scores, iou, groups))
    return keep[np.argsort(-scores[keep], kind="stable")]


def compute_nms_mask(
    corners: FloatArray, scores: FloatArray, iou: float, groups: IndexArray
) -> NDArray[np.bool_]:
    """As `apply_polygon_nms`, but return a keep mask `[N]`."""
    if not 0 <= iou <= 1:
        raise UserError(f"the IoU threshold must be from 0 to 1, not {iou}")
    if not np.isfinite(corners).all() or np.isnan(scores).any():
        raise UserError("corners must be finite, and scores must not be NaN")

    order = np.argsort(groups, kind="stable")
    group_starts = np.searchsorted(groups[order], groups[order[_BOXES_PER_TREE::_BOXES_PER_TREE]])
    keep = np.zeros(len(scores), bool)
    for indices in np.split(order, np.unique(group_starts)):
        indices = indices[np.lexsort((-scores[indices], groups[indices]))]
        keep[indices] = _suppress_sorted_boxes(BoxIndex(corners[indices], groups[indices]), iou)
    return keep


def _suppress_sorted_boxes(boxes: BoxIndex, iou: float) -> NDArray[np.bool_]:
    """Return the keep mask of boxes that are sorted by group, then by decreasing score.

    Each iteration runs NMS within the next batch, then compares only its kept boxes with the later ones. A
    cluster of duplicates therefore takes linear rather than quadratic time.
    """
    keep = np.ones(len(boxes.areas), bool)
    start, batch_size = 0, 128
    while start < len(keep):
        end = start + batch_size
        batch = start + np.flatnonzero(keep[start:end])
        diagonals = boxes.build_diagonals(batch)
        higher, lower = batch[shapely.STRtree(diagonals).query(diagonals)]
        is_candidate = (higher < lower) & (boxes.groups[higher] == boxes.groups[lower])
        higher, lower = higher[is_candidate], lower[is_candidate]
        is_duplicate = boxes.compute_ious(boxes, higher, lower, iou) > iou
        suppressed: set[int] = set()
        for higher_index, lower_index in zip(
            higher[is_duplicate].tolist(), lower[is_duplicate].tolist(), strict=True
        ):
            if higher_index not in suppressed:  # pairs are sorted by `higher_index`
                suppressed.add(lower_index)
        keep[list(suppressed)] = False
        start, batch_size = end, compute_next_batch_size(batch_size, len(higher), _PAIRS_PER_ITERATION)

        if end < len(keep):
            kept_indices = batch[keep[batch] & (boxes.groups[batch] == boxes.groups[end])]
            for higher, lower in boxes.query_candidate_pairs(boxes, kept_indices):
                is_pending = (lower >= end) & keep[lower]
                higher, lower = higher[is_pending], lower[is_pending]
                keep[lower[boxes.compute_ious(boxes, higher, lower, iou) > iou]] = False
    return keep
