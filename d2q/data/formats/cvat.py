"""The "CVAT for images" XML format. A box's rotation is in clockwise degrees about its center."""

from pathlib import Path
from xml.etree.ElementTree import Element

from d2q.data.diagnostics import Diagnostic
from d2q.data.formats.annotations import (
    AnnotationSource,
    ImageAnnotations,
    build_rotated_box,
    is_flag_set,
    normalize_class_name,
    parse_image_size,
)
from d2q.data.formats.errors import parse_items, wrap_parse_errors
from d2q.data.split_names import parse_declared_split
from d2q.errors import UserError


def read_cvat(path: Path, root: Element) -> list[AnnotationSource]:
    if root.find("track") is not None:
        raise UserError(f"{path} contains video tracks; export it as 'CVAT for images'")
    with wrap_parse_errors(lambda: f"{path}, labels"):
        declared_classes = tuple(
            normalize_class_name(label.findtext("name"))
            for label in root.iterfind("meta/*/labels/label")
            if label.findtext("type", "any") in ("any", "rectangle", "polygon")
        )
    sources, task_subset = [], root.findtext("meta/task/subset") or root.findtext("meta/job/subset")

    def add_image(image: Element) -> None:
        name, annotations = image.attrib["name"], ImageAnnotations()
        annotations.declared_size = parse_image_size(image.get("width"), image.get("height"))
        parse_items(path, f"{name}, shape", image, lambda shape: _add_shape(annotations, shape, path))
        # A project's export puts each subset's images in a separate directory.
        image_path = f"{subset}/{name}" if (subset := image.get("subset")) else name
        split = parse_declared_split({"subset": subset or task_subset})
        sources.append(
            AnnotationSource(
                path, "cvat", annotations.get_annotations, image_path, declared_classes, split=split
            )
        )

    parse_items(path, "image", root.iterfind("image"), add_image)
    return sources


def _add_shape(annotations: ImageAnnotations, shape: Element, path: Path) -> None:
    class_name = shape.get("label")
    difficult = any(child.get("name") == "difficult" and is_flag_set(child.text) for child in shape)
    if shape.tag == "box":
        bounds = (float(shape.attrib[side]) for side in ("xtl", "ytl", "xbr", "ybr"))
        box = build_rotated_box(bounds, shape.get("rotation", 0), "degrees-cw")
        annotations.add_rotated_box(class_name, box, difficult)
    elif shape.tag == "polygon":
        annotations.add_polygon(class_name, shape.attrib["points"].replace(";", ",").split(","), difficult)
    elif shape.tag != "tag":  # a tag is an image-level label
        annotations.diagnostics.append(Diagnostic("other-shape", f"{path}: a {shape.tag} of {class_name!r}"))
