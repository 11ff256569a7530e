"""Windowed reading with GDAL: TIFF, JPEG 2000, NITF, ERDAS, ENVI and VRT."""

import threading
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from PIL import ExifTags, TiffImagePlugin
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import RasterioError

from d2q.data.raster import gdal
from d2q.data.raster.backends import ArrayBackend, RasterBackend
from d2q.data.raster.channels import Mask
from d2q.data.raster.decoders import apply_exif_orientation
from d2q.data.raster.files import find_text_sidecars, get_overview_path
from d2q.data.raster.in_memory import get_dataset_name
from d2q.data.raster.metadata import RasterMetadata, Size, Window, check_pixel_count
from d2q.data.raster.vrt import load_vrt
from d2q.errors import UserError

_MAX_TIFF_PAGES = 512


def open_gdal_backend(path: Path, driver: str, is_mosaic_member: bool = False) -> RasterBackend:
    if is_mosaic_member and driver == "GTiff":  # the mosaic has the georeferencing, which is slow to parse
        return GdalBackend(path, driver, GEOREF_SOURCES="NONE")
    backend = GdalBackend(path, driver)
    # GIS software ignores the TIFF orientation tag; image viewers and annotation tools apply it.
    if (
        driver != "GTiff"
        or backend.metadata.georeference
        or (orientation := _read_tiff_orientation(path)) == 1
    ):
        return backend
    check_pixel_count(path, backend.width, backend.height)
    size = backend.width, backend.height
    pixels = backend.read_window(Window(0, 0, *size), tuple(range(1, backend.band_count + 1)), size)
    backend.close()
    return ArrayBackend(apply_exif_orientation(pixels, orientation), str(path), backend.metadata)


def _read_tiff_orientation(path: Path) -> int:
    with path.open("rb") as file, gdal.WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore"):
        header = file.read(16)
        if header.startswith(b"MM\0+"):  # big-endian BigTIFF, which Pillow cannot parse
            return 1
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2] == ord("+") else header[:8])
        file.seek(tags.next)
        tags.load(file)
        return tags.get(ExifTags.Base.Orientation, 1)


class DatasetBackend(RasterBackend):
    """An open dataset, which its owner closes. Reads need external locking, and raise `RasterioError`."""

    def __init__(self, dataset: rasterio.DatasetReader, name: str, metadata: RasterMetadata) -> None:
        check_pixel_count(f"{name}, one block", *dataset.block_shapes[0][::-1])
        self.name, self.dataset, self._metadata = name, dataset, metadata
        self.width, self.height = dataset.width, dataset.height
        self._has_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
        self._palette = None
        self._stored_dtype = np.result_type(*{dtype.replace("_int16", "64") for dtype in dataset.dtypes})
        self.dtype = np.zeros(0, self._stored_dtype).real.dtype  # of what `read_window` returns
        if dataset.colorinterp[0] == ColorInterp.palette:
            colormap = dataset.colormap(1)
            self._palette = np.array([colormap[index] for index in range(len(colormap))], np.uint8)
            # GDAL makes the nodata entry transparent.
            rgba = ("red", "green", "blue", "alpha")
            self._metadata = metadata._replace(nodata=None, color_interpretation=rgba)
            self.dtype = self._palette.dtype
        self.is_8_bit = dataset.dtypes[0] == "uint8" or self._palette is not None

    @property
    def metadata(self) -> RasterMetadata:
        return self._metadata

    @property
    def band_count(self) -> int:
        return len(self._metadata.color_interpretation)

    def read_window(self, window: Window, bands: tuple[int, ...], size: Size) -> NDArray[Any]:
        if self._palette is not None:
            indices = self._run_read(self.dataset.read, window, indexes=1, out_shape=size[::-1])
            return self._palette[:, [band - 1 for band in bands]].take(indices, axis=0, mode="clip")
        # GDAL interleaves bands as it copies, which is faster than a separate transpose.
        pixels = np.empty((size[1], size[0], len(bands)), self._stored_dtype)
        self._read_planes(window, bands, pixels.transpose(2, 0, 1))
        return np.abs(pixels) if pixels.dtype.kind == "c" else pixels  # amplitude of complex SAR data

    def read_mask(self, window: Window, size: Size) -> Mask | None:
        if not self._has_mask:
            return None
        return self._run_read(self.dataset.read_masks, window, indexes=1, out_shape=size[::-1]) > 0

    def _read_planes(self, window: Window, bands: tuple[int, ...], planes: NDArray[Any]) -> None:
        """Fill `planes` `[bands, height, width]`."""
        self._run_read(
            self.dataset.read, window, indexes=list(bands), out=planes, resampling=Resampling.average
        )

    def _run_read(self, read: Any, window: tuple[float, ...], **options: Any) -> NDArray[Any]:
        return read(window=rasterio.windows.Window(*window), **options)


