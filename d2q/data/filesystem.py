"""Directory traversal, paths declared in label files, and cache and output directories."""

import hashlib
import logging
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from d2q.data.raster.files import IMAGE_SUFFIXES, filter_image_names, is_sidecar
from d2q.errors import UserError
from d2q.filesystem.atomic import escape_file_name

logger = logging.getLogger(__name__)

LABEL_SUFFIXES = (".txt", ".xml", ".json", ".geojson", ".shp", ".gpkg", ".fgb")
# Files that can be neither labels nor images, and are skipped without a diagnostic.
_IGNORED_FILE_PATTERN = re.compile(
    r"(readme|licen[sc]e|copying|notes?)(\..*)?|metrics\.json|events\.out\..*|last_checkpoint|thumbs\.db"
    r"|.*\.(md|rst|pdf|html?|docx?|ya?ml|names|data|cache|py|sh|ipynb|log|ini|cfg|toml|pth?|safetensors|onnx"
    r"|dbf|shx|cpg|qix|sb[nx]|shp\.xml|q[gm][dlsz]|qpj|gpkg-(wal|shm))"
)
_DIRECTORY_FIELDS = ("folder", "directory", "dir", "path")
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN", "lost+found")


def walk_directory(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory with its sorted, non-hidden file names. Symlinks are followed, except cycles."""
    yield from _walk_recursively(root, ()) if root.is_dir() else ()


def _walk_recursively(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[tuple[Path, list[str]]]:
    real_path = directory.resolve()
    if any(parent.is_relative_to(real_path) for parent in ancestors):
        return
    with os.scandir(directory) as entries:
        children = sorted((entry.name, entry.is_dir()) for entry in entries if not entry.name.startswith("."))
    yield directory, [name for name, is_directory in children if not is_directory]
    for name, is_directory in children:
        if is_directory and name not in _SYSTEM_DIRECTORIES:
            yield from _walk_recursively(directory / name, (*ancestors, real_path))


def find_images(directory: str | os.PathLike[str]) -> list[Path]:
    """Return the non-hidden images under `directory`, recursively, sorted."""
    return sorted(
        parent / name
        for parent, names in walk_directory(Path(directory))
        for name in filter_image_names(names)
    )


def is_ignored_file(name: str) -> bool:
    return bool(_IGNORED_FILE_PATTERN.fullmatch(name.lower())) or is_sidecar(name)


def remove_redundant_rasters(images: Sequence[Path]) -> list[Path]:
    """Drop each VRT whose sources are all in `images`, and single-band files that a VRT stacks."""
    if not (vrt_paths := [image for image in images if image.suffix.lower() == ".vrt"]):
        return list(images)
    from d2q.data.raster.vrt import load_vrt

    by_real_path, redundant = {os.path.realpath(image): image for image in images}, set()
    for vrt_path in vrt_paths:
        with suppress(UserError):  # reading the VRT reports the error later
            vrt = load_vrt(vrt_path)
            sources = [by_real_path.get(os.path.realpath(source)) for source in vrt.sources]
            if vrt.is_band_stack and any(sources):
                logger.info("Skipping the files that are the bands of %s", vrt_path)
                redundant.update(sources)
            elif all(sources):
                logger.info("Skipping %s, whose sources are read directly", vrt_path)
                redundant.add(vrt_path)
    return [image for image in images if image not in redundant]


def normalize_scene_name(stem: str) -> str:
    """Normalize to Unicode NFC, since macOS decomposes accents in file names."""
    return unicodedata.normalize("NFC", escape_file_name(stem))


def split_declared_path(path: str) -> tuple[tuple[str, ...], str]:
    """Split a POSIX or Windows path from a label file into its directories and its file name."""
    *directories, name = normalize_scene_name(path).replace("\\", "/").split("/")
    return tuple(directory for directory in directories if directory not in ("", ".")), name


def join_declared_path(file_name: str, fields: Mapping[str, object]) -> str:
    """Prefix `file_name` with the directory that the other `fields` of its record declare."""
    directories, name = split_declared_path(file_name)
    if directories or not name:
        return file_name
    texts = {key.lower(): value for key, value in fields.items() if isinstance(value, str)}
    paths = [text for text in texts.values() if text.endswith((f"/{file_name}", f"\\{file_name}"))]
    paths += [f"{texts[key]}/{file_name}" for key in _DIRECTORY_FIELDS if texts.get(key)]
    return paths[0] if paths else file_name


def parse_scene_stem(file_name: str) -> str:
    """Return the scene name for an image path from a label file, whose suffix is optional."""
    name = split_declared_path(file_name)[1]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def get_cache_directory() -> Path:
    """Return $D2Q_CACHE, or else `d2q` in the user's cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "d2q"
    return Path(os.environ.get("D2Q_CACHE") or default).expanduser()


def build_cache_path(category: str, source: Path, *other_paths: Path) -> Path:
    """Return a path for a file derived from `source`, which may be read-only or be scanned for images."""
    paths = b"".join(bytes(path.resolve()) for path in (source, *other_paths))
    return (
        get_cache_directory() / category / f"{source.resolve().stem}-{hashlib.sha256(paths).hexdigest()[:8]}"
    )


def check_output_directory(output_directory: Path, source: Path) -> None:
    """Raise a `UserError` if `output_directory` is inside `source` or is not empty."""
    if output_directory.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{output_directory} would be read as part of the dataset; choose a path outside it")
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.glob("[!.]*"))):
        raise UserError(f"{output_directory} is not empty; choose a new output directory")


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and move its contents into `output_directory` on success."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory) as staging_directory:
        yield Path(staging_directory)
        for child in list(Path(staging_directory).iterdir()):
            child.rename(output_directory / child.name)
