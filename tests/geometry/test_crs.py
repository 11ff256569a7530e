"""Polygons and georeferencing anywhere on Earth, against pyproj's geodesics and planar containment."""

from functools import partial

import numpy as np
import pyproj
import pytest
import shapely
from affine import Affine
from rasterio.control import GroundControlPoint

from d2q.data.raster.georeference import Georeference
from d2q.errors import UserError
from d2q.geometry.crs import (
    WGS84,
    compute_ellipsoidal_areas,
    compute_geodesic_centers,
    parse_crs,
    project_conformally,
    reproject_polygons,
    transform_to_pixels,
)

GEOD = pyproj.Geod(ellps="WGS84")
EARTH_AREA = 5.10065621724e14  # m², of the WGS 84 ellipsoid
LOCATIONS = {  # a coordinate system, and a point in it
    "mid-latitude": ("EPSG:32633", (4e5, 6.6e6)),
    "antimeridian": ("EPSG:32760", (819452, 8117998)),
    "north pole": ("EPSG:3413", (0, 0)),
    "south pole": ("EPSG:3031", (0, 0)),
    "mercator antimeridian": ("EPSG:3857", (20037508.34, 7e6)),
}


def transform_points(points, source, target=WGS84):
    transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    return np.column_stack(transformer.transform(*np.transpose(points)))


def compute_geodesic_area(polygon, crs):
    rings = shapely.get_rings(polygon.segmentize(polygon.length / 4000))
    shell, *holes = (
        abs(GEOD.polygon_area_perimeter(*transform_points(ring.coords, crs).T)[0]) for ring in rings
    )
    return shell - sum(holes)


def generate_polygon(rng, center, radius):
    """Generate a concave polygon with a hole, offset from `center`."""
    angles = (np.arange(9) + rng.uniform(0, 0.8, 9)) * 2 * np.pi / 9
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    center = center + rng.uniform(-0.4, 0.4, 2) * radius
    shell = center + directions * rng.uniform(0.4, 1, (9, 1)) * radius
    return shapely.Polygon(shell[:: rng.choice([-1, 1])], [center + directions * 0.25 * radius])


@pytest.mark.parametrize("location", LOCATIONS)
@pytest.mark.parametrize("radius", [80, 2e5])
def test_reprojected_polygons_keep_area_and_containment(location, radius):
    rng, (crs, center) = np.random.default_rng(int(radius)), LOCATIONS[location]
    polygons = [generate_polygon(rng, center, radius) for _ in range(8 if radius < 1000 else 2)]
    geometries = reproject_polygons(polygons, crs)
    assert (
        shapely.is_valid(geometries).all()
        and shapely.covers(shapely.box(-180, -90, 180, 90), geometries).all()
    )
    for polygon, geometry, area in zip(
        polygons, geometries, compute_ellipsoidal_areas(geometries), strict=True
    ):
        assert area == pytest.approx(compute_geodesic_area(polygon, crs), abs=0.002 * polygon.length)
        # Points within 2 cm of an edge, on either side of it.
        distances = rng.uniform(0, 1, 100)
        points = np.concatenate(
            [
                shapely.get_coordinates(
                    polygon.buffer(offset).boundary.interpolate(distances, normalized=True)
                )
                for offset in (-0.02, 0.02)
            ]
        )
        actual = shapely.contains_xy(geometry, transform_points(points, crs))
        np.testing.assert_array_equal(actual, shapely.contains_xy(polygon, points))


@pytest.mark.parametrize(
    "bounds", [(0, 0, 100, 100), (-100, 0, 100, 100), (-100, -100, 0, 0), (0, -50, 90, 50)]
)
def test_polygon_with_the_pole_on_its_boundary(bounds):
    polygon = shapely.box(*bounds)
    (area,) = compute_ellipsoidal_areas(reproject_polygons([polygon], "EPSG:3031"))
    scale = pyproj.Proj("EPSG:3031").get_factors(0, -89.9999).areal_scale
    assert area == pytest.approx(polygon.area / scale, rel=1e-4)


def test_polygons_in_degrees_that_span_or_cross_the_antimeridian():
    def compute_area(*bounds):
        return compute_ellipsoidal_areas(reproject_polygons([shapely.box(*bounds)], WGS84))[0]

    assert compute_area(-180, -90, 180, 90) == pytest.approx(EARTH_AREA)
    assert compute_area(0, 0, 360, 90) == pytest.approx(EARTH_AREA / 2)
    assert compute_area(-100, -90, 100, 90) == pytest.approx(EARTH_AREA * 200 / 360)
    assert compute_area(-179, -90, 179, 90) == pytest.approx(EARTH_AREA * 358 / 360)
    expected = compute_geodesic_area(shapely.box(-1, -18, 2, -16), WGS84)
    for west, east in ((179, 182), (-181, -178), (179, -178)):
        assert compute_area(west, -18, east, -16) == pytest.approx(expected)
    assert compute_area(-180, 89, 180, 90) == pytest.approx(360 * compute_area(0, 89, 1, 90))


@pytest.mark.parametrize("location", LOCATIONS)
def test_area_of_polygon_reprojected_without_densification(location):
    crs, center = LOCATIONS[location]
    polygon = shapely.Point(np.add(center, (10, 20))).buffer(90, quad_segs=1)
    reprojected = shapely.transform(polygon, partial(transform_points, source=crs))
    (area,) = compute_ellipsoidal_areas(reproject_polygons([reprojected], WGS84))
    assert area == pytest.approx(compute_geodesic_area(polygon, crs), rel=1e-4)


