"""The single-layer GeoPackage writer. `vector_reader` reads its files."""

import shutil
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import shapely

from d2q.data.formats.vector import is_gdal_compatible_path
from d2q.errors import UserError
from d2q.geometry.boxes import orient_clockwise
from d2q.results.geo_boxes import GeoBoxes

GEOPACKAGE_FILE_NAME = "detections.gpkg"
LAYER_NAME = "detections"
_GEOMETRY_CHUNK_SIZE = 20_000  # a GEOS polygon takes far more memory than its WKB


def write_geopackage(path: Path, boxes: GeoBoxes, layer_name: str = LAYER_NAME) -> None:
    if is_gdal_compatible_path(path):
        return _write_layer(path.absolute(), boxes, layer_name)
    with TemporaryDirectory() as directory:
        _write_layer(temporary_path := Path(directory, GEOPACKAGE_FILE_NAME), boxes, layer_name)
        shutil.move(temporary_path, path)


def _write_layer(path: Path, boxes: GeoBoxes, layer_name: str) -> None:
    import pyogrio.raw

    chunks = np.array_split(boxes.corners, 1 + len(boxes) // _GEOMETRY_CHUNK_SIZE)
    polygons = (shapely.polygons(orient_clockwise(chunk)) for chunk in chunks)  # counterclockwise on a map
    geometries = np.concatenate([shapely.to_wkb(chunk) for chunk in polygons])
    # Version 1.2 opens without a warning in every QGIS that is still in use.
    options = dict(
        layer=layer_name, driver="GPKG", geometry_type="Polygon", dataset_options={"VERSION": "1.2"}
    )
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            pyogrio.raw.write(
                path, geometries, list(boxes.columns.values()), list(boxes.columns), crs=boxes.crs, **options
            )
        is_complete = pyogrio.read_info(path)["features"] == len(boxes)
    except (RuntimeError, RuntimeWarning):
        is_complete = False
    if not is_complete:
        raise UserError(f"{path.name} could not be written completely; the disk may be full")
