"""Merging per-tile detections: truncated-box suppression, NMS, multi-scale fusion and score thresholds."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from d2q.data.raster.resampling import SquareGrid
from d2q.data.structures import Detections
from d2q.evaluation.thresholds import CLASS_AGNOSTIC_IOU_THRESHOLD, MIN_SCORE_THRESHOLD
from d2q.geometry import apply_polygon_nms, compute_intersection_areas
from d2q.geometry.boxes import FloatArray, compute_axis_aligned_bounds
from d2q.geometry.fusion import average_boxes
from d2q.geometry.overlap import BoxIndex, IndexArray, compute_grouped_argmax
from d2q.inference.object_sizes import filter_by_size
from d2q.serialization.metadata import ModelMetadata

logger = logging.getLogger(__name__)

NMS_IOU_THRESHOLD = 0.3  # as in the DOTA devkit
FUSION_IOU_THRESHOLD = 0.5
MIN_SCORE_RATIO = 0.3  # to replace or be fused with a box, another needs this fraction of its score
MIN_COVERAGE_FRACTION = 0.5  # of a truncated box's area, which its replacement must cover
PRE_MERGE_SCORE_RATIO = 0.25  # of the score threshold; a lower score cannot raise another to the threshold
BLOCK_SIZE_IN_TILES = 16  # merging by blocks bounds the memory for large images
_EDGE_MARGIN = 4.0  # tile px; a box this close to a tile edge may be truncated
_EDGE_MARGIN_FRACTION = 0.05  # of the box's extent, since localization error grows with box size
_FULL_WEIGHT_BOX_SIZE = 32  # tile px; smaller boxes are localized less accurately
_SECOND_SCALE_WEIGHT = 0.5  # below 1, since the scores at two scales are correlated

type PairFilter = Callable[[IndexArray, IndexArray], NDArray[np.bool_]]


class TileDetections(NamedTuple):
    """The detections of an image's tiles, before merging."""

    windows: FloatArray  # [T, 4]: x, y and size in image px, and scale
    detections_per_tile: Sequence[Detections]  # in tile px
    exceeds_query_limit: bool  # whether a tile still ran out of queries at the maximum subdivision depth

    def merge_detections(
        self,
        image_name: object,
        size: tuple[int, int],
        card: ModelMetadata,
        min_score: float,
        grid: SquareGrid | None = None,
        gsd: float | None = None,
    ) -> Detections:
        """Return the boxes after per-class NMS, in the pixels of an image of `size` (width, height).

        `grid` is the resampled pixel grid that `windows` refer to, if it is not the image's. With `gsd`,
        in m/px, boxes outside the model's `size_ranges` are dropped.
        """
        grid = grid or SquareGrid(size)
        if self.exceeds_query_limit:
            logger.warning("%s has more objects than the model has queries, so some are missing", image_name)
        if not self.detections_per_tile:
            logger.warning("%s holds no data: all of its pixels are nodata or transparent", image_name)
            empty = Detections(np.zeros((0, 4, 2)), np.zeros(0), np.zeros(0, np.int64), card.class_names)
            return replace(empty, heading_classes=card.heading_classes)
        merged = merge_tile_detections(
            self.detections_per_tile, self.windows, card.tiling.size, grid.size, min_score
        )
        points = (
            None
            if merged.points is None
            else grid.inverse_transform_points(merged.points + card.label_offset)
        )
        corners = grid.restore_boxes(merged.corners + card.label_offset)
        merged = replace(merged, corners=corners, points=points, heading_classes=card.heading_classes)
        return filter_by_size(merged, card, gsd, grid)


