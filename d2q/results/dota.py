"""DOTA result files: `Task1_<class>.txt` for oriented boxes, `Task2_<class>.txt` for axis-aligned ones."""

import logging
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from d2q.data import dota
from d2q.data.protocols import build_label_map, get_protocol
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.filesystem.atomic import write_atomically
from d2q.geometry.boxes import FloatArray, compute_axis_aligned_bounds, convert_bounds_to_corners
from d2q.geometry.overlap import IndexArray

logger = logging.getLogger(__name__)

MAX_UNCOMPRESSED_BYTES = 2 << 30
_NUMERIC_FIELD_COUNTS = {1: 9, 2: 5}  # by task: the fields after the scene name
_LINE_FORMATS = {1: "scene, score, x1 y1 x2 y2 x3 y3 x4 y4", 2: "scene, score, xmin ymin xmax ymax"}
_PLACEHOLDER_CORNERS = convert_bounds_to_corners(np.array([[0.0, 0.0, 1.0, 1.0]]))


class DotaResults(NamedTuple):
    """The concatenated detections of many scenes."""

    detections: Detections
    scene_indices: IndexArray  # [N], into scene_names
    scene_names: tuple[str, ...]

    @classmethod
    def from_scene_detections(
        cls, detections: Mapping[str, Detections], class_names: Sequence[str]
    ) -> "DotaResults":
        """Concatenate `detections`, keyed by scene name. Classes outside `class_names` are dropped."""
        names, parts = tuple(class_names), list(detections.values())
        labels = [build_label_map(tuple(part.class_names), names)[part.labels] for part in parts]
        concatenated = Detections(
            np.concatenate([np.zeros((0, 4, 2)), *(part.corners for part in parts)]),
            np.concatenate([np.zeros(0), *(part.scores for part in parts)]),
            np.concatenate([np.zeros(0, np.int64), *labels]),
            names,
        )
        scene_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return cls(
            concatenated[concatenated.labels >= 0], scene_indices[concatenated.labels >= 0], tuple(detections)
        )

    def group_by_scene(self) -> dict[str, Detections]:
        ends = np.cumsum(np.bincount(self.scene_indices, minlength=len(self.scene_names)))
        groups = np.split(np.argsort(self.scene_indices, kind="stable"), ends[:-1])
        return {name: self.detections[rows] for name, rows in zip(self.scene_names, groups, strict=False)}


def read_results(path: Path, task: int = 1) -> DotaResults:
    """Read a directory or zip of result files. Task 2 falls back to the Task 1 files."""
    files = _read_class_files(path, task)
    if not files and task == 2:
        files, task = _read_class_files(path, 1), 1
    if not files:
        raise UserError(f"{path} holds no result files, such as Task1_<class>.txt")

    indices_by_name: dict[str, int] = {}
    scene_indices: list[int] = []
    tables = []
    for source, content in files.values():
        names, table = _parse_result_file(source, content, task)
        # Dataset scene names are in NFC, whereas macOS file names are in NFD.
        file_indices = {
            name: indices_by_name.setdefault(unicodedata.normalize("NFC", name), len(indices_by_name))
            for name in dict.fromkeys(names)
        }
        scene_indices += map(file_indices.__getitem__, names)
        tables.append(table)
    labels = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    values = np.concatenate(tables)
    corners = values[:, 1:].reshape(-1, 4, 2) if task == 1 else convert_bounds_to_corners(values[:, 1:])
    detections = Detections(corners, values[:, 0], labels, tuple(files))
    return DotaResults(detections, np.array(scene_indices, np.int64), tuple(indices_by_name))


def has_result_files(path: Path, task: int) -> bool:
    pattern = re.compile(rf"Task[1{task}](_.+\.txt|\.zip)", re.IGNORECASE)
    return any(pattern.fullmatch(file.name) for file in path.glob("*"))


