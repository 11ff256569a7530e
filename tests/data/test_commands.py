import json
import zipfile

import numpy as np
import pytest
import shapely
from pycocotools.coco import COCO
from typer.testing import CliRunner

from d2q.cli.main import app
from d2q.data import dota, load_dataset, read_image
from d2q.data.formats.dota import format_dota_labels
from d2q.data.raster.reader import open_raster
from d2q.data.tiling.grid import PAD_COLOR
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.visualization import draw_boxes, get_class_color

CLASS_NAMES = ["../x", "a/b", "no", "type 1", "é, 飞机: #%s"]
LINE = "P0006 0.9 1 1 9 1 9 9 1 9\n"


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_round_trip_through_every_format(file_factory, tmp_path):
    corners = convert_boxes_to_corners(
        np.random.default_rng(0).uniform([-9, 0, 2, 2, 0], [2e4, 110, 90, 40, 7], (50, 5))
    )
    file_factory.write_dota("a.b", format_dota_labels(corners, CLASS_NAMES * 10), size=(20_000, 110))
    file_factory.write_dota("background", "", "val")
    file_factory.write_text("train/images/a.b.region.wkt", "POLYGON ((0 0, 9 0, 9 9, 0 0))")
    file_factory.write_text("train/images/a.b.pgw", "1\n0\n0\n-1\n5\n5\n")
    file_factory.write_image("test/images/c.jpg")
    source = file_factory.root
    for label_format in ("yolo", "coco", "dota"):
        run_cli("convert", source, source := tmp_path / label_format, "--to", label_format)
        dataset = load_dataset(source)
        (train,), (val,), (test,) = dataset.splits.values()
        np.testing.assert_allclose(train.corners, corners, atol=0.01)
        assert [dataset.class_names[label] for label in train.labels] == CLASS_NAMES * 10
        assert (train.region.area, val.is_labeled, test.is_labeled) == (40.5, True, False)
        assert [diagnostic.kind for diagnostic in dataset.problems] == ["outside-region"]
        assert open_raster(train.image).georeference.transform.c == 4.5
    assert (tmp_path / "dota/train/labelTxt/a.b.txt").is_file()
    assert len(COCO(tmp_path / "coco/train/annotations.json").anns) == 50
    assert {path.name for path in tmp_path.iterdir()} == {file_factory.root.name, "yolo", "coco", "dota"}


def test_coco_conversion_preserves_difficult_flags(file_factory, tmp_path):
    file_factory.write_dota("a", "1 1 9 1 9 9 1 9 car 1\n2 2 9 1 9 9 1 9 car 0")
    run_cli("convert", file_factory.root, tmp_path / "out", "--to", "coco", "--link")
    (scene,) = load_dataset(tmp_path / "out").splits["train"]
    assert scene.difficult.tolist() == [True, False] and scene.image.is_symlink()


@pytest.mark.parametrize("command", [["convert", "--to", "dota"], ["split"]])
@pytest.mark.parametrize("output_path", [".", "..", "train", "new", "../link"])
def test_output_overlapping_the_dataset_raises(file_factory, command, output_path):
    file_factory.write_dota("a")
    (file_factory.root.parent / "link").symlink_to(file_factory.root)
    before = sorted(file_factory.root.parent.rglob("*"))
    with pytest.raises(UserError, match="choose"):
        run_cli(*command, file_factory.root, file_factory.root / output_path)
    assert sorted(file_factory.root.parent.rglob("*")) == before


def test_split_writes_padded_tiles_and_flags_truncated_boxes(file_factory, tmp_path):
    file_factory.write_dota("a__b", "10 10 30 10 30 20 10 20 car 1\n100 10 130 10 130 20 100 20 bus 0\n")
    run_cli("split", file_factory.root, tmp_path / "out", "--size", 128, "--overlap", 32, "--scales", 1, 0.5)
    tile_directory, scene = tmp_path / "out/train", read_image(file_factory.root / "train/images/a__b.png")
    assert {path.stem: path.read_text() for path in tile_directory.glob("labelTxt/*")} == {
        "a__b__128__0___0": "10 10 30 10 30 20 10 20 car 1\n100 10 130 10 130 20 100 20 bus 2\n",
        "a__b__128__72___0": "28 10 58 10 58 20 28 20 bus 0\n",
        "a__b__256__0___0": "10 10 30 10 30 20 10 20 car 1\n100 10 130 10 130 20 100 20 bus 0\n",
    }
    tile = read_image(tile_directory / "images/a__b__128__72___0.png")
    assert tile.shape == (128, 128, 3)
    assert (tile[:100] == scene[:, 72:]).all() and (tile[100:] == PAD_COLOR).all()


def test_split_pads_outside_the_labeled_region(file_factory, tmp_path):
    file_factory.write_dota("a")
    file_factory.write_text("train/images/a.region.wkt", shapely.box(0, 0, 60, 100).wkt)
    run_cli("split", file_factory.root, tmp_path / "out", "--size", 100, "--overlap", 0)
    (tile,) = map(read_image, tmp_path.glob("out/train/images/*"))
    assert (tile[:, 60:] == PAD_COLOR).all() and (tile[:, :60] != PAD_COLOR).any()


