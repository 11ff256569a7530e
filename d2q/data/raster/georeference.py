"""Georeferencing: transforms between pixel and map coordinates."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from affine import Affine

from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray, build_valid_polygon
from d2q.geometry.crs import (
    GROUND_TOLERANCE,
    PIXEL_TOLERANCE,
    WGS84,
    are_valid_coordinates,
    compute_east_north_offsets,
    get_polar_crs,
    get_x_period,
    is_geographic_crs,
    is_georeferenced_crs,
    is_same_crs,
    reproject_points,
    transform_to_geographic,
    unwrap_x,
)

_SEGMENTS_PER_SIDE = 8  # of an image boundary, which reprojection curves
_MIN_POLAR_LATITUDE = 85  # degrees; beyond it, no polynomial in longitude and latitude fits control points


@dataclass(frozen=True, eq=False)
class Georeference:
    """An affine, GCP or RPC mapping from pixel coordinates to a CRS.

    The pixel origin is the image's top-left corner. With `gcps` or `rpcs`, `transform` maps to the pixel
    coordinates that they use; otherwise it maps to `crs`.
    """

    transform: Affine
    crs: str | None
    gcps: tuple[Any, ...] = ()
    rpcs: Any = None
    center: tuple[float, float] = (0.0, 0.0)  # px; longitudes are unwrapped about this point

    @property
    def is_affine(self) -> bool:
        return not self.gcps and self.rpcs is None

    def transform_to_map(self, pixels: FloatArray, crs: str | None = None) -> FloatArray:
        """Transform `pixels` `[..., 2]` to coordinates `[..., 2]` in `crs`, by default the image's CRS."""
        points = transform_points(pixels, self.transform)
        if not self.is_affine and points.size:
            with self._open_transformer() as transformer:
                x, y = points.reshape(-1, 2).T
                points = np.stack(transformer.xy(y, x, offset="ul"), axis=-1).reshape(points.shape)
        return reproject_points(points, self._fitted_crs, crs or self.crs)

    def transform_to_pixels(self, points: FloatArray, crs: str | None = None) -> FloatArray:
        """The inverse of `transform_to_map`. Longitudes that differ by 360° give the same pixel."""
        points = reproject_points(points, crs or self.crs, self._fitted_crs)
        if period := get_x_period(self._fitted_crs):
            points = np.stack([unwrap_x(points[..., 0], self._center_x, period), points[..., 1]], axis=-1)
        if not self.is_affine and points.size:
            with self._open_transformer() as transformer:
                rows, columns = transformer.rowcol(*points.reshape(-1, 2).T, op=np.positive)
                points = np.stack([columns, rows], axis=-1).reshape(points.shape)
        return transform_points(points, ~self.transform)

    def compose_transform(self, transform: Affine) -> "Georeference":
        """Return the georeference of another pixel grid, which `transform` maps to this one."""
        return replace(self, transform=self.transform @ transform, center=~transform @ self.center)

    def compute_boundary_polygon(self, size: tuple[int, int], crs: str | None = None) -> shapely.Geometry:
        """Return the boundary in `crs` of an image of `size` px, empty if it cannot be transformed."""
        image_box = shapely.box(0, 0, *size)
        try:
            if is_same_crs(crs, WGS84) and is_georeferenced_crs(self.crs):
                return self.compute_footprint(image_box)
            boundary = shapely.get_coordinates(image_box.segmentize(max(size) / _SEGMENTS_PER_SIDE))
            points = self.transform_to_map(boundary, crs)
        except UserError:
            return shapely.Polygon()
        return build_valid_polygon(points) if np.isfinite(points).all() else shapely.Polygon()

    def compute_footprint(self, region: shapely.Geometry) -> shapely.Geometry:
        """Transform `region`, in px, to a geographic polygon as defined in `geometry.crs`."""

        def transform(pixels: FloatArray) -> FloatArray:
            lon_lat = self.transform_to_map(pixels, WGS84)
            if is_geographic_crs(self.crs):  # a grid of pixel centers ends half a pixel beyond a pole
                lon_lat[:, 1] = lon_lat[:, 1].clip(-90, 90)
            return lon_lat

        self.check_georeferenced()
        pixel_size = math.sqrt(abs(np.linalg.det(self._central_jacobian)))
        tolerance = max(GROUND_TOLERANCE, PIXEL_TOLERANCE * pixel_size)
        densified = shapely.segmentize(region, max(region.envelope.length / _SEGMENTS_PER_SIDE, 1))
        return transform_to_geographic([densified], transform, tolerance)[0]

    def check_georeferenced(self) -> None:
        """Raise a `UserError` with the cause, unless the image's center has a position on Earth."""
        if self.crs is None:
            raise UserError(
                "it has no coordinate system, which this format requires; the dota format uses pixels"
            )
        if not is_georeferenced_crs(self.crs):
            raise UserError("its coordinate system is local, and has no geodetic reference")
        self._get_jacobian(self.center)

    def compute_ground_jacobian(self, size: tuple[int, int]) -> FloatArray | None:
        """Return the Jacobian `[2, 2]` of meters east and north (rows) by pixel x and y (columns).

        It is evaluated at the center of an image of `size` px, and is None if the georeferencing is unusable.
        It is geodesic because map units may be degrees or feet, and Mercator's scale factor is 2 at 60°.
        """
        try:
            center = size[0] / 2, size[1] / 2
            return self._get_jacobian(center) if is_georeferenced_crs(self.crs) else None
        except UserError:
            return None

    def compute_gsd(self, size: tuple[int, int]) -> float | None:
        """Return the ground sample distance in m/px: the square root of the central pixel's ground area."""
        jacobian = self.compute_ground_jacobian(size)
        return None if jacobian is None else math.sqrt(abs(np.linalg.det(jacobian)))

    def _get_jacobian(self, pixel: tuple[float, float]) -> FloatArray:
        return self._central_jacobian if pixel == self.center else self._compute_jacobian(pixel)

    @cached_property
    def _central_jacobian(self) -> FloatArray:
        return self._compute_jacobian(self.center)

    def _compute_jacobian(self, pixel: tuple[float, float]) -> FloatArray:
        steps = np.array([[0, 0], [0.5, 0], [0, 0.5], [-0.5, 0], [0, -0.5]])
        lon_lat = self.transform_to_map(steps + pixel, WGS84)
        if not are_valid_coordinates(lon_lat).all():
            raise UserError(
                "its coordinates lie outside the valid longitude and latitude range; "
                "check its coordinate system"
            )
        offsets = compute_east_north_offsets(lon_lat[None])[0]
        jacobian = (offsets[1:3] - offsets[3:]).T
        if not abs(np.linalg.det(jacobian)) > 1e-6 * np.square(jacobian).sum():
            raise UserError("its georeferencing gives its pixels no area on the ground")
        return jacobian

    @cached_property
    def _center_x(self) -> float:
        return float(self.transform_to_map(np.array([self.center]), self._fitted_crs)[0, 0])

    @cached_property
    def _fitted_crs(self) -> str | None:
        """The CRS in which the affine transform or the control point polynomial is defined."""
        if self.gcps and is_geographic_crs(self.crs):
            latitudes = np.array([point.y for point in self.gcps])
            if (latitudes * np.sign(latitudes[0]) > _MIN_POLAR_LATITUDE).all():
                return get_polar_crs(latitudes[0])
        return self.crs

    @cached_property
    def _fitted_gcps(self) -> list[Any]:
        """The control points in `_fitted_crs`, continuous across the antimeridian."""
        from rasterio.control import GroundControlPoint

        points = np.array([(point.x, point.y) for point in self.gcps])
        x, y = reproject_points(points, self.crs, self._fitted_crs).T
        if period := get_x_period(self._fitted_crs):
            unwrapped = unwrap_x(x, x[0], period)
            x = unwrapped if 0 < np.ptp(unwrapped) < period / 2 else x  # otherwise they span the globe
        return [
            GroundControlPoint(point.row, point.col, *xy, point.z)
            for point, *xy in zip(self.gcps, x.tolist(), y.tolist(), strict=True)
        ]

    @contextmanager
    def _open_transformer(self) -> Iterator[Any]:
        from rasterio._err import CPLE_BaseError
        from rasterio.errors import RasterioError
        from rasterio.transform import GCPTransformer, RPCTransformer

        try:
            with (
                GCPTransformer(self._fitted_gcps)
                if self.gcps
                else RPCTransformer(self.rpcs, RPC_PIXEL_ERROR_THRESHOLD=0.001)
            ) as transformer:
                yield transformer
        except (CPLE_BaseError, RasterioError) as error:
            model_name = "ground control points" if self.gcps else "RPCs"
            raise UserError(f"its {model_name} define no transform ({error})") from None


def transform_points(points: FloatArray, transform: Affine) -> FloatArray:
    """Apply an affine `transform` to `points` `[..., 2]`."""
    matrix = np.array([[transform.a, transform.d], [transform.b, transform.e]])
    transformed = np.reshape(points, (-1, 2)) @ matrix + np.array([transform.c, transform.f])
    return transformed.reshape(np.shape(points))
