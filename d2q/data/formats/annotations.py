"""The format-independent annotations of one image, and the parsing of class names, flags and angles."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from d2q.data.diagnostics import Diagnostic
from d2q.data.formats.errors import ParseError
from d2q.errors import UserError
from d2q.geometry.boxes import (
    FloatArray,
    build_valid_polygon,
    compute_min_area_rectangles,
    convert_boxes_to_corners,
    convert_to_corner_array,
)

REGION_CLASS = "labelled-region"  # a polygon of this class marks the annotated region of an image
MULTI_IMAGE_FORMATS = ("coco", "cvat", "label-studio")
MAX_COORDINATE = 1e9  # px; keeps areas finite
_PLACEHOLDER_COORDINATES = [0.0] * 8


@dataclass
class ImageAnnotations:
    coordinates: list[float] = field(default_factory=list)  # 8 per object, in pixels
    class_names: list[str] = field(default_factory=list)
    difficult_flags: list[int] = field(default_factory=list)  # DOTA's: 0 normal, 1 difficult, 2 truncated
    regions: list[shapely.Geometry] = field(default_factory=list)
    declared_size: tuple[int, int] | None = None  # (width, height), as the label file declares it
    gsd: float | None = None  # ground sample distance, in meters per pixel
    heading_classes: frozenset[str] = frozenset()  # those whose first edge is known to be the front
    diagnostics: list[Diagnostic] = field(default_factory=list)
    # By object index; `compute_corners` converts them in one batch.
    _pending_polygons: dict[int, list[float]] = field(default_factory=dict)
    _pending_rotated_boxes: dict[int, list[float]] = field(default_factory=dict)
    _corners: FloatArray | None = None

    @classmethod
    def from_arrays(
        cls, corners: FloatArray, class_names: NDArray[np.object_], difficult: NDArray[np.bool_]
    ) -> "ImageAnnotations":
        """Build from `corners` `[N, 4, 2]` in pixels and two `[N]` arrays. No object can be added later."""
        require_finite([np.abs(corners).max(initial=0)])
        return cls(class_names=class_names.tolist(), difficult_flags=difficult.tolist(), _corners=corners)

    def add_polygon(self, class_name: object, polygon: ArrayLike, difficult: object = False) -> None:
        """Add an object or an annotated region from `polygon`, `[P, 2]` or `[2 * P]` in pixels.

        A quadrilateral is kept as it is. Any other polygon is replaced by its minimum-area rectangle.
        """
        normalized_name, coordinates = normalize_class_name(class_name), _parse_coordinates(polygon)
        if is_region_class(normalized_name):
            self.regions.append(build_valid_polygon(coordinates))
            return
        if len(coordinates) == 10 and coordinates[:2] == coordinates[8:]:  # a closed ring
            del coordinates[8:]
        if len(coordinates) != 8:
            self._pending_polygons[len(self.class_names)], coordinates = coordinates, _PLACEHOLDER_COORDINATES
        self.coordinates += coordinates
        self.class_names.append(normalized_name)
        self.difficult_flags.append(is_flag_set(difficult))

    def add_rotated_box(self, class_name: object, box: Sequence[Any], difficult: object = False) -> None:
        """Add `box`, which is (center x, center y, width, height) in pixels and clockwise radians."""
        coordinates = require_finite(list(map(float, box)))
        if is_region_class(normalize_class_name(class_name)):
            self.add_polygon(class_name, convert_boxes_to_corners(coordinates)[0])
        else:
            self._pending_rotated_boxes[len(self.class_names)] = coordinates
            self.add_polygon(class_name, _PLACEHOLDER_COORDINATES, difficult)

    def compute_corners(self) -> FloatArray:
        """Return `[N, 4, 2]` corners in pixels and free the lists. No object can be added afterwards."""
        if self._corners is None:
            self._corners = convert_to_corner_array(self.coordinates)
            if self._pending_rotated_boxes:
                self._corners[list(self._pending_rotated_boxes)] = convert_boxes_to_corners(
                    list(self._pending_rotated_boxes.values())
                )
            if polygons := self._pending_polygons.values():
                points = np.fromiter(chain.from_iterable(polygons), float).reshape(-1, 2)
                point_counts = [len(polygon) // 2 for polygon in polygons]
                self._corners[list(self._pending_polygons)] = compute_min_area_rectangles(
                    points, point_counts
                )
            self.coordinates, self._pending_rotated_boxes, self._pending_polygons = [], {}, {}
        return self._corners

    def get_annotations(self, image: Path | None) -> "ImageAnnotations":
        """Return `self`: the `AnnotationSource.read_annotations` of a format that needs no image."""
        return self


class AnnotationSource(NamedTuple):
    """A lazy reader of one image's annotations. Some formats can only be parsed with the image."""

    source: Path
    format: str
    read_annotations: Callable[[Path | None], ImageAnnotations]
    image_name: str | None = None  # as declared in `source`; may include directories
    class_names: tuple[str, ...] = ()  # all that `source` declares, including unused ones
    extract_image: Callable[[], Path] | None = None  # set if `source` embeds the image
    split: str | None = None  # set if `source` declares it


