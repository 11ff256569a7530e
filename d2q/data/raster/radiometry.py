"""Contrast stretching of 16-bit and floating-point rasters to 8 bits.

The stretch comes from per-band percentiles that exclude undeclared fill values, cloud and sun glint.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from d2q.data.raster.channels import Mask
from d2q.errors import UserError

ContrastStretch = tuple[tuple[float, float], ...]  # per band, the values that map to 0 and 255

PERCENTILES = (0.5, 50, 99.5)
_SUBSAMPLE_SIZE = 512  # px; side of the subsampled image used for outlier detection
_MIN_OUTLIER_FRACTION = 0.0025  # fewer outliers barely affect the percentiles
_MIN_CONTRAST_GAIN = 1.3  # outliers are excluded only if that raises the contrast by this factor
# Brightness is the minimum over bands of value / median, because cloud and glint are white.
_MIN_OUTLIER_BRIGHTNESS, _MIN_CLOUD_BRIGHTNESS, _MAX_INLIER_BRIGHTNESS = 2.0, 3.0, 10.0
_MIN_HISTOGRAM_GAP_RATIO = 1.6  # high / low of a nearly empty brightness range that separates glint
_MAX_MAGNITUDE_RATIO = 3.0  # images with maxima within this factor are assumed to have the same units
_MAX_STRETCH_COUNT = 4


class BandPercentiles(NamedTuple):
    """One band's `PERCENTILES`, in the file's units."""

    low: float
    median: float
    high: float


def estimate_band_percentiles(pixels: NDArray[Any], valid: Mask) -> list[BandPercentiles]:
    """Estimate outlier-robust percentiles per band from `pixels` and `valid`, both `[H, W, bands]`."""
    with np.errstate(over="ignore"):
        pixels = pixels.astype(np.float32)
    bands = range(pixels.shape[2])
    unfiltered = [_compute_percentiles(pixels[..., band][valid[..., band]]) for band in bands]
    step = max(1, round((valid[..., 0].size / _SUBSAMPLE_SIZE**2) ** 0.5))
    subsample = pixels[::step, ::step]
    inliers = valid[::step, ::step] & (subsample != 0)
    for _ in range(4):  # iterated: cloud can hide fill values, and biases the median that detects it
        outliers = _detect_fill_values(subsample, inliers)
        outliers |= _detect_bright_outliers(subsample, inliers & ~outliers)[..., None]
        if not (outliers & inliers).any() or not (inliers & ~outliers).any(axis=(0, 1)).all():
            break
        inliers &= ~outliers
    if not inliers.any(axis=(0, 1)).all():
        return unfiltered
    filtered = [_compute_percentiles(subsample[..., band][inliers[..., band]]) for band in bands]
    gains = ((a.high - a.low) / (b.high - b.low) for a, b in zip(unfiltered, filtered, strict=True))
    return filtered if max(gains) > _MIN_CONTRAST_GAIN else unfiltered


def _compute_percentiles(values: NDArray[np.float32]) -> BandPercentiles:
    if (nonzero := values[values != 0]).size:  # zero is the usual fill even where no nodata is declared
        percentiles = BandPercentiles(*np.percentile(nonzero, PERCENTILES).tolist())
        if percentiles.low < percentiles.high:
            return percentiles
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if low == high:  # a constant band maps to mid-gray
        low, high = low - 1 - abs(low), low + 1 + abs(low)
    return BandPercentiles(low, (low + high) / 2, high)


def _detect_fill_values(pixels: NDArray[np.float32], inliers: Mask) -> Mask:
    """Return a mask `[H, W, bands]` of minima and maxima that are frequent and far from other values."""
    fill = np.zeros_like(inliers)
    for band in range(pixels.shape[2]):
        values = pixels[..., band][inliers[..., band]]
        extremes = {float(values.min()), float(values.max())} if values.size else set()
        frequent = [value for value in extremes if np.mean(values == value) >= _MIN_OUTLIER_FRACTION]
        if frequent and (other_values := values[~np.isin(values, frequent)]).size:
            low, _, high = np.percentile(other_values, PERCENTILES).tolist()
            margin = (high - low) / 2
            fill_values = [value for value in frequent if 0 < margin < max(low - value, value - high)]
            fill[..., band] = np.isin(pixels[..., band], fill_values)
    return fill


def _detect_bright_outliers(pixels: NDArray[np.float32], inliers: Mask) -> Mask:
    """Return a mask `[H, W]` of bright pixels that are above a histogram gap or form smooth regions."""
    is_valid = inliers.all(axis=2)
    medians = np.median(pixels[is_valid], axis=0) if is_valid.any() else np.zeros(1)
    if (medians <= 0).any():  # such as decibels, for which ratios are meaningless
        return np.zeros_like(is_valid)
    brightness = (np.where(inliers, pixels, 0) / medians).min(axis=2).astype(np.float32)
    min_outlier_count = max(1, round(_MIN_OUTLIER_FRACTION * np.count_nonzero(is_valid)))
    is_gray = np.array_equal(pixels[..., 0], pixels[..., -1])  # may be SAR, which has very bright targets
    threshold = _find_histogram_gap(brightness[is_valid], min_outlier_count)
    outliers = brightness > min(threshold, np.inf if is_gray else _MAX_INLIER_BRIGHTNESS)
    cloud = _apply_morphological_opening(brightness > _MIN_CLOUD_BRIGHTNESS)
    high_frequency_magnitude = np.abs(cv2.blur(brightness, (3, 3)) - cv2.blur(brightness, (5, 5)))
    if cloud.any() and np.mean(high_frequency_magnitude[cloud] < 0.04 * brightness[cloud]) > 0.6:
        outliers |= cloud
    if np.count_nonzero(outliers) < min_outlier_count:
        return np.zeros_like(is_valid)
    # The dilation covers the semi-transparent edges of clouds.
    dilated = cv2.dilate(_apply_morphological_opening(outliers).view(np.uint8), np.ones((13, 13), np.uint8))
    return outliers | (dilated > 0)


def _find_histogram_gap(brightness: NDArray[np.float32], min_outlier_count: int) -> float:
    sorted_values, lag = np.sort(brightness[brightness >= 1]), max(1, min_outlier_count // 3)
    lower, upper = sorted_values[:-lag], sorted_values[lag:]
    gap_ends = upper[(upper > _MIN_HISTOGRAM_GAP_RATIO * lower) & (upper > _MIN_OUTLIER_BRIGHTNESS)]
    return float(gap_ends[0]) / _MIN_HISTOGRAM_GAP_RATIO**0.5 if gap_ends.size else np.inf


def _apply_morphological_opening(mask: Mask) -> Mask:
    """Remove regions narrower than 7 px."""
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((7, 7), np.uint8)) > 0


@dataclass(frozen=True)
class Radiometry:
    """The mapping of high-bit-depth values to 8 bits.

    By default each image is stretched by its percentiles, so a crop may differ from its source image.
    """

    value_range: tuple[float, float] | None = None  # user-specified, for all bands and images
    stretches: tuple[ContrastStretch, ...] = ()  # one per cluster of training images with similar units

    def __post_init__(self) -> None:
        stretches = tuple(tuple((low, high) for low, high in stretch) for stretch in self.stretches)
        object.__setattr__(self, "stretches", stretches)
        if self.value_range is not None:
            object.__setattr__(self, "value_range", _validate_value_range(self.value_range))

    @classmethod
    def from_percentiles(cls, images: Sequence[Sequence[BandPercentiles]]) -> "Radiometry":
        """Cluster `images`, each a list of per-band percentiles, by value range; fit a stretch to each."""
        remaining, stretches = sorted(images, key=_compute_magnitude), list[ContrastStretch]()
        while remaining and len(stretches) < _MAX_STRETCH_COUNT:
            median_image = remaining[len(remaining) // 2]
            cluster = [image for image in remaining if _have_similar_ranges(image, median_image)]
            lows, _, highs = np.transpose(cluster, (2, 0, 1))
            limits = np.quantile(lows, 0.1, axis=0).tolist(), np.quantile(highs, 0.9, axis=0).tolist()
            stretches.append(tuple(zip(*limits, strict=True)))
            remaining = [image for image in remaining if not _have_similar_ranges(image, median_image)]
            remaining = [image for image in remaining if not _is_stretch_compatible(stretches[-1], image)]
        return cls(stretches=tuple(stretches))

    def find_stretch(self, percentiles: Sequence[BandPercentiles]) -> ContrastStretch | None:
        """Return the first of `stretches` that is compatible with an image's `percentiles`, or None."""
        compatible = (stretch for stretch in self.stretches if _is_stretch_compatible(stretch, percentiles))
        return next(compatible, None)


