"""Subsets of the classes, ignored classes and a single class."""

import json

import numpy as np
import pytest
import shapely
from typer.testing import CliRunner

from d2q.cli.main import app
from d2q.data import dota, load_dataset
from d2q.data.class_selection import exclude_classes
from d2q.data.formats.regions import rasterize_region
from d2q.data.structures import Dataset, Detections, Scene
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.results import dota as result_files

CAR, BUS = "10 10 50 10 50 30 10 30", "10 60 50 60 50 80 10 80"
DONT_CARE, INNER_CAR = "100 10 190 10 190 90 100 90", "110 20 130 20 130 30 110 30"
LABELS = f"{CAR} Car\n{BUS} Bus\n{DONT_CARE} DontCare\n{INNER_CAR} Car\n"


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def get_object_names(dataset):
    return [dataset.class_names[label] for label in dataset.splits["train"][0].labels]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--classes", "Car"], {"Car": 50}),
        (["--classes", "Car", "--ignore-classes", "DontCare"], {"Car": 200 / 3}),
        (["--ignore-classes", "DontCare, Bus"], {"Car": 100}),
        (["--ignore-classes", "DontCare", "--single-class", "vehicle"], {"vehicle": 100}),
    ],
)
def test_ignored_objects_are_skipped_and_unselected_objects_are_background(
    file_factory, tmp_path, options, expected
):
    file_factory.write_text("labelTxt/a.txt", LABELS)  # without an image
    boxes = ["150 50 170 50 170 60 150 60", BUS, CAR, INNER_CAR]
    (tmp_path / "results").mkdir()
    lines = [f"a {0.9 - index / 10} {box}\n" for index, box in enumerate(boxes)]
    (tmp_path / "results/Task1_Car.txt").write_text("".join(lines))
    result = run_cli("score", tmp_path / "results", file_factory.root, "--json", *options)
    assert json.loads(result.stdout)["classes"] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_region_excludes_exactly_the_ignored_area_outside_kept_objects(seed):
    rng = np.random.default_rng(seed)
    corners = convert_boxes_to_corners(rng.uniform([0, 0, 2, 2, 0], [200, 200, 60, 30, 7], (40, 5)))
    labels, region = rng.integers(0, 3, 40), shapely.box(0, 0, 150, 200) if seed % 2 else None
    corners[0] = 5  # zero area
    scene = Scene("a", None, corners, labels, np.zeros(40, bool), region=region)
    (actual,) = exclude_classes(Dataset(("a", "b", "c"), {"train": [scene]}), ["b"]).splits["train"]
    y, x = np.mgrid[:200, :200] + 0.5
    is_inside = shapely.contains_xy(shapely.polygons(corners)[:, None, None], x, y)
    expected = ~is_inside[labels == 1].any(axis=0) | is_inside[labels != 1].any(axis=0)
    np.testing.assert_array_equal(
        rasterize_region(actual.region, 0, 0, 200, 200), expected & (x < (150 if region else 200))
    )
    np.testing.assert_array_equal(actual.corners, corners[labels != 1])
    np.testing.assert_array_equal(actual.labels, labels[labels != 1] // 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore_classes": ["dontcare"]}, "'dontcare', and the dataset's classes are Bus, Car, DontCare"),
        ({"class_names": ["Car", "Buss"]}, "'Buss', which the dataset lacks, and omits 1 object of Bus"),
        ({"ignore_classes": ["Bus", "Car", "DontCare"]}, "every class"),
        ({"single_class": " "}, "--single-class"),
    ],
)
def test_invalid_class_options_raise(file_factory, options, message):
    file_factory.write_dota("a", LABELS)
    with pytest.raises(UserError, match=message):
        load_dataset(file_factory.root, **options)


def test_subset_of_dota_classes_uses_the_custom_protocol(file_factory, tmp_path):
    file_factory.write_dota("a", "".join(f"{CAR} {name} 0\n" for name in dota.CLASSES["dota-v1.0"]))
    dataset = load_dataset(file_factory.root, class_names=["ship", "plane"])
    assert (get_object_names(dataset), dataset.protocol) == (["plane", "ship"], "custom")
    (tmp_path / "Task1_ship.txt").write_text(f"a 0.9 {CAR}\n")
    with pytest.raises(UserError, match="omit --protocol"):
        run_cli("score", tmp_path, file_factory.root, "--classes", "ship", "--protocol", "dota-v1.0")


def test_convert_keeps_ignored_area_as_a_region(file_factory, tmp_path):
    file_factory.write_dota("a", LABELS.replace("Bus", "Bus, long"))
    run_cli(
        "convert",
        file_factory.root,
        tmp_path / "out",
        "--to",
        "coco",
        "--ignore-classes",
        'DontCare,"Bus, long"',
    )
    dataset = load_dataset(tmp_path / "out")
    assert (get_object_names(dataset), dataset.problems) == (["Car", "Car"], ())
    mask = rasterize_region(dataset.splits["train"][0].region, 0, 0, 200, 100)
    assert (~mask).sum() == 90 * 80 - 20 * 10 + 40 * 20


def write_layer(file_factory, rows):
    features = [
        {"type": "Feature", "properties": row, "geometry": shapely.geometry.mapping(box)}
        for index, row in enumerate(rows)
        for box in [shapely.box(500_000 + 20 * index, 3_999_980, 500_010 + 20 * index, 3_999_990)]
    ]
    file_factory.write_geotiff("ortho.tif")
    file_factory.write_json("plot.geojson", {"type": "FeatureCollection", "features": features})


def test_single_class_reads_a_layer_with_unrelated_attributes(file_factory):
    write_layer(file_factory, [{"osm_id": 7, "layer": "", "name": "", "area": 3.5}] * 2)
    with pytest.raises(UserError, match=r"Choose from osm_id, area with .* --single-class"):
        load_dataset(file_factory.root)
    assert get_object_names(load_dataset(file_factory.root, single_class="pool")) == ["pool"] * 2
    assert get_object_names(load_dataset(file_factory.root, class_field="layer")) == ["plot"] * 2


def test_single_class_keeps_regions_and_ignored_objects(file_factory):
    write_layer(file_factory, [{"class": name} for name in ("labelled-region", "car", None, "unsure")])
    dataset = load_dataset(file_factory.root, single_class="vehicle", ignore_classes=["unsure"])
    assert get_object_names(dataset) == ["vehicle"] * 2
    assert dataset.splits["train"][0].region.area == pytest.approx(400)


def test_check_reports_tiles_only_on_request(file_factory):
    file_factory.write_dota("a")
    assert "tile" not in run_cli("check", file_factory.root).stdout.split("Contact sheet")[0].lower()
    assert json.loads(run_cli("check", file_factory.root, "--json").stdout)["tiling"] is None
    assert "Requested tiles: 100 px, overlap 19" in run_cli("check", file_factory.root, "--size", 100).stdout


def test_dota_scene_count_warning_needs_dota_scene_names(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(result_files.logger, "warning", lambda *arguments: warnings.append(arguments))
    detections = Detections(np.zeros((0, 4, 2)), np.zeros(0), np.zeros(0, np.int64), ("ship",))
    for scene_name, expected_count in (("harbor_1", 0), ("P0003", 1)):
        result_files.write_submission({scene_name: detections}, ["ship"], tmp_path, "dota-v1.0", "val")
        assert len(warnings) == expected_count
