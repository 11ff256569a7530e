import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import rasterio.warp
import shapely
from rasterio import Affine

from d2q.data.raster.georeference import Georeference
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.results.geo_boxes import GeoBoxes, require_georeference
from d2q.results.geojson import write_geojson

CLASS_NAME = 'a "ship" \\ 船'


def write_and_read_features(tmp_path, corners, transform, crs):
    count = len(corners)
    detections = Detections(corners, np.full(count, 0.75), np.zeros(count, int), (CLASS_NAME,))
    boxes = GeoBoxes.from_detections(detections, require_georeference(Georeference(transform, crs)))
    write_geojson(tmp_path / "a.geojson", boxes)
    return json.loads((tmp_path / "a.geojson").read_text(encoding="utf-8"))["features"]


@pytest.mark.parametrize(
    ("crs", "pixel_transform", "longitude", "latitude"),
    [
        ("EPSG:32631", Affine.scale(0.5, -0.5), 4.4, 51.9),
        ("EPSG:32631", Affine.rotation(25) @ Affine.scale(0.5, -0.3), 4.4, 51.9),
        ("EPSG:32756", Affine.scale(0.5, 0.5), 151.2, -33.8),  # stored south up
        ("EPSG:4326", Affine.scale(1e-5, -1e-5), 10.7, 60),
        ("EPSG:3857", Affine.scale(1, -1), 10.7, 60),
        ("EPSG:2263", Affine.scale(2, -2), -74, 40.7),  # in feet
    ],
)
def test_position_and_measurements_match_proj(tmp_path, crs, pixel_transform, longitude, latitude):
    """The 120 x 20 m box has an azimuth of 30° in an azimuthal equidistant projection about its center."""
    local_crs = f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
    east, north = convert_boxes_to_corners([0, 0, 120, 20, np.radians(60)])[0].T
    x, y = np.array(rasterio.warp.transform(local_crs, crs, east, north))
    transform = Affine.translation(x[0], y[0]) @ pixel_transform @ Affine.translation(-700, -300)
    corners = np.column_stack(~transform @ (x, y))[None]

    (feature,) = write_and_read_features(tmp_path, corners, transform, crs)
    expected = {"class": CLASS_NAME, "score": 0.75, "length_m": 120, "width_m": 20, "axis_deg": 30}
    assert feature["properties"] == pytest.approx(expected, abs=0.01)
    ring = feature["geometry"]["coordinates"][0]
    assert ring[0] == ring[4]
    assert shapely.LinearRing(ring).is_ccw
    assert np.mean(ring[:4], axis=0) == pytest.approx([longitude, latitude], abs=1e-7)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", Affine(1e-5, 0, 180, 0, -1e-5, 0)),
        ("EPSG:3832", Affine(1.1132, 0, 3339584.72, 0, -1.1132, 0)),
    ],
)
def test_box_is_split_at_the_antimeridian(tmp_path, crs, transform):
    crossing, beyond = write_and_read_features(
        tmp_path, convert_boxes_to_corners([[0, 0, 100, 20, 0], [500, 0, 100, 20, 0]]), transform, crs
    )
    halves = shapely.geometry.shape(crossing["geometry"]).geoms
    assert sorted(half.centroid.x for half in halves) == pytest.approx([-179.99975, 179.99975], abs=1e-6)
    assert all(half.exterior.is_ccw for half in halves)
    assert crossing["properties"]["length_m"] == pytest.approx(111.32, abs=0.01)
    assert shapely.geometry.shape(beyond["geometry"]).centroid.x == pytest.approx(-179.995, abs=1e-6)


@pytest.mark.parametrize("count", [0, 2, 5])
def test_features_are_written_in_chunks(tmp_path, monkeypatch, count):
    monkeypatch.setattr("d2q.results.geojson._FEATURE_CHUNK_SIZE", 2)
    corners = convert_boxes_to_corners([[0, 0, 10 + index, 5, 0] for index in range(count)])
    features = write_and_read_features(tmp_path, corners, Affine.translation(5e5, 5e6), "EPSG:32631")
    assert [round(feature["properties"]["length_m"]) for feature in features] == list(range(10, 10 + count))


@pytest.mark.parametrize(
    ("crs", "message"),
    [("EPSG:4326", "longitude and latitude range"), ('LOCAL_CS["site",UNIT["metre",1]]', "is local")],
)
def test_invalid_georeference_raises_user_error(tmp_path, crs, message):
    with pytest.raises(UserError, match=message):
        write_and_read_features(
            tmp_path, convert_boxes_to_corners([0, 0, 9, 3, 0]), Affine.translation(5e5, 5e6), crs
        )


@pytest.mark.skipif(not shutil.which("ogr2ogr"), reason="needs GDAL's ogr2ogr")
def test_ogr2ogr_reprojects_to_the_raster_coordinates(tmp_path):
    transform = Affine(0.5, 0, 6e5, 0, -0.5, 5.7e6)
    write_and_read_features(tmp_path, convert_boxes_to_corners([100, 40, 60, 20, 0]), transform, "EPSG:32631")
    command = ["ogr2ogr", "-f", "GeoJSON", "-t_srs", "EPSG:32631"]
    command += [tmp_path / "b.json", tmp_path / "a.geojson"]
    proj_data_path = rasterio.env.PROJDataFinder().search() or ""  # the environment may not be activated
    subprocess.run(command, check=True, env={"PROJ_DATA": proj_data_path, **os.environ})
    (feature,) = json.loads((tmp_path / "b.json").read_text(encoding="utf-8"))["features"]
    assert feature["properties"]["class"] == CLASS_NAME
    bounds = shapely.geometry.shape(feature["geometry"]).bounds
    assert bounds == pytest.approx((600_035, 5_699_975, 600_065, 5_699_985), abs=0.002)
