"""GDAL's C functions for remote files, where rasterio lacks them or would hold the GIL during a request."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_void_p

import rasterio.cache
from rasterio.errors import RasterioError

_GDAL_OF_RASTER = 0x02
_library = ctypes.CDLL(rasterio.cache.__file__)  # symbols resolve in the GDAL that rasterio links
_library.VSIGetFileMetadata.restype = _library.GDALOpenEx.restype = c_void_p
_library.GDALGetRasterBand.restype = c_void_p
_library.CSLFetchNameValue.restype = _library.GDALGetMetadataItem.restype = c_char_p


def fetch_version_headers(gdal_path: str) -> list[bytes | None]:
    """Return the values of the ETag and Last-Modified headers."""
    headers = c_void_p(_library.VSIGetFileMetadata(gdal_path.encode(), b"HEADERS", None))
    values = [_library.CSLFetchNameValue(headers, name) for name in (b"ETag", b"Last-Modified")]
    has_response = _library.CSLCount(headers) > 0
    _library.CSLDestroy(headers)
    if not has_response:
        raise RasterioError("no response")
    return values


def prefetch_tiff_directories(gdal_path: str) -> None:
    """Load the directories of the overviews and masks into GDAL's cache."""
    with _open_tiff(gdal_path) as dataset:
        _library.GDALGetOverviewCount(c_void_p(_library.GDALGetRasterBand(dataset, 1)))


@contextmanager
def open_block_index(gdal_path: str, plane_count: int) -> Iterator[Callable[[int, int], int]]:
    """Yield a function from a block's row and column to its bytes in the first `plane_count` bands."""
    with _open_tiff(gdal_path) as dataset:
        bands = [c_void_p(_library.GDALGetRasterBand(dataset, index + 1)) for index in range(plane_count)]

        def get_byte_count(row: int, column: int) -> int:
            key = f"BLOCK_SIZE_{column}_{row}".encode()  # a sparse block has none
            return sum(int(_library.GDALGetMetadataItem(band, key, b"TIFF") or 0) for band in bands)

        yield get_byte_count


@contextmanager
def _open_tiff(gdal_path: str) -> Iterator[c_void_p]:
    drivers = (c_char_p * 2)(b"GTiff", None)
    dataset = c_void_p(_library.GDALOpenEx(gdal_path.encode(), _GDAL_OF_RASTER, drivers, None, None))
    if not dataset:
        raise RasterioError("the header cannot be read")
    try:
        yield dataset
    finally:
        _library.GDALClose(dataset)
