"""Pairing of labels with images, for every format and every field that can name an image."""

import json
import os
import random

import numpy as np
import pytest
from PIL import Image

from d2q.data import load_dataset
from d2q.errors import UserError

CORNERS = [[10, 10], [50, 10], [50, 30], [10, 30]]
BOX = "10 10 50 10 50 30 10 30"
YOLO_BOX = "0.05 0.1 0.25 0.1 0.25 0.3 0.05 0.3"
VOC_BOX = "<bndbox><xmin>10</xmin><ymin>10</ymin><xmax>50</xmax><ymax>30</ymax></bndbox>"


def write_coco(
    file_factory, classes_by_path, name="result.json", build_image=lambda path: {"file_name": path}
):
    records = list(enumerate(classes_by_path.items(), 1))
    document = {
        "images": [{"id": key} | build_image(path) for key, (path, _) in records],
        "categories": [{"id": key, "name": class_name} for key, (_, class_name) in records],
        "annotations": [
            {"id": key, "image_id": key, "category_id": key, "bbox": [10, 10, 40, 20]} for key, _ in records
        ],
    }
    file_factory.write_json(name, document)


def write_coco_with_path_field(file_factory, classes_by_path):
    def build_image(path):
        return {"filename": path.replace("\\", "/").rpartition("/")[2], "path": path}

    write_coco(file_factory, classes_by_path, "annotations/all.json", build_image)


def write_cvat(file_factory, classes_by_path):
    images = (
        f'<image name="{path}"><box label="{name}" xtl="10" ytl="10" xbr="50" ybr="30"/></image>'
        for path, name in classes_by_path.items()
    )
    file_factory.write_text("annotations.xml", f"<annotations>{''.join(images)}</annotations>")


def write_label_studio(file_factory, classes_by_path):
    shape = dict(type="rectanglelabels", original_width=200, original_height=100)
    tasks = [
        {
            "data": {"image": f"/data/local-files/?d={path}"},
            "annotations": [{"result": [shape | {"value": value}]}],
        }
        for path, name in classes_by_path.items()
        for value in [dict(x=5, y=10, width=20, height=20, rectanglelabels=[name])]
    ]
    file_factory.write_json("export.json", tasks)


def write_labelme(file_factory, classes_by_path):
    for index, (path, name) in enumerate(classes_by_path.items()):
        file_factory.write_json(
            f"labels/{index}.json", {"imagePath": path, "shapes": [{"label": name, "points": CORNERS}]}
        )


def build_voc(name, header=""):
    return f"<annotation>{header}<object><name>{name}</name>{VOC_BOX}</object></annotation>"


def write_voc(file_factory, classes_by_path):
    for index, (path, name) in enumerate(classes_by_path.items()):
        file_factory.write_text(f"labels/{index}.xml", build_voc(name, f"<path>{path}</path>"))


WRITERS = [write_coco, write_coco_with_path_field, write_cvat, write_label_studio, write_labelme, write_voc]


def load_classes_by_path(file_factory, root=None):
    dataset = load_dataset(root or file_factory.root)
    return {
        os.path.relpath(scene.image, file_factory.root): dataset.class_names[label]
        for scenes in dataset.splits.values()
        for scene in scenes
        for label in scene.labels
    }


def load_paths_by_split(file_factory, root=None):
    return {
        split: sorted(os.path.relpath(scene.image, file_factory.root) for scene in scenes)
        for split, scenes in load_dataset(root or file_factory.root).splits.items()
    }


@pytest.mark.parametrize("write_labels", WRITERS)
@pytest.mark.parametrize("seed", range(6))
def test_declared_paths_pair_in_any_order_and_with_any_prefix(file_factory, write_labels, seed):
    rng = random.Random(seed)
    names = ["images", "images_may", "img_june", "100MEDIA", "a", "b", "labelled", "train1", "train2"]
    paths = sorted({"/".join([*rng.sample(names, rng.randint(1, 3)), "001.png"]) for _ in range(8)})
    rng.shuffle(paths)
    expected = {path: f"class{index}" for index, path in enumerate(paths)}
    for path in paths:
        file_factory.write_image(path, 8, 8)
    prefix, separator = [("", "/"), ("/mnt/d/survey/", "/"), ("D:/survey/", "\\")][seed % 3]
    write_labels(
        file_factory, {(prefix + path).replace("/", separator): name for path, name in expected.items()}
    )
    assert load_classes_by_path(file_factory) == expected


@pytest.mark.parametrize("write_labels", WRITERS)
def test_path_matching_two_images_is_rejected(file_factory, write_labels):
    file_factory.write_image("may/001.png")
    file_factory.write_image("june/001.png")
    write_labels(file_factory, {"upload/001.png": "car"})
    with pytest.raises(UserError, match=r"matches both .*june/001\.png and .*may/001\.png"):
        load_dataset(file_factory.root)


