"""Backends that supply a raster's raw pixel values, before band selection and contrast stretching."""

import threading
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from d2q.data.raster import decoders
from d2q.data.raster.channels import Image, Mask, apply_per_channel_group
from d2q.data.raster.files import find_text_sidecars
from d2q.data.raster.metadata import EMPTY_METADATA, RasterMetadata, Size, Window, check_pixel_count
from d2q.errors import UserError


class RasterReader(Protocol):
    """The part of `reader.Raster` that the mosaic and resampling backends use."""

    width: int
    height: int
    first_pixel_window: Window

    @property
    def metadata(self) -> RasterMetadata: ...

    @property
    def is_8_bit(self) -> bool: ...

    def read(self, x: int, y: int, width: int, height: int, out_size: Size | None) -> Image: ...

    def read_valid_mask(
        self, x: int, y: int, width: int, height: int, out_size: Size | None
    ) -> Mask | None: ...

    def read_raw_window(
        self, window: Window, size: Size | None = None
    ) -> tuple[NDArray[Any], Mask | None]: ...

    def close(self) -> None: ...


class RasterBackend(ABC):
    """A source of raw pixel values. Band indices are 1-based, as in GDAL."""

    name: str
    width: int
    height: int
    is_8_bit: bool

    @property
    @abstractmethod
    def metadata(self) -> RasterMetadata: ...

    @property
    @abstractmethod
    def band_count(self) -> int: ...

    @property
    def default_bands(self) -> tuple[int, ...]:
        """The RGB or gray bands, which are read when no bands are requested."""
        interpretation, colors = self.metadata.color_interpretation, ("red", "green", "blue")
        if set(colors) <= set(interpretation):
            return tuple(interpretation.index(color) + 1 for color in colors)
        return (1, 2, 3) if self.band_count >= 3 else (1,)

    @property
    def alpha_band(self) -> int | None:
        interpretation = self.metadata.color_interpretation
        return interpretation.index("alpha") + 1 if "alpha" in interpretation else None

    @property
    def sample_window(self) -> Window:
        """The part of the image whose values determine its contrast stretch."""
        return Window(0, 0, self.width, self.height)

    @abstractmethod
    def read_window(self, window: Window, bands: tuple[int, ...], size: Size) -> NDArray[Any]:
        """Read `[height, width, bands]` from a window inside the image, resampled to `size`."""

    def read_mask(self, window: Window, size: Size) -> Mask | None:
        """Read the dataset-level validity mask `[height, width]`, or return None if there is none."""
        return None

    def close(self) -> None:  # noqa: B027 (an array has nothing to release)
        pass


class ArrayBackend(RasterBackend):
    def __init__(
        self, pixels: NDArray[Any], name: str = "the array", metadata: RasterMetadata = EMPTY_METADATA
    ) -> None:
        if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
            raise UserError(
                f"an image must be a numeric array [height, width] or [height, width, bands], "
                f"not {list(pixels.shape)} of {pixels.dtype}"
            )
        if pixels.ndim == 3 and pixels.shape[0] <= 4 and pixels.shape[2] > 16:
            raise UserError(f"an image must be channels-last; transpose {list(pixels.shape)} by (1, 2, 0)")
        self.name, self._pixels, self._metadata = name, np.atleast_3d(pixels), metadata
        self.height, self.width = pixels.shape[:2]
        self.is_8_bit = pixels.dtype == np.uint8

    @property
    def metadata(self) -> RasterMetadata:
        return self._metadata

    @property
    def pixels(self) -> NDArray[Any]:
        return self._pixels

    @property
    def band_count(self) -> int:
        return self.pixels.shape[2]

    def read_window(self, window: Window, bands: tuple[int, ...], size: Size) -> NDArray[Any]:
        x, y, width, height = window
        pixels = self.pixels[y : y + height, x : x + width]
        if bands != tuple(range(1, self.band_count + 1)):
            pixels = pixels[..., [band - 1 for band in bands]]
        if size == (width, height):
            return pixels
        if pixels.dtype == np.uint8:
            return apply_per_channel_group(
                lambda channels: cv2.resize(channels, size, interpolation=cv2.INTER_AREA), pixels
            )
        # Nearest-neighbor sampling, so that nodata values are not averaged into valid pixels.
        rows = ((np.arange(size[1]) + 0.5) * height / size[1]).astype(int)
        columns = ((np.arange(size[0]) + 0.5) * width / size[0]).astype(int)
        return pixels[rows[:, None], columns]


class OpenCVBackend(ArrayBackend):
    """An image that OpenCV decodes in full on the first read."""

    def __init__(self, path: Path, driver: str) -> None:
        self.name, self._path, self._driver = str(path), path, driver
        self._header = header = decoders.read_header(path, driver)
        self.width, self.height, self.is_8_bit = header.width, header.height, header.is_8_bit
        check_pixel_count(path, self.width, self.height)
        self._lock = threading.Lock()
        self._decoded_pixels: NDArray[Any] | None = None

    @cached_property
    def metadata(self) -> RasterMetadata:
        """Sidecar metadata, adjusted for the RGB order and EXIF orientation of the decoded pixels."""
        if not (sidecars := find_text_sidecars(self._path)):
            return EMPTY_METADATA
        from d2q.data.raster.gdal import read_sidecar_metadata  # GDAL is slow to import

        metadata = read_sidecar_metadata(self._path, self._driver, sidecars)
        transform = decoders.compute_orientation_transform(self._header)
        georeference = metadata.georeference and metadata.georeference.compose_transform(transform)
        return metadata._replace(georeference=georeference, color_interpretation=())

    @property
    def pixels(self) -> NDArray[Any]:
        with self._lock:
            if self._decoded_pixels is None:
                self._decoded_pixels = decoders.decode_image(self._path, self._header)
            return self._decoded_pixels

    @cached_property
    def alpha_band(self) -> int | None:
        return 4 if self._header.has_alpha and self.band_count == 4 else None

    def close(self) -> None:
        self._decoded_pixels = None
