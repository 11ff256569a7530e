"""Every label reader, tested on the same rotated box with known corners."""

import base64
import itertools
import math
import unicodedata

import numpy as np
import pytest
from pycocotools import mask
from rasterio import warp

from d2q.data import load_dataset, load_labels, read_image
from d2q.errors import UserError

# 50 x 20 px, centered at (100, 50) and rotated clockwise by acos(0.8).
BOX = np.array([[86, 27], [126, 57], [114, 73], [74, 43]], float)
ANGLE = math.acos(0.8)
COORDINATES = [f"{number:g}" for number in BOX.ravel()]
LINE = " ".join(COORDINATES)
YOLO_LINE = "1 " + " ".join(map(str, (BOX / (200, 100)).ravel()))


def load_objects(file_factory, **options):
    dataset = load_dataset(file_factory.root, **options)
    (scene,) = dataset.splits["train"]
    return scene.corners, [dataset.class_names[label] for label in scene.labels], scene.difficult.tolist()


def assert_box(actual, name="car", difficult=False, tolerance=1e-6):
    (corners,), names, flags = actual
    assert min(np.abs(np.roll(corners, shift, axis=0) - BOX).max() for shift in range(4)) < tolerance
    assert (names, flags) == ([name], [difficult])


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE} car 0",
        f"\ufeff{LINE} car 0\r\n",
        f"{LINE} car 0\r",
        f"\n\n  {LINE.replace(' ', '   ')}  car  \n \n",
        "\t".join([*COORDINATES, "car", "0"]),
        ",".join([*COORDINATES, "car", "0"]) + "\n,,,,,,,,,\n",
        ", ".join([*COORDINATES, "car", "0"]),
        ";".join([*(f"{number},0" for number in COORDINATES), "car", "0"]),
        f"{LINE} car,0",
        f"acquisition dates:2020-01-01\nimagesource:GoogleEarth\ngsd:null\n{LINE} car 0",
        "x1,y1,x2,y2,x3,y3,x4,y4,class,difficult\n" + ",".join([*COORDINATES, '"car"', "0"]),
    ],
)
def test_dota_accepts_separator_and_header_variants(file_factory, text):
    file_factory.write_dota("a.b", text)
    assert_box(load_objects(file_factory))


@pytest.mark.parametrize("name", ["small car", "Boeing 737", "747 jet", "voiture é", "飞机", "a/b", "7"])
@pytest.mark.parametrize(("flag", "difficult"), [("", False), (" 0", False), (" 1", True)])
def test_dota_class_names_are_preserved(file_factory, name, flag, difficult):
    file_factory.write_dota("a", f"{LINE} {unicodedata.normalize('NFD', name)}{flag}")
    assert_box(load_objects(file_factory), name, difficult)


def test_corner_order_is_normalized(file_factory):
    orders = list(itertools.permutations(range(4)))
    file_factory.write_dota(
        "a", "".join(" ".join(map(str, BOX[list(order)].ravel())) + " car\n" for order in orders)
    )
    for order, actual in zip(orders, load_objects(file_factory)[0], strict=True):
        start = BOX.tolist().index(actual[0].tolist())
        np.testing.assert_array_equal(actual, np.roll(BOX, -start, axis=0))
        if (order[0] - order[2]) % 4 == 2:  # a simple polygon keeps its first edge
            assert {start, (start + 1) % 4} == set(order[:2])


