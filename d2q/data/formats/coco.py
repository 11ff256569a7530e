"""COCO JSON: polygons, masks, CVAT's rotated boxes, and 5-element boxes in a given angle convention."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from d2q.data.diagnostics import Diagnostic
from d2q.data.filesystem import join_declared_path
from d2q.data.formats.annotations import (
    AnnotationSource,
    ImageAnnotations,
    build_rotated_box,
    convert_to_clockwise_radians,
    find_angle_field,
    is_flag_set,
    is_region_class,
    normalize_class_name,
    parse_image_size,
)
from d2q.data.formats.errors import ParseError, parse_items, wrap_parse_errors
from d2q.data.split_names import parse_declared_split
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray, compute_axis_aligned_bounds, compute_signed_areas

_IMAGE_PATH_KEYS = ("file_name", "filename", "path", "coco_url")  # HIT-UAV has the second, and LVIS the last


def read_coco(path: Path, document: dict[str, Any], box_angle: str | None = None) -> list[AnnotationSource]:
    """Return one source per image of `document`. `box_angle` is the convention of nonstandard angles."""
    from pycocotools.coco import COCO

    if "annotations" not in document:  # a test split's list of images
        return []
    if not all(isinstance(document[key], list) for key in ("images", "annotations", "categories")):
        raise UserError(
            f"{path}: d2q does not read this format. It is like COCO, whose images, annotations and "
            "categories are lists"
        )
    coco = COCO()
    with wrap_parse_errors(lambda: str(path)), contextlib.redirect_stdout(io.StringIO()):
        coco.dataset = document
        coco.createIndex()
        class_names = {key: normalize_class_name(category["name"]) for key, category in coco.cats.items()}
        if len(coco.imgs) < len(document["images"]):
            raise ParseError("two images have the same id")
        annotations_by_image_id = {
            key: ImageAnnotations(declared_size=parse_image_size(image.get("width"), image.get("height")))
            for key, image in coco.imgs.items()
        }
        image_paths = {key: _get_image_path(image) for key, image in coco.imgs.items()}

    def add_annotation(item: dict[str, Any]) -> None:
        for key, valid_ids in (("image_id", annotations_by_image_id), ("category_id", class_names)):
            if item[key] not in valid_ids:
                raise ParseError(f"its {key}, {item[key]!r}, is not in the file")
        name, attributes = class_names[item["category_id"]], item.get("attributes") or {}
        # CVAT, recognized by its "occluded" attribute, sets iscrowd on every mask.
        is_crowd = is_flag_set(item.get("iscrowd")) and "occluded" not in attributes
        difficult = is_crowd or any(
            map(is_flag_set, (item.get("difficult"), attributes.get("difficult"), item.get("ignore")))
        )
        image_annotations = annotations_by_image_id[item["image_id"]]
        if rotated_box := _parse_rotated_box(item, attributes, box_angle):
            image_annotations.add_rotated_box(name, rotated_box, difficult)
            return
        if item.get("keypoints") and not item.get("bbox") and not item.get("segmentation"):
            image_annotations.diagnostics.append(Diagnostic("other-shape", f"{path}: keypoints of {name!r}"))
            return
        parts = _parse_polygons(coco, item)
        if len(parts) != 1 and not is_region_class(name):
            parts = [list(chain.from_iterable(parts))]
        for part in parts:
            image_annotations.add_polygon(name, part, difficult)

    parse_items(path, "annotation", document["annotations"], add_annotation)
    # Roboflow lists the supercategory of all classes as category 0.
    parents = {category.get("supercategory") for category in coco.cats.values() if category["id"] != 0}
    declared_classes = tuple(
        name for key, name in class_names.items() if coco.catToImgs[key] or key != 0 or name not in parents
    )
    info = document.get("info")
    info = info if isinstance(info, dict) else {}
    file_split = parse_declared_split(document) or parse_declared_split(info)
    return [
        AnnotationSource(
            path,
            "coco",
            annotations_by_image_id[key].get_annotations,
            image_paths[key],
            declared_classes,
            split=parse_declared_split(image) or file_split,
        )
        for key, image in coco.imgs.items()
    ]


def _get_image_path(image: dict[str, Any]) -> str:
    if (name := next((image[key] for key in _IMAGE_PATH_KEYS if image.get(key) is not None), None)) is None:
        raise ParseError(f"the entry of `images` with id {image['id']!r} has no `file_name`")
    return join_declared_path(str(name), image)


def _parse_rotated_box(
    item: dict[str, Any], attributes: dict[str, Any], box_angle: str | None
) -> list[float] | None:
    box, segmentation = item.get("bbox") or [], item.get("segmentation")
    if len(box) == 4 and (angle := find_angle_field([*attributes.items(), *item.items()])):
        if not _is_empty_or_axis_aligned(segmentation):
            return None
        x, y, width, height = map(float, box)
        convention = "degrees-cw" if attributes.get("rotation") else box_angle  # CVAT's
        return build_rotated_box((x, y, x + width, y + height), angle[1], convention, f"its {angle[0]}")
    if len(box) != 5 or segmentation not in (None, [], [[]]):
        return None
    description = "the angle of a 5-element bbox, whose x and y must be the center and not a corner,"
    description = description if box_angle is None else "its angle"
    return [*box[:4], convert_to_clockwise_radians(box[4], box_angle, description)]


def _is_empty_or_axis_aligned(segmentation: Any) -> bool:
    """Any other `segmentation` is already rotated, so an angle attribute must not be applied to it."""
    if isinstance(segmentation, dict):
        return False
    is_nested = segmentation and isinstance(segmentation[0], list)
    coordinates = segmentation[0] if is_nested else segmentation or []
    return len(set(coordinates[0::2])) <= 2 and len(set(coordinates[1::2])) <= 2


def _parse_polygons(coco: Any, item: dict[str, Any]) -> list[Any]:
    box, segmentation = item.get("bbox") or [], item.get("segmentation")
    if isinstance(segmentation, dict):
        from d2q.data.raster.backends import check_pixel_count

        height, width = segmentation["size"]
        check_pixel_count("a COCO mask", width, height, hint="export polygons")
        return [_compute_mask_boundary(coco.annToMask(item))]
    if segmentation and segmentation[0] != []:
        return segmentation if isinstance(segmentation[0], list) else [segmentation]
    if len(box) == 8:
        return [box]
    if len(box) != 4:
        raise ParseError(f"it has no polygon, and a bbox of {len(box)} numbers")
    x, y, width, height = map(float, box)
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def _compute_mask_boundary(mask: Any) -> list[float]:
    """Return the flattened outer corners of the first and last foreground pixel of each row."""
    rows = np.flatnonzero(mask.any(axis=1))
    left, right = mask[rows].argmax(axis=1), mask.shape[1] - mask[rows, ::-1].argmax(axis=1)
    points = np.column_stack([left, rows, right, rows, right, rows + 1, left, rows + 1])
    return points.ravel().tolist() or [0, 0]


class CocoImage(NamedTuple):
    file_name: str
    size: tuple[int, int]  # width, height
    corners: FloatArray  # [N, 4, 2], in pixels
    labels: Any  # [N], indices into the class names
    difficult: Any = None  # [N]
    scores: Any = None  # [N]


class CocoIds(NamedTuple):
    images: dict[str, int]  # by file name
    classes: dict[str, int]

    @classmethod
    def from_names(cls, file_names: Iterable[str], class_names: Iterable[str]) -> "CocoIds":
        return cls(*(dict(zip(names, count(1))) for names in (file_names, class_names)))


def build_coco_document(
    images: Sequence[CocoImage], class_names: Sequence[str], ids: CocoIds | None = None
) -> dict[str, Any]:
    """Follow the DOTA devkit and mmrotate: corners as `segmentation`, axis-aligned `bbox`, ids from 1."""
    ids = ids or CocoIds.from_names((image.file_name for image in images), class_names)
    class_ids = np.array([ids.classes[name] for name in class_names])
    image_entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image in images:
        key = ids.images[image.file_name]
        image_entries.append(
            {"id": key, "file_name": image.file_name, "width": image.size[0], "height": image.size[1]}
        )
        bounds = compute_axis_aligned_bounds(image.corners)
        bounds[:, 2:] -= bounds[:, :2]
        columns = {
            "category_id": class_ids[image.labels],
            "segmentation": image.corners.reshape(-1, 1, 8).round(3),
            "bbox": bounds.round(3),
            "area": np.abs(compute_signed_areas(image.corners)).round(3),
            "difficult": None if image.difficult is None else np.asarray(image.difficult, int),
            "score": None if image.scores is None else np.asarray(image.scores, float).round(6),
        }
        column_values = {name: column.tolist() for name, column in columns.items() if column is not None}
        for row in zip(*column_values.values(), strict=True):
            id_fields = {"id": len(annotations) + 1, "image_id": key, "iscrowd": 0}
            annotations.append(id_fields | dict(zip(column_values, row, strict=True)))
    categories = [{"id": ids.classes[name], "name": name} for name in class_names]
    return {"info": {}, "images": image_entries, "annotations": annotations, "categories": categories}