class CandidateBoxes(NamedTuple):
    """Per-tile boxes in image pixels."""

    corners: FloatArray  # [N, 4, 2]
    scores: FloatArray  # [N]
    labels: IndexArray  # [N]
    points: FloatArray  # [N, K, 2], where K may be 0
    is_truncated: NDArray[np.bool_]  # [N]: whether the box touches a tile edge inside the image
    windows: FloatArray  # [N, 4]: x, y, size and scale of the box's tile

    @classmethod
    def from_tile(
        cls, detections: Detections, window: FloatArray, tile_size: int, image_size: tuple[int, int]
    ) -> "CandidateBoxes":
        """Transform a tile's boxes to image pixels. Non-finite boxes and boxes in the padding are dropped."""
        start, end, pixel_size = window[:2], window[:2] + window[2], window[2] / tile_size
        corners = detections.corners * pixel_size + start
        points = (
            np.zeros((len(detections), 0, 2))
            if detections.points is None
            else detections.points * pixel_size + start
        )
        min_xy, max_xy = _compute_min_max_corners(corners)
        with np.errstate(invalid="ignore"):
            is_valid = ((min_xy < image_size) & (max_xy > 0) & np.isfinite(max_xy - min_xy)).all(axis=1)
            edges = np.where(start > 0, start, -np.inf), np.where(end < image_size, end, np.inf)
            is_truncated = compute_truncation_mask(corners, *edges, pixel_size)
        scores, windows = detections.scores.astype(np.float64), np.tile(window, (len(detections), 1))
        boxes = cls(corners, scores, detections.labels, points, is_truncated, windows)
        return boxes.select_rows(is_valid & np.isfinite(scores))

    @classmethod
    def concatenate_boxes(cls, parts: list["CandidateBoxes"]) -> "CandidateBoxes":
        return cls(*map(np.concatenate, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]

    def select_rows(self, rows: NDArray[np.integer | np.bool_]) -> "CandidateBoxes":
        return CandidateBoxes._make(column[rows] for column in self)

    def select_near_bounds(self, start: FloatArray, end: FloatArray, margin: float) -> "CandidateBoxes":
        """Select the boxes within their extent plus `margin` px of the rectangle from `start` to `end`."""
        min_xy, max_xy = _compute_min_max_corners(self.corners)
        padding = (max_xy - min_xy).max(axis=1, keepdims=True) + margin
        return self.select_rows(((min_xy - padding < end) & (max_xy + padding > start)).all(axis=1))

    def suppress_truncated_boxes(self) -> "CandidateBoxes":
        """Replace truncated boxes by covering boxes from other tiles, which take the higher score."""
        if not self.is_truncated.any():
            return self
        replacements, scores = self._compute_replacement_indices(), self.scores.copy()
        np.maximum.at(scores, replacements, self.scores)
        return self._replace(scores=scores).select_rows(replacements == np.arange(len(replacements)))

    def _compute_replacement_indices(self) -> IndexArray:
        """`[N]`: the index of the box that replaces each box, which is its own index if none does."""
        boxes, scores, windows = BoxIndex(self.corners, self.labels), self.scores, self.windows

        def is_eligible(truncated: IndexArray, covering: IndexArray) -> NDArray[np.bool_]:
            is_other_tile = (windows[truncated] != windows[covering]).any(axis=1)
            return is_other_tile & (scores[covering] >= MIN_SCORE_RATIO * scores[truncated])

        def compute_visible_areas(box_indices: IndexArray, window_indices: IndexArray) -> FloatArray:
            window = windows[window_indices, None]
            polygons = window[..., :2] + window[..., 2:3] * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
            return compute_intersection_areas(boxes.corners[box_indices], polygons)

        replacements = np.arange(len(scores))
        for truncated, covering in _find_covering_pairs(boxes, self.is_truncated, is_eligible):
            # A covering box that is truncated too must be more visible in its tile than in the other box's.
            keep = ~self.is_truncated[covering]
            smaller, larger = truncated[~keep], covering[~keep]
            keep[~keep] = compute_visible_areas(larger, larger) > compute_visible_areas(larger, smaller)
            truncated, covering = truncated[keep], covering[keep]
            best = compute_grouped_argmax(truncated, scores[covering], covering)
            replacements[truncated[best]] = covering[best]
        # There are no cycles, because a replacement is either larger or not truncated.
        while (replacements[replacements] != replacements).any():
            replacements = replacements[replacements]
        return replacements


def merge_tile_detections(
    detections_per_tile: Sequence[Detections],
    windows: ArrayLike,
    tile_size: int,
    image_size: tuple[int, int],
    min_score: float = 0.0,
) -> Detections:
    """Return the detections with at least `min_score`, in image pixels and by descending score.

    `detections_per_tile` are T >= 1 results in tile px. `windows` `[T, 3]` are their x, y and size in an
    image of `image_size` (width, height). An optional fourth column overrides the scale `tile_size / size`.
    """
    windows = np.asarray(windows, np.float64)
    if windows.shape[1] == 3:
        windows = np.column_stack([windows, tile_size / windows[:, 2]])
    min_window_size, blocks = tile_size / windows[:, 3].max(), []
    for start, end, indices in _iterate_blocks(windows, BLOCK_SIZE_IN_TILES * min_window_size, image_size):
        boxes = CandidateBoxes.concatenate_boxes(
            [
                CandidateBoxes.from_tile(detections_per_tile[i], windows[i], tile_size, image_size)
                for i in indices
            ]
        )
        boxes = boxes.select_near_bounds(start, end, margin=min_window_size / 4).suppress_truncated_boxes()
        keep = apply_polygon_nms(boxes.corners, boxes.scores, NMS_IOU_THRESHOLD, groups=boxes.labels)
        centers = boxes.corners[keep].mean(axis=1)
        boxes = fuse_multiscale_boxes(boxes, keep[((centers >= start) & (centers < end)).all(axis=1)])
        blocks.append(boxes.select_rows(boxes.scores >= min_score))
    boxes = CandidateBoxes.concatenate_boxes(blocks)
    corners, scores, labels, points, *_ = boxes.select_rows(np.argsort(-boxes.scores, kind="stable"))
    first, point_sets = detections_per_tile[0], points if points.shape[1] else None
    return Detections(corners, scores, labels, first.class_names, point_sets, first.heading_classes)


def fuse_multiscale_boxes(candidates: CandidateBoxes, keep_indices: IndexArray) -> CandidateBoxes:
    """Return the boxes at `keep_indices`, each fused with its best match at another scale, if it has one.

    Fusion raises the score, and averages the boxes with weights of score times area in tile pixels.
    """
    corners, scores, scales = candidates.corners, candidates.scores, candidates.windows[:, 3]
    if not len(keep_indices) or (scales == scales[0]).all():
        return candidates.select_rows(keep_indices)

    def is_eligible(kept: IndexArray, matched: IndexArray) -> NDArray[np.bool_]:
        return (scales[kept] != scales[matched]) & (scores[matched] > MIN_SCORE_RATIO * scores[kept])

    boxes, fused_corners, fused_scores = BoxIndex(corners, candidates.labels), corners.copy(), scores.copy()
    weights = scores * np.minimum(boxes.areas * scales**2, _FULL_WEIGHT_BOX_SIZE**2)
    for kept, matched in find_fusion_pairs(boxes, scores, keep_indices, is_eligible=is_eligible):
        fused_scores[kept] = 1 - (1 - scores[kept]) * (1 - scores[matched]) ** _SECOND_SCALE_WEIGHT
        pair_weights = np.append(weights[kept], weights[matched] * ~candidates.is_truncated[matched])
        members, group_indices = corners[np.append(kept, matched)], np.tile(np.arange(len(kept)), 2)
        fused_corners[kept] = average_boxes(corners[kept], members, group_indices, pair_weights)
    return candidates._replace(corners=fused_corners, scores=fused_scores).select_rows(keep_indices)


def find_fusion_pairs(
    boxes: BoxIndex,
    scores: FloatArray,
    keep_indices: IndexArray,
    view_indices: IndexArray | None = None,
    is_eligible: PairFilter | None = None,
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield chunks of index pairs: a kept box, and its highest-scoring match above `FUSION_IOU_THRESHOLD`.

    With `view_indices` `[N]`, a kept box has up to one match in each view.
    """
    view_count = 1 if view_indices is None else view_indices.max(initial=0) + 1
    for kept, matched in boxes.query_candidate_pairs(boxes, keep_indices):
        if is_eligible:
            mask = is_eligible(kept, matched)
            kept, matched = kept[mask], matched[mask]
        mask = boxes.compute_ious(boxes, kept, matched, FUSION_IOU_THRESHOLD) > FUSION_IOU_THRESHOLD
        kept, matched = kept[mask], matched[mask]
        groups = kept if view_indices is None else kept * view_count + view_indices[matched]
        best = compute_grouped_argmax(groups, scores[matched], matched)
        yield kept[best], matched[best]


def suppress_cross_image_duplicates(
    corners: FloatArray,
    scores: FloatArray,
    labels: IndexArray,
    is_truncated: NDArray[np.bool_],
    image_indices: IndexArray,
    keeps_all_classes: bool,
) -> IndexArray:
    """Return the sorted indices to keep of `corners` `[N, 4, 2]`, from overlapping images in one frame."""
    boxes, is_kept = BoxIndex(corners, labels), np.ones(len(scores), bool)
    pairs = _find_covering_pairs(boxes, is_truncated, lambda i, j: image_indices[i] != image_indices[j])
    for truncated, _ in pairs:
        is_kept[truncated] = False
    keep = np.flatnonzero(is_kept)
    keep = keep[apply_polygon_nms(corners[keep], scores[keep], NMS_IOU_THRESHOLD, labels[keep])]
    if not keeps_all_classes:
        keep = keep[apply_polygon_nms(corners[keep], scores[keep], CLASS_AGNOSTIC_IOU_THRESHOLD)]
    return np.sort(keep)


def filter_by_score[T: Detections](detections: T, min_scores: FloatArray) -> T:
    return detections[select_indices_by_score(detections, min_scores)]


def select_indices_by_score(detections: Detections, min_scores: FloatArray) -> IndexArray:
    """Apply the per-class thresholds `min_scores` `[C]`, and then class-agnostic NMS.

    A threshold below `MIN_SCORE_THRESHOLD` turns that NMS off, since evaluation needs every candidate.
    """
    keep = np.flatnonzero(detections.scores >= min_scores[detections.labels])
    if min_scores.min() < MIN_SCORE_THRESHOLD or len(np.unique(detections.labels[keep])) < 2:
        return keep
    return keep[
        apply_polygon_nms(detections.corners[keep], detections.scores[keep], CLASS_AGNOSTIC_IOU_THRESHOLD)
    ]


def compute_truncation_mask(
    corners: FloatArray, start: ArrayLike, end: ArrayLike, pixel_size: float = 1
) -> NDArray[np.bool_]:
    """`[N]`: which of `corners` `[N, 4, 2]` touch the border of the rectangle from `start` to `end` (x, y).

    `pixel_size` is the size of a tile pixel in the units of `corners`.
    """
    min_xy, max_xy = _compute_min_max_corners(corners)
    margin = _EDGE_MARGIN * pixel_size + _EDGE_MARGIN_FRACTION * (max_xy - min_xy)
    return ((min_xy - margin < np.asarray(start)) | (max_xy + margin > np.asarray(end))).any(axis=1)


def _find_covering_pairs(
    boxes: BoxIndex, is_truncated: NDArray[np.bool_], is_eligible: PairFilter
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield chunks of index pairs: a truncated box, and a larger or untruncated box that covers it."""
    for truncated, covering in boxes.query_candidate_pairs(boxes, np.flatnonzero(is_truncated)):
        mask = ~is_truncated[covering] | (boxes.areas[covering] > boxes.areas[truncated])
        mask[mask] = is_eligible(truncated[mask], covering[mask])
        truncated, covering = truncated[mask], covering[mask]
        min_areas = MIN_COVERAGE_FRACTION * boxes.areas[truncated]
        mask = boxes.compute_intersection_areas(boxes, truncated, covering, min_areas) > min_areas
        yield truncated[mask], covering[mask]


def _iterate_blocks(
    windows: FloatArray, block_size: float, image_size: tuple[int, int]
) -> Iterator[tuple[FloatArray, FloatArray, list[int]]]:
    """Yield each block's min and max corner and its nearby windows' indices. Border blocks are unbounded."""
    min_xy, max_xy = windows[:, :2] - windows[:, 2:3], windows[:, :2] + 2 * windows[:, 2:3]
    x_edges, y_edges = ([-np.inf, *np.arange(block_size, end, block_size), np.inf] for end in image_size)
    for top, bottom in pairwise(y_edges):
        row = np.flatnonzero((min_xy[:, 1] < bottom) & (max_xy[:, 1] > top))
        for left, right in pairwise(x_edges):
            if indices := row[(min_xy[row, 0] < right) & (max_xy[row, 0] > left)].tolist():
                yield np.array([left, top]), np.array([right, bottom]), indices


def _compute_min_max_corners(corners: FloatArray) -> tuple[FloatArray, FloatArray]:
    bounds = compute_axis_aligned_bounds(corners)
    return bounds[:, :2], bounds[:, 2:]