def test_dota_keeps_out_of_bounds_corners_and_reads_gsd(file_factory):
    file_factory.write_dota("a", "gsd:0.25\n-9 -9 300 -9 300 20 -9 20 car")
    (scene,) = load_dataset(file_factory.root).splits["train"]
    assert scene.corners.ravel().tolist() == [-9, -9, 300, -9, 300, 20, -9, 20]
    assert scene.gsd == 0.25


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (YOLO_LINE, "YOLO line"),
        (f"{YOLO_LINE} 0.9", "YOLO line"),
        ("0 0.5 0.5 0.2 0.1", "YOLO line"),
        ("1 2 3 4 5 6 7 car 0", "field 8 is 'car'"),
        (LINE, "found 8 fields"),
        (f"nan {LINE[3:]} car", "not a finite number"),
        (f"{LINE} car 0.93", "difficult flag"),
        (f"{LINE} car 0 checked", "follows the difficult flag"),
        (f"{LINE} 5 6 car 0", "more numbers"),
        (f"{LINE} caf\xe9", "not UTF-8"),
    ],
)
def test_malformed_dota_line_is_rejected(file_factory, line, message):
    file_factory.write_dota("a", f"gsd:1\n{LINE} car 0\n{line}\n".encode("latin-1"))
    with pytest.raises(UserError, match=rf"a\.txt, line 3: .*{message}"):
        load_dataset(file_factory.root)


@pytest.mark.parametrize(
    ("stem", "difficult"),
    [("a__b__0.5__0___512", [False]), ("a__b__1024__0___824", [False, False]), ("a__b", [False, True])],
)
def test_difficult_flag_2_depends_on_tile_name(file_factory, count_diagnostics, stem, difficult):
    file_factory.write_dota(stem, f"{LINE} car 0\n1 1 9 1 9 9 1 9 car 2\n")
    assert load_objects(file_factory)[2] == difficult
    assert count_diagnostics(load_dataset(file_factory.root)) == (
        {"tile-scrap": 1} if len(difficult) == 1 else {}
    )


@pytest.mark.parametrize("names", ["[no, car]", "\n  1: car\n  0: no"])
@pytest.mark.parametrize("line", [YOLO_LINE, f"\ufeff{YOLO_LINE} 0.9\r\n\r\n", YOLO_LINE.replace(" ", ",")])
def test_yolo_box_is_read(file_factory, names, line):
    file_factory.write_image("images/train/a.JPG")
    file_factory.write_text("labels/train/a.txt", line)
    file_factory.write_text("set.yaml", f"path: /elsewhere/set\ntrain: images/train\ntest:\nnames: {names}")
    assert_box(load_objects(file_factory))
    assert load_dataset(file_factory.root / "set.yaml").class_names == ("no", "car")


def test_yolo_polygon_is_fitted_in_pixels(file_factory):
    file_factory.write_image("images/a.png")
    polygon = np.vstack([BOX[0], BOX[:2].mean(axis=0), BOX[1:]]) / (200, 100)
    file_factory.write_text("labels/a.txt", "1 " + " ".join(map(str, polygon.ravel())))
    file_factory.write_text("classes.txt", "bus\ncar\n")
    assert_box(load_objects(file_factory))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{LINE} car 0", "DOTA line"),
        ("0 0.5 0.5 0.2 0.1", "axis-aligned box"),
        (f"1 {LINE}", "normalized"),
        (f"2{YOLO_LINE[1:]}", "class 2 is not among the 2"),
    ],
)
def test_malformed_yolo_line_is_rejected(file_factory, line, message):
    file_factory.write_image("images/train/a.png")
    file_factory.write_text("labels/train/a.txt", f"{YOLO_LINE}\n{line}")
    file_factory.write_text("set.yaml", "train: images/train\nnames: [bus, car]")
    with pytest.raises(UserError, match=rf"a\.txt, line 2: .*{message}"):
        load_dataset(file_factory.root)


CVAT_BOX = {"segmentation": [], "bbox": [75, 40, 50, 20], "attributes": {"rotation": math.degrees(ANGLE)}}


def write_coco(file_factory, **item):
    file_factory.write_image("images/a.png")
    document = {
        "images": [{"id": 7, "file_name": "C:\\old\\a.png", "width": 200, "height": 100}],
        "categories": [{"id": 9, "name": "car"}, {"id": 2, "name": "bus"}],
        "annotations": [{"id": 1, "image_id": 7, "category_id": 9} | item],
    }
    file_factory.write_json("annotations/instances_default.json", document)


