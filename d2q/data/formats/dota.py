"""DOTA's text files: `x1 y1 x2 y2 x3 y3 x4 y4 class flag`, after any header lines."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType

from d2q.data.dota import HEADING_CLASSES, is_scene_name
from d2q.data.formats.annotations import (
    MAX_COORDINATE,
    ImageAnnotations,
    is_region_class,
    normalize_class_name,
)
from d2q.data.formats.errors import ParseError, wrap_parse_errors
from d2q.data.formats.text_fields import (
    is_header,
    is_number,
    is_yolo_line,
    reject_center_size_angle,
    split_fields,
    unquote_fields,
)
from d2q.data.parsers import read_text
from d2q.geometry.boxes import FloatArray

CLASS_NAMES_FILE_NAME = "class.names"  # the original names of classes that `escape_class_name` changes
_DIFFICULT_FLAGS = {"0": 0, "1": 1, "2": 2, "0.0": 0, "1.0": 1, "2.0": 2, "false": 0, "true": 1}
# The header of DOTA's own label files. Exports of other labels have none, or `imagesource:None`.
_IMAGE_SOURCE_PATTERN = re.compile(r"imagesource:\s*(GoogleEarth|GF|JL|CycloMedia)", re.IGNORECASE)


def read_dota(path: Path, unescaped_names: Mapping[str, str] = MappingProxyType({})) -> ImageAnnotations:
    """Read a label file. `unescaped_names` maps the results of `escape_class_name` to the original names."""
    lines = read_text(path).split("\n")
    annotations = ImageAnnotations()
    line_number = 0
    with wrap_parse_errors(lambda: f"{path}, line {line_number}"):
        for line_number, line in enumerate(lines, 1):  # noqa: B007
            fields = line.split(None, 8)
            try:  # fast path for whitespace-separated fields
                name, flag = _parse_class_and_flag(fields[8])
                corners = list(map(float, fields[:8]))
            except (IndexError, ValueError):
                if not line.strip(" \t,;") or is_header(line):
                    annotations.gsd = _parse_gsd(line) or annotations.gsd
                    if _IMAGE_SOURCE_PATTERN.match(line) and is_scene_name(path.stem):
                        annotations.heading_classes = HEADING_CLASSES
                    continue
                corners, name, flag = _parse_line(line)
            if not math.hypot(*corners) < MAX_COORDINATE:
                raise ParseError("a coordinate is not a finite number of pixels")
            if is_region_class(name):
                annotations.add_polygon(name, corners)
                continue
            if name[0] in "0123456789.-" and is_yolo_line(line.split()):
                _parse_line(line)
            annotations.coordinates += corners
            annotations.class_names.append(unescaped_names.get(name, name))
            annotations.difficult_flags.append(flag)
    return annotations


def _parse_line(line: str) -> tuple[list[float], str, int]:
    fields = split_fields(line)
    reject_center_size_angle(fields)
    if is_yolo_line(fields):
        raise ParseError(
            "this is a YOLO line (a class index, then normalized coordinates) in a DOTA directory"
        )
    numeric_count = next(
        (index for index, field in enumerate(fields[:8]) if not is_number(field)), len(fields)
    )
    if numeric_count < min(8, len(fields)):
        raise ParseError(
            f"expected 8 coordinates, but field {numeric_count + 1} is {fields[numeric_count][:40]!r}"
        )
    if len(fields) > 10 and all(map(is_number, fields)):
        raise ParseError(
            f"the line has no class: d2q does not read this format, of {len(fields)} numbers per line"
        )
    if len(fields) < 9:
        raise ParseError(f"expected 8 coordinates and a class, but found {len(fields)} fields")
    return list(map(float, fields[:8])), *_parse_class_and_flag(" ".join(fields[8:]))


@lru_cache(maxsize=4096)
def _parse_class_and_flag(text: str) -> tuple[str, int]:
    """Parse the `text` after the coordinates. A name may contain spaces and digits, as in "Boeing 737"."""
    tokens = unquote_fields(text.strip(" \t,;")).split()
    if tokens and "," in tokens[-1] and tokens[-1].rsplit(",", 1)[1] in _DIFFICULT_FLAGS:
        tokens[-1:] = tokens[-1].rsplit(",", 1)
    flag = 0
    if len(tokens) > 1:
        last = tokens[-1].lower()
        if last in _DIFFICULT_FLAGS:
            flag = _DIFFICULT_FLAGS[last]
            tokens.pop()
        elif is_number(last) and not (last.isdigit() and len(last) > 1):
            raise ParseError(
                f"the difficult flag is 0, 1 or 2, not {last}; if it is part of the class name, add a flag"
            )
        elif any(token.partition(",")[0] in ("0", "1", "2") for token in tokens[1:]):
            raise ParseError(
                f"{tokens[-1]!r} follows the difficult flag; if it is part of the class name, add a flag"
            )
    if len(tokens) > 1 and is_number(tokens[0]) and (is_number(tokens[1]) or not tokens[0].isdigit()):
        raise ParseError(f"expected a class after 8 coordinates, but found more numbers ({tokens[0]} ...)")
    return normalize_class_name(" ".join(tokens).rstrip(",;")), flag


def _parse_gsd(header: str) -> float | None:
    key, _, value = header.strip(' \t,;"').partition(":")
    value = value.strip().replace(",", ".")
    if key.strip("'\" ").lower() == "gsd" and is_number(value) and 0 < float(value) < math.inf:
        return float(value)
    return None


def escape_class_name(name: str) -> str:
    """Convert `name` to a single token, because other tools split a line at whitespace."""
    token = re.sub(r"[\s,;]+", "-", name).strip("-") or "-"
    return token.replace('"', "'") if unquote_fields(token) != token else token


def format_dota_labels(
    corners: FloatArray,
    class_names: Sequence[str],
    difficult: Sequence[int] | None = None,
    gsd: float | None = None,
) -> str:
    """Return a label file's text for `corners` `[N, 4, 2]` in pixels, with `gsd` in meters per pixel.

    `class_names` and `difficult` have length N. The names must already be escaped by `escape_class_name`.
    """
    flags = [0] * len(class_names) if difficult is None else difficult
    rows = zip(corners.reshape(-1, 8).round(3).tolist(), class_names, flags, strict=True)
    header = f"imagesource:None\ngsd:{gsd}\n" if gsd else ""
    line = "%.10g " * 8 + "%s %d\n"
    return header + "".join(line % (*coordinates, name, flag) for coordinates, name, flag in rows)
