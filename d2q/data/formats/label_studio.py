"""Label Studio's JSON and JSON-MIN. Coordinates are percentages; boxes rotate about the top left corner."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from d2q.data.diagnostics import Diagnostic
from d2q.data.formats.annotations import (
    AnnotationSource,
    ImageAnnotations,
    convert_to_clockwise_radians,
    parse_image_size,
)
from d2q.data.formats.errors import ParseError, parse_items
from d2q.data.raster.files import IMAGE_SUFFIXES
from d2q.data.split_names import parse_declared_split
from d2q.geometry.boxes import convert_boxes_to_corners

_ImageKey = tuple[str, int | None]  # a key of the task's data, and an index if its value is a list


def is_label_studio(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else None
    if not isinstance(first, dict):
        return False
    return {"data", "annotations"} <= first.keys() or {"annotator", "annotation_id"} <= first.keys()


def read_label_studio(path: Path, tasks: list[dict[str, Any]]) -> list[AnnotationSource]:
    sources = {}

    def add_task(task: dict[str, Any]) -> None:
        task = task if "annotations" in task else _expand_json_min_row(task)
        completed = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        if not completed:  # unannotated, which differs from having no objects
            return
        results, images = completed[-1]["result"], _find_task_images(task["data"])
        annotations = {key: ImageAnnotations() for key in images}
        # A <Rectangle> beside <Labels> gives two results with one id, of which the second is complete.
        labeled_ids = {result.get("id") for result in results if result["type"].endswith("labels")}
        for result in results:
            if "original_width" not in result:  # a task-level result
                continue
            if result["type"].endswith("labels") or result.get("id") not in labeled_ids:
                _add_result(annotations[_find_result_image(result, list(images))], result, path)
        split = parse_declared_split(task["data"])
        for key, name in images.items():
            # In a multi-image task, an image without shapes may be displayed only for reference.
            if len(images) == 1 or key[1] is not None or annotations[key].declared_size:
                source = AnnotationSource(path, "label-studio", annotations[key].get_annotations, name)
                sources[task.get("id"), name] = source._replace(split=split)

    parse_items(path, "task", tasks, add_task)
    return list(sources.values())


def _expand_json_min_row(row: dict[str, Any]) -> dict[str, Any]:
    """Convert a JSON-MIN row to a task. JSON-MIN has one row per annotation, and no shape ids."""
    results = [
        shape | {"type": next((key for key in shape if key.endswith("labels")), "rectangle"), "value": shape}
        for shapes in row.values()
        if isinstance(shapes, list)
        for shape in shapes
        if isinstance(shape, dict)
    ]
    return {
        "id": row.get("id"),
        "data": row,
        "annotations": [{"result": results}] if row["annotator"] else [],
    }


def _find_task_images(data: dict[str, Any]) -> dict[_ImageKey, str]:
    images: dict[_ImageKey, str] = {}
    for key, value in data.items():
        for index, url in enumerate(value) if isinstance(value, list) else [(None, value)]:
            parts = re.split(r"[?&=]", url) if isinstance(url, str) else []
            name = next((unquote(part) for part in parts if part.lower().endswith(IMAGE_SUFFIXES)), None)
            if name:
                images[key, index] = name
    # A task may also contain its image's base name.
    paths = [name for name in images.values() if "/" in name]
    images = {
        key: name
        for key, name in images.items()
        if "/" in name or not any(path.endswith(name) for path in paths)
    }
    if not images:
        raise ParseError("its data names no image")
    return images


def _find_result_image(result: dict[str, Any], images: list[_ImageKey]) -> _ImageKey:
    """Match by name, because the export omits the labeling config that maps an <Image> to a data key."""
    keys = {key for key, _ in images}
    declared_key = str(result.get("source") or result.get("to_name")).lstrip("$")
    key = next(iter(keys)) if len(keys) == 1 else declared_key
    matches = [image for image in images if image in ((key, None), (key, result.get("item_index") or 0))]
    if not matches:
        raise ParseError(
            f"it has several images ({', '.join(sorted(keys))}), and a shape does not identify its image; "
            "export the full JSON, with a labeling config in which each <Image> is named after its data key"
        )
    return matches[0]


def _add_result(annotations: ImageAnnotations, result: dict[str, Any], path: Path) -> None:
    result_type, value = result["type"], result["value"]
    if result_type in ("rectangle", "polygon"):
        raise ParseError(
            f"a {result_type} has no class; label it with <Labels> or <{result_type.title()}Labels>"
        )
    if result_type not in ("rectanglelabels", "polygonlabels", "labels") or not value.keys() & {
        "height",
        "points",
    }:
        annotations.diagnostics.append(Diagnostic("other-shape", f"{path}: {result_type}"))
        return
    size = result["original_width"], result["original_height"]
    annotations.declared_size, pixels_per_percent = parse_image_size(*size), np.array(size, float) / 100
    if "points" in value:
        polygon = np.array(value["points"], float) * pixels_per_percent
    else:
        percentages = [[value["x"], value["y"]], [value["width"], value["height"]]]
        top_left, box_size = np.array(percentages, float) * pixels_per_percent
        angle = convert_to_clockwise_radians(value.get("rotation") or 0, "degrees-cw")
        polygon = convert_boxes_to_corners([0, 0, *box_size, angle])[0]
        polygon += top_left - polygon[0]
    annotations.add_polygon(value[result_type][0] if value[result_type] else None, polygon)