@pytest.mark.parametrize(
    ("item", "box_angle"),
    [
        ({"segmentation": [BOX.ravel().tolist()], "bbox": [74, 27, 52, 46]}, None),
        ({"segmentation": [BOX[:3].ravel().tolist(), BOX[[2, 3, 0]].ravel().tolist()]}, None),
        (CVAT_BOX, None),
        (CVAT_BOX | {"iscrowd": "0", "ignore": "0"}, None),
        (CVAT_BOX | {"segmentation": [[75, 40, 125, 40, 125, 60, 75, 60]]}, None),  # CVAT's early exports
        (
            CVAT_BOX | {"segmentation": [BOX.ravel().tolist()], "bbox": [74, 27, 52, 46]},
            None,
        ),  # not rotated twice
        ({"bbox": [100, 50, 50, 20, -math.degrees(ANGLE)]}, "degrees-ccw"),
        ({"bbox": [100, 50, 50, 20, ANGLE]}, "radians-cw"),
    ],
)
def test_coco_box_is_read(file_factory, capsys, item, box_angle):
    write_coco(file_factory, **item)
    assert_box(load_objects(file_factory, box_angle=box_angle))
    assert capsys.readouterr().out == ""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("attributes", "difficult"), [({}, True), ({"occluded": False}, False)])
def test_coco_iscrowd_is_difficult_except_in_cvat_exports(file_factory, attributes, difficult):
    encoded = mask.frPyObjects([BOX.ravel().tolist()], 100, 200)[0]
    encoded["counts"] = encoded["counts"].decode()
    write_coco(file_factory, segmentation=encoded, iscrowd=1, attributes=attributes)
    assert_box(load_objects(file_factory), difficult=difficult, tolerance=1.5)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"bbox": [100, 50, 50, 20, 1]}, "--box-angle"),
        ({"bbox": [1, 1, 5, 5], "category_id": 3}, "category_id, 3"),
        ({"segmentation": [[1, 2, 3]]}, "pairs of numbers"),
    ],
)
def test_malformed_coco_is_rejected(file_factory, item, message):
    write_coco(file_factory, **item)
    with pytest.raises(UserError, match=f"json, annotation 1: .*{message}"):
        load_dataset(file_factory.root)


def build_tags(names, values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in zip(names, values, strict=True))


def build_voc(box, name="<name>car</name>"):
    return f"<annotation><object>{name}<difficult>1</difficult>{box}</object></annotation>"


CENTER_SIZE_ANGLE = [100, 50, 50, 20, ANGLE]
BOUNDS = f"<bndbox>{build_tags(['xmin', 'ymin', 'xmax', 'ymax'], [74, 27, 126, 73])}</bndbox>"
DIOR_TAGS = [
    f"{a}_{region_corners}"
    for region_corners in ("left_top", "right_top", "right_bottom", "left_bottom")
    for a in "xy"
]
POINTS = build_tags(["point"] * 5, [f"{x},{y}" for x, y in [*BOX, BOX[0]]])
XML = {
    "ssdd": build_voc(
        f"<rotated_bndbox>{build_tags([a + n for n in '1234' for a in 'xy'], COORDINATES)}</rotated_bndbox>"
    ),
    "dior": build_voc(f"{BOUNDS}<robndbox>{build_tags(DIOR_TAGS, COORDINATES)}</robndbox><angle>5</angle>"),
    "rolabelimg": build_voc(
        f"<robndbox>{build_tags(['cx', 'cy', 'w', 'h', 'angle'], CENTER_SIZE_ANGLE)}</robndbox>"
    ),
    "zero-indexed": build_voc(
        f"<bndbox>{build_tags([a + n for n in '0123' for a in 'xy'], COORDINATES)}</bndbox>"
    ),
    "cvat-voc": build_voc(
        f"<bndbox>{build_tags(['xmin', 'ymin', 'xmax', 'ymax'], [75, 40, 125, 60])}</bndbox><attributes>"
        f"<attribute><name>rotation</name><value>{math.degrees(ANGLE)}</value></attribute></attributes>"
    ),
    "fair1m": build_voc(f"<points>{POINTS}</points>", "<possibleresult><name>car</name></possibleresult>"),
}


