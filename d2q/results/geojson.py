"""The RFC 7946 GeoJSON writer. `vector_reader` reads its files."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely

from d2q.geometry.boxes import FloatArray, orient_clockwise
from d2q.geometry.crs import WGS84, get_polar_crs, reproject_points, reproject_polygons
from d2q.results.geo_boxes import GeoBoxes

_FEATURE_CHUNK_SIZE = 20_000
# Degrees. Close to a pole, a box's edges are curves in longitude and latitude, and need more vertices.
_MAX_LONGITUDE_SPAN, _POLAR_LATITUDE = 1, 80
# String formatting is several times faster than json.dumps. Eight decimals of a degree are a millimeter.
_POLYGON_TEMPLATE = '{"type":"Polygon","coordinates":[[' + ",".join(["[%.8f,%.8f]"] * 5) + "]]}"


def write_geojson(path: Path, boxes: GeoBoxes) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(format_geojson(boxes))


def format_geojson(boxes: GeoBoxes) -> Iterator[str]:
    """Yield the text in chunks. `boxes` are in longitude and latitude or, without a CRS, in pixels."""
    yield '{"type":"FeatureCollection","features":['
    for start in range(0, len(boxes), _FEATURE_CHUNK_SIZE):
        yield ",\n" if start else "\n"
        yield ",\n".join(_format_features(boxes[start : start + _FEATURE_CHUNK_SIZE]))
    yield "\n]}\n"


def _format_features(boxes: GeoBoxes) -> list[str]:
    properties = ",".join(f'"{name}":%s' for name in boxes.columns)
    feature = '{"type":"Feature","properties":{' + properties + '},"geometry":%s}'
    columns = [column.tolist() for column in boxes.columns.values()]
    for values in (column for column in columns if isinstance(column[0], str)):
        quoted = {text: json.dumps(text, ensure_ascii=False) for text in set(values)}
        values[:] = map(quoted.__getitem__, values)
    for values, column in zip(columns, boxes.columns.values(), strict=True):
        for index in np.flatnonzero(np.isnan(column)).tolist() if column.dtype.kind == "f" else ():
            values[index] = "null"
    geometries = _format_geometries(boxes.corners, is_geographic=boxes.crs is not None)
    return [feature % row for row in zip(*columns, geometries, strict=True)]


def _format_geometries(corners: FloatArray, is_geographic: bool) -> list[str]:
    """Format `corners` `[N, 4, 2]` as closed counterclockwise rings, split at the antimeridian."""
    rings = corners.copy()
    longitudes = rings[..., 0]
    if is_geographic:
        longitudes -= 360 * np.round((longitudes - longitudes[:, :1]) / 360)
        longitudes -= 360 * np.floor((longitudes.min(axis=1, keepdims=True) + 180) / 360)
    rings = orient_clockwise(rings)  # on screen, where y points down; that is counterclockwise on a map

    texts = [_POLYGON_TEMPLATE % tuple(ring) for ring in rings[:, [0, 1, 2, 3, 0]].reshape(-1, 10).tolist()]
    is_polar = (np.ptp(longitudes, axis=1) > _MAX_LONGITUDE_SPAN) & (np.abs(rings[:, 0, 1]) > _POLAR_LATITUDE)
    for index in np.flatnonzero(is_polar | (longitudes.max(axis=1) > 180)) if is_geographic else ():
        if is_polar[index]:
            crs = get_polar_crs(rings[index, 0, 1])
            (shape,) = reproject_polygons([shapely.polygons(reproject_points(rings[index], WGS84, crs))], crs)
        else:
            copies = shapely.polygons([rings[index], rings[index] - (360, 0)])
            shape = shapely.union_all(shapely.clip_by_rect(copies, -180, -90, 180, 90))
        texts[index] = shapely.to_geojson(shapely.orient_polygons(shape))
    return texts
