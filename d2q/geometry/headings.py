"""Headings of boxes `[N, 4, 2]` whose first edge, from corner 0 to corner 1, is the object's front."""

import numpy as np
from numpy.typing import NDArray

from d2q.geometry.boxes import FloatArray
from d2q.geometry.crs import PointTransform, compute_geodesic_inverse


def compute_front_vectors(corners: FloatArray) -> FloatArray:
    """Return the vectors `[N, 2]` from each box's center to the midpoint of its front edge."""
    return (corners[:, 0] + corners[:, 1] - corners[:, 2] - corners[:, 3]) / 4


def compute_headings(corners: FloatArray) -> FloatArray:
    """Return `[N]` degrees in [0, 360), clockwise from the image's up."""
    x, y = compute_front_vectors(corners).T
    return np.degrees(np.arctan2(x, -y)) % 360 % 360  # a tiny negative angle first rounds to 360


def compute_true_headings(corners: FloatArray, transform: PointTransform) -> FloatArray:
    """Return `[N]` degrees in [-180, 180], clockwise from true north. `transform` maps px to lon/lat."""
    centers = corners.mean(axis=1)
    starts, ends = transform(np.stack([centers, centers + compute_front_vectors(corners)]))
    return compute_geodesic_inverse(starts, ends)[1]


def compute_heading_differences(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the absolute differences in degrees, from 0 to 180."""
    return np.abs((first - second + 180) % 360 - 180)


def find_facing_edges(corners: FloatArray, directions: FloatArray) -> NDArray[np.int64]:
    """Return the index `[N]` of the edge whose direction from the center is closest to `directions` `[N, 2]`.

    Edge i runs from corner i to corner i + 1.
    """
    offsets = (corners + np.roll(corners, -1, axis=1)) / 2 - corners.mean(axis=1, keepdims=True)
    lengths = np.maximum(np.linalg.norm(offsets, axis=2), np.finfo(float).tiny)
    return (np.einsum("nkd,nd->nk", offsets, directions) / lengths).argmax(axis=1)


def roll_corners(corners: FloatArray, edge_indices: NDArray[np.int64]) -> FloatArray:
    """Cyclically shift each box's corners, so that its edge in `edge_indices` `[N]` is the first."""
    return corners[np.arange(len(corners))[:, None], (edge_indices[:, None] + np.arange(4)) % 4]


def roll_front_edge_first(corners: FloatArray, directions: FloatArray) -> FloatArray:
    """Cyclically shift each box's corners, so that its heading is closest to `directions` `[N, 2]`."""
    return roll_corners(corners, find_facing_edges(corners, directions))


def roll_to_true_headings(corners: FloatArray, headings: FloatArray, transform: PointTransform) -> FloatArray:
    """As `roll_front_edge_first`, for `headings` `[N]` as in `compute_true_headings`. NaN keeps the order."""
    edge_headings = [compute_true_headings(np.roll(corners, -edge, axis=1), transform) for edge in range(4)]
    differences = compute_heading_differences(np.stack(edge_headings), headings)
    return roll_corners(corners, np.nan_to_num(differences).argmin(axis=0))
