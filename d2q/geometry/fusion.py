"""Weighted averages of boxes that are detections of one object."""

import numpy as np

from d2q.geometry.boxes import FloatArray, align_corner_order, rectify_boxes
from d2q.geometry.headings import compute_front_vectors, find_facing_edges, roll_corners
from d2q.geometry.overlap import IndexArray


def average_boxes(
    references: FloatArray, boxes: FloatArray, group_indices: IndexArray, weights: FloatArray
) -> FloatArray:
    """Return the mean rectangle `[G, 4, 2]` of each group. Its first edge wins a weighted vote.

    Args:
        references: One box `[G, 4, 2]` of each group, which defines the correspondence of corners.
        boxes: The boxes `[N, 4, 2]` to average, clockwise on screen.
        group_indices: Each box's index `[N]` into `references`.
        weights: `[N]`. A group whose weights sum to 0 gives its reference.
    """
    box_references = references[group_indices]
    votes, offset_sums = np.zeros((len(references), 4)), np.zeros(references.shape)
    front_edges = find_facing_edges(box_references, compute_front_vectors(boxes))
    np.add.at(votes, (group_indices, front_edges), weights)
    offsets = align_corner_order(box_references, boxes) - box_references
    np.add.at(offset_sums, group_indices, weights[:, None, None] * offsets)
    weight_sums = votes.sum(axis=1)
    means, has_weight = references.astype(np.float64), weight_sums > 0
    mean_offsets = offset_sums[has_weight] / weight_sums[has_weight, None, None]
    means[has_weight] = rectify_boxes(references[has_weight] + mean_offsets)
    return roll_corners(means, votes.argmax(axis=1))
