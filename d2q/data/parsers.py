"""Readers for text, JSON and XML files, with errors that name the file and the line."""

import json
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import defusedxml.ElementTree

from d2q.errors import UserError

_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*\bencoding\s*=\s*["']([\w.-]+)""")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise _build_encoding_error(path, error, "UTF-8") from None


def _build_encoding_error(path: Path, error: UnicodeDecodeError, encoding: str) -> UserError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return UserError(f"{path}, line {line}: not {encoding} text; save the file as UTF-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path).strip() or "null")
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{path}: the JSON is nested too deeply") from None


def read_xml(path: Path) -> ElementTree.Element | None:
    """Return the root element, or None for an empty file."""
    data = path.read_bytes()
    if not data.strip(b"\xef\xbb\xbf \t\r\n"):
        return None
    declaration = _XML_ENCODING.match(data)
    # Expat reads no multi-byte encoding but UTF-8 and UTF-16, and calls an invalid byte an invalid token.
    encoding = "UTF-16" if b"\0" in data[:4] else declaration[1].decode() if declaration else "UTF-8"
    try:
        text = data.decode(encoding).lstrip("\ufeff \t\r\n")
        # An entity cannot be declared without a "!", and defusedxml is several times slower.
        return (defusedxml.ElementTree if "!" in text else ElementTree).fromstring(text)
    except defusedxml.DefusedXmlException:
        raise UserError(f"{path}: declares XML entities, which d2q does not expand") from None
    except UnicodeDecodeError as error:
        raise _build_encoding_error(path, error, encoding) from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not readable as XML: {error}") from None
