"""Dataset directory layouts, split lists and DOTA versions."""

import subprocess
import sys
import unicodedata

import pytest

from d2q.data import dota, load_dataset, load_labels
from d2q.data.tiling.names import TileName, parse_tile_name
from d2q.errors import UserError

BOX = "10 10 50 10 50 30 10 30"
YOLO_BOX = "0.1 0.1 0.5 0.1 0.5 0.3 0.1 0.3"


def get_classes_by_scene(dataset):
    return {
        f"{split}/{scene.name}": [dataset.class_names[label] for label in scene.labels]
        if scene.is_labeled
        else None
        for split, scenes in dataset.splits.items()
        for scene in scenes
    }


@pytest.mark.parametrize(
    ("version", "name", "count"), [(None, "plane", 15), (1.5, "ship", 16), ("v2.0", "helipad", 18)]
)
def test_official_dota_layout_selects_one_version(file_factory, version, name, count):
    for split, stem in (("train", "P0000"), ("val", "P0003")):
        file_factory.write_image(f"{split}/images/part1/images/{stem}.png")
        for directory, text in {
            "labelTxt-v1.0/labelTxt": f"{BOX} plane 0",
            f"labelTxt-v1.0/{split.title()}_Task2_gt/{split}set_reclabelTxt": f"{BOX} harbor 0",
            f"labelTxt-v1.5/DOTA-v1.5_{split}": f"{BOX} ship 0",
            f"labelTxt-v1.5/DOTA-v1.5_{split}_hbb": f"{BOX} harbor 0",
            f"labelTxt-v2.0/DOTA-v2.0_{split}": f"{BOX} helipad 0",
            "meta": "gsd:0.1",
        }.items():
            file_factory.write_text(f"{split}/{directory}/{stem}.txt", text)
    file_factory.write_image("test/part2/images/P0006.png")
    dataset = load_dataset(file_factory.root, version)
    assert get_classes_by_scene(dataset) == {"train/P0000": [name], "val/P0003": [name], "test/P0006": None}
    assert (len(dataset.class_names), dataset.protocol, dataset.problems) == (count, "custom", ())


def test_dota_protocol_needs_every_class_in_every_split(file_factory):
    text = "".join(f"{BOX} {name} 0\n" for name in dota.CLASSES["dota-v1.5"])
    file_factory.write_dota("a", text)
    assert load_dataset(file_factory.root).protocol == "dota-v1.5"
    with pytest.raises(UserError, match="no class 'container-crane'"):
        load_dataset(file_factory.root, "1.0")
    file_factory.write_dota("b", f"{BOX} plane 0", "val")
    dataset = load_dataset(file_factory.root)
    assert (dataset.protocol, dataset.version) == ("custom", "dota-v1.5")


def test_ultralytics_dota_classes_are_matched_by_name(file_factory):
    names = [name.replace("-", " ") for name in reversed(dota.CLASSES["dota-v1.0"])]
    file_factory.write_image("images/train/a.jpg")
    file_factory.write_text("labels/train/a.txt", f"1 {YOLO_BOX}")
    file_factory.write_text("set.yaml", f"train: images/train\nnames: {names}")
    dataset = load_dataset(file_factory.root)
    assert dataset.class_names == dota.CLASSES["dota-v1.0"]
    assert get_classes_by_scene(dataset) == {"train/a": ["swimming-pool"]}


def test_coco_classes_are_matched_by_name_across_splits(file_factory):
    for split, names in (("train", ["car", "bus"]), ("valid", ["bus", "car"])):
        file_factory.write_image(f"{split}/1.jpg")
        categories = [
            {"id": key, "name": name, "supercategory": "all"} for key, name in enumerate(["all", *names])
        ]
        item = {"id": 0, "image_id": 0, "category_id": 1, "bbox": [1, 1, 5, 5]}
        document = {
            "images": [{"id": 0, "file_name": "1.jpg"}],
            "categories": categories,
            "annotations": [item],
        }
        file_factory.write_json(f"{split}/_annotations.coco.json", document)
    dataset = load_dataset(file_factory.root)
    assert get_classes_by_scene(dataset) == {"train/1": ["car"], "val/1": ["bus"]}
    assert (dataset.class_names, dataset.problems) == (("car", "bus"), ())


