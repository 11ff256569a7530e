"""Headings from the network's corners to every output, and back into evaluation and training."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from rasterio import Affine

from d2q.data import load_dataset
from d2q.data.formats.dota import format_dota_labels
from d2q.data.raster.georeference import Georeference
from d2q.data.structures import Detections, Scene
from d2q.evaluation import score
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.geometry.fusion import average_boxes
from d2q.geometry.headings import compute_heading_differences, compute_headings
from d2q.inference.detector import Detector
from d2q.inference.tta import FlipTTA
from d2q.results.geo_boxes import GeoBoxes
from d2q.results.readers import ResultReader

HEADINGS = np.array([10.0, 100, 170, 215, 300, 350])
LABELS = np.array([0, 0, 0, 0, 0, 1])
BOXES = convert_boxes_to_corners(
    [[40 + 50 * i, 60 + 9 * i, 16, 36, np.radians(h)] for i, h in enumerate(HEADINGS)]
)
NORTH_UP = Affine(0.5, 0, 5e5, 0, -0.5, 5e6)  # on the central meridian


@pytest.fixture
def image(detector, render_boxes, monkeypatch):
    """Objects with a blue front half, for a network that finds it and has headings for ships only."""
    detect_blobs = type(detector.network).__call__

    def put_blue_edge_first(network, tiles):
        outputs = detect_blobs(network, tiles)
        corners = outputs.corners.copy()
        for index, query in np.argwhere(outputs.scores):
            box, mask = corners[index, query], np.zeros(tiles.shape[1:3], np.uint8)
            cv2.fillConvexPoly(mask, box.round().astype(np.int32), 1)
            if len(blue := np.argwhere((mask > 0) & (tiles[index, ..., 2] > 180))):
                normals = box + np.roll(box, -1, axis=0) - 2 * box.mean(axis=0)
                normals /= np.linalg.norm(normals, axis=1, keepdims=True)
                front = np.argmax(normals @ (blue.mean(axis=0)[::-1] - box.mean(axis=0)))
                corners[index, query] = np.roll(box, -front, axis=0)
        return outputs._replace(corners=corners)

    monkeypatch.setattr(type(detector.network), "__call__", put_blue_edge_first)
    detector.network.card = replace(detector.network.card, heading_classes=("ship",))
    pixels = render_boxes(BOXES, 340, 200, LABELS)
    front_halves = np.concatenate([BOXES[:, :2], (BOXES[:, [1, 0]] + BOXES[:, [2, 3]]) / 2], axis=1)
    pixels[..., 2] = render_boxes(front_halves, 340, 200)[..., 0]
    return pixels


def assert_ship_headings(detections):
    headings = detections.headings[np.argsort(detections.corners[:, :, 0].mean(axis=1))]
    assert len(headings) == 6 and np.isnan(headings[5])
    assert compute_heading_differences(headings[:5], HEADINGS[:5]).max() < 6


def read_columns(path):
    metadata, _, geometries, columns = pyogrio.raw.read(path)
    return dict(zip(metadata["fields"], columns, strict=True)), shapely.from_wkb(geometries), metadata


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("scales", [[1], [1, 1.4]])
def test_tiles_scales_and_flips_keep_headings(detector, image, flips, scales):
    network = FlipTTA(detector.network) if flips else detector.network
    assert_ship_headings(Detector(network)(image, scales=scales))


def test_model_without_headings_gives_none(detector, image):
    detector.network.card = replace(detector.network.card, heading_classes=())
    detections = Detector(detector.network)(image)
    assert len(detections) == 6 and np.isnan(detections.headings).all()


@pytest.mark.parametrize(
    ("weights", "expected"), [([5, 2, 2, 1], 10), ([5, 3, 3, 1], 190), ([5, 2, 2, 6], 100)]
)
def test_fused_heading_is_a_weighted_vote(weights, expected):
    boxes = np.stack([np.roll(BOXES[0], -shift, axis=0) + shift for shift in (0, 2, 2, 1)])
    fused = average_boxes(boxes[:1], boxes, np.zeros(4, int), np.array(weights, float))
    assert compute_headings(fused)[0] == pytest.approx(expected)
    np.testing.assert_allclose(fused[0].mean(axis=0), np.average(boxes.mean(axis=1), 0, weights))
    assert shapely.Polygon(fused[0]).area == pytest.approx(16 * 36)


@pytest.mark.parametrize(("crs", "origin"), [("EPSG:32633", (3e5, 7.7e6)), ("EPSG:3413", (2e5, 3e5))])
@pytest.mark.parametrize(("rotation", "y_sign"), [(0, -1), (40, -1), (0, 1), (200, 1)])
def test_true_heading_includes_meridian_convergence(crs, origin, rotation, y_sign):
    transform = Affine.translation(*origin) @ Affine.rotation(rotation) @ Affine.scale(1, y_sign)
    detections = Detections(BOXES, np.ones(6), LABELS * 0, ("ship",), heading_classes=("ship",))
    actual = GeoBoxes.from_detections(detections, Georeference(transform, crs)).columns["heading_deg"]
    projection, radians = pyproj.Proj(crs), np.radians(HEADINGS)
    convergence = projection.get_factors(*projection(*origin, inverse=True)).meridian_convergence
    grid_headings = np.degrees(np.arctan2(np.sin(radians), -y_sign * np.cos(radians))) - rotation
    assert abs(convergence) > 4 and ((actual >= 0) & (actual < 360)).all()
    assert compute_heading_differences(actual, grid_headings + convergence).max() < 0.15


@pytest.mark.parametrize("output_format", ["geojson", "gpkg"])
@pytest.mark.parametrize("is_south_up", [False, True])
def test_vector_rings_start_with_the_front_edge(run_predict, image, save_geotiff, output_format, is_south_up):
    transform = NORTH_UP @ Affine.scale(1, -1) if is_south_up else NORTH_UP
    save_geotiff("map.tif", image, transform)
    run_predict("map.tif", "--out", "out", "--format", output_format)
    columns, polygons, metadata = read_columns(next(Path("out").glob(f"*.{output_format}")))
    x, y = shapely.get_coordinates(polygons).reshape(-1, 5, 2)[:, :4].T
    lon, lat = pyproj.Transformer.from_crs(metadata["crs"], 4326, always_xy=True).transform(x, y)
    azimuths = pyproj.Geod(ellps="WGS84").inv(lon.mean(0), lat.mean(0), lon[:2].mean(0), lat[:2].mean(0))[0]
    order = np.argsort(lon.mean(0))
    expected = 180 - HEADINGS[:5] if is_south_up else HEADINGS[:5]
    assert shapely.is_ccw(shapely.get_exterior_ring(polygons)).all() and np.isnan(
        columns["heading_deg"][order[5]]
    )
    assert compute_heading_differences(azimuths, columns["heading_deg"])[order[:5]].max() < 0.1
    assert compute_heading_differences(azimuths[order[:5]], expected).max() < 6
    assert_ship_headings(ResultReader(Path("out")).read_detections({"map": Path("map.tif")})["map"])


def test_overlapping_rasters_keep_headings(run_predict, image, save_geotiff):
    Path("rasters").mkdir()
    save_geotiff("rasters/west.tif", image[:, :200], NORTH_UP)
    save_geotiff("rasters/east.tif", image[::-1, 130:], NORTH_UP @ Affine(1, 0, 130, 0, -1, 200))
    run_predict("rasters", "--out", "out", "--format", "gpkg", "--one-survey")
    columns, polygons, _ = read_columns("out/detections.gpkg")
    headings = columns["heading_deg"][np.argsort(shapely.bounds(polygons)[:, 0])]
    assert len(headings) == 6 and compute_heading_differences(headings[:5], HEADINGS[:5]).max() < 6


@pytest.mark.parametrize(("output_format", "option"), [("coco", ""), ("dota", "ship"), ("yolo", "ship")])
def test_pixel_results_score_their_headings(run_predict, run_command, image, output_format, option):
    Path("data").mkdir()
    cv2.imwrite("data/P0001.png", image[..., ::-1])
    labels = BOXES[:5].copy()
    labels[0] = np.roll(labels[0], 2, axis=0)
    Path("data/P0001.txt").write_text("imagesource:GF\n" + format_dota_labels(labels, ["ship"] * 5))
    run_predict("data/P0001.png", "--out", "out", "--format", output_format)
    metrics = json.loads(run_command("score out data --json").stdout)
    if option:  # these formats do not record which classes have headings
        assert "heading_accuracy" not in metrics
        metrics = json.loads(run_command(f"score out data --json --heading {option}").stdout)
    assert metrics["heading_accuracy"] == {"ship": 80}


def test_heading_accuracy_counts_true_positives_within_30_degrees():
    boxes = [[50 * index, 0, 20, 20, np.radians(heading)] for index, heading in enumerate([350, 350, 0, 0])]
    scene = Scene("a", None, convert_boxes_to_corners(boxes[:3]), np.zeros(3, int), np.arange(3) == 2)
    corners = convert_boxes_to_corners(np.array(boxes) + np.outer(np.radians([29, 31, 0, 0]), np.eye(5)[4]))
    detections = {
        "a": Detections(corners, np.ones(4), np.zeros(4, int), ("ship",), heading_classes=("ship",))
    }
    assert score(detections, [scene], ["ship"], heading_classes=["ship"]).heading_accuracies == {"ship": 50}
    assert "heading" not in score(detections, [scene], ["ship"]).table()


def test_eval_writes_headings_voc07_and_the_error_layer(run_command, image, save_geotiff):
    Path("data").mkdir()
    save_geotiff("data/map.tif", image, NORTH_UP)
    labels = np.concatenate([BOXES[1:], BOXES[:1] + np.array([0, 100])])  # box 0 is moved; box 5 is no car
    Path("data/map.txt").write_text(format_dota_labels(labels, [*["ship"] * 5, "car"]))
    table = run_command(
        "eval model data --out data/eval --protocol voc07 --heading ship --rename ../car=car"
    ).stdout
    metrics = json.loads(Path("data/eval/scores.json").read_text())
    assert (metrics["ap"], metrics["heading_accuracy"]) == ("voc07", {"ship": 100})
    assert "heading" in table and "<th>heading</th>" in Path("data/eval/report.html").read_text()
    columns, polygons, metadata = read_columns("data/eval/errors.gpkg")
    assert metadata["crs"] == "EPSG:32631" and set(columns["source_image"]) == {"map.tif"}
    rows = list(zip(columns["error"], columns["label_class"], columns["predicted_class"], strict=True))
    assert rows == [("miss", "car", None), ("wrong-class", "ship", "car"), ("false-positive", None, "ship")]
    expected = [NORTH_UP @ tuple(box.mean(axis=0)) for box in (labels[5], BOXES[5], BOXES[0])]
    np.testing.assert_allclose(
        shapely.get_coordinates(shapely.centroid(polygons)), expected, rtol=0, atol=0.5
    )
    assert len(load_dataset("data").splits["train"][0].labels) == 6


@pytest.mark.parametrize("root", [".", "out", "out/detections.gpkg"])
def test_corrected_geopackage_is_a_dataset(run_predict, image, save_geotiff, root):
    save_geotiff("map.tif", image, NORTH_UP)
    run_predict("map.tif", "--out", "out", "--format", "gpkg", "--draw")
    columns, polygons, metadata = read_columns("out/detections.gpkg")
    rows = np.argsort(shapely.bounds(polygons)[:, 0])[[1, 2, 3, 4, 5, 5]]  # deletes box 0, and adds one
    columns, polygons = {name: column[rows] for name, column in columns.items()}, polygons[rows]
    polygons[0] = shapely.affinity.translate(polygons[0], 0, -20)
    polygons[1] = shapely.reverse(polygons[1])
    polygons[5] = shapely.Polygon([NORTH_UP @ tuple(point) for point in BOXES[0] + np.array([0, 100])])
    columns["heading_deg"][2] -= 180
    columns["class"][[3, 5]] = "barge", "ship"
    for name in columns.keys() - {"class"}:
        columns[name][5] = None if columns[name].dtype == object else np.nan
    options = dict(layer="detections", crs=metadata["crs"], geometry_type="Polygon")
    pyogrio.raw.write(
        "out/detections.gpkg", shapely.to_wkb(polygons), [*columns.values()], [*columns], **options
    )
    dataset = load_dataset(root)
    (scene,) = dataset.splits["train"]
    assert [dataset.class_names[label] for label in scene.labels] == [
        *["ship"] * 3,
        "barge",
        "../car",
        "ship",
    ]
    np.testing.assert_allclose(
        scene.corners[0].mean(axis=0), BOXES[1].mean(axis=0) + np.array([0, 40]), atol=1
    )
    assert (
        compute_heading_differences(
            compute_headings(scene.corners), np.array([100, 170, 35, 300, 350, 10])
        ).max()
        < 6
    )
