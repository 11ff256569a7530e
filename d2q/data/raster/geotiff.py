"""Block-wise GeoTIFF writing."""

import warnings
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

from d2q.data.raster.gdal import WARNING_FILTER_LOCK
from d2q.data.raster.georeference import Georeference
from d2q.data.raster.metadata import Size
from d2q.errors import UserError

Block = tuple[tuple[int, int], NDArray[Any]]  # top-left x and y in px, and pixels `[h, w, bands]`
_CREATION_OPTIONS = dict(tiled=True, compress="deflate", zlevel=1, bigtiff="if_safer")


def write_geotiff(
    path: Path,
    size: Size,
    blocks: Iterable[Block],
    georeference: Georeference | None,
    color_interpretation: Sequence[str],
    **profile: Any,
) -> None:
    """Write `blocks` to a tiled GeoTIFF of `size` px, and verify them by reading them back.

    `color_interpretation` is as in `RasterMetadata`. `profile` has rasterio's `count`, `dtype` and other
    creation options.
    """
    checksums, options = [], _CREATION_OPTIONS | _build_georeference_options(georeference) | profile
    with (
        WARNING_FILTER_LOCK,
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
    ):
        try:
            with rasterio.open(path, "w", "GTiff", *size, **options) as file:
                if color_interpretation:
                    members = ColorInterp.__members__
                    file.colorinterp = [
                        members.get(name, ColorInterp.undefined) for name in color_interpretation
                    ]
                for (x, y), pixels in blocks:
                    window = ((y, y + pixels.shape[0]), (x, x + pixels.shape[1]))
                    bands = np.ascontiguousarray(pixels.transpose(2, 0, 1))
                    file.write(bands, window=window)
                    checksums.append((window, zlib.crc32(bands.data)))
            # GDAL only logs errors that occur on close, such as a full disk.
            with rasterio.open(path, driver="GTiff") as file:
                is_complete = all(
                    zlib.crc32(file.read(window=window).data) == crc for window, crc in checksums
                )
        except rasterio.errors.RasterioError:
            is_complete = False
    if not is_complete:
        raise UserError(f"{path.name} was not written completely; the disk may be full")


def _build_georeference_options(georeference: Georeference | None) -> dict[str, Any]:
    if georeference is None:
        return {}
    if georeference.gcps:
        inverse = ~georeference.transform
        gcps = [
            GroundControlPoint(*(inverse @ (gcp.col, gcp.row))[::-1], gcp.x, gcp.y, gcp.z)
            for gcp in georeference.gcps
        ]
        return dict(gcps=gcps, crs=georeference.crs)
    if georeference.rpcs:
        return dict(rpcs=georeference.rpcs)
    return dict(transform=georeference.transform, crs=georeference.crs)