def build_georeferences(location, kind, rng):
    """Return a georeference of 300 x 200 px at `location`, and the exact affine one that it approximates."""
    crs, center = LOCATIONS[location]
    transform = Affine.translation(*center) @ Affine.rotation(rng.uniform(0, 360))
    transform @= Affine.scale(0.5, rng.choice([-0.5, 0.5])) @ Affine.translation(-140, -90)
    exact = Georeference(transform, parse_crs(crs), center=(150, 100))
    if kind == "affine":
        return exact, exact
    pixels = np.array([[0, 0], [300, 0], [300, 200], [0, 200], [120, 70]])
    lon_lat = transform_points([transform @ tuple(pixel) for pixel in pixels], crs)
    gcps = tuple(GroundControlPoint(y, x, *xy) for (x, y), xy in zip(pixels, lon_lat, strict=True))
    return Georeference(Affine.identity(), parse_crs(WGS84), gcps, center=(150, 100)), exact


@pytest.mark.parametrize("kind", ["affine", "gcps"])
@pytest.mark.parametrize("location", LOCATIONS)
def test_georeference_round_trips_and_matches_geodesic_footprint(location, kind):
    rng, crs = np.random.default_rng(1), LOCATIONS[location][0]
    georeference, exact = build_georeferences(location, kind, rng)
    pixels = rng.uniform(0, (300, 200), (50, 2))
    lon_lat = transform_points([exact.transform @ tuple(pixel) for pixel in pixels], crs)
    assert GEOD.inv(*georeference.transform_to_map(pixels, WGS84).T, *lon_lat.T)[2].max() < 0.01
    np.testing.assert_allclose(georeference.transform_to_pixels(lon_lat, WGS84), pixels, atol=0.02)

    image_box = shapely.box(0, 0, 300, 200)
    expected = compute_geodesic_area(
        shapely.affinity.affine_transform(image_box, exact.transform.to_shapely()), crs
    )
    footprint = georeference.compute_boundary_polygon((300, 200), WGS84)
    assert compute_ellipsoidal_areas([footprint])[0] == pytest.approx(expected, rel=3e-4)
    assert georeference.compute_gsd((300, 200)) == pytest.approx(np.sqrt(expected / image_box.area), rel=1e-4)
    restored = transform_to_pixels([footprint], partial(georeference.transform_to_pixels, crs=WGS84))
    assert restored.symmetric_difference(image_box).area < 0.02 * image_box.length


@pytest.mark.parametrize("location", LOCATIONS)
def test_box_centers_and_conformal_projection(location):
    crs, center = LOCATIONS[location]
    corners = center + np.array([[-9, -2], [11, -2], [11, 4], [-9, 4]])
    lon_lat = transform_points(corners, crs)[None]
    expected = transform_points([corners.mean(axis=0)], crs)
    assert GEOD.inv(*compute_geodesic_centers(lon_lat).T, *expected.T)[2] < 0.001
    area = shapely.Polygon(project_conformally(lon_lat, WGS84)[0]).area
    assert area == pytest.approx(compute_geodesic_area(shapely.Polygon(corners), crs), rel=1e-3)


def test_longitudes_wrap_about_the_center_of_a_global_raster():
    georeference = Georeference(Affine(1, 0, 0, 0, -1, 90), parse_crs(WGS84), center=(180, 90))
    np.testing.assert_allclose(
        georeference.transform_to_pixels(np.array([[-10.0, 0], [10, 0]])), [[350, 90], [10, 90]]
    )
    assert compute_ellipsoidal_areas([georeference.compute_boundary_polygon((360, 180), WGS84)])[
        0
    ] == pytest.approx(EARTH_AREA)


@pytest.mark.parametrize(
    ("georeference", "message"),
    [
        (
            Georeference(Affine(0.5, 0, 5e5, 0, -0.5, 5e6), WGS84),
            "outside the valid longitude and latitude range",
        ),
        (
            Georeference(Affine(0.5, 0, 5e12, 0, -0.5, 5e6), "EPSG:32631"),
            "outside the valid longitude and latitude range",
        ),
        (
            Georeference(Affine(0.5, 0, np.nan, 0, -0.5, 5e6), "EPSG:32631"),
            "outside the valid longitude and latitude range",
        ),
        (Georeference(Affine(1e-5, 0, 10, 0, -1e-5, 10), "IAU_2015:49900"), "no transformation from Mars"),
        (
            Georeference(Affine.identity(), WGS84, tuple(GroundControlPoint(n, n, n, n) for n in range(3))),
            "ground control points define no transform",
        ),
        (
            Georeference(
                Affine.identity(), WGS84, tuple(GroundControlPoint(n, n * n, 0, 0) for n in range(3))
            ),
            "ground control points define no transform|no area",
        ),
    ],
)
def test_unusable_georeferencing_is_a_user_error(georeference, message):
    with pytest.raises(UserError, match=message):
        georeference.check_georeferenced()
    assert georeference.compute_gsd((100, 100)) is None
    assert georeference.compute_boundary_polygon((100, 100), WGS84).is_empty