def test_failed_split_leaves_no_partial_output(file_factory, tmp_path):
    file_factory.write_dota("a")
    file_factory.write_dota("b")
    file_factory.write_text(
        "train/images/b.png", (file_factory.root / "train/images/b.png").read_bytes()[:9000]
    )
    with pytest.raises(UserError, match=r"b\.png"):
        run_cli("split", file_factory.root, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_check_lists_every_problem_in_one_run(file_factory, tmp_path):
    file_factory.write_dota("good", "1 1 9 1 9 9 1 9 car 1\n1 1 199 1 199 50 1 50 bus 0")
    file_factory.write_dota("copy", split="val")
    file_factory.write_text("val/images/copy.png", (file_factory.root / "train/images/good.png").read_bytes())
    for stem in ("bad", "worse"):
        file_factory.write_dota(stem, "1 2 3")
    file_factory.write_dota("damaged", "")
    file_factory.write_text(
        "train/images/damaged.png", (file_factory.root / "train/images/damaged.png").read_bytes()[:9000]
    )
    result = run_cli("check", file_factory.root, "--json", "--size", 100, "--sheet", tmp_path / "sheet.png")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    kinds = ["malformed-label", "malformed-label", "unreadable-image", "shared-scene", "not-retained"]
    assert [diagnostic["kind"] for diagnostic in report["problems"]] == kinds
    train = report["splits"]["train"]
    assert (train["classes"], train["difficult"], train["tiles"]) == ({"bus": 1, "car": 1}, 1, 3)
    assert (read_image(tmp_path / "sheet.png") == get_class_color(1)).all(axis=2).any()


def test_check_reports_labels_without_images(file_factory):
    file_factory.write_text("a.txt", "1 1 9 1 9 9 1 9 car")
    report = json.loads(run_cli("check", file_factory.root, "--json").stdout)
    assert [diagnostic["kind"] for diagnostic in report["problems"]] == ["unpaired-labels", "missing-image"]


def test_check_subprocess_writes_contact_sheet(file_factory, d2q_command):
    file_factory.write_dota("a")
    result = d2q_command("check", file_factory.root)
    assert result.returncode == 0 and "No problems found" in result.stdout
    assert read_image(result.stdout.split("Contact sheet: ")[1].strip()).shape == (480, 480, 3)
    with pytest.raises(UserError, match="one of the dataset's images"):
        run_cli("check", file_factory.root, "--sheet", file_factory.root / "train/images/a.png")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"Task1_ship.txt": LINE.replace("\n", "\r\n")}, None),
        ({"Task1_ship.txt": None}, "missing"),
        ({"Task1_ship.txt": None, "results/Task1_ship.txt": LINE}, "in a directory"),
        ({"Task1_car.txt": LINE}, "not named for a class"),
        ({"Task2_ship.txt": "P0006 0.9 1 1 9 9\n"}, "other task"),
        ({"__MACOSX/._Task1_ship.txt": "x"}, "not result files"),
        ({"Task1_ship.txt": ""}, "empty"),
        ({"Task1_ship.txt": f"\ufeff{LINE}"}, "byte order mark"),
        ({"Task1_ship.txt": f"{LINE}\n"}, "blank"),
        ({"Task1_ship.txt": LINE.replace(" ", "\t")}, "single spaces"),
        ({"Task1_ship.txt": "P0006 0.9 1 1 9 9\n"}, "10 fields"),
        ({"Task1_ship.txt": LINE.replace("0.9", "nan")}, "NaN"),
        ({"Task1_ship.txt": LINE.replace("0.9", "ship")}, "text where a number"),
        ({"Task1_ship.txt": LINE.replace("P0006", "P0006.png")}, "suffix"),
        ({"Task1_ship.txt": LINE.replace("P0006", "P0006__1__0___824")}, "d2q merge"),
        ({"Task1_ship.txt": LINE.replace("P0006", "P0003")}, "not in the test split"),
    ],
)
def test_check_reports_submission_errors(file_factory, changes, expected):
    file_factory.write_image("P0006.png", 4, 4)
    members = {f"Task1_{name}.txt": LINE for name in dota.CLASSES["dota-v1.0"]} | changes
    with zipfile.ZipFile(file_factory.make_path("a.zip"), "w") as archive:
        for name in (name for name, text in members.items() if text is not None):
            archive.writestr(name, members[name])
    result = run_cli("check", file_factory.root / "a.zip", "--images", file_factory.root, "--json")
    diagnostics = json.loads(result.stdout)["problems"]
    assert [expected in diagnostic["what"] for diagnostic in diagnostics] == ([True] if expected else [])
    assert result.exit_code == bool(expected)


def test_draw_boxes_aligns_with_pixel_coordinates():
    image = np.zeros((100, 200, 3), np.uint8)
    corners = convert_boxes_to_corners([[100.5, 60.5, 20, 10, 0]] * 50)  # too many for text labels
    drawn = draw_boxes(image, corners, [1] * 50, ["a", "é"], legend=False)
    rows, columns = np.nonzero(drawn.max(axis=2) > 250)
    assert (columns.min() + columns.max(), rows.min() + rows.max()) == (200, 120) and not image.any()
    assert not drawn[58:63, 93:108].any()
