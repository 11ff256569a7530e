import json
from functools import partial

import cv2
import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from d2q.errors import UserError
from d2q.evaluation import read_results
from d2q.geometry import compute_polygon_iou
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.batch import writer
from d2q.inference.visualization import draw_detections

BOXES = convert_boxes_to_corners([[60, 50, 36, 16, 0.4], [230, 120, 36, 16, 2.0]])  # a ship and a car
CLASS_NAMES = ("ship", "../car")


def list_output_files(directory):
    return sorted(
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*")
        if path.is_file() and ".d2q" not in path.parts
    )


def assert_boxes_match(corners, names):
    order = [list(names).index(name) for name in CLASS_NAMES]
    assert len(names) == 2
    assert compute_polygon_iou(np.reshape(corners, (-1, 4, 2))[order], BOXES).min() > 0.8


def test_default_format_depends_on_georeferencing(predict_samples, tmp_path):
    assert "4 object(s) in 2 image(s)" in predict_samples("images images/map.tif --out out").stdout
    assert list_output_files(tmp_path / "out") == ["Task1_..%2Fcar.txt", "Task1_ship.txt", "map.geojson"]
    detections = read_results(tmp_path / "out").group_by_scene()["plain.v2"]
    assert_boxes_match(detections.corners, [detections.class_names[label] for label in detections.labels])
    features = json.loads((tmp_path / "out" / "map.geojson").read_text())["features"]
    assert [feature["properties"]["length_m"] for feature in features] == pytest.approx([18, 18], abs=1.1)


def test_yolo_output_has_normalized_boxes_and_scores(predict_samples, tmp_path):
    predict_samples("images --out out --format yolo")
    names = yaml.safe_load((tmp_path / "out" / "classes.yaml").read_text())["names"]
    rows = np.loadtxt("out/plain.v2.txt")
    assert_boxes_match(rows[:, 1:9].reshape(-1, 2) * (300, 200), [names[label] for label in rows[:, 0]])
    assert rows[:, 9] == pytest.approx(0.875, abs=0.08)


def test_coco_output_loads_in_pycocotools(predict_samples):
    predict_samples("images --out out --format coco")
    coco = COCO("out/detections.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["plain.v2.png", "map.tif"]
    items = coco.imgToAnns[2]
    names = [coco.cats[item["category_id"]]["name"] for item in items]
    assert_boxes_match([item["segmentation"][0] for item in items], names)
    assert min(item["score"] for item in items) == pytest.approx(0.8)


@pytest.mark.parametrize(("max_size", "scale"), [(8192, 8 / 3), (240, 0.8)])
def test_visualizations_show_boxes_and_points(predict_samples, monkeypatch, max_size, scale):
    monkeypatch.setattr(writer, "draw_detections", partial(draw_detections, max_size=max_size))
    predict_samples("images/map.tif --out boxes --draw")
    predict_samples("images/map.tif --out points --points")
    predict_samples("images/map.tif --out empty --draw --min-score 1")
    with_boxes, with_points, without_boxes = (
        cv2.imread(f"{name}/pictures/map.jpg").astype(int) for name in ("boxes", "points", "empty")
    )
    assert with_boxes.shape == (round(200 * scale), round(300 * scale), 3)
    x, y = (BOXES[1, :2].mean(axis=0) * scale).astype(int)
    assert np.abs(with_boxes - without_boxes)[y - 2 : y + 3, x - 2 : x + 3].max() > 80
    assert np.abs(with_boxes - with_points).max() > 80


def test_visualizations_are_not_read_as_inputs(predict_samples):
    for _ in range(2):
        assert "in 2 image(s)" in predict_samples("images --out images/out --draw").stdout


def test_unreadable_image_raises_after_the_others_are_written(predict_samples, tmp_path, log_messages):
    (tmp_path / "images" / "broken.tif").write_bytes((tmp_path / "images" / "map.tif").read_bytes()[:90_000])
    with pytest.raises(UserError, match="1 of 3"):
        predict_samples("images --out out --format dota")
    assert ["broken.tif" in error for error in log_messages] == [True]
    assert set(read_results(tmp_path / "out").scene_names) == {"map", "plain.v2"}


def test_geojson_needs_georeferencing(predict_samples, tmp_path, log_messages):
    with pytest.raises(UserError, match="1 of 2"):
        predict_samples("images --out out --format geojson")
    assert "plain.v2.png: it has no georeferencing" in log_messages[0]
    assert list_output_files(tmp_path / "out") == ["map.geojson"]


@pytest.mark.parametrize("arguments", ["images/map.tif --scales 0.4 1", "--scales 1 .4 images/map.tif"])
def test_scales_option_takes_several_values(predict_samples, detector, arguments):
    predict_samples(f"{arguments} --out out")
    assert sum(detector.network.batch_sizes) == 4 * 2 + 1


def test_labels_in_the_input_directory_are_not_overwritten(predict_samples, tmp_path):
    (tmp_path / "images" / "map.geojson").write_text("labels")
    with pytest.raises(UserError, match="overwritten"):
        predict_samples("images --out images")
    assert (tmp_path / "images" / "map.geojson").read_text() == "labels"


@pytest.mark.parametrize(
    ("format", "name", "labels"),
    [
        ("yolo", "map.txt", "0 .1 .1 .5 .1 .5 .3 .1 .3\n"),
        ("geojson", "map.geojson", '{"type":"FeatureCollection","features":[\n{"properties":{}}\n]}'),
    ],
)
def test_outputs_are_replaced_unless_modified(predict_samples, tmp_path, format, name, labels):
    arguments = f"images/map.tif --out out --format {format}"
    for options in ("--min-score 1", "", ""):
        assert "in 1 image(s)" in predict_samples(f"{arguments} {options}").stdout
    (tmp_path / "out" / name).write_text(labels)
    with pytest.raises(UserError, match="has changed since"):
        predict_samples(arguments)
    assert (tmp_path / "out" / name).read_text() == labels


@pytest.mark.parametrize(("option", "expected"), [("", None), ("--mixed-precision", True), ("--fp32", False)])
def test_precision_option_reaches_the_loader(predict_samples, detector, option, expected):
    predict_samples(f"images/map.tif --out out --device cpu {option}")
    assert [call[1:] for call in detector.load_calls] == [("cpu", expected, False, False)]


def test_bands_option_overrides_the_model_bands(predict_samples, tmp_path):
    predict_samples("images/map.tif --out out --format dota --bands 2,1,3")
    detections = read_results(tmp_path / "out").detections
    assert_boxes_match(detections.corners, [detections.class_names[1 - label] for label in detections.labels])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.tif", "no such image"),
        ("2", "holds no images"),
        ("images --scales 1 2", "a scale or a path"),
    ],
)
def test_invalid_arguments_raise_before_inference(predict_samples, detector, tmp_path, arguments, message):
    (tmp_path / "2").mkdir()
    with pytest.raises(UserError, match=message):
        predict_samples(f"{arguments} --out out")
    assert not detector.network.batch_sizes
