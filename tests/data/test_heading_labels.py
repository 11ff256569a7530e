"""The front edge in label files, in their conversions and in training samples."""

import json

import numpy as np
import pytest

from d2q.data import load_dataset
from d2q.data.cache import SceneCache
from d2q.data.formats.dota import format_dota_labels
from d2q.data.tiling.grid import Tiling
from d2q.data.tools.convert import write_dataset
from d2q.data.tools.split import write_tiles
from d2q.errors import UserError
from d2q.geometry.boxes import compute_signed_areas, convert_boxes_to_corners
from d2q.geometry.headings import compute_heading_differences, compute_headings

HEADINGS = np.arange(12) * 31.0 + 2
BOXES = convert_boxes_to_corners([[20 + 14 * i, 50, 8, 20, np.radians(h)] for i, h in enumerate(HEADINGS)])
HRSC_SHIP = (  # the first object of HRSC2016, with its bow as a parameter
    "<HRSC_Image><HRSC_Objects><HRSC_Object><difficult>0</difficult><mbox_cx>582.9349</mbox_cx>"
    "<mbox_cy>353.2006</mbox_cy><mbox_w>778.1303</mbox_w><mbox_h>174.2541</mbox_h>"
    "<mbox_ang>-0.2144308</mbox_ang><header_x>{}</header_x><header_y>{}</header_y>"
    "</HRSC_Object></HRSC_Objects></HRSC_Image>"
)


def assert_headings(corners, expected, tolerance=0.1):
    assert len(corners) == len(expected) and (compute_signed_areas(corners) > 0).all()
    assert compute_heading_differences(compute_headings(corners), np.array(expected)).max() < tolerance


def write_dota_scene(file_factory, corners=BOXES):
    text = "imagesource:GoogleEarth\ngsd:null\n" + format_dota_labels(corners, ["ship"] * len(corners))
    file_factory.write_dota("P0001", text)
    return load_dataset(file_factory.root)


def test_counterclockwise_labels_keep_the_front_edge(file_factory):
    assert_headings(
        write_dota_scene(file_factory, BOXES[:, [1, 0, 3, 2]]).splits["train"][0].corners, HEADINGS
    )


@pytest.mark.parametrize("label_format", ["dota", "yolo", "coco", "tiles"])
def test_exports_keep_the_front_edge(file_factory, tmp_path, label_format):
    dataset = write_dota_scene(file_factory)
    if label_format == "tiles":
        write_tiles(dataset, tmp_path / "out", Tiling(256, 0))
    else:
        write_dataset(dataset, tmp_path / "out", label_format)
    assert_headings(load_dataset(tmp_path / "out").splits["train"][0].corners, HEADINGS)


def test_boxes_clipped_for_yolo_keep_the_front_edge(file_factory, tmp_path):
    headings = [3, 93, 183, 273]
    boxes = convert_boxes_to_corners([[-5, 50, 60, 60, np.radians(heading)] for heading in headings])
    write_dataset(write_dota_scene(file_factory, boxes), tmp_path / "out", "yolo")
    corners = load_dataset(tmp_path / "out").splits["train"][0].corners
    assert corners.min() >= 0
    assert_headings(corners, headings, tolerance=10)


def test_cvat_rotation_is_the_heading(file_factory):
    file_factory.write_image("a.png")
    boxes = "".join(f'<box label="car" xtl="9" ytl="9" xbr="19" ybr="39" rotation="{h}"/>' for h in HEADINGS)
    file_factory.write_text(
        "annotations.xml", f'<annotations><image name="a.png">{boxes}</image></annotations>'
    )
    dataset = load_dataset(file_factory.root)
    assert_headings(dataset.splits["train"][0].corners, HEADINGS)
    assert dataset.heading_classes == ()


def test_catalog_angles_are_counterclockwise_headings(file_factory, request):
    pytest.importorskip("detectron2")
    from detectron2.data import DatasetCatalog, MetadataCatalog

    from d2q.engine.detection.catalogs import load_catalog, register_dataset

    write_dota_scene(file_factory)
    register_dataset("with_headings", file_factory.root, "train")
    for catalog in (DatasetCatalog, MetadataCatalog):
        request.addfinalizer(lambda catalog=catalog: catalog.remove("with_headings"))
    angles = np.array([item["bbox"][4] for item in DatasetCatalog.get("with_headings")[0]["annotations"]])
    assert compute_heading_differences(-angles, HEADINGS).max() < 0.1
    assert load_catalog(("with_headings",)).heading_classes == ("ship",)