@pytest.mark.parametrize("other_directory", ["june", "images"])
@pytest.mark.parametrize("write_labels", WRITERS[:-1])
def test_label_of_missing_image_does_not_pair_across_directories(file_factory, write_labels, other_directory):
    file_factory.write_image("may/002.png")
    file_factory.write_image(f"{other_directory}/001.png")
    write_labels(file_factory, {"may/001.png": "car", "may/002.png": "bus"})
    assert load_classes_by_path(file_factory) == {"may/002.png": "bus"}


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images_{}", "labels_{}"),
        ("{}_images", "labelTxt-{}"),
        ("{}/rgb", "{}/boxes"),
        ("rgb/{}", "boxes/{}"),
        ("{}/flight/images", "{}/flight/labels"),
        ("{}", "{}"),
    ],
)
@pytest.mark.parametrize("sites", [("fall", "spring"), ("train1", "train2")])
def test_label_directory_disambiguates_stems(file_factory, images, labels, sites):
    for site in sites:
        file_factory.write_image(f"{images.format(site)}/1.png")
        file_factory.write_text(f"{labels.format(site)}/1.txt", f"{BOX} {site}")
    file_factory.write_image(f"{images.format(sites[0])}/2.png")
    file_factory.write_text(f"{labels.format(sites[1])}/2.txt", f"{BOX} orphan")
    assert load_classes_by_path(file_factory) == {f"{images.format(site)}/1.png": site for site in sites}


def test_label_directory_overrides_stale_voc_path(file_factory):
    for site in ("north", "south"):
        file_factory.write_image(f"{site}/JPEGImages/1.png")
        file_factory.write_text(
            f"{site}/Annotations/1.xml", build_voc(site, "<path>/old/north/JPEGImages/1.png</path>")
        )
    assert load_classes_by_path(file_factory) == {
        f"{site}/JPEGImages/1.png": site for site in ("north", "south")
    }


def test_voc_folder_and_file_suffix_break_ties(file_factory):
    for path in ("may/1.png", "june/1.png", "june/1.jpg"):
        file_factory.write_image(path)
    file_factory.write_text(
        "Annotations/1.xml", build_voc("car", "<folder>june</folder><filename>1.png</filename>")
    )
    assert load_classes_by_path(file_factory) == {"june/1.png": "car"}


def test_unrelated_image_in_label_directory_does_not_affect_pairing(file_factory):
    for path in ("rgb/1.png", "boxes/legend.png"):
        file_factory.write_image(path)
    file_factory.write_text("boxes/1.txt", f"{BOX} car")
    assert load_classes_by_path(file_factory) == {"rgb/1.png": "car"}


def test_date_prefix_is_not_an_upload_prefix(file_factory):
    file_factory.write_image("20240601-a.png")
    file_factory.write_text("20240501-a.txt", f"{BOX} car")
    with pytest.raises(UserError, match="no image of the same name"):
        load_dataset(file_factory.root)


def test_one_stem_with_two_suffixes_must_be_one_image(file_factory):
    file_factory.write_text("a.txt", f"{BOX} car")
    pixels = np.linspace(0, 255, 200 * 100 * 3).reshape(100, 200, 3).astype(np.uint8)
    for suffix in ("jpg", "png"):
        Image.fromarray(pixels).save(file_factory.make_path(f"a.{suffix}"))
    assert list(load_classes_by_path(file_factory).values()) == ["car"]
    pixels[40:50, 40:50] = 255
    Image.fromarray(pixels).save(file_factory.make_path("a.png"))
    with pytest.raises(UserError, match="matches both"):
        load_dataset(file_factory.root)


def test_two_labels_of_one_image_must_agree(file_factory, count_diagnostics):
    file_factory.write_image("images/a.png")
    file_factory.write_text("labelTxt/a.txt", f"{BOX} car")
    write_coco(file_factory, {"a.png": "car"})
    assert count_diagnostics(load_dataset(file_factory.root)) == {"duplicate-stem": 1}
    for text in (f"{BOX} bus", f"{BOX.replace('50', '55')} car", ""):
        file_factory.write_text("labelTxt/a.txt", text)
        with pytest.raises(UserError, match=r"result\.json: a\.png and .*a\.txt give different objects"):
            load_dataset(file_factory.root)
    assert count_diagnostics(load_dataset(file_factory.root, continue_on_error=True)) == {
        "ambiguous-label": 1
    }
    assert load_classes_by_path(file_factory, file_factory.root / "result.json") == {"images/a.png": "car"}


def test_per_split_files_override_file_of_all_images(file_factory):
    for name, stems in {"all": "ab", "train": "a", "val": "b"}.items():
        write_coco(file_factory, {f"{stem}.png": "car" for stem in stems}, f"{name}.json")
    for stem in "ab":
        file_factory.write_image(f"images/{stem}.png")
    assert load_paths_by_split(file_factory) == {"train": ["images/a.png"], "val": ["images/b.png"]}


def write_two_acquisitions(file_factory, suffix="txt", text=f"{BOX} car"):
    for date in ("may", "june"):
        file_factory.write_image(f"images/{date}/1.png")
        file_factory.write_text(f"labels/{date}/1.{suffix}", text)
    return {"train": ["images/may/1.png"], "val": ["images/june/1.png"]}


