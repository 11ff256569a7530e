"""Atomic writes, so that a crash or a full disk never leaves a partial file."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def write_atomically(path: Path, fsync: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield temporary_path
        if fsync:
            flush_to_disk(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def stage_files(
    parent: Path, commit: Callable[[dict[str, Path]], None], prefix: str = ".partial-"
) -> Iterator[Path]:
    """Yield a temporary directory in `parent`. On success, `commit` gets its files by relative path."""
    parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=prefix, dir=parent) as name:
        yield Path(name)
        files = {path.relative_to(name).as_posix(): path for path in Path(name).rglob("*") if path.is_file()}
        for path in files.values():
            flush_to_disk(path)
        commit(files)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def escape_file_name(name: str) -> str:
    """Percent-encode the bytes of `name` that are not valid UTF-8."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", name)


def compute_file_sha256(path: Path) -> str:
    """Return the hex digest of the whole file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(*values: object) -> str:
    """Return a truncated SHA-256 hex digest of the representation of `values`."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


def write_json(path: Path, values: object) -> None:
    text = json.dumps(values, indent=1, ensure_ascii=False, default=float)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")
