"""Field splitting and format detection for DOTA and YOLO text files."""

import re

from d2q.data.formats.errors import ParseError

_HEADER_PATTERN = re.compile(
    r"""#|["']?[^\W\d][\w '"-]*:|["']?(class\w*\W+)?x_?[01]\W+y_?[01]\b|sep=""", re.IGNORECASE
)
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)|Err:\d\d\d")
_CORNERS_REQUIRED_HINT = "d2q reads four corners from text files, so convert each box to its corners"
_MIN_OBJECT_NUMBER_COUNT = 5  # a line with this many numeric fields is never a header
_QUOTED_FIELD_PATTERN = re.compile(r"""(?<![^\s,;])"((?:[^"]|"")*)"(?![^\s,;])""")
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def is_header(line: str) -> bool:
    """Whether `line` is metadata such as `gsd:0.1`, a comment, or a row of column names."""
    if not _HEADER_PATTERN.match(line.strip()) or _SPREADSHEET_ERROR_PATTERN.search(line):
        return False
    return sum(map(is_number, _split_at_separators(line, ";,"))) < _MIN_OBJECT_NUMBER_COUNT


def is_number(field: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(field))


def split_fields(line: str) -> list[str]:
    """Split at spaces, tabs and semicolons; at commas too, unless they are decimal commas."""
    fields = _split_at_separators(line, ";")
    if len(fields) >= 9 and all(map(is_number, fields[:8])):
        return [field.replace(",", ".") if is_number(field) else field for field in fields]
    return _split_at_separators(line, ";,")


def _split_at_separators(line: str, separators: str) -> list[str]:
    for separator in separators:
        line = line.replace(separator, " ")
    return unquote_fields(line).split()


def unquote_fields(text: str) -> str:
    """Remove CSV quoting. A quote inside a field, as in `12" pipe`, is kept."""
    return _QUOTED_FIELD_PATTERN.sub(lambda field: field[1].replace('""', '"'), text) if '"' in text else text


def reject_center_size_angle(fields: list[str]) -> None:
    """Raise for (center, size, angle) lines, whose origin and units differ between tools."""
    if fields == ["YOLO_OBB"]:
        raise ParseError(
            f"this is labelImg_OBB's format, of class, center, size and angle; {_CORNERS_REQUIRED_HINT}"
        )
    if len(fields) == 6 and sum(map(is_number, fields)) >= 5:
        raise ParseError(
            "the line has 6 fields, which may be a class, center, size and angle, or an axis-aligned box "
            f"with a score; {_CORNERS_REQUIRED_HINT}"
        )


def is_yolo_line(fields: list[str]) -> bool:
    """Whether `fields` are a class index and normalized coordinates, which may be outside [0, 1]."""
    if len(fields) < 5 or not all(map(is_number, fields)):
        return False
    index, *coordinates = map(float, fields[:-1] if len(fields) == 11 else fields)  # drop a track id
    return index.is_integer() and all(-3 < coordinate < 4 for coordinate in coordinates)


def is_dota_line(fields: list[str]) -> bool:
    return len(fields) >= 9 and all(map(is_number, fields[:8])) and not is_yolo_line(fields)


def detect_text_format(text: str) -> str | None:
    """Return "dota" or "yolo" by majority vote of the first lines, or None if they are neither."""
    lines = [line for line in text[:2000].splitlines() if line.strip()][:8]
    rows = [split_fields(line) for line in lines]
    dota_count, yolo_count = sum(map(is_dota_line, rows)), sum(map(is_yolo_line, rows))
    if yolo_count > dota_count:
        return "yolo"
    return "dota" if dota_count or any(line.startswith(("imagesource:", "gsd:")) for line in lines) else None
