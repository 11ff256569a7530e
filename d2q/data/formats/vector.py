"""Readers of polygon layers in GeoJSON, Shapefile, GeoPackage and FlatGeobuf files.

GeoJSON is parsed here, because GDAL's driver is several times slower and does not identify a bad feature.
"""

import json
import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.diagnostics import Diagnostic
from d2q.data.formats.annotations import is_region_class
from d2q.data.formats.errors import ParseError, parse_items, wrap_parse_errors
from d2q.data.parsers import read_json
from d2q.errors import UserError, prefix_errors
from d2q.filesystem.atomic import escape_file_name
from d2q.geometry.boxes import FloatArray, merge_polygon_parts
from d2q.geometry.crs import WGS84, is_georeferenced_crs, parse_crs

# Format names and magic bytes. Without the check, GDAL could open a file as a VRT that references others.
_FORMAT_SIGNATURES = {
    ".shp": ("shapefile", b"\0\0\x27\x0a"),
    ".gpkg": ("geopackage", b"SQLite format 3\0"),
    ".fgb": ("flatgeobuf", b"fgb\x03"),
}
VECTOR_SUFFIXES = tuple(_FORMAT_SIGNATURES)
_LANGUAGE_DRIVER_OFFSET = 29  # in a .dbf header; 0 means no code page
_POLYGON_TYPES = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)


class PackedRings(NamedTuple):
    points: FloatArray  # [P, 2], the concatenated vertices of all rings
    point_counts: NDArray[np.int64]  # [N]

    @property
    def start_indices(self) -> NDArray[np.int64]:
        return np.cumsum(self.point_counts) - self.point_counts

    def compute_bounds(self) -> tuple[FloatArray, FloatArray]:
        """Return each ring's minimum and maximum (x, y), as two `[N, 2]` arrays."""
        if len(self.point_counts) and (self.point_counts == 4).all():  # fast path for quadrilaterals
            a, b, c, d = self.points.reshape(-1, 4, 2).swapaxes(0, 1)
            minimum = np.minimum(np.minimum(a, b), np.minimum(c, d))
            return minimum, np.maximum(np.maximum(a, b), np.maximum(c, d))
        start_indices = self.start_indices
        return np.minimum.reduceat(self.points, start_indices), np.maximum.reduceat(
            self.points, start_indices
        )

    def gather_rings(
        self, start_indices: NDArray[np.int64], point_counts: NDArray[np.int64]
    ) -> "PackedRings":
        """Gather the rings at `start_indices` `[M]`, in time proportional to their `point_counts` `[M]`."""
        offsets = np.repeat(start_indices - (np.cumsum(point_counts) - point_counts), point_counts)
        return PackedRings(self.points.take(offsets + np.arange(len(offsets)), axis=0), point_counts)


@dataclass(frozen=True, eq=False)
class VectorFeatures:
    path: Path
    format: str
    name: str  # the layer name in a multi-layer GeoPackage, otherwise the file stem
    declared_crs: str | None
    rings: PackedRings  # open rings; the parts of a multipolygon are concatenated
    fields: tuple[str, ...]
    get_column: Callable[[str], list[Any]]  # a field's values, with None for nulls
    get_geometry: Callable[[int], shapely.Geometry]  # by feature index, with parts and holes
    multipart_indices: NDArray[np.int64]  # of the features with several parts
    diagnostics: list[Diagnostic]

    def __len__(self) -> int:
        return len(self.rings.point_counts)

    def __str__(self) -> str:
        return str(self.path) if self.name == self.path.stem else f"{self.path}, layer {self.name}"

    @cached_property
    def crs(self) -> str | None:
        """The declared CRS, or WGS 84 if the coordinates can be degrees. None means the image's CRS."""
        return self.declared_crs or (WGS84 if (np.abs(self.extent) <= (360, 90)).all() else None)

    @cached_property
    def extent(self) -> FloatArray:
        """`[2, 2]`: the minimum (x, y) and the maximum (x, y), in CRS units."""
        x, y = self.rings.points.T
        return np.array([[x.min(), y.min()], [x.max(), y.max()]]) if len(self) else np.zeros((2, 2))

    def select_rings(self, indices: NDArray[np.int64]) -> PackedRings:
        return self.rings.gather_rings(self._start_indices[indices], self.rings.point_counts[indices])

    def find_field(self, names: tuple[str, ...]) -> str | None:
        """Return the first field that matches one of the lowercase `names`, ignoring case."""
        fields_by_name = {field.lower(): field for field in self.fields}
        return next((fields_by_name[name] for name in names if name in fields_by_name), None)

    @cached_property
    def _start_indices(self) -> NDArray[np.int64]:
        return self.rings.start_indices


