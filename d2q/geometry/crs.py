"""Coordinate reference systems (CRS), geodesic measurements and polygon reprojection.

A CRS is passed as WKT. x is east and y is north.

A geographic polygon is in WGS 84, with longitudes from -180 to 180. It is split at the antimeridian, closed
along any pole that it contains, and densified so that Shapely's planar operations are accurate.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from shapely.affinity import translate

from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray, repair_geometry

GeometryArray = NDArray[np.object_]
PointTransform = Callable[[FloatArray], FloatArray]

WGS84 = "EPSG:4326"
GROUND_TOLERANCE = 0.002  # m between a transformed edge and its polyline
PIXEL_TOLERANCE = 0.01  # px
_SPLIT_FRACTION = 0.4  # not 0.5, where an edge that is transformed to an S curve crosses its chord
_MAX_SPLIT_DEPTH = 60
_MAX_WRAPPED_EXTENT = 5e6  # m
_MAX_AREA_EDGE = 0.01  # degrees
_EQUAL_AREA_CRS = "+proj=cea +datum=WGS84"
_WORLD = shapely.box(-180, -90, 180, 90)


@cache
def _import_pyproj() -> ModuleType:
    import pyproj

    pyproj.network.set_network_enabled(False)  # conda enables it, and PROJ would then download grids
    return pyproj


@lru_cache(maxsize=256)
def _get_pyproj_crs(crs: str) -> Any:
    try:
        return _import_pyproj().CRS.from_user_input(crs)
    except _import_pyproj().exceptions.CRSError:
        raise UserError(f"{crs[:80]!r} is not a coordinate system that PROJ knows") from None


def parse_crs(text: str) -> str:
    """Convert an authority code, a URN, a PROJ string or any WKT dialect to WKT."""
    return _get_pyproj_crs(text.strip()).to_wkt()


def get_crs_name(crs: str) -> str:
    return _get_pyproj_crs(crs).name


def is_georeferenced_crs(crs: str | None) -> bool:
    """Return whether `crs` is geographic or projected, rather than None or a local engineering CRS."""
    return crs is not None and (_get_pyproj_crs(crs).is_geographic or _get_pyproj_crs(crs).is_projected)


@lru_cache(maxsize=256)
def is_same_crs(first: str | None, second: str | None) -> bool:
    if first is None or second is None or first == second:
        return first == second
    return _get_pyproj_crs(first).equals(_get_pyproj_crs(second), ignore_axis_order=True)


def reproject_points(points: FloatArray, source: str | None, target: str | None) -> FloatArray:
    """Reproject `points` `[..., 2]`; infinite outside `target`'s domain, unchanged if a CRS is None."""
    if source is None or target is None or is_same_crs(source, target):
        return points
    return np.stack(_get_transformer(source, target).transform(points[..., 0], points[..., 1]), axis=-1)


@lru_cache(maxsize=256)
def _get_transformer(source: str, target: str) -> Any:
    try:
        return _import_pyproj().Transformer.from_crs(
            _get_pyproj_crs(source), _get_pyproj_crs(target), always_xy=True
        )
    except _import_pyproj().exceptions.ProjError:
        message = f"there is no transformation from {get_crs_name(source)} to {get_crs_name(target)}"
        raise UserError(message) from None


def is_geographic_crs(crs: str | None) -> bool:
    return crs is not None and _get_pyproj_crs(crs).is_geographic


def get_polar_crs(latitude: float) -> str:
    """Return the polar stereographic CRS of the hemisphere of `latitude`."""
    return "EPSG:5041" if latitude > 0 else "EPSG:5042"


@lru_cache(maxsize=256)
def get_x_period(crs: str | None) -> float | None:
    """Return the change in x over 360° of longitude in a geographic or cylindrical CRS, else None."""
    if crs is None or not is_georeferenced_crs(crs):
        return None
    geodetic = _get_pyproj_crs(crs).geodetic_crs
    full_circle = round(math.tau / geodetic.axis_info[0].unit_conversion_factor, 9)
    if _get_pyproj_crs(crs).is_geographic:
        return full_circle
    # A cell of one unit, away from the round longitudes at which projections are cut.
    cell = np.array([[10.25, 10], [11.25, 10], [10.25, 50], [11.25, 50]])
    try:
        x = reproject_points(cell, geodetic.to_wkt(), crs)[:, 0]
    except UserError:
        return None
    is_cylindrical = np.isfinite(x).all() and np.allclose(x[:2], x[2:], rtol=0, atol=1e-6)
    return float(abs(x[1] - x[0]) * full_circle) if is_cylindrical else None


