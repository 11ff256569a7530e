"""Tests of `d2q change`, with release 0.1.0's demo model and the pretrained matcher."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from rasterio import Affine, warp
from typer.testing import CliRunner

from benchmarks.changes import compute_precision_recall
from d2q import Detector, Matcher
from d2q.change import UNMATCHED, find_changes, match_objects
from d2q.cli.main import app
from d2q.data.structures import Detections
from d2q.demo import generate_scene
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners

MODEL_PATH = Path(__file__).parents[1] / "released" / "1" / "demo.safetensors"
UTM_TRANSFORM = Affine(0.3, 0, 5e5, 0, -0.3, 5e6)


def write_geotiff(path, image, transform=UTM_TRANSFORM):
    georeference = dict(crs="EPSG:32631", transform=transform) if transform else {}
    with rasterio.open(path, "w", "GTiff", *image.shape[1::-1], 3, dtype="uint8", **georeference) as file:
        file.write(image.transpose(2, 0, 1))
    return path


def run_change(before, after):
    output_directory = before.with_name("out")
    CliRunner().invoke(
        app,
        list(map(str, ["change", MODEL_PATH, before, after, "--out", output_directory])),
        catch_exceptions=False,
    )
    features = json.loads((output_directory / "changes.geojson").read_text())["features"]
    return [
        (feature["properties"]["change"], shapely.geometry.shape(feature["geometry"]).centroid)
        for feature in features
    ]


def generate_test_scene(**options):
    return generate_scene(np.random.default_rng(3), 512, 512, **options)


def test_changes_are_detected_under_illumination_change_and_translation():
    precision, recall, count = compute_precision_recall(Detector.load(MODEL_PATH), range(2))
    assert count > 30 and precision > 80 and recall > 80


def test_changes_are_limited_to_valid_overlap_and_georeference_is_corrected(tmp_path):
    before, corners, names = generate_test_scene()
    court = max(range(len(names)), key=lambda n: (names[n] == "court", -corners[n, :, 0].max()))
    after = generate_test_scene(hidden_indices={court})[0][:, 15:]
    after[:, int(corners[court, :, 0].max()) + 10 :] = 0
    actual = run_change(write_geotiff(tmp_path / "a.tif", before), write_geotiff(tmp_path / "b.tif", after))
    ((change_type, center),) = [change for change in actual if change[0] != "kept"]
    expected = warp.transform(32631, 4326, *np.transpose([UTM_TRANSFORM @ corners[court].mean(axis=0)]))
    assert (change_type, [center.x, center.y]) == ("gone", pytest.approx(np.ravel(expected), abs=2e-5))
    with (tmp_path / "out" / "counts.csv").open(encoding="utf-8-sig") as file:
        assert [(row["class"], row["gone"]) for row in csv.DictReader(file) if row["gone"] != "0"] == [
            ("court", "1")
        ]


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_failed_alignment_falls_back_to_georeference(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))
    before, blank = generate_test_scene()[0][:256, :256], np.full((256, 256, 3), 120, np.uint8)
    with pytest.raises(UserError, match="lack georeferencing"):
        run_change(write_geotiff(tmp_path / "a.tif", before), write_geotiff(tmp_path / "b.tif", blank, None))
    with pytest.raises(UserError, match="do not overlap"):
        run_change(
            tmp_path / "a.tif",
            write_geotiff(tmp_path / "b.tif", blank, UTM_TRANSFORM @ Affine.translation(999, 0)),
        )
    assert not (tmp_path / "out").exists()
    assert "gone" in {
        change_type
        for change_type, _ in run_change(tmp_path / "a.tif", write_geotiff(tmp_path / "b.tif", blank))
    }
    assert "their georeferencing is used" in caplog.text


def test_objects_match_across_confidence_and_class():
    def build_detections(x_centers, labels):
        boxes = convert_boxes_to_corners([[x, 0, 20, 10, 0] for x in x_centers])
        return Detections(boxes, np.ones(len(x_centers)), np.array(labels), ("car", "van"))

    before, after = (
        build_detections([0, 50, 100, 150, 200], [0] * 5),
        build_detections([1, 51, 108, 201, 250], [0, 1, 1, 0, 0]),
    )
    is_confident = np.array([1, 1, 1, 1, 0], bool), np.array([0, 1, 1, 0, 1], bool)
    pairs = set(
        zip(*(indices.tolist() for indices in match_objects(before, after, is_confident)), strict=True)
    )
    assert pairs == {(0, 0), (1, 1), (2, UNMATCHED), (3, UNMATCHED), (UNMATCHED, 2), (UNMATCHED, 4)}


@pytest.mark.parametrize("x_scale", [1, 0.6])
def test_south_up_raster_is_aligned_and_compared(tmp_path, x_scale):
    before, corners, names = generate_test_scene()
    court = names.index("court")
    after = cv2.resize(generate_test_scene(hidden_indices={court})[0], None, fx=1 / x_scale, fy=1)[::-1]
    # Its georeferencing is offset by 9 px, which only the matcher can correct.
    south_up = UTM_TRANSFORM @ Affine(x_scale, 0, 9, 0, -1, 512)
    paths = write_geotiff(tmp_path / "a.tif", before), write_geotiff(tmp_path / "b.tif", after, south_up)
    ((change_type, center),) = [change for change in run_change(*paths) if change[0] != "kept"]
    expected = warp.transform(32631, 4326, *np.transpose([UTM_TRANSFORM @ corners[court].mean(axis=0)]))
    assert (change_type, [center.x, center.y]) == ("gone", pytest.approx(np.ravel(expected), abs=2e-5))


def test_flipped_alignment_warps_images_and_boxes(tmp_path):
    image, south_up = generate_test_scene()[0][:256, :256], UTM_TRANSFORM @ Affine(1, 0, 0, 0, -1, 256)
    alignment = Matcher.load()(
        write_geotiff(tmp_path / "a.tif", image), write_geotiff(tmp_path / "b.tif", image[::-1], south_up)
    )
    np.testing.assert_allclose(alignment.homography, [[1, 0, 0], [0, -1, 255], [0, 0, 1]], atol=0.05)
    assert np.abs(alignment.warp_image().astype(int) - image).mean() < 1
    boxes = Detections(
        convert_boxes_to_corners([[60, 50, 30, 10, 0]]), np.ones(1), np.zeros(1, int), ("car",)
    )
    expected = [[[75, 211], [45, 211], [45, 201], [75, 201]]]
    np.testing.assert_allclose(alignment.warp_detections(boxes).corners, expected, atol=0.05)


def test_south_up_raster_that_does_not_align_uses_its_georeferencing(tmp_path):
    blank, south_up = np.full((128, 128, 3), 120, np.uint8), UTM_TRANSFORM @ Affine(1, 0, 0, 0, -1, 128)
    before = write_geotiff(tmp_path / "a.tif", generate_test_scene()[0][:128, :128])
    changes = find_changes(
        Detector.load(MODEL_PATH),
        Matcher.load(),
        before,
        write_geotiff(tmp_path / "b.tif", blank, south_up),
        None,
    )
    np.testing.assert_allclose(changes.homography, [[1, 0, 0], [0, -1, 127], [0, 0, 1]], atol=1e-4)
