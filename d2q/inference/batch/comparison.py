"""Whether two rasters show the same pixels where they overlap."""

from functools import lru_cache, partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.raster.backends import Size, Window
from d2q.data.raster.mosaic import RasterCache
from d2q.data.raster.reader import Raster, open_raster
from d2q.geometry.components import IndexPair
from d2q.inference.batch.inputs import InputImage
from d2q.inference.batch.layout import UNIT_SQUARE, SpatialLayout, transform_pixels

_PATCH_SIZE, _MAX_PATCHES_PER_SIDE = 256, 4
_MAX_CACHED_PATCHES = 128  # about 110 MB; enough for a stack of `MAX_STACK_SIZE` chips
_BLUR_SIZE = 5  # px; it removes the effects of compression and resampling, and keeps objects
# In 255ths of the value range.
_MAX_MEAN_DIFFERENCE, _OUTLIER_DIFFERENCE = 2.5, 25
_MIN_PIXEL_COUNT = 12  # of outliers that make two patches differ, and of valid pixels in a patch

type MaskedValues = tuple[NDArray[np.float32], NDArray[np.uint8]]  # [h, w, 3] and [h, w]


class OverlapComparator:
    """Compares images of `layout`. It caches rasters and patches, since an image is in several pairs."""

    def __init__(self, layout: SpatialLayout) -> None:
        self._layout, self._rasters = layout, RasterCache(open_raster)
        self._read_patch = lru_cache(_MAX_CACHED_PATCHES)(partial(_read_patch, self._rasters))

    def compare_pair(self, pair: IndexPair) -> bool | None:
        """Whether the pixels are equal but for compression and resampling. None if too few hold data."""
        first, second = (self._layout.images[index] for index in pair)
        if (offset := self._layout.get_grid_offset(*pair)) is not None:
            footprint = shapely.box(*offset, *(offset + second.size))
        elif (footprint := _project_footprint(second, first)).area > 1.001 * np.prod(second.size):
            first, second, footprint = (
                second,
                first,
                _project_footprint(first, second),
            )  # onto the coarser grid
        result = None
        for window in _list_patches(footprint & shapely.box(0, 0, *first.size)):
            if offset is None:
                corners = transform_pixels(UNIT_SQUARE * window[2:] + window[:2], first, second)
                other = _read_warped(self._rasters.get_raster(second.path), corners, window[2:])
            else:
                x, y = (window[:2] - offset).tolist()
                other = self._read_patch(second.path, window._replace(x=x, y=y))
            is_8_bit = self._rasters.get_raster(first.path).is_8_bit
            if (is_equal := _compare_patches(self._read_patch(first.path, window), other, is_8_bit)) is False:
                return False
            result = result or is_equal
        return result


def _list_patches(overlap: shapely.Geometry) -> list[Window]:
    """An even grid of patches over the bounds of `overlap`."""
    if not overlap.area:
        return []
    start, end = np.reshape(overlap.bounds, (2, 2))
    start, end = np.ceil(start - 0.01).astype(int), (end + 0.01).astype(int)
    if (end - start).min() < 2 * _BLUR_SIZE:
        return []
    patch_size = np.minimum(end - start, _PATCH_SIZE)
    patch_counts = np.minimum(-((start - end) // _PATCH_SIZE), _MAX_PATCHES_PER_SIDE)
    ranges = zip(start, end - patch_size, patch_counts, strict=True)
    origins = product(*(np.linspace(*axis_range, dtype=int).tolist() for axis_range in ranges))
    return [Window(*origin, *patch_size.tolist()) for origin in origins]


def _project_footprint(source: InputImage, target: InputImage) -> shapely.Geometry:
    """The bounds of `source` in the pixels of `target`."""
    image_box = shapely.box(0, 0, *source.size).segmentize(max(source.size) / 8)
    points = transform_pixels(shapely.get_coordinates(image_box), source, target)
    return shapely.multipoints(points[np.isfinite(points).all(axis=1)]).convex_hull


def _compare_patches(first: MaskedValues, second: MaskedValues, is_8_bit: bool) -> bool | None:
    kernel = np.ones((_BLUR_SIZE + 2,) * 2, np.uint8)
    mask = cv2.erode(first[1] & second[1], kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    if cv2.countNonZero(mask) < _MIN_PIXEL_COUNT:
        return None
    differences = cv2.subtract(first[0], second[0])
    if not cv2.norm(differences, cv2.NORM_INF, mask):
        return True if cv2.meanStdDev(first[0], mask=mask)[1].any() else None
    unit = 1.0
    if not is_8_bit:
        values = first[0][mask > 0]
        unit = max(float(np.ptp(values)), float(np.abs(values).mean()) / 2) / 255
    differences = np.abs(cv2.blur(differences, (_BLUR_SIZE, _BLUR_SIZE)))
    if sum(cv2.mean(differences, mask)) / 3 >= _MAX_MEAN_DIFFERENCE * unit:
        return False
    outliers = cv2.copyTo(differences, mask) > _OUTLIER_DIFFERENCE * unit
    return bool(np.count_nonzero(outliers) < _MIN_PIXEL_COUNT)


def _read_patch(rasters: RasterCache, path: Path, window: Window) -> MaskedValues:
    return _read_values(rasters.get_raster(path), window, window[2:])


def _read_warped(raster: Raster, corners: NDArray[np.float64], size: Size) -> MaskedValues:
    """The parallelogram `corners` `[4, 2]` of `raster`, resampled to `size`."""
    start, end = np.array([corners.min(axis=0), corners.max(axis=0)]).clip(0, raster.size).round().astype(int)
    if (end <= start).any():
        return np.zeros((*size[::-1], 3), np.float32), np.zeros(size[::-1], np.uint8)
    downsample_factor = max(1, np.linalg.norm(corners[1] - corners[0]) / size[0])
    read_size = np.maximum(((end - start) / downsample_factor).round(), 1).astype(int)
    patch = _read_values(raster, Window(*start.tolist(), *(end - start).tolist()), tuple(read_size.tolist()))
    source_points = (corners[:3] - start) * read_size / (end - start) - 0.5  # OpenCV counts from centers
    target_points = UNIT_SQUARE[:3] * size - 0.5
    matrix = cv2.getAffineTransform(source_points.astype(np.float32), target_points.astype(np.float32))
    values, mask = (cv2.warpAffine(array, matrix, size) for array in patch)
    return np.asarray(values, np.float32), np.asarray(mask, np.uint8)


def _read_values(raster: Raster, window: Window, size: Size) -> MaskedValues:
    """In the file's own units. Zero is masked, since it is the usual fill even without a nodata value."""
    samples, valid = raster.read_raw_window(window, size)
    if samples.shape[2] != 3:
        samples = samples.take(np.minimum(np.arange(3), samples.shape[2] - 1), axis=2)
    values = np.nan_to_num(samples, posinf=0, neginf=0).astype(np.float32, order="C")
    has_data = cv2.inRange(values, np.zeros(3), np.zeros(3)) == 0
    if valid is not None:
        has_data &= valid.all(axis=2)
        values[~has_data] = 0
    return values, has_data.view(np.uint8)
