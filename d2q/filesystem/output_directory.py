"""An output directory with a manifest of file digests, so that d2q replaces only its unmodified outputs."""

import hashlib
import os
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Self

from d2q.errors import UserError
from d2q.filesystem.atomic import compute_file_sha256, stage_files
from d2q.filesystem.locks import hold_lock

MANIFEST_DIRECTORY_NAME = ".d2q"
_DATABASE_FILE_NAME = "record.sqlite"
BUSY_TIMEOUT = 10.0  # seconds to wait for another program's transaction on a GeoPackage
_JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")  # SQLite finds these by the database's file name


class OutputDirectory:
    """A context manager that locks `path`. File names are POSIX paths relative to it.

    A `command` replaces only its own unmodified files, unless `overwrite` is set. It may add tables to
    `database`.
    """

    def __init__(self, path: Path, command: str, overwrite: bool = False) -> None:
        self.command = command
        self.path, self.overwrite, self._manifest_directory = path, overwrite, path / MANIFEST_DIRECTORY_NAME

    def __enter__(self) -> Self:
        with ExitStack() as stack, self._wrap_database_errors():
            if not self.path.exists():
                stack.callback(_remove_if_empty, self.path)
            self._manifest_directory.mkdir(parents=True, exist_ok=True)
            message = f"Waiting for another d2q process, which is writing to {self.path}"
            stack.enter_context(hold_lock(self._manifest_directory / "lock", waiting_message=message))
            self._manifest_directory.mkdir(parents=True, exist_ok=True)  # the last holder may remove it
            for staging_directory in self._manifest_directory.glob("partial-*"):
                shutil.rmtree(staging_directory)
            database_path = self._manifest_directory / _DATABASE_FILE_NAME
            self.database = sqlite3.connect(database_path, check_same_thread=False)
            stack.callback(self._close_database)
            self.database.execute(
                "CREATE TABLE IF NOT EXISTS files (name, digest, command, PRIMARY KEY (name, digest))"
            )
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._wrap_database_errors():
            self._exit_stack.close()
            if isinstance(error, sqlite3.Error):
                raise error

    def list_recorded_files(self) -> set[str]:
        """Return the manifest's files of this command, including modified ones."""
        return set(_load_digests(self.database, self.command))

    def prune_deleted_files(self) -> set[str]:
        """Remove the files that no longer exist from the manifest, and return their names."""
        deleted = {name for name in self.list_recorded_files() if not os.path.lexists(self.path / name)}
        self.database.executemany(
            "DELETE FROM files WHERE name = ?", [[os.fsencode(name)] for name in deleted]
        )
        return deleted

    def find_files(self, *patterns: str) -> list[str]:
        """Return the existing files that match `patterns`, whether or not they are in the manifest."""
        directories = {(self.path / pattern).parent for pattern in patterns}
        paths = (path for directory in directories for path in directory.glob("*"))
        return filter_file_names((path.relative_to(self.path).as_posix() for path in paths), patterns)

    def is_unmodified(self, name: str) -> bool:
        """Whether `name` matches its digest. A crash during replacement leaves two, which counts as False."""
        digests = self._load_file_digests(name)
        return len(digests) == 1 and _matches_digest(self.path / name, digests)

    def check_replaceable(self, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        """Raise `UserError` if a file in `names` is one of `inputs`, or is not an unmodified output."""
        existing_names = sorted(name for name in names if os.path.lexists(self.path / name))
        targets = {(self.path / name).resolve() for name in existing_names}
        if input_path := next((path for path in inputs if targets and path.resolve() in targets), None):
            raise UserError(f"{input_path} is an input, and would be overwritten; choose another directory")
        for name in () if self.overwrite else existing_names:
            query = "SELECT command FROM files WHERE name = ? AND command != ?"
            if other := self.database.execute(query, [os.fsencode(name), self.command]).fetchone():
                self.require_overwrite(
                    f"{self.path / name} is a result of `d2q {other[0]}`, and would be overwritten"
                )
            if not _matches_digest(self.path / name, digests := self._load_file_digests(name)):
                reason = "has changed since d2q wrote it" if digests else "is not an earlier result"
                self.require_overwrite(f"{self.path / name} {reason}, and would be overwritten")

    def require_overwrite(self, reason: str) -> None:
        if not self.overwrite:
            raise UserError(f"{reason}; choose another directory, or pass --overwrite")

    def stage_outputs(self, stale: Iterable[str] = ()) -> AbstractContextManager[Path]:
        """Yield a staging directory. On success, its files are moved in and the `stale` ones are deleted."""
        return stage_files(self._manifest_directory, partial(self._commit_files, stale), prefix="partial-")

    def _commit_files(self, stale: Iterable[str], files: dict[str, Path]) -> None:
        deleted_names = [name for name in stale if name not in files]
        self.check_replaceable([*files, *deleted_names])
        digests = [(os.fsencode(name), compute_file_digest(path)) for name, path in files.items()]
        for name in files:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with self.database:  # until the files are replaced, the old and the new digests are both valid
            rows = [(name, digest, self.command) for name, digest in digests]
            self.database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", rows)
        # A GeoPackage comes first: if another program has locked it, no file is replaced.
        for name in sorted(files, key=lambda name: not _is_geopackage(Path(name))):
            replace_file(files[name], self.path / name)
        for name in deleted_names:
            (self.path / name).unlink(missing_ok=True)
            _remove_journals(self.path / name)
        digests += [(os.fsencode(name), "") for name in deleted_names]
        with self.database:
            self.database.executemany("DELETE FROM files WHERE name = ? AND digest != ?", digests)

    def _load_file_digests(self, name: str) -> set[str]:
        rows = self.database.execute("SELECT digest FROM files WHERE name = ?", [os.fsencode(name)])
        return {digest for (digest,) in rows}

    def _close_database(self) -> None:
        """Also removes the manifest directory if all of its tables are empty."""
        with closing(self.database) as database:
            database.rollback()
            tables = database.execute("SELECT name FROM sqlite_master WHERE type='table'").fetchall()
            is_used = any(
                database.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone() for (name,) in tables
            )
        if not is_used:
            shutil.rmtree(self._manifest_directory, ignore_errors=True)

    @contextmanager
    def _wrap_database_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UserError(f"cannot update the manifest in {self._manifest_directory}: {error}") from None


def filter_file_names(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Match case-insensitively, as some file systems do."""
    patterns = [pattern.lower() for pattern in patterns]
    return sorted(name for name in names if any(fnmatchcase(name.lower(), pattern) for pattern in patterns))


def list_unmodified_outputs(directory: Path) -> set[Path]:
    """Return the files in the manifest of `directory` that still match their digests."""
    if not (path := directory / MANIFEST_DIRECTORY_NAME / _DATABASE_FILE_NAME).is_file():
        return set()
    try:
        with closing(sqlite3.connect(path)) as database:
            digests = _load_digests(database)
    except sqlite3.Error as error:
        raise UserError(f"cannot read the manifest {path}: {error}") from None
    return {directory / name for name in digests if _matches_digest(directory / name, digests[name])}


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file or, since QGIS modifies a GeoPackage on opening, of its layers' rows."""
    if _is_geopackage(path):
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database,
        ):
            digest = hashlib.sha256()
            for (name,) in database.execute("SELECT table_name FROM gpkg_contents ORDER BY 1").fetchall():
                for row in database.execute('SELECT * FROM "{}"'.format(name.replace('"', '""'))):
                    digest.update(repr(row).encode())
                digest.update(name.encode())
            return digest.hexdigest()
    return compute_file_sha256(path)


def replace_file(source: Path, target: Path) -> None:
    """Replace `target` by `source` atomically, also if it is a GeoPackage that another program has open."""
    if not (_is_geopackage(target) and _copy_into_database(source, target)):
        _remove_journals(target)
        source.replace(target)


def _is_geopackage(path: Path) -> bool:
    return path.suffix.lower() == ".gpkg"


def _remove_journals(path: Path) -> None:
    for suffix in _JOURNAL_SUFFIXES if _is_geopackage(path) else ():
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _copy_into_database(source: Path, target: Path) -> bool:
    """Overwrite `target` in one SQLite transaction. False if it is a link, or not a valid database.

    After a rename, open connections would apply the old file's journal to the new file, and corrupt it.
    """
    if target.is_symlink() or not target.is_file() or target.stat().st_nlink > 1:
        return False
    deadline = time.monotonic() + BUSY_TIMEOUT

    def check_deadline(status: int, *_: int) -> None:
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED) and time.monotonic() > deadline:
            raise UserError(f"{target} is locked by another program; close it there, and rerun the command")

    try:
        with (
            closing(sqlite3.connect(source)) as source_database,
            closing(sqlite3.connect(target, timeout=0)) as target_database,
        ):
            source_database.backup(target_database, progress=check_deadline, sleep=0.05)
            target_database.execute(
                "PRAGMA wal_checkpoint(TRUNCATE)"
            )  # so that a copy of the main file is complete
    except sqlite3.Error as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return False
        raise UserError(f"cannot write {target}: {error}") from None
    return True


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _matches_digest(path: Path, digests: set[str]) -> bool:
    return bool(digests) and path.is_file() and compute_file_digest(path) in digests


def _load_digests(database: sqlite3.Connection, command: str = "%") -> dict[str, set[str]]:
    digests: dict[str, set[str]] = {}
    for name, digest in database.execute("SELECT name, digest FROM files WHERE command LIKE ?", [command]):
        path = PurePosixPath(os.fsdecode(name))
        if not path.is_absolute() and ".." not in path.parts:
            digests.setdefault(str(path), set()).add(digest)
    return digests
