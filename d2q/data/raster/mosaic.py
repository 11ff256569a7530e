"""Virtual mosaics: rasters on a common pixel grid, read as one image."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.raster.backends import RasterBackend, RasterReader
from d2q.data.raster.channels import Mask, compute_nonzero_mask
from d2q.data.raster.georeference import Georeference
from d2q.data.raster.metadata import RasterMetadata, Size, Window
from d2q.data.raster.urls import RasterUrl
from d2q.threads import get_thread_count

_MAX_OPEN_RASTERS = 128  # within the usual limits of 256 or 1,024 file descriptors
_MAX_OPEN_PIXELS = 2**26
_MAX_CHIP_PIXELS, _MAX_CHIP_CACHE_BYTES = 512**2, 128 << 20
_MIN_OPEN_RASTERS = 4  # the number of tiles that meet at a corner


@dataclass(frozen=True, eq=False)
class Mosaic:
    """The layout of a mosaic. Overlapping images must agree, since any with valid data may be read."""

    images: tuple[Path, ...]
    bounds: NDArray[np.int64]  # [N, 4]: left, top, right, bottom in px; may exceed `size`
    size: Size
    georeference: Georeference

    def __str__(self) -> str:
        return f"the mosaic of {self.images[0]} and {len(self.images) - 1:,} more"


class RasterCache[R: RasterReader]:
    """An LRU cache of open rasters, so that neighboring windows do not decode them again.

    An evicted raster may still be in use on another thread, so its last reference closes it.
    """

    def __init__(self, open_image: Callable[[Path], R]) -> None:
        self._open_image, self._lock = open_image, threading.Lock()
        self._rasters: OrderedDict[Path, R] = OrderedDict()
        self._pixel_count = 0

    def get_raster(self, path: Path) -> R:
        with self._lock:
            if path not in self._rasters:
                self._rasters[path] = raster = self._open_image(path)
                self._pixel_count += raster.width * raster.height
            self._rasters.move_to_end(path)
            while len(self._rasters) > _MIN_OPEN_RASTERS and (
                len(self._rasters) > _MAX_OPEN_RASTERS or self._pixel_count > _MAX_OPEN_PIXELS
            ):
                _, evicted = self._rasters.popitem(last=False)
                self._pixel_count -= evicted.width * evicted.height
            return self._rasters[path]

    def close(self) -> None:
        while self._rasters:
            self._rasters.popitem()[1].close()
        self._pixel_count = 0


class MosaicBackend(RasterBackend):
    """Composites the bands that `open_image` selects. 8-bit gray images are read as RGB."""

    def __init__(self, mosaic: Mosaic, open_image: Callable[[Path], RasterReader]) -> None:
        self.name, self._mosaic, self._rasters = str(mosaic), mosaic, RasterCache(open_image)
        self.width, self.height = mosaic.size
        self._tree = shapely.STRtree(shapely.box(*mosaic.bounds.T))
        first_raster = self._rasters.get_raster(mosaic.images[0])
        self.is_8_bit = first_raster.is_8_bit
        self._first_pixel = first_raster.read_raw_window(first_raster.first_pixel_window)[0]
        # Callers read a window's mask and then its pixels.
        self._composite_window_cached = lru_cache(get_thread_count())(self._composite_window)
        # A row of chips can exceed `_MAX_OPEN_RASTERS`, so their pixels are kept for the next row of tiles.
        areas = np.prod(mosaic.bounds[:, 2:] - mosaic.bounds[:, :2], axis=1)
        # A URL's readable blocks can change.
        self._is_chip = (areas <= _MAX_CHIP_PIXELS) & [
            not isinstance(path, RasterUrl) for path in mosaic.images
        ]
        chip_bytes = int(areas[self._is_chip].max(initial=1)) * self._first_pixel.nbytes
        self._read_chip_cached = lru_cache(_MAX_CHIP_CACHE_BYTES // chip_bytes)(self._read_chip)

    @property
    def metadata(self) -> RasterMetadata:
        return RasterMetadata(self._mosaic.georeference)

    @property
    def band_count(self) -> int:
        return 3 if self.is_8_bit and self._first_pixel.shape[2] == 1 else self._first_pixel.shape[2]

    @property
    def default_bands(self) -> tuple[int, ...]:
        return tuple(range(1, self.band_count + 1))

    def read_window(self, window: Window, bands: tuple[int, ...], size: Size) -> NDArray[Any]:
        return self._composite_window_cached(window, size)[0]

    def read_mask(self, window: Window, size: Size) -> Mask:
        return self._composite_window_cached(window, size)[1]

    def close(self) -> None:
        self._composite_window_cached.cache_clear()
        self._read_chip_cached.cache_clear()
        self._rasters.close()

    def _read_member(self, index: int, window: Window, size: Size) -> tuple[NDArray[Any], Mask | None]:
        if size != window[2:] or not self._is_chip[index]:
            return self._rasters.get_raster(self._mosaic.images[index]).read_raw_window(window, size)
        pixels, valid = self._read_chip_cached(index)
        crop = np.s_[window[1] : window[1] + size[1], window[0] : window[0] + size[0]]
        return pixels[crop], None if valid is None else valid[crop]

    def _read_chip(self, index: int) -> tuple[NDArray[Any], Mask | None]:
        raster = self._rasters.get_raster(self._mosaic.images[index])
        return raster.read_raw_window(Window(0, 0, raster.width, raster.height))

    def _composite_window(self, window: Window, size: Size) -> tuple[NDArray[Any], Mask]:
        pixels = np.zeros((size[1], size[0], self.band_count), self._first_pixel.dtype)
        filled = np.zeros(size[::-1], bool)
        origin, scale = np.array(window[:2]), np.divide(size, window[2:])
        for index in np.sort(self._tree.query(shapely.box(*origin, *(origin + window[2:])))).tolist():
            top_left, bottom_right = self._mosaic.bounds[index].reshape(2, 2)
            low, high = np.maximum(top_left, origin), np.minimum(bottom_right, origin + window[2:])
            target_bounds = ((np.array([low, high]) - origin) * scale).round().astype(int)
            (left, top), (right, bottom) = target_bounds.tolist()
            if right <= left or bottom <= top:
                continue
            target = np.s_[top:bottom, left:right]
            # Zeros are overwritten, since they are the usual fill value even without declared nodata.
            is_unfilled = ~compute_nonzero_mask(pixels[target]) if filled[target].any() else None
            if is_unfilled is not None and not is_unfilled.any():
                continue
            source_window = Window(*(low - top_left).tolist(), *(high - low).tolist())
            source_pixels, valid = self._read_member(index, source_window, (right - left, bottom - top))
            if valid is None and is_unfilled is None:
                pixels[target], filled[target] = source_pixels, True
                continue
            copy_mask = np.ones(source_pixels.shape[:2], bool) if is_unfilled is None else is_unfilled
            if valid is not None:
                copy_mask &= compute_nonzero_mask(valid)
            np.copyto(pixels[target], source_pixels, where=copy_mask[..., None])
            filled[target] |= copy_mask
        return pixels, filled
