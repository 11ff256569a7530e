"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_csv_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows`, prefixing an apostrophe to text that a spreadsheet would evaluate as a formula."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to detect UTF-8
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell
