"""Images that a Python caller holds: georeferenced arrays and open rasterio datasets."""

from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from affine import Affine
from numpy.typing import ArrayLike, NDArray

from d2q.data.raster.backends import ArrayBackend
from d2q.data.raster.georeference import Georeference
from d2q.errors import UserError
from d2q.geometry.crs import parse_crs


@runtime_checkable
class OpenDataset(Protocol):
    """Identifies a rasterio dataset or `WarpedVRT` without importing GDAL."""

    name: str

    def read_masks(self) -> NDArray[np.uint8]: ...


def get_dataset_name(dataset: OpenDataset) -> str:
    """Without a URL's query, which may be a credential."""
    return dataset.name.partition("?")[0]


@dataclass(frozen=True, eq=False)
class GeoreferencedArray:
    pixels: NDArray[Any]  # [H, W] or [H, W, bands]
    georeference: Georeference

    @classmethod
    def from_transform(cls, pixels: ArrayLike, transform: Affine | None, crs: object) -> Self:
        """`transform` maps pixel corners to `crs`: a rasterio or pyproj CRS, an EPSG code, text, or None."""
        # Six plain numbers are ambiguous, because GDAL and rasterio order them differently.
        if (
            not isinstance(transform, Affine)
            or transform.is_degenerate
            or not np.isfinite(transform[:6]).all()
        ):
            raise UserError(
                f"transform must be an invertible Affine, such as `dataset.transform`; got {transform!r}"
            )
        array = ArrayBackend(np.asarray(pixels))
        wkt = None if crs is None else parse_crs(crs.to_wkt() if hasattr(crs, "to_wkt") else str(crs))
        return cls(array.pixels, Georeference(transform, wkt, center=(array.width / 2, array.height / 2)))
