"""Per-image XML formats: SSDD, DIOR-R, HRSC2016, FAIR1M, roLabelImg and plain Pascal VOC."""

from functools import lru_cache
from pathlib import Path
from xml.etree.ElementTree import Element

from d2q.data.diagnostics import Diagnostic
from d2q.data.filesystem import join_declared_path, split_declared_path
from d2q.data.formats import cvat
from d2q.data.formats.annotations import (
    AnnotationSource,
    ImageAnnotations,
    build_rotated_box,
    convert_to_clockwise_radians,
    find_angle_field,
    parse_image_size,
    require_finite,
)
from d2q.data.formats.errors import ParseError, parse_items
from d2q.data.parsers import read_xml
from d2q.data.split_names import parse_declared_split
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.geometry.headings import roll_front_edge_first

_DIOR_CORNER_TAGS = tuple(  # DIOR-R
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
)
_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")  # roLabelImg
_HRSC_BOX_TAGS = ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang")
_HRSC_BOW_TAGS = ("header_x", "header_y")
_BOUNDS_TAGS = ("xmin", "ymin", "xmax", "ymax")
_UNSUPPORTED_SHAPE_TAGS = ("point", "line", "polyline", "circle", "ellipse", "keypoints", "mask")


def read_voc(path: Path, class_field: str | None, box_angle: str | None) -> list[AnnotationSource] | None:
    """Return None for unrecognized XML. `class_field` overrides the tag that contains the class name."""
    root = read_xml(path)
    annotations = ImageAnnotations()
    if root is None:
        return [AnnotationSource(path, "xml", annotations.get_annotations)]

    if root.tag == "annotations" and (root.find("image") is not None or root.find("track") is not None):
        return cvat.read_cvat(path, root)

    def add_ship(ship: Element) -> None:
        name = _get_required_text(ship, class_field) if class_field else "ship"
        corners = convert_boxes_to_corners(require_finite(_parse_rotated_box(ship, _HRSC_BOX_TAGS)))
        if _has_bow(ship):
            bow = require_finite(_parse_numbers(ship, _HRSC_BOW_TAGS))
            corners = roll_front_edge_first(corners, bow - corners.mean(axis=1))
        annotations.add_polygon(name, corners.ravel().tolist(), ship.findtext("difficult"))

    def add_object(item: Element) -> None:
        if class_field:
            name = _get_required_text(item, class_field)
        else:
            name = item.findtext("name") or _get_required_text(item, "*/name", "name")
        if (geometry := _parse_geometry(item, box_angle)) is None:
            annotations.diagnostics.append(Diagnostic("other-shape", f"{path}: a shape of {name!r}"))
            return
        is_rotated_box = len(geometry) == len(_ROTATED_BOX_TAGS)
        add_shape = annotations.add_rotated_box if is_rotated_box else annotations.add_polygon
        add_shape(name, geometry, item.findtext("difficult"))

    if root.tag == "HRSC_Image":
        size = root.findtext("Img_SizeWidth"), root.findtext("Img_SizeHeight")
        parse_items(path, "object", root.iter("HRSC_Object"), add_ship)
        if all(map(_has_bow, root.iter("HRSC_Object"))):
            annotations.heading_classes = frozenset(annotations.class_names)
    elif root.tag == "annotation":
        size = root.findtext("size/width"), root.findtext("size/height")
        parse_items(path, "object", root.iter("object"), add_object)
    else:
        return None
    annotations.declared_size = parse_image_size(*size)
    split = parse_declared_split({key: root.findtext(key) for key in ("split", "subset")})
    return [
        AnnotationSource(path, "xml", annotations.get_annotations, _get_image_path(path, root), split=split)
    ]


def _has_bow(ship: Element) -> bool:
    return all(ship.findtext(tag, "").strip() for tag in _HRSC_BOW_TAGS)


def _get_image_path(path: Path, root: Element) -> str:
    fields = {tag: root.findtext(tag, "").strip() for tag in ("path", "folder")}
    file_name = (root.findtext("filename") or root.findtext("source/filename") or "").strip()
    return join_declared_path(file_name or split_declared_path(fields["path"])[1] or path.stem, fields)


def _parse_geometry(item: Element, box_angle: str | None) -> list[float] | None:
    """Return flattened points, a 5-element rotated box, or None for an unsupported shape.

    Axis-aligned bounds have the lowest priority, because files often contain both.
    """
    for tag in ("rotated_bndbox", "robndbox", "polygon", "points", "bndbox"):
        if (box := item.find(tag)) is None:
            continue
        if tag == "points":
            return _parse_fair1m_points(item, box)
        if box.find("cx") is not None and box.find("x1") is None:
            return _parse_rotated_box(box, _ROTATED_BOX_TAGS)
        if tag == "bndbox" and box.find("x1") is None:
            return _parse_bndbox(item, box, box_angle)
        if box.find(_DIOR_CORNER_TAGS[0]) is not None:
            return _parse_numbers(box, _DIOR_CORNER_TAGS)
        first_index = 1 if box.find("x0") is None else 0  # SSDD is 1-based, roLabelImg's converters 0-based
        return _parse_numbers(box, _build_corner_tags(first_index, len(box) // 2 if tag == "polygon" else 4))
    if any(item.find(tag) is not None for tag in _UNSUPPORTED_SHAPE_TAGS):
        return None
    raise ParseError("it has no rotated_bndbox, robndbox, points or bndbox")


def _parse_fair1m_points(item: Element, points: Element) -> list[float]:
    if (unit := item.findtext("coordinate", "pixel").strip()) != "pixel":
        raise ParseError(f"the coordinates are {unit!r}, not 'pixel'")
    pairs = ((point.text or "").split(",") for point in points)
    return [float(number) for x, y in pairs for number in (x, y)]


def _parse_rotated_box(box: Element, tags: tuple[str, ...]) -> list[float]:
    *center_and_size, angle = _parse_numbers(box, tags)
    return [*center_and_size, convert_to_clockwise_radians(angle, "radians-cw", f"<{tags[4]}>")]


def _parse_bndbox(item: Element, box: Element, box_angle: str | None) -> list[float]:
    left, top, right, bottom = bounds = _parse_numbers(box, _BOUNDS_TAGS)
    if rotation := item.findtext("attributes/attribute[name='rotation']/value"):  # CVAT's
        return build_rotated_box(bounds, rotation, "degrees-cw")
    if angle := find_angle_field((child.tag, child.text) for child in (*box, *item)):
        return build_rotated_box(bounds, angle[1], box_angle, f"the <{angle[0]}> of a <bndbox>")
    return [left, top, right, top, right, bottom, left, bottom]


@lru_cache(maxsize=64)
def _build_corner_tags(first_index: int, count: int) -> tuple[str, ...]:
    return tuple(f"{axis}{index}" for index in range(first_index, first_index + count) for axis in "xy")


def _parse_numbers(parent: Element, tags: tuple[str, ...]) -> list[float]:
    # Some tools write numbers in the user's locale.
    return [float(_get_required_text(parent, tag).replace(",", ".")) for tag in tags]


def _get_required_text(parent: Element, path: str, display_name: str | None = None) -> str:
    if not (text := parent.findtext(path)):
        raise ParseError(f"<{display_name or path}> is missing or empty")
    return text
