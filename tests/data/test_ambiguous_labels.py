"""Ambiguous or unsupported label files are reported or rejected instead of misinterpreted."""

import json
import math

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from d2q.cli.main import app
from d2q.data import load_dataset
from d2q.data.split_names import infer_sibling_splits
from d2q.errors import UserError

BOX = "10 10 50 10 50 30 10 30"
YOLO_BOX = "0.1 0.1 0.5 0.1 0.5 0.3 0.1 0.3"


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_check(file_factory):
    result = run_cli("check", file_factory.root, "--json")
    return result.exit_code, [
        (diagnostic["kind"], diagnostic["where"].rpartition("/")[2])
        for diagnostic in json.loads(result.stdout)["problems"]
    ]


def count_objects_by_scene(root, **options):
    splits = load_dataset(root, **options).splits
    return {
        f"{split}/{scene.name}": len(scene.labels) for split, scenes in splits.items() for scene in scenes
    }


def write_yolo(file_factory, stem, directory="train", text=f"0 {YOLO_BOX}", root=""):
    file_factory.write_image(f"{root}images/{directory}/{stem}.png")
    file_factory.write_text(f"{root}labels/{directory}/{stem}.txt", text)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "x,y"), ("17", "{}"), ("via.json", '{"a": 1}'), ("b.txt", "words"), ("c.heic", "")],
)
def test_check_reports_unknown_files_and_fails_without_labels(file_factory, name, text):
    file_factory.write_image("a.png")
    file_factory.write_text(name, text)
    exit_code, diagnostics = run_check(file_factory)
    assert exit_code == 1 and diagnostics[0] == ("unknown-file", name) and diagnostics[1][0] == "no-labels"


def test_check_fails_on_entirely_unpaired_label_directory(file_factory):
    file_factory.write_dota("a")
    file_factory.write_text("train/labelTxt/orphan.txt", f"{BOX} car")
    assert run_check(file_factory) == (0, [("orphan-label", "orphan.txt")])
    file_factory.write_text("val/labelTxt/b.txt", f"{BOX} car")
    assert run_check(file_factory)[0] == 1


def test_check_fails_on_val_split_without_objects(file_factory):
    file_factory.write_dota("a")
    file_factory.write_dota("b", "", "val")
    assert run_check(file_factory) == (1, [("empty-validation", "b.png")])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"images": {"id": 1}, "categories": [], "annotations": []}', "does not read this format"),
        ("a.txt", " ".join(["4.9e+01"] * 13), "has no class"),
        ("a.json", '{"shapes": [{"label": "car", "points": [["x", 1]]}]}', "'x' is not a number"),
        ("a.json", '{"shapes": [{"label": "car", "points": 5}]}', "of the wrong type for its format"),
        ("a.txt", f"{BOX} car\n#DIV/0! {BOX[3:]} car", "line 2"),
        ("a.txt", f"{BOX} car\nErr:502 {BOX[3:]} car", "line 2"),
        ("a.txt", f"{BOX} car\n### {BOX[3:]} car", "line 2"),
        ("a.txt", f"0 {YOLO_BOX}\n#N/A #N/A #N/A", "line 2"),
    ],
)
def test_parse_errors_name_the_cause(file_factory, name, text, message):
    file_factory.write_image("a.png")
    file_factory.write_text(name, text)
    with pytest.raises(UserError, match=message):
        load_dataset(file_factory.root)


def test_yaml_path_and_nc_follow_ultralytics(file_factory):
    for root, split in ((root, split) for root in ("", "tiled/") for split in ("train", "val")):
        write_yolo(file_factory, f"{root[:4]}_{split}", split, root=root)
    file_factory.write_text("data.yaml", "path: tiled\ntrain: images/train\nval: images/val\nnc: 2")
    assert count_objects_by_scene(file_factory.root / "data.yaml") == {
        "train/tile_train": 1,
        "val/tile_val": 1,
    }
    assert load_dataset(file_factory.root).class_names == ("class_0", "class_1")
    assert [kind for kind, _ in run_check(file_factory)[1]] == ["unused-file"] * 4


@pytest.mark.parametrize(("key", "message"), [("kpt_shape: [2, 2]", "keypoints"), ("nc: 2", "but nc is 2")])
def test_pose_yaml_and_inconsistent_nc_are_rejected(file_factory, key, message):
    write_yolo(file_factory, "a")
    file_factory.write_text("data.yaml", f"train: images/train\nnames: [car]\n{key}")
    with pytest.raises(UserError, match=message):
        load_dataset(file_factory.root)