def is_geojson(document: Any) -> bool:
    """Whether `document` is GeoJSON other than a STAC item, which is image metadata."""
    types = ("FeatureCollection", "Feature")
    return isinstance(document, dict) and document.get("type") in types and "stac_version" not in document


def read_geojson(path: Path, document: dict[str, Any]) -> VectorFeatures:
    """Pack the polygons of `document` into arrays, which take a tenth of the memory of its lists."""
    rings: list[list[Any]] = []
    properties: list[dict[str, Any]] = []
    complex_geometries: dict[int, dict[str, Any]] = {}  # those with holes or several parts
    diagnostics: list[Diagnostic] = []

    def add_feature(feature: dict[str, Any]) -> None:
        geometry = feature["geometry"]
        if geometry and geometry.get("type") == "GeometryCollection":
            merged = merge_polygon_parts(shapely.geometry.shape(geometry))
            geometry = geometry if merged.is_empty else json.loads(shapely.to_geojson(merged))
        parts = geometry and geometry.get("coordinates", True)
        geometry_type = geometry["type"] if parts else "null geometry"
        if geometry_type == "Polygon" and len(parts) == 1:
            ring = parts[0]
        elif geometry_type == "MultiPolygon" and len(parts) == len(parts[0]) == 1:  # as QGIS saves a polygon
            ring = parts[0][0]
        elif geometry_type in ("Polygon", "MultiPolygon"):
            complex_geometries[len(rings)] = geometry
            polygons = [parts] if geometry_type == "Polygon" else parts
            ring = [point for polygon in polygons for point in polygon[0]]
        else:
            diagnostics.append(Diagnostic("other-shape", f"{path}: a {geometry_type}"))
            return
        if ring[0] == ring[-1] and len(ring) > 1:
            ring.pop()
        rings.append(ring)
        properties.append(feature.get("properties") or {})

    features = document.get("features") if document["type"] != "Feature" else [document]
    parse_items(path, "feature", features, add_feature)
    try:
        points = _parse_positions(list(chain.from_iterable(rings)))
    except (ValueError, TypeError, OverflowError):
        parse_items(path, "polygon", rings, _parse_positions)  # identifies the invalid polygon
        raise
    packed_rings = PackedRings(points, np.fromiter(map(len, rings), np.int64))
    start_indices = packed_rings.start_indices
    rings.clear()

    @cache
    def get_column(field: str) -> list[Any]:
        with wrap_parse_errors(lambda: f"{path}, properties"):
            return [row.get(field) for row in properties]

    def get_geometry(index: int) -> shapely.Geometry:
        with wrap_parse_errors(lambda: f"{path}, polygon {index + 1}"):
            if index in complex_geometries:
                return shapely.force_2d(shapely.geometry.shape(complex_geometries[index]))
            start = start_indices[index]
            return shapely.Polygon(points[start : start + packed_rings.point_counts[index]])

    with wrap_parse_errors(lambda: f"{path}, properties"):
        fields = tuple(dict.fromkeys(chain.from_iterable(properties)))
    multipart = [index for index, geometry in complex_geometries.items() if geometry["type"] != "Polygon"]
    indices, crs = np.array(multipart, np.int64), _parse_crs_member(path, document.get("crs"))
    return VectorFeatures(
        path, "geojson", path.stem, crs, packed_rings, fields, get_column, get_geometry, indices, diagnostics
    )


