"""`d2q predict` at the antimeridian, at a pole, and on pixels that are not square."""

import csv
import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from rasterio import Affine
from rasterio.control import GroundControlPoint

from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners

GEOD = pyproj.Geod(ellps="WGS84")
BOXES = convert_boxes_to_corners(
    [[40 + 60 * (index % 4), 40 + 60 * (index // 4), 36, 16, 0.3 * index] for index in range(12)]
)
UTM = Affine(0.5, 0, 5e5, 0, -0.5, 5e6)
GEOREFERENCES = {  # each has a box on the antimeridian, the pole or the equator
    "antimeridian": ("EPSG:32760", Affine(0.5, 0, 819402, 0, -0.5, 8118048)),
    "pole": ("EPSG:3031", Affine(0.5, 0, -52, 0, -0.5, 49)),
    "south-up": ("EPSG:32631", Affine(0.5, 0, 5e5, 0, 0.5, -50)),
    "degrees": ("EPSG:4326", Affine(6e-6, 0, 179.9994, 0, -6e-6, 60)),
    "mercator": ("EPSG:3857", Affine(0.5, 0, 20037458, 0, -0.5, 7e6)),
}


def compute_geodesic_area(shape, crs="EPSG:4326"):
    transformer = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    rings = (transformer.transform(*part.exterior.xy) for part in shapely.get_parts(shape))
    return sum(abs(GEOD.polygon_area_perimeter(*ring)[0]) for ring in rings)


def save_aoi(shape, crs, transform):
    shape = shapely.affinity.affine_transform(shape, transform.to_shapely())
    pyogrio.raw.write("aoi.gpkg", np.array([shape.wkb], object), [], [], geometry_type="Polygon", crs=crs)
    return shape


def read_ship_counts():
    with Path("out/counts.csv").open(encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file))
    return {key: float(value) for key, value in row.items() if key != "class"}


@pytest.mark.parametrize("site", GEOREFERENCES)
def test_counts_and_areas_match_geodesic_reference(run_command, render_boxes, save_geotiff, site):
    crs, transform = GEOREFERENCES[site]
    save_geotiff("a.tif", render_boxes(BOXES, 260, 200), transform, crs)
    aoi = save_aoi(shapely.box(-30, -20, 190, 130), crs, transform)
    assert run_command("predict model a.tif --aoi aoi.gpkg --out out").exit_code == 0
    counts, area = read_ship_counts(), compute_geodesic_area(aoi, crs)
    features = json.loads(Path("out/a.geojson").read_text())["features"]
    assert counts["count"] == len(features) == 6
    assert counts["polygon_area_m2"] == pytest.approx(area, rel=2e-4)
    assert counts["imaged_area_m2"] == pytest.approx(area * (190 * 130) / (220 * 150), rel=5e-4)
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert shapely.is_valid(shapes).all()
    box_sizes = np.array(
        [[feature["properties"][key] for key in ("length_m", "width_m")] for feature in features]
    )
    assert counts["object_area_m2"] == pytest.approx(box_sizes.prod(axis=1).sum(), rel=1e-3)
    if site != "pole":
        assert counts["object_area_m2"] == pytest.approx(sum(map(compute_geodesic_area, shapes)), rel=1e-3)


def test_large_polygon_edge_is_straight_in_its_own_crs(run_command, render_boxes, save_geotiff):
    save_geotiff("a.tif", render_boxes(BOXES, 260, 200), UTM)
    save_aoi(shapely.box(-3e5, -8e5, 5e5, 101), "EPSG:32631", UTM)
    run_command("predict model a.tif --aoi aoi.gpkg --out out")
    assert read_ship_counts()["count"] == 8


def test_imaged_area_excludes_nodata(run_command, render_boxes, save_geotiff):
    image = render_boxes(BOXES, 260, 200)
    image[:, 130:] = 0
    save_geotiff("a.tif", image, UTM, nodata=0)
    save_aoi(shapely.box(0, 0, 260, 200), "EPSG:32631", UTM)
    run_command("predict model a.tif --aoi aoi.gpkg --out out")
    counts = read_ship_counts()
    assert counts["imaged_area_m2"] == pytest.approx(counts["polygon_area_m2"] / 2, rel=1e-4)


def test_rasters_that_meet_at_the_antimeridian_count_each_object_once(
    run_command, render_boxes, save_geotiff
):
    image, pixel_size = render_boxes(BOXES, 260, 200), 5e-6
    save_geotiff(
        "west.tif",
        image[:, :130],
        Affine(pixel_size, 0, 180 - 100 * pixel_size, 0, -pixel_size, 0),
        "EPSG:4326",
    )
    save_geotiff(
        "east.tif",
        image[:, 104:],
        Affine(pixel_size, 0, -180 + 4 * pixel_size, 0, -pixel_size, 0),
        "EPSG:4269",
    )
    run_command("predict model west.tif east.tif --format gpkg --out out")
    bounds = shapely.bounds(shapely.from_wkb(pyogrio.raw.read("out/detections.gpkg")[2]))
    assert len(bounds) == 12 and (bounds[:, 2] - bounds[:, 0]).max() < 50 * pixel_size


@pytest.mark.parametrize("options", ["", "--format gpkg", "--aoi aoi.gpkg"])
def test_invalid_georeference_does_not_fail_other_rasters(
    run_command, render_boxes, save_geotiff, log_messages, options
):
    image = render_boxes(BOXES, 260, 200)
    save_geotiff("good.tif", image, UTM)
    save_geotiff("bad-crs.tif", image, UTM, "EPSG:4326")
    if "aoi" not in options:  # the boxes that lie beyond the pole are in no area of interest
        save_geotiff("bad-edge.tif", image, Affine(0.9, 0, -100, 0, -0.9, 120), "EPSG:4326")
    save_geotiff(
        "bad-gcps.tif",
        image,
        None,
        gcps=[GroundControlPoint(index, index, index, index) for index in range(3)],
    )
    save_geotiff("bad-planet.tif", image, Affine(1e-5, 0, 0, 0, -1e-5, 0), "IAU_2015:49900")
    save_geotiff("bad-ratio.tif", image, UTM @ Affine.scale(1, 500) @ Affine.translation(900, 0))
    save_aoi(shapely.box(0, 0, 260, 200), "EPSG:32631", UTM)
    names = sorted(path.name for path in Path().glob("*.tif"))
    with pytest.raises(UserError, match=f"{len(names) - 1} of {len(names)} image"):
        run_command(f"predict model {' '.join(names)} --out out {options}")
    assert (
        len(pyogrio.raw.read("out/detections.gpkg" if "format" in options else "out/good.geojson")[2]) == 12
    )
    assert all(any(message.startswith(name) for message in log_messages) for name in names[:-1])