@pytest.mark.parametrize("extra", ["0.9", "0.9 1", "0.9 17", "3"])
def test_yolo_scores_and_track_ids_are_dropped(file_factory, extra):
    write_yolo(file_factory, "a", text=f"0 {YOLO_BOX} {extra}")
    (scene,) = load_dataset(file_factory.root).splits["train"]
    np.testing.assert_allclose(scene.corners[0], [[20, 10], [100, 10], [100, 30], [20, 30]])


@pytest.mark.parametrize("extra_values", [" .4 .4 2" * 4, " .4 .4 1 .5 .5 0", " .9 1", " .9 12", " .9"])
def test_axis_aligned_box_with_extra_values_is_rejected(file_factory, extra_values):
    write_yolo(file_factory, "a", text=f"0 .5 .5 .2 .1{extra_values}")
    with pytest.raises(UserError, match="axis-aligned box"):
        load_dataset(file_factory.root)


def test_val_directory_may_be_missing_or_spelled_differently(file_factory):
    write_yolo(file_factory, "a")
    file_factory.write_text("data.yaml", "train: images/train\nval: images/val\nnames: [car]")
    assert (count_objects_by_scene(file_factory.root), run_check(file_factory)[0]) == ({"train/a": 1}, 0)
    file_factory.write_image("images/val/b.png")
    file_factory.write_text("labels/Valid/b.txt", f"0 {YOLO_BOX}")
    assert count_objects_by_scene(file_factory.root) == {"train/a": 1, "val/b": 1}


@pytest.mark.parametrize(
    "expected",
    [
        {"Val_Verde": None, "Nevada Test Site": None, "Bern": None, "Testaccio": None, "València": None},
        {"train2017": "train", "JPEGImages-test": "test", "DOTA-v1.5_val": "val", "test-dev": "test"},
        {"ships_train": "train", "ships_val": "val", "Train Station": None, "ValidationSet": "val"},
        {"test": "test", "test_inshore": "test", "Test Valley": None, "test-challenge": "test-challenge"},
    ],
)
def test_split_is_inferred_only_from_split_names(file_factory, expected):
    assert infer_sibling_splits(expected) == expected
    for index, directory in enumerate(expected):
        file_factory.write_dota(index, split=directory)
    assert set(count_objects_by_scene(file_factory.root)) == {
        f"{split or 'train'}/{index}" for index, split in enumerate(expected.values())
    }


@pytest.mark.parametrize("output_format", ["dota", "yolo", "coco"])
def test_scene_name_drops_only_one_suffix(file_factory, tmp_path, output_format):
    file_factory.write_dota("scene.tif")
    file_factory.write_dota("scene", f"{BOX} car\n{BOX} bus")
    file_factory.write_image("train/images/other.png")
    file_factory.write_text("train/labelTxt/other.png.txt", "")
    run_cli("convert", file_factory.root, tmp_path / "output", "--to", output_format)
    assert (
        count_objects_by_scene(file_factory.root)
        == count_objects_by_scene(tmp_path / "output")
        == {"train/scene.tif": 1, "train/scene": 2, "train/other": 0}
    )


def test_split_declared_in_labels_is_used(file_factory):
    for stem in "abcd":
        file_factory.write_image(f"images/{stem}.png")
    images = '<image name="a.png" subset="Train"/><image name="b.png" subset="Validation"/>'
    file_factory.write_text("annotations.xml", f"<annotations>{images}</annotations>")
    entries = [{"id": 1, "file_name": "c.png", "split": "test"}, {"id": 2, "file_name": "d.png"}]
    file_factory.write_json("coco.json", {"images": entries, "categories": [], "annotations": []})
    assert set(count_objects_by_scene(file_factory.root)) == {"train/a", "val/b", "test/c", "train/d"}


@pytest.mark.parametrize(
    ("data", "result_fields", "expected"),
    [
        ({"rgb": "/a.png", "thermal": "/b.png"}, [{"to_name": "rgb"}, *[{"to_name": "thermal"}] * 2], [1, 2]),
        ({"images": ["/a.png", "/b.png"]}, [{"to_name": "x", "item_index": 1}], [0, 1]),
        ({"rgb": "/a.png", "thermal": "/b.png"}, [{"to_name": "image-1"}], None),
    ],
)
def test_label_studio_multi_image_task_assigns_shapes_by_name(file_factory, data, result_fields, expected):
    file_factory.write_image("a.png")
    file_factory.write_image("b.png")
    value = dict(x=1, y=1, width=9, height=9, rectanglelabels=["car"])
    shape = dict(type="rectanglelabels", original_width=200, original_height=100, value=value)
    results = [shape | fields for fields in result_fields]
    file_factory.write_json("export.json", [{"data": data, "annotations": [{"result": results}]}])
    if expected:
        assert list(count_objects_by_scene(file_factory.root).values()) == expected
    else:
        with pytest.raises(UserError, match="several images"):
            load_dataset(file_factory.root)


