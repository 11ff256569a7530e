"""Conversion between d2q datasets and Detectron2's `DatasetCatalog`."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from numpy.typing import NDArray

from d2q.data import Dataset, Scene, load_dataset
from d2q.data.structures import compute_class_mask
from d2q.errors import UserError
from d2q.geometry.boxes import (
    FloatArray,
    compute_enclosing_box,
    convert_corners_to_detectron2,
    convert_detectron2_to_corners,
    convert_to_corner_array,
    normalize_quadrilaterals,
)
from d2q.geometry.headings import compute_front_vectors, roll_front_edge_first
from d2q.ops import min_area_rect


def register_dataset(name: str, root: str | Path, split: str, **options: Any) -> None:
    """Register a split in `DatasetCatalog` as `name`. `options` are passed to `d2q.data.load_dataset`."""
    dataset = load_dataset(Path(root), **options)
    scenes = dataset.get_split(split)
    class_has_heading = compute_class_mask(dataset.class_names, dataset.heading_classes)
    DatasetCatalog.register(name, lambda: [_build_dataset_dict(scene, class_has_heading) for scene in scenes])
    MetadataCatalog.get(name).set(
        thing_classes=list(dataset.class_names),
        protocol=dataset.protocol,
        heading_classes=list(dataset.heading_classes),
    )


def _build_dataset_dict(scene: Scene, class_has_heading: NDArray[np.bool_]) -> dict[str, Any]:
    rectangles = min_area_rect(torch.from_numpy(scene.corners)).numpy()
    rectangles = roll_front_edge_first(rectangles, compute_front_vectors(scene.corners))
    boxes = convert_corners_to_detectron2(rectangles, class_has_heading[scene.labels])
    annotations = [
        dict(
            bbox=box.tolist(),
            bbox_mode=BoxMode.XYWHA_ABS,
            segmentation=[corners.ravel().tolist()],
            category_id=int(label),
            difficult=bool(difficult),
        )
        for box, corners, label, difficult in zip(
            boxes, scene.corners, scene.labels, scene.difficult, strict=True
        )
    ]
    record = dict(file_name=str(scene.image), image_id=scene.name)
    return (record | {"annotations": annotations}) if scene.is_labeled else record


def load_catalog(names: tuple[str, ...]) -> Dataset:
    """Load registered datasets as the splits of one `Dataset`, merging their classes by name."""
    for name in names:
        if name not in DatasetCatalog:
            raise UserError(f"dataset {name!r} is not in DatasetCatalog; register it in the config file")
        if not MetadataCatalog.get(name).get("thing_classes"):
            raise UserError(f"dataset {name!r} has no thing_classes in MetadataCatalog")
    class_lists = {name: MetadataCatalog.get(name).thing_classes for name in names}
    class_names = tuple(dict.fromkeys(chain.from_iterable(class_lists.values())))
    splits = {
        name: _convert_dataset_dicts(DatasetCatalog.get(name), list(map(class_names.index, thing_classes)))
        for name, thing_classes in class_lists.items()
    }
    without_heading = {
        class_name
        for name, thing_classes in class_lists.items()
        for class_name in set(thing_classes).difference(MetadataCatalog.get(name).get("heading_classes", ()))
    }
    heading_classes = tuple(name for name in class_names if name not in without_heading)
    protocol = MetadataCatalog.get(names[-1]).get("protocol", "custom")
    return Dataset(class_names, splits, protocol, heading_classes=heading_classes)


def _convert_dataset_dicts(records: Sequence[dict[str, Any]], label_map: list[int]) -> list[Scene]:
    stems = [Path(record["file_name"]).stem for record in records]
    are_unique = len(set(stems)) == len(stems)
    scenes = []
    for index, (record, stem) in enumerate(zip(records, stems, strict=True)):
        annotations, path = record.get("annotations", []), Path(record["file_name"])
        category_ids = [annotation["category_id"] for annotation in annotations]
        for category_id in category_ids:
            if not 0 <= category_id < len(label_map):
                raise UserError(
                    f"{path}: category_id {category_id} is outside the {len(label_map)} thing_classes"
                )
        corners = normalize_quadrilaterals(convert_to_corner_array(list(map(_extract_corners, annotations))))
        labels = np.array([label_map[category_id] for category_id in category_ids], np.int64)
        difficult = np.array([bool(obj.get("difficult") or obj.get("iscrowd")) for obj in annotations], bool)
        name = stem if are_unique else f"{stem}-{index}"
        scenes.append(Scene(name, path, corners, labels, difficult, is_labeled="annotations" in record))
    return scenes


def _extract_corners(annotation: dict[str, Any]) -> FloatArray:
    polygons = annotation.get("segmentation")
    parts = polygons if isinstance(polygons, list) else []  # a dict is a run-length mask
    vertices = np.concatenate([np.zeros(0), *map(np.ravel, parts)]).reshape(-1, 2)
    if len(vertices) == 4:
        return vertices
    if annotation.get("bbox_mode") == BoxMode.XYWHA_ABS:
        return convert_detectron2_to_corners(annotation["bbox"])[0]
    if len(vertices):
        return compute_enclosing_box(vertices)
    if len(annotation["bbox"]) != 4:
        raise UserError(
            f"bbox {annotation['bbox']} needs bbox_mode=BoxMode.XYWHA_ABS, which load_coco_json does not set"
        )
    left, top, right, bottom = BoxMode.convert(
        list(annotation["bbox"]), annotation["bbox_mode"], BoxMode.XYXY_ABS
    )
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)
