"""LabelMe and X-AnyLabeling: one JSON file per image, with a list of `shapes`."""

import base64
import hashlib
from functools import partial
from pathlib import Path
from typing import Any

from d2q.data.diagnostics import Diagnostic
from d2q.data.filesystem import get_cache_directory
from d2q.data.formats.annotations import (
    AnnotationSource,
    ImageAnnotations,
    build_rotated_box,
    find_angle_field,
    parse_image_size,
)
from d2q.data.formats.errors import parse_items, wrap_parse_errors
from d2q.data.parsers import read_json
from d2q.data.split_names import parse_declared_split
from d2q.filesystem.atomic import write_atomically

# The points of a "rotation" are already rotated: its "direction" must not be applied again.
_SUPPORTED_SHAPE_TYPES = ("polygon", "rectangle", "rotation", "oriented_rectangle", "quadrilateral")


def read_labelme(path: Path, document: dict[str, Any], box_angle: str | None) -> list[AnnotationSource]:
    size = parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
    annotations = ImageAnnotations(declared_size=size)

    def add_shape(shape: dict[str, Any]) -> None:
        shape_type, points = (shape.get("shape_type") or "polygon").strip().lower(), shape["points"]
        if shape_type not in _SUPPORTED_SHAPE_TYPES:
            location = f"{path}: a {shape_type} of {shape.get('label')!r}"
            annotations.diagnostics.append(Diagnostic("other-shape", location))
            return
        difficult = shape.get("difficult") or (shape.get("flags") or {}).get("difficult")
        if shape_type != "polygon" and len(points) == 2:
            (left, top), (right, bottom) = points
            points = [left, top, right, top, right, bottom, left, bottom]
            if angle := find_angle_field(shape.items()):
                description = f"the {angle[0]} of a two-point rectangle"
                box = build_rotated_box((left, top, right, bottom), angle[1], box_angle, description)
                annotations.add_rotated_box(shape["label"], box, difficult)
                return
        annotations.add_polygon(shape["label"], points, difficult)

    parse_items(path, "shape", document["shapes"] or [], add_shape)
    extract = partial(_extract_image, path) if document.get("imageData") else None
    image_name = str(document.get("imagePath") or "") or None
    split = parse_declared_split(document)
    return [AnnotationSource(path, "labelme", annotations.get_annotations, image_name, (), extract, split)]


def _extract_image(path: Path) -> Path:
    """Write the embedded image to the cache, because the dataset directory may be read-only."""
    document = read_json(path)
    with wrap_parse_errors(lambda: f"{path}, imageData"):
        data = base64.b64decode(document["imageData"])
    suffix = ".jpg" if data.startswith(b"\xff\xd8") else ".png"
    digest = hashlib.sha256(data).hexdigest()[:24]
    image_path = get_cache_directory() / "embedded" / digest / f"{path.stem}{suffix}"
    if not image_path.exists():
        with write_atomically(image_path) as temporary_path:
            temporary_path.write_bytes(data)
    return image_path