def _parse_positions(positions: list[Any]) -> FloatArray:
    """Return `[P, 2]` coordinates, dropping z values."""
    if set(map(len, positions)) != {2}:
        positions = [(x, y) for x, y, *_ in positions]
    points = np.fromiter(chain.from_iterable(positions), float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ParseError("a coordinate is not a finite number")
    return points


def _parse_crs_member(path: Path, member: Any) -> str | None:
    if not member:
        return None
    with wrap_parse_errors(lambda: f"{path}, crs"), prefix_errors(f"{path}, crs"):
        if isinstance(member, str):
            return parse_crs(member)
        crs_properties = member["properties"]
        name = crs_properties.get("name") or crs_properties.get("urn") or f"EPSG:{crs_properties['code']}"
        return parse_crs(str(name))


def read_layers(path: Path) -> list[VectorFeatures]:
    """Read the layers of `path` that have geometry, skipping tables such as QGIS's styles."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    if path.suffix.lower() not in _FORMAT_SIGNATURES:
        if path.suffix.lower() in (".geojson", ".json") and is_geojson(document := read_json(path)):
            return [read_geojson(path, document)]
        raise UserError(f"{path}: it holds no polygon in GeoJSON, a Shapefile, a GeoPackage or a FlatGeobuf")
    import pyogrio

    _check_vector_file(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # about Z and M values and unclosed rings
            names = [name for name, geometry_type in pyogrio.list_layers(path.absolute()) if geometry_type]
            return [_read_layer(path, name, is_only_layer=len(names) == 1) for name in names]
    except (RuntimeError, shapely.errors.ShapelyError) as error:
        if path.suffix.lower() == ".gpkg" and "not recognized" in str(error):  # raster-only GeoPackage
            return []
        raise UserError(f"{path} is truncated or damaged: {error}") from None
    except UnicodeDecodeError:
        if _is_encoding_undeclared(path):
            raise UserError(
                f"{path}: its text is not UTF-8, and {path.stem}.cpg is missing; write the name of the "
                "encoding, such as GBK or ISO-8859-1, in that file"
            ) from None
        raise UserError(f"{path}: its text is not in its declared encoding; save it as UTF-8") from None


def is_gdal_compatible_path(path: Path) -> bool:
    """pyogrio parses a "!" in a path as an archive separator, and GDAL accepts only UTF-8 paths."""
    text = str(path.absolute())
    return "!" not in text and escape_file_name(text) == text


def _check_vector_file(path: Path) -> None:
    format_name, signature = _FORMAT_SIGNATURES[path.suffix.lower()]
    with path.open("rb") as file:
        if file.read(len(signature)) != signature:
            raise UserError(f"{path} is empty, damaged, or not a {format_name}")
    if not is_gdal_compatible_path(path):
        raise UserError(f"{path}: GDAL cannot open a path that contains a ! or is not UTF-8; rename it")
    for suffix in (".shx", ".dbf") if format_name == "shapefile" else ():
        if not _find_shapefile_part(path, suffix):
            raise UserError(f"{path}: its {suffix} file is missing; keep it beside the .shp file")


def _is_encoding_undeclared(path: Path) -> bool:
    """Whether `path` is a Shapefile with neither a .cpg file nor a code page in its .dbf header."""
    if path.suffix.lower() != ".shp" or _find_shapefile_part(path, ".cpg"):
        return False
    with (_find_shapefile_part(path, ".dbf") or path).open("rb") as file:
        return file.read(_LANGUAGE_DRIVER_OFFSET + 1).endswith(b"\0")


def _find_shapefile_part(path: Path, suffix: str) -> Path | None:
    return next(filter(Path.is_file, map(path.with_suffix, (suffix, suffix.upper()))), None)


def _read_layer(path: Path, layer: str, is_only_layer: bool) -> VectorFeatures:
    import pyogrio.raw

    encoding = "UTF-8" if _is_encoding_undeclared(path) else None  # pyogrio would assume Latin-1
    metadata, _, wkb, arrays = pyogrio.raw.read(
        path.absolute(), layer, encoding=encoding, force_2d=True, datetime_as_string=True
    )
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    for index in np.flatnonzero(shapely.get_type_id(geometries) == shapely.GeometryType.GEOMETRYCOLLECTION):
        if not (merged := merge_polygon_parts(geometries[index])).is_empty:
            geometries[index], wkb[index] = merged, merged.wkb
    geometry_types = shapely.get_type_id(geometries)
    point_counts = shapely.get_num_coordinates(geometries).astype(np.int64)
    is_polygon = np.isin(geometry_types, _POLYGON_TYPES) & (point_counts > 1)
    diagnostics = [
        Diagnostic("other-shape", f"{path}: a {shapely.GeometryType(type_id).name.lower()} shape", count)
        for type_id, count in Counter(map(int, np.compress(~is_polygon, geometry_types))).items()
    ]
    geometries, point_counts, wkb = geometries[is_polygon], point_counts[is_polygon], wkb[is_polygon]
    closing_indices = np.cumsum(point_counts) - 1
    points = np.delete(shapely.get_coordinates(geometries), closing_indices, axis=0)
    if not np.isfinite(points).all():
        raise UserError(f"{path}: a coordinate is not a finite number")
    columns = {field: values[is_polygon] for field, values in zip(metadata["fields"], arrays, strict=True)}

    def get_column(field: str) -> list[Any]:
        values = columns.get(field, np.full(len(point_counts), None))
        if values.dtype.kind == "f":  # pyogrio returns nulls as NaN, even in an integer field
            return [None if math.isnan(value) else value for value in values.tolist()]
        return values.tolist()

    crs = parse_crs(metadata["crs"]) if metadata["crs"] else None
    return VectorFeatures(
        path,
        _FORMAT_SIGNATURES[path.suffix.lower()][0],
        path.stem if is_only_layer and not is_region_class(layer) else layer,
        crs if is_georeferenced_crs(crs) else None,
        PackedRings(points, point_counts - 1),
        tuple(columns),
        get_column,
        lambda index: shapely.from_wkb(wkb[index], on_invalid="fix"),
        np.flatnonzero(shapely.get_num_geometries(geometries) > 1),
        diagnostics,
    )