def _read_class_files(path: Path, task: int) -> dict[str, tuple[str, bytes]]:
    """Return the location and the content of each result file, keyed by class name."""
    pattern = re.compile(rf"Task{task}_(.+)\.txt", re.IGNORECASE)
    files: dict[str, tuple[str, bytes]] = {}

    def add_file(source: str, name: str, content: bytes) -> None:
        class_name = unquote(pattern.sub(r"\1", name))
        if class_name in files:
            raise UserError(f"{files[class_name][0]} and {source} are results for the same class")
        files[class_name] = (source, content)

    if path.is_dir():
        for file in sorted(path.iterdir()):
            if pattern.fullmatch(file.name):
                add_file(str(file), file.name, file.read_bytes())
        zip_path = path / f"Task{task}.zip"
        return _read_class_files(zip_path, task) if not files and zip_path.is_file() else files
    if not path.exists():
        raise UserError(f"{path}: no such directory or zip")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                raise UserError(
                    f"{path} unpacks to more than {MAX_UNCOMPRESSED_BYTES >> 30} GiB; unpack it first"
                )
            for member in archive.infolist():
                if pattern.fullmatch(name := PurePosixPath(member.filename.replace("\\", "/")).name):
                    add_file(f"{path}/{member.filename}", name, archive.read(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"{path} is neither a directory nor a readable zip: {error}") from None
    return files


def _parse_result_file(source: str, content: bytes, task: int) -> tuple[list[str], FloatArray]:
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text; save it as UTF-8") from None
    try:
        return _parse_lines(lines, _NUMERIC_FIELD_COUNTS[task])
    except (ValueError, IndexError):
        pass
    start, stop = 0, len(lines)  # bisect: the first invalid line is in lines[start:stop]
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            _parse_lines(lines[start:middle], _NUMERIC_FIELD_COUNTS[task])
            start = middle
        except (ValueError, IndexError):
            stop = middle
    raise UserError(
        f"{source}, line {stop}: expected {_LINE_FORMATS[task]}, as space-separated finite numbers, "
        f"got {lines[start][:120]!r}"
    )


def _parse_lines(lines: list[str], field_count: int) -> tuple[list[str], FloatArray]:
    """Return each line's scene name, which may contain spaces, and its last `field_count` values."""
    lines = [text for line in lines if (text := line.strip())]
    if not lines:
        return [], np.zeros((0, field_count))
    values = np.loadtxt(lines, usecols=range(-field_count, 0), comments=None, ndmin=2)
    if not np.isfinite(values).all():
        raise ValueError("not finite")
    return [line.rsplit(None, field_count)[-field_count - 1] for line in lines], values


def write_results(results: DotaResults, directory: Path, task: int = 1) -> None:
    """Write one result file per class into `directory`. The writes are not atomic."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in _format_result_files(results, task):
        (directory / name).write_text(text, encoding="utf-8")


def write_submission(
    detections: Mapping[str, Detections],
    class_names: Sequence[str],
    directory: Path,
    protocol: str = "custom",
    split: str | None = None,
) -> tuple[Path, Path]:
    """Write and return `Task1.zip` and `Task2.zip`, in the format of the DOTA evaluation server.

    `detections` needs an entry for every predicted scene, even an empty one, to check the scene count.
    """
    protocol_spec = get_protocol(protocol)
    expected_count = protocol_spec.scene_counts.get(split or "")
    if (
        expected_count is not None
        and expected_count != len(detections)
        and all(map(dota.is_scene_name, detections))
    ):
        message = "the %s split of %s has %d scenes, but these results cover %d"
        logger.warning(message, split, protocol, expected_count, len(detections))
    results = DotaResults.from_scene_detections(detections, protocol_spec.class_names or class_names)
    if dropped_count := sum(map(len, detections.values())) - len(results.detections):
        logger.warning("dropping %d detections of classes that %s lacks", dropped_count, protocol)
    paths = (directory / "Task1.zip", directory / "Task2.zip")
    for task, path in enumerate(paths, start=1):
        with (
            write_atomically(path) as temporary_path,
            zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for name, text in _format_result_files(results, task):
                archive.writestr(name, text)
    return paths


def _format_result_files(results: DotaResults, task: int) -> Iterator[tuple[str, str]]:
    detections, names = results.detections, results.scene_names
    # With fewer digits, scores would tie and change the AP.
    line = "%s %.9g" + " %.2f" * (_NUMERIC_FIELD_COUNTS[task] - 1) + "\n"
    for label, class_name in enumerate(detections.class_names):
        rows = np.flatnonzero(detections.labels == label)
        scene_indices = results.scene_indices[rows].tolist()
        scores, corners = detections.scores[rows], detections.corners[rows]
        if not scene_indices and names:  # the devkit and the server fail on an empty file
            scene_indices, scores, corners = [0], np.zeros(1), _PLACEHOLDER_CORNERS
        columns = corners.reshape(-1, 8).T if task == 1 else compute_axis_aligned_bounds(corners).T
        scene_names = [names[index] for index in scene_indices]
        fields = zip(scene_names, scores.tolist(), *columns.tolist(), strict=True)
        # Percent-encoding prevents path traversal through a class name, and is reversible.
        safe_name = re.sub(r'[\x00-\x1f/\\:*?"<>|%]', lambda match: quote(match[0], safe=""), class_name)
        yield f"Task{task}_{safe_name}.txt", "".join([line % values for values in fields])
