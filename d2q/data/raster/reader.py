"""The image reader for training, prediction and visualization. It reads any raster as uint8."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from d2q.data.raster.backends import ArrayBackend, OpenCVBackend, RasterBackend
from d2q.data.raster.channels import Image, Mask, compute_nonzero_mask, get_channel_count, validate_bands
from d2q.data.raster.files import OPENCV_DRIVERS, detect_driver, get_mask_path
from d2q.data.raster.georeference import Georeference
from d2q.data.raster.in_memory import GeoreferencedArray, OpenDataset
from d2q.data.raster.metadata import RasterInfo, RasterMetadata, Size, Window, check_pixel_count
from d2q.data.raster.mosaic import Mosaic, MosaicBackend
from d2q.data.raster.radiometry import (
    PER_IMAGE_RADIOMETRY,
    BandPercentiles,
    ContrastStretch,
    Radiometry,
    estimate_band_percentiles,
)
from d2q.data.raster.resampling import ResampledBackend, SquareGrid, compute_square_grid
from d2q.data.raster.urls import RasterUrl
from d2q.errors import UserError, prefix_errors

ImageLike = str | os.PathLike[str] | NDArray[Any] | GeoreferencedArray | OpenDataset | Mosaic

logger = logging.getLogger(__name__)

_PATCH_SIZE, _PATCHES_PER_SIDE = 128, 16  # the grid of patches sampled for band percentiles
_STRIP_PIXELS = 2**23


def open_raster(
    image: ImageLike, bands: Sequence[int] | None = None, radiometry: Radiometry = PER_IMAGE_RADIOMETRY
) -> "Raster":
    """Open an image for windowed reading.

    Args:
        image: A path, a `RasterUrl`, a `Mosaic`, an open rasterio dataset, a `GeoreferencedArray`, or an
            array `[H, W]` or `[H, W, bands]`. A string is always a local path.
        bands: 1-based band indices. Defaults to the RGB or gray bands.
        radiometry: The mapping of high-bit-depth values to 8 bits.
    """
    if isinstance(image, Mosaic):
        open_member = partial(_open_path, bands=bands, radiometry=PER_IMAGE_RADIOMETRY, is_mosaic_member=True)
        return Raster(MosaicBackend(image, open_member), None, None, radiometry)
    if not isinstance(image, str | os.PathLike):
        return Raster(_wrap_in_backend(image), None, bands, radiometry)
    return _open_path(image if isinstance(image, Path) else Path(image), bands, radiometry)


def _open_path(
    path: Path, bands: Sequence[int] | None, radiometry: Radiometry, is_mosaic_member: bool = False
) -> "Raster":
    if isinstance(path, RasterUrl):
        return Raster(path.backend, None, bands, radiometry)
    if not path.is_file():
        raise UserError(f"{path}: no such image")
    backend = _open_backend(path, detect_driver(path), is_mosaic_member)
    mask_backend = _open_backend(get_mask_path(path), "GTiff") if get_mask_path(path).is_file() else None
    return Raster(backend, mask_backend, bands, radiometry)


def _wrap_in_backend(image: NDArray[Any] | GeoreferencedArray | OpenDataset) -> RasterBackend:
    if isinstance(image, GeoreferencedArray):
        return ArrayBackend(image.pixels, metadata=RasterMetadata(image.georeference))
    if isinstance(image, OpenDataset):
        from d2q.data.raster.gdal_backend import CallerDatasetBackend

        return CallerDatasetBackend(image)
    return ArrayBackend(np.asarray(image))


def _open_backend(path: Path, driver: str, is_mosaic_member: bool = False) -> RasterBackend:
    if driver in OPENCV_DRIVERS:
        return OpenCVBackend(path, driver)
    from d2q.data.raster.gdal_backend import open_gdal_backend  # GDAL is slow to import

    return open_gdal_backend(path, driver, is_mosaic_member)


def read_image(image: ImageLike, bands: Sequence[int] | None = None) -> Image:
    """Read the full image as uint8 `[H, W, C]`. C is `len(bands)` if that exceeds 1, and otherwise 3."""
    with open_raster(image, bands) as raster:
        return raster.read(0, 0, raster.width, raster.height)


def read_image_size(image: ImageLike) -> Size:
    """Return the width and height in px after EXIF orientation, without decoding the pixels."""
    with open_raster(image) as raster:
        return raster.width, raster.height


def read_raster_info(image: ImageLike) -> RasterInfo:
    with open_raster(image) as raster:
        return RasterInfo(raster.size, raster.georeference, raster.is_8_bit)


def verify_image(image: ImageLike, bands: Sequence[int] | None = None) -> Size:
    """Decode the full image to check its integrity, and return its width and height in px."""
    with open_raster(image, bands) as raster:
        for strip in raster.iterate_strips():
            raster.read(*strip)
        return raster.width, raster.height


class Raster:
    """An open image. Data other than uint8 is converted with one contrast stretch for all windows."""

    first_pixel_window = Window(0, 0, 1, 1)

    def __init__(
        self,
        backend: RasterBackend,
        mask_backend: RasterBackend | None,
        bands: Sequence[int] | None,
        radiometry: Radiometry,
    ) -> None:
        self._backend, self._mask_backend = backend, mask_backend
        self._requested_bands = validate_bands(bands)
        self.width, self.height, self._radiometry = backend.width, backend.height, radiometry

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._backend.close()
        if self._mask_backend:
            self._mask_backend.close()

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def georeference(self) -> Georeference | None:
        return self._backend.metadata.georeference

    @property
    def metadata(self) -> RasterMetadata:
        return self._backend.metadata

    @cached_property
    def gsd(self) -> float | None:
        """The ground sample distance in m/px, or None without usable georeferencing."""
        return self.georeference.compute_gsd(self.size) if self.georeference else None

    @cached_property
    def square_grid(self) -> SquareGrid:
        with prefix_errors(self._backend.name):
            return compute_square_grid(self.georeference, self.size)

    def resample(self, grid: SquareGrid | None = None) -> "Raster":
        """Return a uint8 view on `grid`, by default `square_grid`. Closing either raster closes both."""
        grid = grid or self.square_grid
        if grid.is_identity:
            return self
        backend = ResampledBackend(self, grid, self._backend.name, get_channel_count(self._requested_bands))
        return Raster(backend, None, range(1, backend.band_count + 1), self._radiometry)

    @property
    def band_count(self) -> int:
        return self._backend.band_count

    @property
    def is_8_bit(self) -> bool:
        return self._backend.is_8_bit

    @cached_property
    def band_percentiles(self) -> list[BandPercentiles]:
        """Per-band percentiles, sampled at full resolution so that overviews do not affect them."""
        area = self._backend.sample_window
        rows, columns = _compute_patch_spans(area.height), _compute_patch_spans(area.width)
        windows = [
            [Window(area.x + x, area.y + y, width, height) for x, width in columns] for y, height in rows
        ]
        patches = [list(map(self._read_window_and_masks, row)) for row in windows]
        pixels = np.vstack([np.hstack([values for values, _ in row]) for row in patches])
        valid = np.vstack([np.hstack([mask for _, mask in row]) for row in patches])
        strips = self.iterate_strips()
        while not pixels[valid].any() and (strip := next(strips, None)):
            pixels, valid = self._read_window_and_masks(strip)  # the patches had no valid data
        return estimate_band_percentiles(pixels, valid)

    def read(self, x: int, y: int, width: int, height: int, out_size: Size | None = None) -> Image:
        """Read a window, in px and clipped to the image, as uint8 `[h, w, channels]`.

        The result is resampled to `out_size` (width, height) if that is set. It may be a view of the decoded
        image, so copy it before modifying it.
        """
        window, size = self._clip_window(x, y, width, height, out_size)
        if not window.width or not window.height:
            return np.zeros((size[1], size[0], get_channel_count(self._requested_bands)), np.uint8)
        pixels = self._backend.read_window(window, self._bands, size)
        if pixels.dtype != np.uint8:
            pixels = self._apply_contrast_stretch(pixels, self._compute_band_masks(pixels, window, size))
        return pixels if pixels.shape[2] > 1 else np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB))

    def read_valid_mask(
        self, x: int, y: int, width: int, height: int, out_size: Size | None = None
    ) -> Mask | None:
        """Read a mask `[h, w]`, false at nodata, NaN and transparent pixels. None means all are valid."""
        window, size = self._clip_window(x, y, width, height, out_size)
        if not window.width or not window.height:
            return np.zeros(size[::-1], bool)
        if self._backend.metadata.nodata is None and not self._is_float:
            return self._read_mask(window, size)
        valid = self._compute_band_masks(self._backend.read_window(window, self._bands, size), window, size)
        return compute_nonzero_mask(valid)

    def read_raw_window(self, window: Window, size: Size | None = None) -> tuple[NDArray[Any], Mask | None]:
        """Read unstretched values `[h, w, bands]` and their validity mask, which is None if all are valid."""
        size = size or window[2:]
        pixels = self._backend.read_window(window, self._bands, size)
        if self._backend.metadata.nodata is None and pixels.dtype.kind != "f":
            mask = self._read_mask(window, size)
            return pixels, None if mask is None else np.broadcast_to(mask[..., None], pixels.shape)
        return pixels, self._compute_band_masks(pixels, window, size)

    def iterate_strips(self) -> Iterator[Window]:
        """Yield full-width windows of bounded area that cover the image from top to bottom."""
        row_count = max(1, _STRIP_PIXELS // self.width)
        for y in range(0, self.height, row_count):
            yield Window(0, y, self.width, min(row_count, self.height - y))

    def _clip_window(
        self, x: int, y: int, width: int, height: int, out_size: Size | None
    ) -> tuple[Window, Size]:
        left, top = max(int(x), 0), max(int(y), 0)
        right, bottom = min(int(x + width), self.width), min(int(y + height), self.height)
        window = Window(left, top, max(right - left, 0), max(bottom - top, 0))
        size = (int(out_size[0]), int(out_size[1])) if out_size else (window.width, window.height)
        check_pixel_count(self._backend.name, *size, hint="read it by window, with open_raster")
        return window, size

    @cached_property
    def _bands(self) -> tuple[int, ...]:
        if self._requested_bands and max(self._requested_bands) > self._backend.band_count:
            name, bands = self._backend.name, list(self._requested_bands)
            raise UserError(f"{name} has {self.band_count} band(s); cannot read bands {bands}")
        return self._requested_bands or self._backend.default_bands

    @cached_property
    def _is_float(self) -> bool:
        window = self.first_pixel_window
        return not self.is_8_bit and self._backend.read_window(window, self._bands, (1, 1)).dtype.kind == "f"

    def _read_mask(self, window: Window, size: Size) -> Mask | None:
        if self._mask_backend:
            return self._mask_backend.read_window(window, (1,), size)[..., 0] > 0
        alpha = self._backend.alpha_band
        if alpha and alpha not in self._bands:  # requested bands are data: NIR is often tagged as alpha
            is_opaque = self._backend.read_window(window, (alpha,), size)[..., 0] > 0
            return None if not is_opaque.any() and self._is_alpha_empty else is_opaque
        return self._backend.read_mask(window, size)

    def _compute_band_masks(self, pixels: NDArray[Any], window: Window, size: Size) -> Mask:
        valid = np.isfinite(pixels)
        if (nodata := self._backend.metadata.nodata) is not None:
            with np.errstate(over="ignore"):
                valid &= pixels != nodata
        if (mask := self._read_mask(window, size)) is not None:
            valid &= mask[..., None]
        return valid

    def _apply_contrast_stretch(self, pixels: NDArray[Any], valid: Mask) -> Image:
        stretched = np.zeros(pixels.shape, np.uint8)
        for band, (low, high) in enumerate(self._contrast_stretch):
            with np.errstate(over="ignore", invalid="ignore"):
                scaled = (pixels[..., band].astype(np.float32) - low) * (255 / (high - low)) + 0.5
            np.copyto(stretched[..., band], scaled.clip(0, 255), casting="unsafe", where=valid[..., band])
        return stretched

    @cached_property
    def _contrast_stretch(self) -> ContrastStretch:
        if value_range := self._radiometry.value_range:
            return (value_range,) * len(self._bands)
        if stretch := self._radiometry.find_stretch(self.band_percentiles):
            return stretch
        if self._radiometry.stretches:
            message = "%s is not in the training images' units, so it is stretched by its percentiles"
            logger.warning(message, self._backend.name)
        return tuple((band.low, band.high) for band in self.band_percentiles)

    @cached_property
    def _is_alpha_empty(self) -> bool:
        """Whether alpha is all zero. GDAL tags any fourth band as alpha by default, so it is then ignored."""
        alpha = (self._backend.alpha_band or 1,)
        strips = (self._backend.read_window(strip, alpha, strip[2:]) for strip in self.iterate_strips())
        return not any(strip.any() for strip in strips)

    def _read_window_and_masks(self, window: Window) -> tuple[NDArray[Any], Mask]:
        pixels, valid = self.read_raw_window(window)
        return pixels, np.ones(pixels.shape, bool) if valid is None else valid


def _compute_patch_spans(length: int) -> list[tuple[int, int]]:
    """Return the start and length in px of each patch along one axis."""
    if length <= _PATCH_SIZE * _PATCHES_PER_SIDE:
        return [(0, length)]
    return [(int(start), _PATCH_SIZE) for start in np.linspace(0, length - _PATCH_SIZE, _PATCHES_PER_SIDE)]
