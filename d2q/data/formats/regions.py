"""Annotated regions: the part of an image that is used for training and evaluation."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.formats.errors import ParseError, wrap_parse_errors
from d2q.data.formats.vector import VECTOR_SUFFIXES, read_layers
from d2q.data.formats.vector_projection import GeoreferencedExtent, VectorLayer
from d2q.data.parsers import read_text

REGION_SUFFIXES = tuple(f".region{suffix}" for suffix in (".wkt", ".geojson", *VECTOR_SUFFIXES))


def get_region_path(image: Path, suffix: str = ".region.wkt") -> Path:
    return image.with_name(image.stem + suffix)


def read_regions(image: Path, files: Collection[Path]) -> list[shapely.Geometry]:
    """Return the regions of `image` in pixels, from its WKT or vector sidecar files among `files`."""
    regions = []
    for suffix in REGION_SUFFIXES:
        if (path := get_region_path(image, suffix)) in files:
            with wrap_parse_errors(path.__str__):
                read_file = _read_wkt_region if suffix.endswith(".wkt") else _read_vector_regions
                regions += read_file(path, image)
    return regions


def _read_wkt_region(path: Path, image: Path) -> list[shapely.Geometry]:
    from d2q.data.raster.reader import read_image_size  # lazy: imports OpenCV

    text = read_text(path).strip()
    region = shapely.make_valid(shapely.from_wkt(text or "POLYGON EMPTY"), method="structure")
    # `convert` writes an empty polygon for a scene that does not intersect a shared region.
    if not (region.is_empty and text) and not (region & shapely.box(0, 0, *read_image_size(image))).area:
        raise ParseError("it holds no polygon that lies in its image; the coordinates are pixels")
    return [region]


def _read_vector_regions(path: Path, image: Path) -> list[shapely.Geometry]:
    extent, layers = GeoreferencedExtent.from_image_or_raise(image, path), map(VectorLayer, read_layers(path))
    geometries = [
        layer.project_geometry(extent, index)
        for layer in layers
        for index in layer.project_boxes(extent)[0].tolist()
    ]
    if not geometries:
        raise ParseError("it holds no polygon that lies in its image; export it with its CRS")
    return geometries


def rasterize_region(region: shapely.Geometry, x: int, y: int, width: int, height: int) -> NDArray[np.bool_]:
    """Return the `[height, width]` mask of a window's pixels whose centers are in `region`, in pixels."""
    from affine import Affine
    from rasterio.features import rasterize

    clipped_region: Any = shapely.intersection(region, shapely.box(x, y, x + width, y + height))
    geometries = [geometry for geometry in shapely.get_parts(clipped_region) if geometry.area]
    if not geometries:
        return np.zeros((height, width), bool)
    # Flipped vertically, because GDAL treats an identity transform as missing and warns.
    north_up_transform = Affine(1, 0, x, 0, -1, y + height)
    return rasterize(geometries, (height, width), transform=north_up_transform, dtype="uint8")[::-1].astype(
        bool
    )