PER_IMAGE_RADIOMETRY = Radiometry()


def _validate_value_range(values: Any) -> tuple[float, float]:
    if len(values) == 2 and all(isinstance(value, int | float) for value in values):
        low, high = map(float, values)
        if -math.inf < low < high < math.inf:
            return low, high
    raise UserError(f"value_range must be two finite numbers, low < high, such as 0,2047; got {list(values)}")


def _compute_magnitude(percentiles: Sequence[BandPercentiles]) -> float:
    return max(max(abs(band.low), abs(band.high)) for band in percentiles)


def _have_similar_ranges(first: Sequence[BandPercentiles], second: Sequence[BandPercentiles]) -> bool:
    if len(first) != len(second):
        return False
    ratio = _compute_magnitude(first) / _compute_magnitude(second)
    if not 1 / _MAX_MAGNITUDE_RATIO <= ratio <= _MAX_MAGNITUDE_RATIO:
        return False
    return any(a.low <= b.high and b.low <= a.high for a, b in zip(first, second, strict=True))


def _is_stretch_compatible(stretch: ContrastStretch, percentiles: Sequence[BandPercentiles]) -> bool:
    """Return whether `stretch` leaves at least one band neither saturated nor underexposed.

    A crop of water is also dark, but its low percentile is no lower than that of a full scene.
    """
    return len(stretch) == len(percentiles) and any(
        band.median <= high
        and band.high >= low - (high - low) / 4
        and not (
            high > 0
            and (band.high < high / 24 or (band.high < high / _MAX_MAGNITUDE_RATIO and band.low < low / 2))
        )
        for (low, high), band in zip(stretch, percentiles, strict=True)
    )
