"""`Detector` with rasterio datasets and georeferenced arrays, and its `evaluate` and `repr`."""

import json

import cv2
import numpy as np
import pyproj
import pytest
import rasterio
from rasterio import Affine
from rasterio.vrt import WarpedVRT

from d2q.errors import UserError
from d2q.inference.detector import Detector

TRANSFORM = Affine(0.5, 0, 5e5, 0, -0.5, 5e6)
EXPECTED_CENTERS = [[500030, 4999975], [500115, 4999940]]  # of `sample_boxes`


@pytest.fixture
def image(render_boxes, sample_boxes):
    return render_boxes(sample_boxes, 300, 200, [0, 1])


def check_map_geometry(detections):
    centers = detections.map_corners.mean(axis=1)[np.argsort(detections.labels)]
    np.testing.assert_allclose(centers, EXPECTED_CENTERS, rtol=0, atol=0.5)
    assert pyproj.CRS(detections.crs).to_epsg() == 32631
    for feature in detections.__geo_interface__["features"]:
        assert feature["properties"]["length_m"] == pytest.approx(18, abs=1.2)


@pytest.mark.parametrize("crs", [32631, "EPSG:32631", rasterio.CRS.from_epsg(32631), pyproj.CRS(32631)])
def test_array_with_transform_and_crs(detector, image, crs):
    check_map_geometry(detector(image, transform=TRANSFORM, crs=crs))


def test_array_transform_gives_the_gsd(make_detector, image):
    detector = make_detector(gsd=1.0)
    expected = detector(image, gsd=0.5)
    actual = detector(image, transform=TRANSFORM, crs=32631)
    np.testing.assert_allclose(actual.corners, expected.corners, atol=0.1)
    assert actual.draw().shape[2] == 3


def test_invalid_georeferencing(detector, image):
    for options in dict(crs=32631), dict(transform=TRANSFORM.to_gdal()), dict(transform=Affine.scale(0)):
        with pytest.raises(UserError, match="transform must be"):
            detector(image, **options)
    with pytest.raises(UserError, match="not a coordinate system"):
        detector(image, transform=TRANSFORM, crs="nowhere")
    with pytest.raises(UserError, match="only to an array"):
        detector("scene.tif", transform=TRANSFORM)


def test_open_dataset(detector, image, save_geotiff, tmp_path):
    path = save_geotiff(tmp_path / "map.tif", image, TRANSFORM)
    with rasterio.open(path) as dataset:
        check_map_geometry(detections := detector(dataset))
        np.testing.assert_array_equal(detections.corners, detector(path).corners)
        assert not dataset.closed
        with WarpedVRT(dataset, crs="EPSG:3857") as warped:
            lengths = [
                item["properties"]["length_m"] for item in detector(warped).__geo_interface__["features"]
            ]
            assert lengths == pytest.approx([18, 18], abs=1.5)
    detections.save(tmp_path / "boxes.gpkg")
    with pytest.raises(UserError, match=r"map\.tif: the dataset is closed"):
        detector(dataset)


def test_evaluate_matches_the_command(detector, run_command, image, sample_boxes, tmp_path):
    for name in "images", "labelTxt":
        (tmp_path / "data" / name).mkdir(parents=True)
    cv2.imwrite("data/images/scene.png", image[..., ::-1])
    rows = [" ".join(map(str, box.ravel())) + " boat 0" for box in sample_boxes]
    (tmp_path / "data/labelTxt/scene.txt").write_text("\n".join(rows))
    output = run_command("eval model data --rename ship=boat --json --out out").stdout
    metrics = detector.evaluate("data", rename={"ship": "boat"})
    assert metrics.to_json() == json.JSONDecoder().raw_decode(output)[0]
    assert metrics.mean.ap == pytest.approx(50)
    assert detector.evaluate("data", single_class="object").mean.ap == pytest.approx(100)


def test_repr_is_short(make_detector):
    assert repr(make_detector(gsd=0.3)) == "<Detector of ship, car, at 0.3 m/px>"
    assert repr(Detector(make_detector().network, classes=["car"])) == "<Detector of car>"
    assert repr(make_detector(class_names=tuple("abcdefghij"))).endswith("g, h and 2 more>")