def build_coco(item):
    lists = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "car"}]}
    return json.dumps(lists | {"annotations": [{"id": 1, "image_id": 1, "category_id": 1} | item]})


def build_voc(box_xml, object_xml=""):
    bounds = "<xmin>40</xmin><ymin>40</ymin><xmax>100</xmax><ymax>60</ymax>"
    bndbox = f"<bndbox>{bounds}{box_xml}</bndbox>"
    return f"<annotation><object><name>car</name>{bndbox}{object_xml}</object></annotation>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xml", build_voc("<angle>30</angle>")),
        ("a.xml", build_voc("", "<rotation>30</rotation>")),
        ("x.json", build_coco({"bbox": [40, 40, 60, 20], "angle": 30})),
        ("x.json", build_coco({"bbox": [70, 50, 60, 20, 30]})),
        (
            "a.json",
            json.dumps(
                {
                    "shapes": [
                        dict(label="car", shape_type="rectangle", points=[[40, 40], [100, 60]], angle=30)
                    ]
                }
            ),
        ),
    ],
)
def test_nonstandard_angle_requires_box_angle(file_factory, name, text):
    file_factory.write_image("a.png")
    file_factory.write_text(name, text)
    for box_angle, message in ((None, "--box-angle"), ("radians-cw", "30 looks like degrees")):
        with pytest.raises(UserError, match=message):
            load_dataset(file_factory.root, box_angle=box_angle)
    (corners,) = load_dataset(file_factory.root, box_angle="degrees-cw").splits["train"][0].corners
    np.testing.assert_allclose(
        [corners.mean(axis=0), corners[1] - corners[0]], [[70, 50], [30 * math.sqrt(3), 30]]
    )


def test_voc_point_shape_is_reported(file_factory, count_diagnostics):
    file_factory.write_image("a.png")
    file_factory.write_text(
        "a.xml",
        build_voc("").replace("</annotation>", "<object><name>car</name><point/></object></annotation>"),
    )
    assert (
        count_objects_by_scene(file_factory.root),
        count_diagnostics(load_dataset(file_factory.root)),
    ) == (
        {"train/a": 1},
        {"other-shape": 1},
    )


@pytest.mark.parametrize("command", [["convert", "--to", "dota"], ["split"]])
def test_escaped_dota_class_names_round_trip(file_factory, tmp_path, command):
    names = ["Small Car", "Small Boat", '12" pipe', "1.5 ton", "a, b", '"x"', "type 2"]
    file_factory.write_image("a.png")
    points = np.reshape(BOX.split(), (4, 2)).astype(float).tolist()
    file_factory.write_json("a.json", {"shapes": [{"label": name, "points": points} for name in names]})
    run_cli(*command, file_factory.root, tmp_path / "output")
    (path,) = tmp_path.glob("output/train/labelTxt/*")
    rows = [line.split(" ") for line in path.read_text().splitlines()]  # as mmrotate splits them
    assert len({row[8] for row in rows}) == len(names) and {tuple(row[9:]) for row in rows} == {("0",)}
    dataset = load_dataset(tmp_path / "output")
    assert [dataset.class_names[label] for label in dataset.splits["train"][0].labels] == names


def test_yolo_files_pass_ultralytics_checks(file_factory, tmp_path):
    boxes = [
        BOX,
        "-30 10 20 10 20 30 -30 30",
        "-9 40 209 40 209 60 -9 60",
        "300 1 309 1 309 9 300 9",
        "-5 70 50 70 50 90 -5 90",
    ]
    file_factory.write_dota("a", "".join(f"{box} car\n" for box in boxes))
    run_cli("convert", file_factory.root, tmp_path / "output", "--to", "yolo")
    corners = np.loadtxt(tmp_path / "output/labels/train/a.txt")[:, 1:].reshape(-1, 4, 2)
    center_sizes = np.hstack([(corners.min(axis=1) + corners.max(axis=1)) / 2, np.ptp(corners, axis=1)])
    assert (
        len(corners) == 4
        and center_sizes.min() >= -0.01
        and center_sizes.max() <= 1.01
        and corners[3].min() < 0
    )
    assert {"train", "val"} <= yaml.safe_load((tmp_path / "output/data.yaml").read_text()).keys()
    assert list(count_objects_by_scene(tmp_path / "output")) == ["train/a"]