def test_vector_heading_field_selects_the_front_edge(file_factory):
    file_factory.write_geotiff("a.tif")  # on the central meridian, where grid north is true north
    rings = [[file_factory.UTM @ tuple(point) for point in box[[2, 1, 0, 3, 2]]] for box in BOXES]

    def load_layer(values):
        features = [
            dict(
                type="Feature",
                properties={"class": "ship", "heading_deg": value},
                geometry=dict(type="Polygon", coordinates=[ring]),
            )
            for value, ring in zip(values, rings, strict=True)
        ]
        crs = dict(type="name", properties=dict(name="EPSG:32633"))
        file_factory.write_text(
            "a.geojson", json.dumps(dict(type="FeatureCollection", crs=crs, features=features))
        )
        return load_dataset(file_factory.root).splits["train"][0].corners

    assert_headings(load_layer([None, *HEADINGS[1:]]), [HEADINGS[0] + 90, *HEADINGS[1:]])
    for value in ("north", -9999):
        with pytest.raises(UserError, match=f"polygon 1: its heading_deg must be .*{value}"):
            load_layer([value] * len(rings))


@pytest.mark.parametrize(("bow", "expected"), [((964, 290), 77.71), ((200, 430), 257.71), (("", ""), None)])
def test_hrsc_in_its_published_layout(file_factory, bow, expected):
    stems = {"train": "100000001", "val": "100000002", "test": "100000003"}
    for split, stem in stems.items():
        image = file_factory.write_image(f"FullDataSet/AllImages/{stem}.bmp").read_bytes()
        for directory in ("FullDataSet", "Test" if split == "test" else "Train"):
            file_factory.write_text(f"{directory}/AllImages/{stem}.bmp", image)
            file_factory.write_text(f"{directory}/Annotations/{stem}.xml", HRSC_SHIP.format(*bow))
            file_factory.write_image(f"{directory}/Segmentations/{stem}.png")
        file_factory.write_text(f"ImageSets/{split}.txt", f"{stem}\r\n")
    file_factory.write_text("ImageSets/trainval.txt", "100000001\r\n100000002\r\n")
    dataset = load_dataset(file_factory.root)
    assert {split: scene.name for split, (scene,) in dataset.splits.items()} == stems
    assert dataset.heading_classes == (("ship",) if expected else ())
    if expected:
        assert_headings(dataset.splits["test"][0].corners, [expected])


def test_dior_in_its_published_layout_with_voc07(file_factory):
    pytest.importorskip("detectron2")
    from d2q.engine.sources import DataSource

    names = [
        f"{axis}_{name}" for name in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
    ]
    oriented = "".join(f"<{name}>{value}</{name}>" for name, value in zip(names, BOXES[1].flat, strict=True))
    boxes = {
        "Oriented": f"<robndbox>{oriented}</robndbox><angle>33</angle>",
        "Horizontal": "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>",
    }
    stems = {"train": "00001", "val": "05863", "test": "11726"}
    for split, stem in stems.items():
        file_factory.write_image(f"JPEGImages-{'test' if split == 'test' else 'trainval'}/{stem}.jpg")
        file_factory.write_text(f"ImageSets/Main/{split}.txt", f"{stem}\n")
        for kind, box in boxes.items():
            text = f"<annotation><object><name>ship</name>{box}</object></annotation>"
            file_factory.write_text(f"Annotations/{kind} Bounding Boxes/{stem}.xml", text)
    dataset = DataSource(root=str(file_factory.root), protocol="voc07").dataset
    assert {split: scene.name for split, (scene,) in dataset.splits.items()} == stems
    assert (dataset.protocol, dataset.heading_classes) == ("voc07", ())
    np.testing.assert_allclose(dataset.splits["val"][0].corners, BOXES[1:2])
    with pytest.raises(UserError, match="protocol must be one of"):
        _ = DataSource(root=str(file_factory.root), protocol="voc12").dataset


def test_augmented_front_edges_stay_on_the_painted_front(file_factory, tmp_path):
    pytest.importorskip("detectron2")
    from detectron2.data import transforms as T

    from d2q.engine.augmentations import RandomPlacement
    from d2q.engine.detection.mappers import TrainingMapper
    from d2q.engine.sources import DataSource

    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[58:70, 72:84] = 255  # the front of a ship that heads right
    file_factory.write_geotiff("a.tif", pixels)
    file_factory.write_text("a.txt", "80 56 80 72 48 72 48 56 ship 0\n")
    source = DataSource(root=str(file_factory.root), tile_size=128, scales=[1.0], test_split="train")
    tile, cache = source.training_tiles[0], SceneCache(str(tmp_path / "cache"))
    cache.populate([tile.scene.image_path])
    mapper = TrainingMapper(cache, RandomPlacement(zoom=1.2), [T.RandomFlip(), T.RandomRotation([0, 360])])
    np.random.seed(0)
    for _ in range(40):
        sample = mapper([tile])
        corners = sample["instances"].gt_corners.numpy()
        x, y = corners[0, :2].mean(axis=0).astype(int)
        assert sample["image"][0, y, x] == 255 and compute_signed_areas(corners) > 0