class CallerDatasetBackend(DatasetBackend):
    """A dataset that the caller opened, with any driver and options."""

    _lock = threading.RLock()  # shared, because one dataset may have several backends

    def __init__(self, dataset: rasterio.DatasetReader) -> None:
        name = get_dataset_name(dataset)
        if dataset.closed:
            raise UserError(f"{name}: the dataset is closed; detect and draw inside its `with` block")
        if dataset.mode == "w" or not dataset.count:
            raise UserError(f"{name}: the dataset has no readable bands")
        with self._lock:
            super().__init__(dataset, name, gdal.read_raster_metadata(dataset))

    def _run_read(self, read: Any, window: tuple[float, ...], **options: Any) -> NDArray[Any]:
        try:
            with self._lock:
                return super()._run_read(read, window, **options)
        except RasterioError as error:
            cause = gdal.describe_error(error, has_secret=self.name != self.dataset.name)
            raise UserError(f"{self.name}: the dataset cannot be read ({cause})") from None


class GdalBackend(DatasetBackend):
    """A local file, with the sidecars that d2q has checked."""

    def __init__(self, path: Path, driver: str, **open_options: str) -> None:
        self._path, sidecars = path, find_text_sidecars(path)
        vrt = load_vrt(path) if driver == "VRT" else None
        dataset = gdal.open_isolated_dataset(path, driver, vrt.text if vrt else None, **open_options)
        self._coverage = vrt.coverage if vrt else None
        if sidecars and driver != "VRT":
            metadata = gdal.read_sidecar_metadata(path, driver, sidecars)
        else:
            metadata = gdal.apply_prj_sidecar(gdal.read_raster_metadata(dataset), sidecars)
        super().__init__(dataset, str(path), metadata)
        self._lock = threading.Lock()  # GDAL dataset handles are not thread-safe
        self._overview: rasterio.DatasetReader | None = None
        is_gray_tiff = driver == "GTiff" and len(self._metadata.color_interpretation) == 1
        self._pages = self._open_band_pages() if is_gray_tiff else []

    @property
    def band_count(self) -> int:
        return len(self._pages) or super().band_count

    def read_mask(self, window: Window, size: Size) -> Mask | None:
        if self._has_mask or self._coverage is None:
            return super().read_mask(window, size)
        # GDAL reads the gaps between a VRT's sources as zeros, and reports them as valid.
        bounds = (self._coverage.reshape(-1, 2, 2) - window[:2]) * np.divide(size, window[2:])
        bounds = bounds.round().clip(0, size).astype(int)
        mask = np.zeros(size[::-1], bool)
        for (left, top), (right, bottom) in bounds[(bounds[:, 0] < bounds[:, 1]).all(axis=1)].tolist():
            mask[top:bottom, left:right] = True
        return None if mask.all() else mask

    def close(self) -> None:
        for dataset in filter(None, (self.dataset, self._overview, *self._pages)):
            dataset.close()

    def _read_planes(self, window: Window, bands: tuple[int, ...], planes: NDArray[Any]) -> None:
        average = Resampling.average
        if self._pages:
            for plane, band in zip(planes, bands, strict=True):
                self._run_read(self._pages[band - 1].read, window, indexes=1, out=plane, resampling=average)
        else:
            dataset, source_window = self._select_overview(window, (planes.shape[2], planes.shape[1]))
            self._run_read(dataset.read, source_window, indexes=list(bands), out=planes, resampling=average)

    def _open_band_pages(self) -> list[rasterio.DatasetReader]:
        """Open equally sized grayscale TIFF pages as bands, following Ultralytics and tifffile."""
        names = [name for key, name in self.dataset.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")]
        if len(names) > _MAX_TIFF_PAGES:
            raise UserError(
                f"{self.name} has {len(names):,} pages, which exceeds the limit of {_MAX_TIFF_PAGES}"
            )
        pages = [gdal.open_isolated_dataset(self._path, "GTiff", name) for name in names]
        layouts = {(page.shape, page.dtypes) for page in pages}
        return pages if len(layouts) == 1 else []

    def _select_overview(
        self, window: Window, size: Size
    ) -> tuple[rasterio.DatasetReader, tuple[float, ...]]:
        """Return the dataset to read and `window` in its pixels: the .ovr file if its resolution suffices."""
        if 2 * size[0] <= window.width + 1 and not self._overview and get_overview_path(self._path).is_file():
            with suppress(UserError):  # overviews are only an optimization
                self._overview = gdal.open_isolated_dataset(get_overview_path(self._path), "GTiff")
        if (overview := self._overview) and overview.dtypes == self.dataset.dtypes:
            scales = [overview.width / self.width, overview.height / self.height]
            source_window = np.multiply(window, scales * 2)
            if (source_window[2:] + 1 > size).all() and size[0] < window.width:
                return overview, tuple(source_window)
        return self.dataset, window

    def _run_read(self, read: Any, window: tuple[float, ...], **options: Any) -> NDArray[Any]:
        try:
            # Drivers other than GTiff open more files during a read.
            environment = nullcontext() if self.dataset.driver == "GTiff" else gdal.disable_sibling_search()
            with self._lock, environment:
                return super()._run_read(read, window, **options)
        except RasterioError as error:
            cause = error.__cause__ or error
            raise UserError(f"{self.name}: the image is truncated or damaged ({cause})") from None
