"""Detection of the class, image and heading fields in a vector layer's attribute table."""

import math
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d2q.data.formats.annotations import is_region_class, normalize_class_name
from d2q.data.formats.errors import ParseError, parse_items, wrap_parse_errors
from d2q.data.formats.vector import VectorFeatures
from d2q.data.raster.files import IMAGE_SUFFIXES
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray

CLASS_FIELDS = ("class", "class_name", "classname", "label", "category")  # used if `class_field` is unset
IMAGE_FIELDS = ("image_id", "image", "image_name", "filename", "file_name")
SPLIT_FIELDS = ("split", "subset")
HEADING_FIELD = "heading_deg"  # degrees clockwise from true north
_HEADING_FIELDS = (HEADING_FIELD, HEADING_FIELD[:10])  # a shapefile truncates field names
LAYER_NAME_FIELD = "layer"  # this `class_field` selects the layer name, unless such a field exists
DEFAULT_CLASS_NAME = "object"
_SINGLE_CLASS_HINT = "If all objects are of one class, name it with --single-class (data.single_class)"
_METADATA_FIELDS = (
    *("id", "fid", "gid", "ogc_fid", "objectid", "globalid", "difficult"),
    *("shape_leng", "shape_length", "shape_area", *IMAGE_FIELDS, *SPLIT_FIELDS, *_HEADING_FIELDS),
)


def resolve_feature_classes(
    features: VectorFeatures, class_field: str | None, is_class_layer: bool, single_class: str | None = None
) -> NDArray[np.object_]:
    """Return the `[N]` class names. Without a class field, `is_class_layer` selects the layer name.

    `single_class` fills in empty values. Other values are kept, because they may mark an annotated region or
    an ignored class.
    """
    with wrap_parse_errors(features.__str__):
        layer_name = normalize_class_name(features.name)
    uses_layer_name = class_field == LAYER_NAME_FIELD and not _has_values(features, class_field)
    if is_region_class(layer_name) or uses_layer_name:
        return np.full(len(features), layer_name, object)
    field = class_field or find_class_field(features, is_class_layer, is_required=single_class is None)
    if field is None:
        return np.full(len(features), layer_name if is_class_layer else DEFAULT_CLASS_NAME, object)
    column_name = field if field in features.fields else features.find_field((field.lower(),)) or field
    values = features.get_column(column_name)
    if None in values or "" in values:
        if single_class is None:
            index = next(index for index, value in enumerate(values) if _is_empty(value))
            raise UserError(
                f"{features}, polygon {index + 1}: it has no {field!r}; the layer's properties are "
                f"{', '.join(features.fields) or 'none'}. {_SINGLE_CLASS_HINT}"
            )
        values = [single_class if _is_empty(value) else value for value in values]
    names: dict[Any, str] = {}
    try:
        names = {value: _parse_class_value(value) for value in set(values)}
    except (ValueError, TypeError):
        parse_items(str(features), "polygon", values, _parse_class_value)
    return np.array(list(map(names.__getitem__, values)), object)


def find_class_field(features: VectorFeatures, is_class_layer: bool, is_required: bool = True) -> str | None:
    """Return the class field, or None if there are only metadata fields, or it is ambiguous and optional."""

    def is_text(field: str) -> bool:
        return all(isinstance(value, str) for value in features.get_column(field))

    fields = [field for field in features.fields if field.lower() in CLASS_FIELDS]
    standard_fields = [field for field in fields if _has_values(features, field)]
    if len(standard_fields) == 1:
        return standard_fields[0]
    image_fields = list(find_image_fields(features))
    fields = [field for field in features.fields if field.lower() not in _METADATA_FIELDS]
    other_fields = [field for field in fields if field not in image_fields and _has_values(features, field)]
    if len(other_fields) == 1 and is_text(other_fields[0]):
        return other_fields[0]
    if not other_fields or not is_required:
        return None
    if is_class_layer and not standard_fields and not any(map(is_text, other_fields)):
        return None
    layer_hint = "" if LAYER_NAME_FIELD in other_fields else f", or {LAYER_NAME_FIELD} for the layer name"
    raise UserError(
        f"{features}: the class field is ambiguous. Choose from {', '.join(standard_fields or other_fields)} "
        f"with --class-field (data.class_field in training){layer_hint}. {_SINGLE_CLASS_HINT}"
    )


def find_image_fields(features: VectorFeatures) -> Iterator[str]:
    """Yield the fields that may contain image names, detected by field name and then by value."""
    # An object may span several images, so `source_image` is used only in multi-acquisition results.
    result_fields = ("source_image",) if "survey" in features.fields else ()
    yield from filter(None, (features.find_field((name,)) for name in (*result_fields, *IMAGE_FIELDS)))
    for field in features.fields:
        if field.lower() not in ("source_image", *IMAGE_FIELDS):
            value = next(filterfalse(_is_empty, features.get_column(field)), None)
            if isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES):
                yield field


def parse_feature_headings(features: VectorFeatures) -> FloatArray:
    """Return the `[N]` values of `HEADING_FIELD`, with NaN where it is empty or missing."""
    if (field := features.find_field(_HEADING_FIELDS)) is None:
        return np.full(len(features), np.nan)
    headings: list[float] = []

    def add_heading(value: Any) -> None:
        try:
            headings.append(math.nan if _is_empty(value) else float(value))
        except (ValueError, TypeError):
            raise ParseError(f"its {field} must be a number of degrees, got {value!r}") from None
        if abs(headings[-1]) > 360:
            raise ParseError(f"its {field} must be from -360 to 360 degrees, or empty, got {value!r}")

    parse_items(str(features), "polygon", features.get_column(field), add_heading)
    return np.array(headings, float)


def _has_values(features: VectorFeatures, field: str) -> bool:
    return not all(map(_is_empty, features.get_column(field)))


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _parse_class_value(value: Any) -> str:
    return normalize_class_name(int(value) if isinstance(value, float) and value.is_integer() else value)