def test_system_and_auxiliary_files_are_ignored(file_factory):
    file_factory.write_image(f"images/{unicodedata.normalize('NFD', 'é.1')}.JPEG")
    file_factory.write_text("labels/é.1.TXT", f"{BOX} car")
    file_factory.write_image("images/Empty.png")
    file_factory.write_text("labels/empty.txt", "")
    for name in (".DS_Store", "images/._é.1.JPEG", "labels/._é.1.txt", "__MACOSX/images/x.png"):
        file_factory.write_text(name, b"\0\5\x16\7\xff")
    file_factory.write_text("labels/README.txt", "Some words.")
    file_factory.write_text("run/metrics.json", '{"loss": 1}\n{"loss": 2}\n')
    (file_factory.root / "images/loop").symlink_to(file_factory.root)
    dataset = load_dataset(file_factory.root)
    assert (get_classes_by_scene(dataset), dataset.problems) == (
        {"train/Empty": [], "train/é.1": ["car"]},
        (),
    )


def test_orphans_and_duplicates_are_reported(file_factory, count_diagnostics, caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))
    file_factory.write_dota("a")
    file_factory.write_text(
        "train/images/copy/a.png", file_factory.make_path("train/images/a.png").read_bytes()
    )
    file_factory.write_image("train/images/b.png")
    file_factory.write_text("train/labelTxt/c.txt", f"{BOX} bus")
    dataset = load_dataset(file_factory.root)
    assert get_classes_by_scene(dataset) == {"train/a": ["car"]}
    assert count_diagnostics(dataset) == {"duplicate-stem": 1, "orphan-image": 1, "orphan-label": 1}
    assert "b.png" in caplog.text and "c.txt" in caplog.text


def test_duplicate_stems_pair_by_directory(file_factory, count_diagnostics):
    for site, name in (("north", "car"), ("south", "bus")):
        file_factory.write_image(f"{site}/rgb/1.png")
        file_factory.write_text(f"{site}/boxes/1.txt", f"{BOX} {name}")
    dataset = load_dataset(file_factory.root)
    assert get_classes_by_scene(dataset) == {"train/north_1": ["car"], "train/south_1": ["bus"]}
    assert count_diagnostics(dataset) == {"duplicate-stem": 2}


def test_labels_never_pair_across_splits(file_factory, count_diagnostics):
    file_factory.write_dota("a")
    file_factory.write_dota("b", split="val")
    file_factory.write_image("val/images/1.png")
    file_factory.write_text("train/labelTxt/1.txt", f"{BOX} car")
    assert count_diagnostics(load_dataset(file_factory.root)) == {"orphan-image": 1, "orphan-label": 1}


def test_image_sets_define_splits_and_subsets(file_factory, count_diagnostics):
    for stem in "abcd":
        file_factory.write_image(f"JPEGImages/{stem}.jpg")
        file_factory.write_text(f"Annotations/{stem}.xml", "<annotation/>")
    for name, text in {"trainval": "\ufeffa\r\n", "test": "b.jpg\nc\nz\n", "test_inshore": "c"}.items():
        file_factory.write_text(f"ImageSets/Main/{name}.txt", text)
    dataset = load_dataset(file_factory.root)
    assert list(get_classes_by_scene(dataset)) == ["train/a", "test/b", "test/c"]
    assert [scene.name for scene in dataset.get_split("test_inshore")] == ["c"]
    assert count_diagnostics(dataset) == {"missing-scene": 1, "unlisted": 1}