@pytest.mark.parametrize("directory", ["ImageSets/Main", "."])
def test_split_lists_resolve_by_path(file_factory, directory):
    expected = write_two_acquisitions(file_factory)
    file_factory.write_text(f"{directory}/train.txt", "may/1\n")
    file_factory.write_text(f"{directory}/val.txt", "/old/images/june/1.png\n")
    assert load_paths_by_split(file_factory) == expected
    file_factory.write_text(f"{directory}/val.txt", "1\n")
    with pytest.raises(UserError, match=r"val\.txt: 1 matches both"):
        load_dataset(file_factory.root)


def test_split_lists_resolve_by_list_directory(file_factory):
    for site, stems in {"north": "12", "south": "21"}.items():
        for stem, split in zip(stems, ("train", "val"), strict=True):
            file_factory.write_image(f"{site}/JPEGImages/{stem}.png")
            file_factory.write_text(f"{site}/Annotations/{stem}.xml", build_voc("car"))
            file_factory.write_text(f"{site}/ImageSets/Main/{split}.txt", stem)
    assert load_paths_by_split(file_factory)["val"] == ["north/JPEGImages/2.png", "south/JPEGImages/1.png"]


@pytest.mark.parametrize("yaml_path", ["data.yaml", "config/data.yaml"])
@pytest.mark.parametrize(("suffix", "text"), [("txt", f"0 {YOLO_BOX}"), ("xml", build_voc("car"))])
def test_yaml_defines_splits_for_any_label_format(file_factory, yaml_path, suffix, text):
    expected = write_two_acquisitions(file_factory, suffix, text)
    root = ".." if "/" in yaml_path else "."
    file_factory.write_text(yaml_path, f"path: {root}\ntrain: images/may\nval: images/june\nnames: [car]")
    assert (
        load_paths_by_split(file_factory)
        == load_paths_by_split(file_factory, file_factory.root / yaml_path)
        == expected
    )


def test_conflicting_yaml_files_are_rejected(file_factory):
    write_two_acquisitions(file_factory)
    for fold, (train, val) in enumerate([("may", "june"), ("june", "may")]):
        file_factory.write_text(
            f"folds/{fold}.yaml", f"path: ..\ntrain: images/{train}\nval: images/{val}\nnames: [car]"
        )
    with pytest.raises(UserError, match=r"in val by .*0\.yaml, and in train by .*1\.yaml"):
        load_dataset(file_factory.root)


def test_yaml_with_dota_labels_in_labeltxt(file_factory):
    file_factory.write_dota("a", f"{BOX} ship 0", "first")
    file_factory.write_dota("b", f"{BOX} plane 0", "second")
    path = file_factory.write_text(
        "config/a.yaml", "path: ..\ntrain: first/images\nval: second/images\nnames: [ship, plane]"
    )
    expected = {"train": ["first/images/a.png"], "val": ["second/images/b.png"]}
    assert load_paths_by_split(file_factory, path) == load_paths_by_split(file_factory) == expected
    assert load_dataset(path).class_names == ("ship", "plane")


def test_coco_image_without_file_name_is_rejected(file_factory):
    write_coco(file_factory, {"a.png": "car"}, build_image=lambda path: {})
    with pytest.raises(UserError, match="`images` with id 1 has no `file_name`"):
        load_dataset(file_factory.root)


def test_coco_split_is_read_from_info(file_factory):
    file_factory.write_image("a.png")
    write_coco(file_factory, {"a.png": "car"})
    file_factory.write_json(
        "result.json",
        json.loads(file_factory.make_path("result.json").read_text()) | {"info": {"split": "val"}},
    )
    assert load_paths_by_split(file_factory) == {"val": ["a.png"]}


@pytest.mark.parametrize("encoding", ["GB2312", "Shift_JIS", "UTF-16", "UTF-8"])
def test_xml_is_read_in_its_declared_encoding(file_factory, encoding):
    file_factory.write_image("a.png")
    file_factory.write_text(
        "a.xml", f'<?xml version="1.0" encoding="{encoding}"?>{build_voc("船")}'.encode(encoding)
    )
    assert load_classes_by_path(file_factory) == {"a.png": "船"}


def test_xml_without_a_declaration_must_be_utf8(file_factory):
    file_factory.write_image("a.png")
    file_factory.write_text("a.xml", build_voc("\n货车").encode("gbk"))
    with pytest.raises(UserError, match="line 2: not UTF-8 text"):
        load_dataset(file_factory.root)


@pytest.mark.parametrize("directory", ["labels", "images"])
@pytest.mark.parametrize("text", ["0 .4 .4 .3 .1 .52", "0 70 50 60 20 30", "YOLO_OBB\n0 70 50 60 20 30"])
def test_center_size_angle_lines_are_rejected(file_factory, directory, text):
    file_factory.write_image("images/a.png")
    file_factory.write_text(f"{directory}/a.txt", text)
    with pytest.raises(UserError, match=r"center, size and angle.*four corners"):
        load_dataset(file_factory.root)
