"""Band selection, and operations on images with any number of channels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d2q.errors import UserError

Image = NDArray[np.uint8]
Mask = NDArray[np.bool_]


def validate_bands(bands: Sequence[int] | None) -> tuple[int, ...] | None:
    if bands is None:
        return None
    indices = np.ravel(bands).tolist()
    if not indices or not all(isinstance(band, int) and band >= 1 for band in indices):
        raise UserError(f"bands must be integers, counted from 1, such as [3,2,1]; got {bands}")
    return tuple(indices)


def get_channel_count(bands: Sequence[int] | None) -> int:
    """Return the channel count of an image read with `bands`. A single band is replicated to RGB."""
    return len(bands) if bands and len(bands) > 1 else 3


def convert_to_rgb(pixels: Image) -> Image:
    """Return the first 3 channels of `[H, W, C]` for display. If C is 2, they map to red and cyan."""
    if pixels.shape[2] == 3:
        return pixels
    return np.ascontiguousarray(pixels[..., [0, 1, min(2, pixels.shape[2] - 1)]])


def apply_per_channel_group(function: Callable[[Image], object], pixels: Image) -> Image:
    """Apply `function` to `[H, W, C]` in groups of 3 channels, since OpenCV often accepts at most 4."""
    if pixels.shape[2] == 3:
        return np.asarray(function(pixels))
    starts = range(0, pixels.shape[2], 3)
    return np.dstack([np.asarray(function(pixels[..., start : start + 3])) for start in starts])


def compute_nonzero_mask(values: NDArray[Any]) -> Mask:
    """Return `[H, W]`, true where any band of `[H, W, bands]` is nonzero. Faster than `any(axis=2)`."""
    return np.logical_or.reduce(list(values.transpose(2, 0, 1)))