def unwrap_x(x: FloatArray, reference: ArrayLike, period: float = 360.0) -> FloatArray:
    """Shift `x`, by default longitudes, by whole periods to within half a `period` of `reference`."""
    with np.errstate(invalid="ignore"):
        return x - period * np.round((x - np.asarray(reference)) / period)


def unwrap_boxes(corners: FloatArray, crs: str | None) -> FloatArray:
    """Make boxes `[N, 4, 2]` in `crs` continuous in x where they cross the antimeridian."""
    if (period := get_x_period(crs)) is None:
        return corners
    return np.stack([unwrap_x(corners[..., 0], corners[:, :1, 0], period), corners[..., 1]], axis=-1)


def are_valid_coordinates(lon_lat: FloatArray) -> NDArray[np.bool_]:
    """Return whether `lon_lat` `[..., 2]`, in degrees, is in range. Longitudes may be off by one period."""
    return (np.abs(lon_lat[..., 0]) <= 540) & (np.abs(lon_lat[..., 1]) <= 90)


@cache
def _get_ellipsoid() -> Any:
    return _import_pyproj().Geod(ellps="WGS84")


def compute_geodesic_inverse(starts: FloatArray, ends: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return distances in meters and azimuths in degrees, both `[N]`, between lon/lat points `[N, 2]`."""
    bearings, _, distances = _get_ellipsoid().inv(*starts.T, *ends.T)
    return distances, bearings


def compute_east_north_offsets(lon_lat: FloatArray) -> FloatArray:
    """Return meters east and north `[N, K, 2]` of `lon_lat` `[N, K, 2]` from each row's first point."""
    origins = np.broadcast_to(lon_lat[:, :1], lon_lat.shape)
    distances, bearings = compute_geodesic_inverse(origins.reshape(-1, 2), lon_lat.reshape(-1, 2))
    directions = np.column_stack([np.sin(np.radians(bearings)), np.cos(np.radians(bearings))])
    return (distances[:, None] * directions).reshape(lon_lat.shape)


def compute_geodesic_centers(lon_lat: FloatArray) -> FloatArray:
    """Return the geodesic centers `[N, 2]` of `lon_lat` `[N, K, 2]`, with longitudes from -180 to 180."""
    east, north = compute_east_north_offsets(lon_lat).mean(axis=1).T
    bearings, distances = np.degrees(np.arctan2(east, north)), np.hypot(east, north)
    return np.column_stack(_get_ellipsoid().fwd(*lon_lat[:, 0].T, bearings, distances)[:2])


def project_conformally(points: FloatArray, crs: str) -> FloatArray:
    """Project `points` `[..., 2]` to meters in a local stereographic CRS, which preserves box IoU."""
    lon_lat = reproject_points(points, crs, WGS84)
    longitude, latitude = lon_lat.reshape(-1, 2)[0].round()
    return reproject_points(lon_lat, WGS84, f"+proj=stere +lon_0={longitude} +lat_0={latitude} +datum=WGS84")


class _Rings(NamedTuple):
    points: FloatArray  # [P, 2]
    ring_indices: NDArray[np.intp]  # [P]
    polygon_indices: NDArray[np.intp]  # for each ring
    geometry_indices: NDArray[np.intp]  # for each polygon

    def build_polygons(self) -> GeometryArray:
        if not len(self.points):
            return np.zeros(0, object)
        rings = shapely.linearrings(self.points, indices=self.ring_indices)
        return np.asarray(shapely.polygons(rings, indices=self.polygon_indices))


def reproject_polygons(geometries: ArrayLike, crs: str) -> GeometryArray:
    """Convert `geometries` `[N]`, whose edges are straight in `crs`, to geographic polygons `[N]`."""
    geometries = np.array(geometries, object)
    transform = partial(reproject_points, source=crs, target=WGS84)
    if (period := get_x_period(crs)) is None:
        return transform_to_geographic(geometries, transform)
    left, _, right, _ = shapely.bounds(geometries).T
    is_wide = right - left > period / 2
    results = np.empty(len(geometries), object)
    results[~is_wide] = transform_to_geographic(geometries[~is_wide], transform)
    for index in np.flatnonzero(is_wide):
        parts = [_reproject_wide_polygon(part, crs, period) for part in shapely.get_parts(geometries[index])]
        results[index] = shapely.union_all(parts)
    return results


def transform_to_geographic(
    geometries: ArrayLike, transform: PointTransform, tolerance: float = GROUND_TOLERANCE
) -> GeometryArray:
    """Return geographic polygons `[N]`. `transform` maps points to lon/lat; `tolerance` is in meters."""

    def transform_checked(points: FloatArray) -> FloatArray:
        if not are_valid_coordinates(lon_lat := transform(points)).all():
            raise UserError(
                "its coordinates lie outside the valid longitude and latitude range; "
                "check its coordinate system"
            )
        return np.column_stack([unwrap_x(lon_lat[:, 0], 0.0), lon_lat[:, 1]])

    rings = _transform_rings(geometries, transform_checked, _compute_geodesic_errors, tolerance)
    polygons = rings.build_polygons()
    is_crossing = (np.abs(np.diff(rings.points[:, 0])) > 180) & (np.diff(rings.ring_indices) == 0)
    for index in np.unique(rings.polygon_indices[rings.ring_indices[1:][is_crossing]]):
        shell, *holes = map(_convert_ring_to_polygon, shapely.get_rings(polygons[index]))
        polygons[index] = shapely.difference(shell, shapely.union_all(holes)) if holes else shell
    return _group_polygons(polygons, rings.geometry_indices, np.size(geometries))


def transform_to_pixels(geometries: ArrayLike, transform: PointTransform) -> shapely.Geometry:
    """Return the union of geographic polygons in pixel coordinates, to which `transform` maps lon/lat."""
    rings = _transform_rings(geometries, transform, _compute_planar_errors, PIXEL_TOLERANCE)
    if not np.isfinite(rings.points).all():
        raise UserError("its georeferencing cannot be inverted; check its coordinate system")
    return shapely.union_all(repair_geometry(rings.build_polygons()))


def compute_ellipsoidal_areas(geometries: ArrayLike) -> FloatArray:
    """Return the areas `[N]` in m² on the WGS 84 ellipsoid of geographic polygons of any size."""
    densified = shapely.segmentize(np.asarray(geometries, object), _MAX_AREA_EDGE)
    transform = partial(reproject_points, source=WGS84, target=_EQUAL_AREA_CRS)
    return shapely.area(shapely.transform(densified, transform))


def _reproject_wide_polygon(polygon: shapely.Geometry, crs: str, period: float) -> shapely.Geometry:
    """Reproject a polygon whose x coordinates span over half of the `period` of `crs`.

    Software that reprojects only the vertices writes a small polygon on the antimeridian with x jumping by
    nearly a period. The geodesic extent of its vertices distinguishes it from a global polygon.
    """
    shell = shapely.get_coordinates(shapely.get_exterior_ring(polygon))
    jumps = np.abs(np.diff(shell[:, 0])) / period
    lon_lat = reproject_points(shell, crs, WGS84)
    extent = compute_geodesic_inverse(np.broadcast_to(lon_lat[0], lon_lat.shape), lon_lat)[0].max()
    if 0.5 < jumps.max() < 1 - 1e-9 and extent < _MAX_WRAPPED_EXTENT:
        if round((np.unwrap(shell[:, 0], period=period)[-1] - shell[0, 0]) / period):  # it encloses a pole
            polar_crs = get_polar_crs(lon_lat[0, 1])
            polygon = shapely.transform(polygon, partial(reproject_points, source=crs, target=polar_crs))
            return reproject_polygons([polygon], polar_crs)[0]
        polygon = shapely.transform(
            polygon, lambda xy: np.column_stack([unwrap_x(xy[:, 0], shell[0, 0], period), xy[:, 1]])
        )
    densified = shapely.segmentize(repair_geometry(polygon), period / 8)
    return transform_to_geographic([densified], partial(reproject_points, source=crs, target=WGS84))[0]


def _transform_rings(
    geometries: ArrayLike,
    transform: PointTransform,
    compute_errors: Callable[[FloatArray, FloatArray, FloatArray], FloatArray],
    tolerance: float,
) -> _Rings:
    """Transform the polygons in `geometries`, splitting each edge until its error is within `tolerance`."""
    polygons, geometry_indices = _extract_polygons(np.asarray(geometries, object))
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    sources, ring_indices = shapely.get_coordinates(rings, return_index=True)
    targets, edges = transform(sources), np.flatnonzero(np.diff(ring_indices) == 0)
    for _ in range(_MAX_SPLIT_DEPTH):
        if not len(edges):
            break
        new_sources = sources[edges] + _SPLIT_FRACTION * (sources[edges + 1] - sources[edges])
        new_targets = transform(new_sources)
        is_split = compute_errors(targets[edges], targets[edges + 1], new_targets) > tolerance
        edges = edges[is_split]
        sources = np.insert(sources, edges + 1, new_sources[is_split], axis=0)
        targets = np.insert(targets, edges + 1, new_targets[is_split], axis=0)
        ring_indices = np.insert(ring_indices, edges + 1, ring_indices[edges])
        edges = ((edges + np.arange(len(edges)))[:, None] + np.arange(2)).ravel()
    return _Rings(targets, ring_indices, polygon_indices, geometry_indices)


def _compute_geodesic_errors(starts: FloatArray, ends: FloatArray, actual: FloatArray) -> FloatArray:
    ends = np.column_stack([unwrap_x(ends[:, 0], starts[:, 0]), ends[:, 1]])
    return compute_geodesic_inverse(starts + _SPLIT_FRACTION * (ends - starts), actual)[0]


def _compute_planar_errors(starts: FloatArray, ends: FloatArray, actual: FloatArray) -> FloatArray:
    with np.errstate(invalid="ignore"):
        return np.linalg.norm(starts + _SPLIT_FRACTION * (ends - starts) - actual, axis=1)


def _convert_ring_to_polygon(ring: shapely.Geometry) -> shapely.Geometry:
    """Return the geographic polygon inside a ring whose longitudes may jump at the antimeridian."""
    points = shapely.get_coordinates(ring)[:-1]
    # From the vertex nearest to the pole, the meridian that closes a polar cap crosses no edge.
    pole = np.copysign(90, points[:, 1].mean())
    points = np.roll(points, -np.argmax(points[:, 1] * pole), axis=0)
    points = np.vstack([points, points[0]])
    points[1:, 0] -= 360 * np.cumsum(np.round(np.diff(points[:, 0]) / 360))
    if abs(points[-1, 0] - points[0, 0]) > 180:
        points = np.vstack([points, [points[-1, 0], pole], [points[0, 0], pole]])
    polygon = repair_geometry(shapely.Polygon(points))
    first, last = np.round(np.array([points[:, 0].min(), points[:, 0].max()]) / 360).astype(int)
    shifted = [translate(polygon, -360 * period_count) for period_count in range(first, last + 1)]
    clipped = shapely.intersection(repair_geometry(np.array(shifted)), _WORLD)
    return shapely.union_all(_extract_polygons(clipped)[0])


def _extract_polygons(geometries: GeometryArray) -> tuple[GeometryArray, NDArray[np.intp]]:
    """Return the non-empty polygon parts of `geometries`, and each part's index into `geometries`."""
    parts, indices = shapely.get_parts(geometries, return_index=True)
    is_polygon = (shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)
    return parts[is_polygon], indices[is_polygon]


def _group_polygons(
    polygons: GeometryArray, geometry_indices: NDArray[np.intp], geometry_count: int
) -> GeometryArray:
    parts, indices = _extract_polygons(polygons)
    geometries = np.full(geometry_count, shapely.MultiPolygon())
    if len(parts):
        shapely.multipolygons(parts, indices=geometry_indices[indices], out=geometries)
    return repair_geometry(geometries)