@pytest.mark.parametrize("kind", XML)
def test_xml_box_is_read(file_factory, kind):
    file_factory.write_image("JPEGImages/a.bmp")
    file_factory.write_text(
        "Annotations/Oriented Bounding Boxes/a.xml", f'\ufeff<?xml version="1.0"?>\r\n{XML[kind]}'
    )
    file_factory.write_text("Annotations/Horizontal Bounding Boxes/a.xml", build_voc(BOUNDS))
    assert_box(load_objects(file_factory), difficult=True)


@pytest.mark.parametrize(
    "shape",
    [
        f'<box label="car" xtl="75" ytl="40" xbr="125" ybr="60" rotation="{math.degrees(ANGLE)}">%s</box>',
        '<polygon label="car" points="86,27;126,57;114,73;74,43">%s</polygon>',
    ],
)
def test_cvat_shapes_and_subsets_are_read(file_factory, count_diagnostics, shape):
    file_factory.write_image("images/Train/a.png")
    file_factory.write_image("images/Validation/a.png")
    shape %= '<attribute name="difficult">true</attribute>'
    file_factory.write_text(
        "annotations.xml",
        "<annotations><meta><project><labels><label><name>van</name></label><label><name>car</name></label>"
        "</labels>"
        f'</project></meta><image name="a.png" subset="Train" width="200" height="100">{shape}'
        '<tag label="van"/><points label="van" points="1,1"/></image>'
        '<image name="a.png" subset="Validation"/></annotations>',
    )
    assert_box(load_objects(file_factory), difficult=True)
    dataset = load_dataset(file_factory.root)
    assert (dataset.class_names, count_diagnostics(dataset)) == (("van", "car"), {"other-shape": 1})
    assert [(scene.is_labeled, len(scene.labels)) for scene in dataset.splits["val"]] == [(True, 0)]


def test_hrsc_has_one_class_without_class_field(file_factory):
    file_factory.write_image("AllImages/a.bmp")
    box = build_tags(
        ["mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang", "Class_ID"], [*CENTER_SIZE_ANGLE, 100000013]
    )
    file_factory.write_text(
        "Annotations/a.xml",
        f"<HRSC_Image><HRSC_Objects><HRSC_Object>{box}</HRSC_Object></HRSC_Objects></HRSC_Image>",
    )
    assert_box(load_objects(file_factory), "ship")
    assert_box(load_objects(file_factory, class_field="Class_ID"), "100000013")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_entities_are_rejected(file_factory, encoding):
    file_factory.write_image("a.png")
    file_factory.write_text(
        "a.xml",
        ('<!DOCTYPE annotation [<!ENTITY e "car">]>' + build_voc(BOUNDS, "<name>&e;</name>")).encode(
            encoding
        ),
    )
    with pytest.raises(UserError, match=r"a\.xml: declares XML entities"):
        load_dataset(file_factory.root)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (XML["ssdd"][:-5], "line 1"),
        (XML["ssdd"].replace("y3", "z"), "object 1: <y3> is missing"),
        (XML["rolabelimg"].replace(str(ANGLE), "36.9"), "36.9 looks like degrees"),
        ("<annotations><track/></annotations>", "CVAT for images"),
        ('<annotations><image name="a.png"><box label="car"/></image></annotations>', "shape 1: 'xtl'"),
    ],
)
def test_malformed_xml_is_rejected(file_factory, text, message):
    file_factory.write_image("a.png")
    file_factory.write_text("a.xml", text)
    with pytest.raises(UserError, match=rf"a\.xml.*{message}"):
        load_dataset(file_factory.root)