def _parse_coordinates(polygon: Any) -> list[float]:
    if len(polygon) and not isinstance(polygon[0], str | float | int):
        polygon = [value for x, y in polygon for value in (x, y)]
    coordinates = list(map(float, polygon))
    if not coordinates or len(coordinates) % 2:
        raise ParseError(f"a polygon needs pairs of numbers, but it has {len(coordinates)} coordinates")
    return require_finite(coordinates)


def require_finite(coordinates: list[float]) -> list[float]:
    if not math.hypot(*coordinates) < MAX_COORDINATE:
        raise ParseError("a coordinate is not a finite number of pixels")
    return coordinates


@lru_cache(maxsize=4096, typed=True)
def normalize_class_name(name: object) -> str:
    """Normalize `name` to Unicode NFC and collapse its whitespace."""
    text = "" if name is None else " ".join(unicodedata.normalize("NFC", str(name)).split())
    text = text.strip("\ufeff\u200b ")
    if not text:
        raise ParseError("the class name is missing")
    if min(text) < " ":
        raise ParseError(f"the class name {text!r} contains a control character")
    return text


@lru_cache(maxsize=4096)
def is_region_class(name: str) -> bool:
    return name.lower().replace("_", "-").replace(" ", "-") in (REGION_CLASS, "labeled-region")


def is_flag_set(flag: object) -> bool:
    return bool(flag) and str(flag).strip().lower() not in ("", "0", "0.0", "false", "no")


def parse_image_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return (width, height), or None unless both are positive: tools write 0 for an unknown size."""
    try:
        size = round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


# The factor from each convention to clockwise radians, with the y axis pointing down.
ANGLE_CONVENTIONS = {
    "degrees-ccw": -math.pi / 180,  # Detectron2's
    "degrees-cw": math.pi / 180,
    "radians-ccw": -1.0,
    "radians-cw": 1.0,  # mmrotate's
}
_ANGLE_KEY_PATTERN = re.compile(
    r"(rotation_?)?(angle|theta)(_?(deg|rad)\w*)?|rotation|direction", re.IGNORECASE
)


def check_box_angle(box_angle: str | None) -> None:
    if box_angle is not None and box_angle not in ANGLE_CONVENTIONS:
        raise UserError(f"box_angle must be one of {', '.join(ANGLE_CONVENTIONS)}, not {box_angle!r}")


def convert_to_clockwise_radians(angle: Any, convention: str | None, description: str = "its angle") -> float:
    """Convert `angle` from `convention`, a key of `ANGLE_CONVENTIONS`. `description` names it in errors."""
    if convention is None:
        raise ParseError(
            f"{description} has no standard unit or direction; specify them with --box-angle "
            f"(data.box_angle in training): {', '.join(ANGLE_CONVENTIONS)}. Detectron2's is degrees-ccw"
        )
    radians = float(angle) * ANGLE_CONVENTIONS[convention]
    if not abs(radians) <= math.tau + 0.01:
        unit = convention.partition("-")[0]
        reason = "looks like degrees" if unit == "radians" else "is outside [-360, 360]"
        raise ParseError(f"{description} is in {unit}, but {float(angle):g} {reason}")
    return radians


def build_rotated_box(
    bounds: Iterable[float], angle: Any, convention: str | None, description: str = "its angle"
) -> list[float]:
    """Convert `bounds` (left, top, right, bottom) and an angle about the center for `add_rotated_box`."""
    left, top, right, bottom = bounds
    radians = convert_to_clockwise_radians(angle, convention, description)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, radians]


def find_angle_field(fields: Iterable[tuple[str, Any]]) -> tuple[str, float] | None:
    """Return the name and value of the first nonzero angle among `fields`, or None."""
    for key, value in fields:
        if value and _ANGLE_KEY_PATTERN.fullmatch(key):
            try:
                angle = float(str(value).replace(",", "."))
            except ValueError:  # such as a direction of "north"
                continue
            if angle:
                return key, angle
    return None