def test_capitalized_cvat_split_lists_are_read(file_factory):
    for stem, name in zip("abc", ("Train", "Validation", "Test"), strict=True):
        file_factory.write_image(f"JPEGImages/{stem}.jpg")
        file_factory.write_text(f"Annotations/{stem}.xml", "<annotation/>")
        file_factory.write_text(f"ImageSets/Main/{name}.txt", stem)
        file_factory.write_text(f"ImageSets/Action/{name}.txt", f"{stem} -1")
    dataset = load_dataset(file_factory.root)
    assert (list(get_classes_by_scene(dataset)), dataset.problems) == (["train/a", "val/b", "test/c"], ())


@pytest.mark.parametrize("val", ["val: ../valid/images", "valid: [valid]", "Validation: val.txt"])
def test_yolo_resolves_split_paths_and_keeps_background_images(file_factory, count_diagnostics, val):
    for name in ("train/images/a.jpg", "train/images/b.jpg", "valid/images/c.jpg"):
        file_factory.write_image(name)
    file_factory.write_text("train/labels/a.txt", f"0 {YOLO_BOX}")
    file_factory.write_text("valid/labels/c.txt", f"0 {YOLO_BOX}")
    file_factory.write_text("val.txt", "/home/old/set/valid/images/c.jpg\n")
    file_factory.write_text("data.yaml", f"train: ../train/images\n{val}\ntest: ../test/images\nnames: [car]")
    dataset = load_dataset(file_factory.root)
    assert get_classes_by_scene(dataset) == {"train/a": ["car"], "train/b": [], "val/c": ["car"]}
    assert count_diagnostics(dataset) == {"background-image": 1}
    assert list(get_classes_by_scene(load_labels(file_factory.root / "valid/labels")).values()) == [["car"]]


def test_yolo_val_split_equal_to_train_is_dropped(file_factory):
    file_factory.write_image("images/a.jpg")
    file_factory.write_text("labels/a.txt", f"0 {YOLO_BOX}")
    file_factory.write_text("data.yaml", "train: images\nval: images\nnames: [car]")
    assert list(load_dataset(file_factory.root).splits) == ["train"]


def test_missing_directory_and_missing_images_are_rejected(file_factory):
    with pytest.raises(UserError, match="no such file or directory"):
        load_dataset(file_factory.root)
    file_factory.write_text("labelTxt/a.txt", f"{BOX} car")
    with pytest.raises(UserError, match="no image of the same name"):
        load_dataset(file_factory.root)
    assert get_classes_by_scene(load_labels(file_factory.root)) == {"train/a": ["car"]}


def test_tile_names_are_parsed():
    assert parse_tile_name("a__1__b__0.5__10___20") == TileName("a__1__b", 10, 20, 0.5, None)
    assert parse_tile_name("P1__682__10___20") == TileName("P1", 10, 20, 1.0, 682)
    assert parse_tile_name("a__b___1") is None


def test_load_labels_does_not_import_torch_cv2_or_rasterio(file_factory):
    file_factory.write_text("a.txt", f"{BOX} car")
    code = "import sys, d2q.data; d2q.data.load_labels(sys.argv[1]); "
    code += "print({'torch', 'cv2', 'rasterio'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code, file_factory.root], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("directory", "scene_counts", "object_count", "class_count"),
    [("ssdd", [928, 232], 2587, 1), ("dota-sample", [14, 6], 2122, 15), ("dota-val", [458], 28853, 15)],
)
def test_real_datasets_have_expected_counts(real_data, directory, scene_counts, object_count, class_count):
    dataset = load_labels(real_data / directory)
    assert [len(split) for split in dataset.splits.values()] == scene_counts
    assert sum(len(scene.labels) for split in dataset.splits.values() for scene in split) == object_count
    assert len(dataset.class_names) == class_count
    assert {diagnostic.kind for diagnostic in dataset.problems} <= {"unknown-file"}  # result files
