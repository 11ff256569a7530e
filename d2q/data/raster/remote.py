"""Reading a GeoTIFF over HTTP or from S3, through GDAL's virtual file systems and with its credentials."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import rasterio
import rasterio.cache
from numpy.typing import NDArray
from rasterio._err import CPLE_BaseError
from rasterio.enums import Interleaving
from rasterio.errors import RasterioError
from rasterio.session import DummySession

from d2q.data.raster import gdal, gdal_api
from d2q.data.raster.backends import RasterBackend
from d2q.data.raster.block_selection import BlockSelection
from d2q.data.raster.channels import Mask
from d2q.data.raster.gdal_backend import DatasetBackend
from d2q.data.raster.metadata import RasterMetadata, Size, Window
from d2q.data.raster.urls import RasterUrl
from d2q.errors import UserError

logger = logging.getLogger(__name__)

RETRY_DELAYS = (0.5, 2.0, 8.0)  # seconds
# By default GDAL waits forever on a stalled connection.
_TIMEOUTS = {
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
}
_PERMANENT_ERROR_PATTERN = re.compile(
    r"HTTP response code: 4(?!08|29)\d\d|Range downloading not supported|does not exist|AccessDenied"
    r"|Access Denied|credentials|AWS_SECRET_ACCESS_KEY|certificate"
)
_is_secret_in_use = ContextVar("is_secret_in_use", default=False)

# GDAL rounds requests to chunks, and its default of 16 KB exceeds a JPEG block. It reads this option once.
if rasterio.env.get_gdal_config("CPL_VSIL_CURL_CHUNK_SIZE") is None:
    rasterio.env.set_gdal_config("CPL_VSIL_CURL_CHUNK_SIZE", "2048")

# rasterio logs GDAL's messages, which quote any part of the URL.
for _name in ("rasterio", "rasterio._base", "rasterio._env", "rasterio._err", "rasterio._io"):
    logging.getLogger(_name).addFilter(lambda _: not _is_secret_in_use.get())


class RemoteBackend(RasterBackend):
    """It reconnects after a failed request. Once the retries are exhausted, every read fails at once."""

    def __init__(self, url: RasterUrl) -> None:
        self.name, self._url, self._lock = str(url), url, threading.Lock()
        self._connection: DatasetBackend | None = None
        self._error_message: str | None = None
        self._selection: BlockSelection | None = None
        self.version: tuple[object, ...] = ()  # changes when the remote file does
        self._initial = self._run_with_retries(lambda connection: connection)
        self.width, self.height, self.is_8_bit = (
            self._initial.width,
            self._initial.height,
            self._initial.is_8_bit,
        )

    @property
    def metadata(self) -> RasterMetadata:
        return self._initial.metadata

    @property
    def band_count(self) -> int:
        return self._initial.band_count

    @property
    def sample_window(self) -> Window:
        if (region := self._url.region) is None or region.is_empty:
            return super().sample_window
        (left, top), (right, bottom) = np.floor(region.bounds[:2]), np.ceil(region.bounds[2:])
        return Window(int(left), int(top), int(right - left), int(bottom - top))

    def read_window(self, window: Window, bands: tuple[int, ...], size: Size) -> NDArray[Any]:
        def read_parts(connection: DatasetBackend) -> NDArray[Any]:
            pixels = np.zeros((size[1], size[0], len(bands)), connection.dtype)
            for part, part_size, target in self._split_window(connection, window, size):
                pixels[target] = connection.read_window(part, bands, part_size)
            return pixels

        return self._run_with_retries(read_parts)

    def read_mask(self, window: Window, size: Size) -> Mask | None:
        def read_parts(connection: DatasetBackend) -> Mask | None:
            mask = np.zeros(size[::-1], bool)
            for part, part_size, target in self._split_window(connection, window, size):
                part_mask = connection.read_mask(part, part_size)
                mask[target] = True if part_mask is None else part_mask
            return None if mask.all() else mask

        return self._run_with_retries(read_parts)

    def get_block_selection(self) -> BlockSelection:
        """The blocks that may be fetched. The URL must have a region."""
        return self._run_with_retries(self._select_blocks)

    def _select_blocks(self, connection: DatasetBackend) -> BlockSelection:
        if self._selection is None or self._selection.region is not self._url.region:
            dataset = connection.dataset
            plane_count = dataset.count if dataset.interleaving == Interleaving.band else 1
            with gdal_api.open_block_index(self._url.gdal_path, plane_count) as get_byte_count:
                self._selection = BlockSelection(
                    self._url.region, (self.width, self.height), dataset.block_shapes[0][::-1], get_byte_count
                )
        return self._selection

    def _split_window(
        self, connection: DatasetBackend, window: Window, size: Size
    ) -> Iterator[tuple[Window, Size, tuple[slice, slice]]]:
        """Yield each part of `window` that may be fetched, and its size and slices in an output of `size`."""
        block_size = connection.dataset.block_shapes[0][::-1]
        origin, end = np.array(window[:2]), np.add(window[:2], window[2:])
        first, last = origin // block_size, (end - 1) // block_size
        blocks = None if self._url.region is None else self._select_blocks(connection).is_selected
        if blocks is None or (blocks := blocks[first[1] : last[1] + 1, first[0] : last[0] + 1]).all():
            yield window, size, np.s_[:, :]
            return
        for row, is_selected in enumerate(blocks):
            for start, stop in np.flatnonzero(np.diff(is_selected, prepend=False, append=False)).reshape(
                -1, 2
            ):
                low, high = ((first + np.array([[start, row], [stop, row + 1]])) * block_size).clip(
                    origin, end
                )
                target = ((np.array([low, high]) - origin) * np.divide(size, window[2:])).round().astype(int)
                (left, top), (right, bottom) = target.tolist()
                if left < right and top < bottom:
                    part = Window(*low.tolist(), *(high - low).tolist())
                    yield part, (right - left, bottom - top), np.s_[top:bottom, left:right]

    def _run_with_retries[T](self, operation: Callable[[DatasetBackend], T]) -> T:
        delays = iter(RETRY_DELAYS)
        with self._lock, self._enter_environment():
            while self._error_message is None:
                try:
                    self._connection = self._connection or self._connect()
                    return operation(self._connection)
                except (RasterioError, CPLE_BaseError) as error:
                    cause = gdal.describe_error(error, self._url.has_secret)
                    is_permanent = _PERMANENT_ERROR_PATTERN.search(str(error))
                self._connection = None
                if is_permanent or (delay := next(delays, None)) is None:
                    self._error_message = f"{self.name}: cannot read a GeoTIFF at this URL ({cause})"
                    self._error_message += "; rerun the command to resume" if self.version else ""
                else:
                    logger.warning("%s: a request failed (%s); retrying in %g s", self.name, cause, delay)
                    time.sleep(delay)
        raise UserError(self._error_message)

    @contextmanager
    def _enter_environment(self) -> Iterator[None]:
        """No sidecar is requested, and GDAL finds its own credentials."""
        options = {key: value for key, value in _TIMEOUTS.items() if key not in os.environ}
        if self._url.region is not None:
            # Parallel requests bypass GDAL's byte cache, so a block would be fetched again after its mask.
            options["GDAL_HTTP_MULTIRANGE"] = "SERIAL"
        token = _is_secret_in_use.set(self._url.has_secret)
        try:
            with rasterio.Env(DummySession(), GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", **options):
                yield
        finally:
            _is_secret_in_use.reset(token)

    def _connect(self) -> DatasetBackend:
        url = self._url
        rasterio.cache.invalidate(url.gdal_path)  # GDAL caches failures, and the bytes of earlier versions
        # A region's budget is in full-resolution blocks, and overviews would add to it.
        options = {} if url.region is None else {"OVERVIEW_LEVEL": "NONE"}
        dataset = gdal.open_remote_dataset(url, url.gdal_path, options)
        gdal_api.prefetch_tiff_directories(url.gdal_path)
        version = dataset.shape, *gdal_api.fetch_version_headers(url.gdal_path)
        if self.version and version != self.version:
            self._error_message = f"{self.name} changed while it was being read"
            raise UserError(self._error_message)
        self.version = version
        return DatasetBackend(dataset, self.name, gdal.read_raster_metadata(dataset))
