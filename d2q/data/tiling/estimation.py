"""Estimates the tile size, overlap, scales and query count from the training scenes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from d2q.data.structures import Scene
from d2q.geometry.boxes import FloatArray, compute_axis_aligned_extents, compute_signed_areas

TILE_SIZE_DIVISOR = 64  # the coarsest stride
MAX_QUERIES = 2000
MAX_ESTIMATED_SCALE = 4
SCALE_STEP = 2.5  # a small network is most accurate on object sizes within this ratio
MIN_CLASS_OBJECT_COUNT = 30
# An object whose extent / crop size exceeds a uniform sample from this range is cropped at a coarser scale.
OBJECT_TO_CROP_RATIO_RANGE = (0.25, 0.5)
# If extent <= 1.4 * overlap, some tile contains 85% of each side of the object, and so 70% of its area.
MAX_EXTENT_TO_OVERLAP_RATIO, OBJECT_COVERAGE_QUANTILE = 1.4, 0.995


def estimate_tile_size(scene_sizes: NDArray[np.number], max_size: int) -> int:
    """Return the 90th percentile of the longer scene sides, rounded up to 64 px, at most `max_size`.

    `scene_sizes` is `[S, 2]`, in px. This limits the padding of small images.
    """
    side = np.quantile(scene_sizes.max(axis=1), 0.9)
    return min(max_size, TILE_SIZE_DIVISOR * max(2, math.ceil(side / TILE_SIZE_DIVISOR)))


def compute_object_extents(scenes: Sequence[Scene]) -> FloatArray:
    """Return `[N]`: the longer side, in px, of each object's axis-aligned bounding box."""
    return compute_axis_aligned_extents(np.concatenate([scene.corners for scene in scenes]))


def _compute_class_balanced_quantile(values: FloatArray, scenes: Sequence[Scene], quantile: float) -> float:
    """Weights classes equally, as mAP does, but down-weights those below `MIN_CLASS_OBJECT_COUNT`."""
    labels = np.concatenate([scene.labels for scene in scenes])
    weights = 1 / np.bincount(labels).clip(min=MIN_CLASS_OBJECT_COUNT)[labels]
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))


def estimate_base_scale(scenes: Sequence[Scene], size_range: Sequence[float]) -> float:
    """Return the power of √2 that brings the 20th percentile of object sizes closest to `size_range`.

    A size is `sqrt(area)`, in px.
    """
    sizes = np.sqrt(np.abs(compute_signed_areas(np.concatenate([scene.corners for scene in scenes]))))
    small_size = max(_compute_class_balanced_quantile(sizes, scenes, 0.2), 1)
    scale = min(np.clip(small_size, min(size_range), max(size_range)) / small_size, MAX_ESTIMATED_SCALE)
    return _round_scale(2 ** (round(2 * math.log2(scale)) / 2))


def estimate_scales(
    scenes: Sequence[Scene],
    finest_scale: float,
    train_crop_size: int,
    tile_size: int,
    scene_sizes: NDArray[np.number],
) -> tuple[float, ...]:
    """Return `finest_scale` and successively coarser scales, until the large objects fit.

    At the coarsest scale, the 95th percentile of object extents is at most `2 / 3 * train_crop_size`, and the
    99.5th fits in a tile. N labels underestimate the largest objects, so the test for a second scale
    multiplies extents by `1 + min(1, MIN_CLASS_OBJECT_COUNT / N)`. `scene_sizes` is `[S, 2]`, in px.
    """
    extents, side = compute_object_extents(scenes), np.quantile(scene_sizes.max(axis=1), 0.9)
    crop_fit_scale = 2 / 3 * train_crop_size / _compute_class_balanced_quantile(extents, scenes, 0.95)
    safety_factor = 1 + min(1, MIN_CLASS_OBJECT_COUNT / len(extents))
    safe_scale = max(crop_fit_scale / safety_factor, _round_scale(finest_scale / SCALE_STEP))
    large_extent = np.quantile(extents, OBJECT_COVERAGE_QUANTILE)
    tile_fit_scale = max(_compute_max_assignable_extent(tile_size) / large_extent, tile_size / side)
    scales, required_scale = [finest_scale], min(crop_fit_scale, safe_scale, tile_fit_scale)
    while scales[-1] > required_scale:
        scales.append(_round_scale(scales[-1] / SCALE_STEP))
    return tuple(scales)


def estimate_crop_size(scenes: Sequence[Scene], scene_scales: FloatArray) -> float:
    """Return the crop size, in px, that fits 80% of the objects after scaling by `scene_scales` `[S]`."""
    scales = np.repeat(scene_scales, [len(scene.labels) for scene in scenes])
    extent = _compute_class_balanced_quantile(compute_object_extents(scenes) * scales, scenes, 0.8)
    return extent / OBJECT_TO_CROP_RATIO_RANGE[1]


def _compute_max_assignable_extent(tile_size: int) -> float:
    return MAX_EXTENT_TO_OVERLAP_RATIO * (tile_size // 3)


def _round_scale(scale: float) -> float:
    return float(f"{scale:.3g}")


def estimate_overlap(
    extents: FloatArray, scales: Sequence[float], train_crop_size: int, tile_size: int
) -> int:
    """Return the overlap, in px, that covers `extents` `[N]`, each at the finest scale where it fits.

    The result is in `[tile_size // 8, tile_size // 3]`.
    """
    lengths = extents[:, None] * np.array(scales)
    max_length = min(
        train_crop_size * OBJECT_TO_CROP_RATIO_RANGE[1], _compute_max_assignable_extent(tile_size)
    )
    fitted_lengths = np.maximum((lengths * (lengths <= max_length)).max(axis=1), lengths.min(axis=1))
    overlap = np.quantile(fitted_lengths, OBJECT_COVERAGE_QUANTILE) / MAX_EXTENT_TO_OVERLAP_RATIO
    return int(np.clip(8 * math.ceil(overlap / 8), tile_size // 8, tile_size // 3))


def estimate_query_count(objects_per_tile: NDArray[np.int64], quantile: float) -> int:
    """Return `clip(50 * ceil(1.5 * q / 50), 50, MAX_QUERIES)`.

    `q` is the `quantile` of `objects_per_tile` `[T]` over the non-empty tiles.
    """
    occupied = objects_per_tile[objects_per_tile > 0]
    object_count = np.quantile(occupied, quantile) if len(occupied) else 0
    return int(np.clip(50 * math.ceil(1.5 * object_count / 50), 50, MAX_QUERIES))
