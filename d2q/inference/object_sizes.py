"""What follows from an image's resolution and a model's `size_ranges`: the scales, and the possible boxes."""

import math
from collections.abc import Collection

import numpy as np

from d2q.data.raster.resampling import SquareGrid
from d2q.data.structures import Detections
from d2q.data.tiling.resolution import compute_gsd_scale, is_same_resolution
from d2q.errors import UserError
from d2q.geometry.boxes import convert_corners_to_boxes
from d2q.serialization.metadata import ModelMetadata

MAX_AUTOMATIC_SCALE = 2.0  # the time grows with its square
MIN_DETECTABLE_LENGTH = 8  # tile px
_OPTIMAL_LENGTH = 50  # tile px: the middle of the network's range, on a logarithmic axis
_UNBOUNDED_RANGE = (0.0, math.inf)


def compute_resample_scale(card: ModelMetadata, gsd: float | None, name: object) -> float:
    """Return the factor that multiplies every scale. It is 1 with `size_ranges`: see `select_scales`."""
    return 1.0 if card.size_ranges else compute_gsd_scale(card.gsd, gsd, name)


def select_scales(
    card: ModelMetadata, gsd: float | None, classes: Collection[str] | None, name: object
) -> tuple[float, ...]:
    """Return the default scales for an image of `gsd` m/px, to detect `classes` (None for all).

    With `size_ranges`, the model's scales are multiplied by the factor that gives the model's GSD, up to
    `MAX_AUTOMATIC_SCALE`. A scale is kept if it brings some length of some class closest to
    `_OPTIMAL_LENGTH`. `name` is for error messages.
    """
    if not card.size_ranges or not gsd:
        return tuple(dict.fromkeys(card.tiling.scales))
    scales = np.unique(card.tiling.scales)[::-1]
    factor = gsd / card.gsd if card.gsd and not is_same_resolution(gsd, card.gsd) else 1.0
    scales *= min(factor, MAX_AUTOMATIC_SCALE / scales[0])
    ranges = np.array([card.size_ranges.get(key, _UNBOUNDED_RANGE) for key in classes or card.class_names])
    max_gsds = ranges[:, 1] * scales[0] / MIN_DETECTABLE_LENGTH
    if gsd > max_gsds.max():
        raise UserError(
            f"{name} has {gsd:.3g} m pixels, too coarse to detect {', '.join(classes or card.class_names)}: "
            f"the longest is {ranges[:, 1].max():g} m. If that resolution is wrong, set gsd"
        )
    # The lengths in meters at which the next coarser scale becomes the better one.
    boundaries = _OPTIMAL_LENGTH * gsd / np.sqrt(scales[:-1] * scales[1:])
    index_ranges = boundaries.searchsorted(ranges[gsd <= max_gsds]).tolist()
    indices = sorted({index for first, last in index_ranges for index in range(first, last + 1)})
    return tuple(scales[indices].tolist())


def filter_by_size(
    detections: Detections, card: ModelMetadata, gsd: float | None, grid: SquareGrid | None
) -> Detections:
    """Drop the boxes, in image px, whose long side is outside their class's range. `gsd` is in m/px."""
    if not card.size_ranges or not gsd:
        return detections
    corners = grid.transform_points(detections.corners) if grid else detections.corners
    lengths = convert_corners_to_boxes(corners)[:, 2] * gsd
    ranges = np.array([card.size_ranges.get(name, _UNBOUNDED_RANGE) for name in detections.class_names])
    min_lengths, max_lengths = ranges[detections.labels].T
    return detections[(lengths >= min_lengths) & (lengths <= max_lengths)]
