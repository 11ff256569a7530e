"""The built-in model's name, class selection, and the use of a model's size ranges."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio import Affine
from typer.testing import CliRunner

from d2q import weights
from d2q.cli.main import app
from d2q.data.tiling.grid import Tiling
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.detector import Detector
from d2q.inference.object_sizes import select_scales
from d2q.serialization.metadata import ModelMetadata
from d2q.serialization.saved_model import load_saved_detector, load_saved_model

SIZE_RANGES = {"car": (2.5, 8), "ship": (3, 450), "stadium": (100, 300)}
CARD = ModelMetadata(tuple(SIZE_RANGES), Tiling(512, 96, (1, 0.4, 0.16)), gsd=0.3, size_ranges=SIZE_RANGES)


def read_classes(path):
    return sorted(
        feature["properties"]["class"] for feature in json.loads(Path(path).read_text())["features"]
    )


def test_name_resolves_to_built_in_model(monkeypatch, tmp_path, log_messages):
    monkeypatch.chdir(tmp_path)
    Path("aerial").mkdir()
    assert "car" in Detector.load("aerial", "cpu").class_names
    assert load_saved_model(Path("aerial")).card == load_saved_detector(Path("aerial")).card
    assert "truck" in CliRunner().invoke(app, ["info", "aerial"], catch_exceptions=False).stdout
    assert not log_messages

    Path("aerial/model.safetensors").touch()
    assert weights.resolve_model_path("aerial") == weights.AERIAL_WEIGHTS_PATH
    assert "aerial/model.safetensors" in log_messages[0]
    monkeypatch.chdir("aerial")
    Path("aerial").touch()
    assert weights.resolve_model_path("aerial") == Path("aerial")


def test_classes_option_is_a_stored_setting(predict_samples):
    predict_samples("images/map.tif --out out --classes ../car")
    assert read_classes("out/map.geojson") == ["../car"]
    assert "done earlier" not in predict_samples("images/map.tif --out out").stdout
    assert read_classes("out/map.geojson") == ["../car", "ship"]
    assert "done earlier" in predict_samples("images/map.tif --out out --classes ../car,ship").stdout
    with pytest.raises(UserError, match=r"no class 'boat'; the model's classes are ship, \.\./car"):
        predict_samples("images/map.tif --out out --classes ship,boat")


def test_counts_omit_unselected_classes(predict_samples):
    feature = dict(
        type="Feature", properties={}, geometry=shapely.box(2.9, 45.1, 3.1, 45.2).__geo_interface__
    )
    Path("area.geojson").write_text(json.dumps(dict(type="FeatureCollection", features=[feature])))
    predict_samples("images/map.tif --out out --classes ship --aoi area.geojson")
    rows = csv.DictReader(Path("out/counts.csv").read_text("utf-8-sig").splitlines())
    assert [(row["class"], row["count"]) for row in rows] == [("ship", "1")]


def test_unselected_class_suppresses_its_second_label(make_detector):
    image = np.zeros((100, 100, 3), np.uint8)
    image[10:30, 10:50] = 255, 255, 0  # both classes' colors
    network = make_detector().network
    counts = [len(Detector(network, classes=name)(image)) for name in network.card.class_names]
    assert sorted(counts) == [0, 1]


@pytest.mark.parametrize(
    ("gsd", "classes", "expected"),
    [
        (None, ["car"], (1, 0.4, 0.16)),
        (0.31, None, (1, 0.4, 0.16)),
        (0.03, None, (0.1, 0.04, 0.016)),
        (0.3, ["car"], (1,)),
        (0.3, ["stadium"], (0.16,)),
        (0.3, ["car", "stadium"], (1, 0.16)),
        (1, None, (2, 0.8, 0.32)),
        (3, ["car", "stadium"], (2, 0.8, 0.32)),
        (30, None, (2,)),
    ],
)
def test_resolution_selects_scales(gsd, classes, expected):
    assert select_scales(CARD, gsd, classes, "scene") == pytest.approx(expected)


def test_scales_are_bounded_and_detect_a_class():
    for gsd in np.geomspace(0.01, 100, 60):
        for name, (low, high) in SIZE_RANGES.items():
            if high / gsd < 4:
                with pytest.raises(UserError, match=f"too coarse to detect {name}"):
                    select_scales(CARD, gsd, [name], "scene")
                continue
            scales = np.array(select_scales(CARD, gsd, [name], "scene"))
            assert 0 < scales.max() <= 2
            assert (high * scales / gsd >= 8).all()
            assert (low * scales / gsd <= 200).all()


@pytest.mark.parametrize("y_step", [-0.5, -0.25])
def test_impossible_sizes_are_rejected(detector, run_command, render_boxes, save_geotiff, y_step):
    size_ranges = {"ship": (15, 25)}
    detector.network.card = replace(detector.card, gsd=0.5, size_ranges=size_ranges)
    # Ships of 10, 20 and 30 m, and a 30 m object of a class without a range.
    boxes = [[40, 25, 20, 10, 0], [150, 25, 40, 10, 0], [50, 90, 60, 10, 0], [200, 90, 60, 10, 0]]
    image = render_boxes(convert_boxes_to_corners(boxes), 300, 128, [0, 0, 0, 1])
    path = save_geotiff("map.tif", image, Affine(0.5, 0, 5e5, 0, y_step, 5e6))
    run_command("predict model map.tif --out out")
    assert read_classes("out/map.geojson") == ["../car", "ship"]
    sized_detector = Detector(detector.network)
    for detections in sized_detector(path), sized_detector(image, gsd=0.5):
        assert sorted(detections.corners.mean(axis=1)[:, 0]) == pytest.approx([150, 200], abs=2)
    assert len(sized_detector(image)) == 4


def test_size_ranges_round_trip():
    assert ModelMetadata.from_json(json.loads(json.dumps(CARD.to_json()))) == CARD
    with pytest.raises(UserError, match="size_ranges"):
        replace(CARD, size_ranges={"car": (8, 2)})
