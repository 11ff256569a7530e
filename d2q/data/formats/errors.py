"""Conversion of parse errors to messages that name the file and the location in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shapely.errors import ShapelyError

from d2q.errors import UserError

_FLOAT_ERROR_PREFIX = "could not convert string to float: "


class ParseError(ValueError):
    """An invalid line or object. `wrap_parse_errors` adds its location."""


@contextmanager
def wrap_parse_errors(get_location: Callable[[], str]) -> Iterator[None]:
    """Re-raise the errors of a malformed document as a `UserError` prefixed with `get_location()`."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, TypeError, AttributeError, LookupError, OverflowError, ShapelyError) as error:
        raise UserError(f"{get_location()}: {_format_parse_error(error)}") from None


def parse_items(path: Path | str, item_name: str, items: Any, parse_item: Callable[[Any], object]) -> None:
    """Call `parse_item` on each of `items`. An error names `path`, `item_name` and the 1-based index."""
    item_number = 0
    with wrap_parse_errors(lambda: f"{path}, {item_name} {item_number}" if item_number else str(path)):
        for item_number, item in enumerate(items, 1):  # noqa: B007
            parse_item(item)


def _format_parse_error(error: Exception) -> str:
    if isinstance(error, ParseError):
        return str(error)
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if str(error).startswith(_FLOAT_ERROR_PREFIX):
        return f"{str(error).removeprefix(_FLOAT_ERROR_PREFIX)[:60]} is not a number"
    return "it has too few values, too many, or some of the wrong type for its format; see docs/data.md"