@pytest.mark.parametrize("kind", ["rotation", "oriented_rectangle", "polygon"])
def test_labelme_box_is_read(file_factory, count_diagnostics, kind):
    file_factory.write_image("images/renamed.png")
    shapes = [
        {"label": "car", "shape_type": kind, "points": BOX[::-1].tolist(), "direction": 1, "difficult": True},
        {"label": "car", "shape_type": "circle", "points": [[1, 1], [5, 5]]},
    ]
    file_factory.write_json("a.json", {"shapes": shapes, "imagePath": "images\\renamed.png"})
    assert_box(load_objects(file_factory), difficult=True)
    assert count_diagnostics(load_dataset(file_factory.root)) == {"other-shape": 1}


def test_labelme_with_only_an_embedded_image(file_factory):
    image = file_factory.write_image("a.png")
    pixels, data = read_image(image), base64.b64encode(image.read_bytes()).decode()
    image.unlink()
    shape = {"label": "car", "shape_type": "rectangle", "points": [[9, 8], [1, 2]]}
    file_factory.write_json("a.json", {"shapes": [shape], "imageData": data})
    (scene,) = load_dataset(file_factory.root).splits["train"]
    assert scene.corners.tolist() == [[[9, 8], [1, 8], [1, 2], [9, 2]]]
    np.testing.assert_array_equal(read_image(scene.image), pixels)


LABEL_STUDIO_BOX = dict(x=43, y=27, width=25, height=20, rotation=math.degrees(ANGLE))
LABEL_STUDIO_SIZE = dict(original_width=200, original_height=100)
LABEL_STUDIO_DATA = {"image": "/upload/1/0a1b2c3d-a.png"}


def build_label_studio_task(*kinds):
    values = [LABEL_STUDIO_BOX | ({kind: ["car"]} if kind.endswith("labels") else {}) for kind in kinds]
    results = [
        dict(LABEL_STUDIO_SIZE, id="r", type=kind, value=v) for kind, v in zip(kinds, values, strict=True)
    ]
    return {"data": LABEL_STUDIO_DATA, "annotations": [{"result": results}]}


def build_label_studio_row(name):
    shape = LABEL_STUDIO_BOX | LABEL_STUDIO_SIZE | {"rectanglelabels": [name]}
    return dict(LABEL_STUDIO_DATA, id=1, label=[shape], annotator=1, annotation_id=1)


@pytest.mark.parametrize(
    "tasks",
    [
        [build_label_studio_task("rectanglelabels")],
        [build_label_studio_task("rectangle", "labels")],
        [
            build_label_studio_row("bus"),
            build_label_studio_row("car"),
        ],  # JSON-MIN, with two annotations of one task
    ],
)
def test_label_studio_box_is_read(file_factory, tasks):
    file_factory.write_image("a.png")
    file_factory.write_json("export.json", tasks)
    assert_box(load_objects(file_factory))


def test_label_studio_counts_other_shapes(file_factory, count_diagnostics):
    file_factory.write_image("a.png")
    file_factory.write_json("export.json", [build_label_studio_task("ellipse")])
    assert count_diagnostics(load_dataset(file_factory.root)) == {"other-shape": 1}


def test_label_studio_box_without_class_is_rejected(file_factory):
    file_factory.write_image("a.png")
    file_factory.write_json("export.json", [build_label_studio_task("rectangle")])
    with pytest.raises(UserError, match="task 1: a rectangle has no class"):
        load_dataset(file_factory.root)


def build_feature(file_factory, pixels, crs="EPSG:4326", **properties):
    x, y = warp.transform(
        "EPSG:32633", crs, *(pixels * (0.5, -0.5) + (file_factory.UTM.c, file_factory.UTM.f)).T
    )
    ring = [[*point, 0] for point in zip(x, y, strict=True)]
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]]]}
    return {"type": "Feature", "properties": properties, "geometry": geometry}


def write_layer(file_factory, features, name="a.geojson", crs=None):
    member = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    file_factory.write_json(name, {"type": "FeatureCollection", "features": features} | member)


