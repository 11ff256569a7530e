"""Test-time augmentation with horizontal and vertical flips."""

import numpy as np
from numpy.typing import NDArray

from d2q.geometry import apply_polygon_nms
from d2q.geometry.boxes import orient_clockwise
from d2q.geometry.fusion import average_boxes
from d2q.geometry.overlap import BoxIndex
from d2q.inference.backends.interface import TileNetwork, TileOutputs
from d2q.inference.postprocessing import FUSION_IOU_THRESHOLD, find_fusion_pairs

_FLIP_SIGNS = np.array([(1, 1), (-1, 1), (1, -1), (-1, -1)])  # of x and y
_MIN_FUSION_SCORE = 0.003


class FlipTTA:
    """A `TileNetwork` that runs `network` on the four flips of each tile, and averages the boxes."""

    def __init__(self, network: TileNetwork) -> None:
        self.network, self.card, self.batch_size = network, network.card, network.batch_size
        self.is_translation_invariant = network.is_translation_invariant

    def __call__(self, tiles: NDArray[np.uint8]) -> TileOutputs:
        center, views = np.array(tiles.shape[2:0:-1]) / 2, []
        for x, y in _FLIP_SIGNS:
            corners, scores, labels, points = self.network(np.ascontiguousarray(tiles[:, ::y, ::x]))
            corners, points = ((xy - center) * (x, y) + center for xy in (corners, points))
            corners = orient_clockwise(corners.reshape(-1, 4, 2)).reshape(corners.shape)
            views.append(TileOutputs(corners, scores, labels, points))
        fields = (np.concatenate(arrays, axis=1) for arrays in zip(*views, strict=True))
        fused = (_fuse_flipped_outputs(*outputs) for outputs in zip(*fields, strict=True))
        return TileOutputs(*map(np.stack, zip(*fused, strict=True)))


def _fuse_flipped_outputs(
    corners: np.ndarray, scores: np.ndarray, labels: np.ndarray, points: np.ndarray
) -> TileOutputs:
    """Fuse one tile's `[4 * N, ...]` outputs into the top N. A view without a match contributes score 0."""
    view_count = len(_FLIP_SIGNS)
    box_count = len(scores) // view_count
    valid = np.flatnonzero((scores >= _MIN_FUSION_SCORE) & np.isfinite(corners).all(axis=(1, 2)))
    boxes = BoxIndex(corners[valid], labels[valid])
    keep_indices = apply_polygon_nms(boxes.corners, scores[valid], FUSION_IOU_THRESHOLD, boxes.groups)
    score_sums, means = np.zeros_like(scores), corners.copy()
    for kept, matched in find_fusion_pairs(boxes, scores[valid], keep_indices, valid // box_count):
        kept, matched = valid[kept], valid[matched]
        np.add.at(score_sums, kept, scores[matched])
        rows, group_indices = np.unique(kept, return_inverse=True)
        means[rows] = average_boxes(corners[rows], corners[matched], group_indices, scores[matched])
    top = np.argsort(-score_sums, kind="stable")[:box_count]
    mean_scores = (score_sums[top] / view_count).astype(np.float32)
    return TileOutputs(means[top], mean_scores, labels[top], points[top])