@pytest.mark.parametrize(
    ("crs", "declared_crs"),
    [
        ("EPSG:4326", None),
        ("EPSG:4326", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857"),
        ("EPSG:32633", None),
    ],
)
def test_geojson_is_projected_to_pixels(file_factory, count_diagnostics, crs, declared_crs):
    file_factory.write_geotiff("a.tif")
    polygon = np.vstack([BOX, BOX[[3, 0]].mean(axis=0)])
    features = [
        build_feature(file_factory, pixels, crs, fid=1, Class="car") for pixels in (polygon, BOX + 1000)
    ]
    write_layer(file_factory, features, crs=declared_crs)
    assert_box(load_objects(file_factory), tolerance=1e-3)
    dataset = load_dataset(file_factory.root)
    assert count_diagnostics(dataset) == {"outside-image": 1}
    assert dataset.splits["train"][0].gsd == pytest.approx(0.5 / 0.9996)  # UTM's scale factor


def test_geojson_of_mixed_geometries(file_factory, count_diagnostics):
    file_factory.write_geotiff("a.tif")
    polygon_2d, multipolygon, polygon_with_hole = (
        build_feature(file_factory, BOX, label=name) for name in (1.0, "bus", "labelled-region")
    )
    polygon_2d["properties"]["difficult"] = "true"
    polygon_2d["geometry"]["coordinates"] = [
        [point[:2] for point in polygon_2d["geometry"]["coordinates"][0]]
    ]
    halves = [
        build_feature(file_factory, BOX[rows])["geometry"]["coordinates"] for rows in ([0, 1, 2], [2, 3, 0])
    ]
    multipolygon["geometry"] = {"type": "MultiPolygon", "coordinates": halves}
    hole = build_feature(file_factory, (BOX + BOX.mean(axis=0)) / 2)
    polygon_with_hole["geometry"]["coordinates"] += hole["geometry"]["coordinates"]
    point = {"geometry": {"type": "Point", "coordinates": [15, 36]}}
    write_layer(
        file_factory,
        [
            point,
            build_feature(file_factory, BOX + 1000, label="bus"),
            polygon_with_hole,
            polygon_2d,
            multipolygon,
        ],
    )
    corners, names, flags = load_objects(file_factory)
    assert_box((corners[:1], names[:1], flags[:1]), "1", difficult=True, tolerance=1e-3)
    assert_box((corners[1:], names[1:], flags[1:]), "bus", tolerance=1e-3)
    dataset = load_dataset(file_factory.root)
    assert dataset.splits["train"][0].region.area == pytest.approx(750, abs=0.1)
    assert count_diagnostics(dataset) == {"other-shape": 1, "outside-image": 1, "outside-region": 2}


@pytest.mark.parametrize(
    ("point", "label", "message"),
    [
        ([15], "car", "values"),
        ([15, math.nan], "car", "finite"),
        (None, None, "no 'label'"),
        (None, " ", "name"),
    ],
)
def test_malformed_geojson_is_rejected(file_factory, point, label, message):
    file_factory.write_geotiff("a.tif")
    invalid_feature = build_feature(file_factory, BOX, label=label)
    invalid_feature["geometry"]["coordinates"][0][1:1] = [point] if point else []
    write_layer(file_factory, [build_feature(file_factory, BOX, label="car"), invalid_feature])
    with pytest.raises(UserError, match=f"geojson, polygon 2: .*{message}"):
        load_dataset(file_factory.root)


def test_ambiguous_geojson_class_field_is_rejected(file_factory):
    file_factory.write_geotiff("a.tif")
    write_layer(file_factory, [build_feature(file_factory, BOX, kind="car", owner="x")])
    with pytest.raises(UserError, match="kind, owner with --class-field"):
        load_dataset(file_factory.root)
    assert_box(load_objects(file_factory, class_field="kind"), tolerance=1e-3)


def test_one_geojson_labels_several_images(file_factory, count_diagnostics):
    for name, x_offset in (("a", 0), ("b", 200), ("c", 400)):
        file_factory.write_geotiff(
            f"{name}.tif", transform=file_factory.UTM @ file_factory.UTM.translation(x_offset, 0)
        )
    write_layer(
        file_factory,
        [build_feature(file_factory, BOX), build_feature(file_factory, BOX + np.array([200, 0]))],
        "labels.geojson",
    )
    dataset = load_dataset(file_factory.root)
    np.testing.assert_allclose(
        [scene.corners for scene in dataset.splits["train"]], [[BOX], [BOX]], atol=1e-3
    )
    assert (dataset.class_names, count_diagnostics(dataset)) == (("object",), {"orphan-image": 1})


@pytest.mark.parametrize(
    ("crs", "message"), [("EPSG:3857", "none of its 1 polygons"), ("../a.prj", "not a coordinate system")]
)
def test_geojson_with_wrong_crs_is_rejected(file_factory, crs, message):
    file_factory.write_geotiff("a.tif")
    write_layer(file_factory, [build_feature(file_factory, BOX)], crs=crs)
    with pytest.raises(UserError, match=message):
        load_dataset(file_factory.root)


@pytest.mark.parametrize("source", ["class", "wkt", "geojson"])
def test_annotated_region_is_read(file_factory, source):
    file_factory.write_geotiff("a.tif")
    corner_name = np.array([[0, 0], [150, 0], [150, 100], [0, 100]])
    file_factory.write_text(
        "a.txt", f"{LINE} car\n" + "0 0 150 0 150 100 0 100 labelled-region" * (source == "class")
    )
    if source == "wkt":
        file_factory.write_text("a.region.wkt", "POLYGON ((0 0, 150 0, 150 100, 0 100, 0 0))")
    if source == "geojson":
        write_layer(file_factory, [build_feature(file_factory, corner_name)], "a.region.geojson")
    dataset = load_dataset(file_factory.root)
    assert dataset.splits["train"][0].region.bounds == pytest.approx((0, 0, 150, 100), abs=1e-3)
    assert (dataset.class_names, dataset.problems) == (("car",), ())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.region.wkt", ""),
        ("a.region.wkt", "LINESTRING (0 0, 150 0, 150 100, 0 0)"),
        ("a.region.wkt", "POLYGON ((500000 4000000, 500050 4000000, 500050 3999950, 500000 4000000))"),
        ("a.region.geojson", ""),
        ("a.region.geojson", '{"type": "FeatureCollection", "features": []}'),
    ],
)
def test_region_without_polygon_in_image_is_rejected(file_factory, name, text):
    file_factory.write_geotiff("a.tif")
    file_factory.write_text("a.txt", f"{LINE} car")
    file_factory.write_text(name, text)
    with pytest.raises(UserError, match=f"{name}: it holds no polygon"):
        load_dataset(file_factory.root)


def test_zero_area_and_duplicate_boxes_are_reported(file_factory, count_diagnostics):
    file_factory.write_dota("a", f"{LINE} car\n1 1 2 2 3 3 4 4 car\n{LINE} bus\n{LINE} car\n")
    assert load_objects(file_factory)[1] == ["car", "bus", "car"]
    assert count_diagnostics(load_dataset(file_factory.root)) == {"zero-area": 1, "duplicate-object": 1}
    assert len(load_labels(file_factory.root).splits["train"][0].labels) == 4  # kept, as in the DOTA devkit


@pytest.mark.parametrize(("last_line", "expected"), [("", {"all-upright": 100}), (f"{LINE} car", {})])
def test_split_with_only_axis_aligned_boxes_is_reported(file_factory, count_diagnostics, last_line, expected):
    file_factory.write_dota(
        "a", "".join(f"{x} 0 {x + 5} 0 {x + 5} 9 {x} 9 car\n" for x in range(100)) + last_line
    )
    assert count_diagnostics(load_dataset(file_factory.root)) == expected
