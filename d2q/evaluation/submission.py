"""Validation of a submission zip for the DOTA evaluation server.

The server's code is not public. The rules are those of its submission page and of the devkit's parser.
"""

import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from d2q.data import dota
from d2q.data.raster.files import IMAGE_SUFFIXES
from d2q.data.tiling.names import parse_tile_name
from d2q.errors import UserError
from d2q.progress import track_progress
from d2q.results.dota import MAX_UNCOMPRESSED_BYTES

_RESULT_FILE_PATTERN = re.compile(r"Task([12])_(.+)\.txt", re.IGNORECASE)
_DOTA_SCENE_PATTERN = re.compile(r"P\d{4,5}", re.ASCII)
_FIELD_COUNTS = {1: 10, 2: 6}


def check_submission(
    path: Path, version: str | None = None, scene_names: Collection[str] | None = None
) -> dict[str, Any]:
    """Return counts and problems as a JSON-serializable dict. By default, the classes give `version`.

    With `scene_names`, the names of the test images, results on any other scene are reported too.
    """
    members = _read_zip_members(path)
    matches = {name: _RESULT_FILE_PATTERN.fullmatch(re.split(r"[/\\]", name)[-1]) for name in members}
    result_files = {name: match for name, match in matches.items() if match}
    if not result_files:
        raise UserError(f"{path} has no Task1_<class>.txt or Task2_<class>.txt; if it is a dataset, unzip it")
    task = int(Counter(match[1] for match in result_files.values()).most_common(1)[0][0])
    known_classes = {match[2] for match in result_files.values()} & set().union(*dota.CLASSES.values())
    version = dota.parse_version(version) if version else dota.find_earliest_version(known_classes)
    assert version
    expected = {f"Task{task}_{name}.txt": name for name in dota.CLASSES[version]}

    diagnostics = [
        (description, name, 1)
        for name in members
        for description in _find_file_name_errors(name, matches[name], expected, task)
    ]
    present_files = {match[0] for match in result_files.values()}
    diagnostics += [
        ("class files that are missing", name, 1) for name in expected if name not in present_files
    ]
    counts, seen_scenes = {}, set[str]()
    for name, match in track_progress(list(result_files.items()), "Checking results"):
        errors: dict[str, list[int]] = {}
        lines = _decode_lines(members[name], errors)
        for line_number, line in enumerate(lines, 1):
            fields = line.strip().split(" ")
            error = _find_line_error(fields, _FIELD_COUNTS[int(match[1])])
            if error := error or _find_scene_name_error(fields[0], scene_names, seen_scenes):
                errors.setdefault(error, []).append(line_number)
        counts[match[2]] = len(lines)
        for description, line_numbers in errors.items():
            diagnostics.append((description, f"{name}, from line {line_numbers[0]}", len(line_numbers)))
    test_sizes = [count for split, count in dota.SCENE_COUNTS[version].items() if split.startswith("test")]
    if len(seen_scenes) > max(test_sizes):
        diagnostics.append(
            ("more scenes than the test split has", f"{len(seen_scenes)} > {max(test_sizes)}", 1)
        )
    return {
        "ok": not diagnostics,
        "version": version,
        "task": task,
        "scenes": len(seen_scenes),
        "test_scenes": len(scene_names) if scene_names else test_sizes[0],
        "detections": counts,
        "problems": [
            dict(zip(("what", "where", "count"), diagnostic, strict=True)) for diagnostic in diagnostics
        ],
    }


def _read_zip_members(path: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            files = [member for member in archive.infolist() if not member.is_dir()]
            results = [member for member in files if _RESULT_FILE_PATTERN.search(member.filename)]
            if sum(member.file_size for member in results) > MAX_UNCOMPRESSED_BYTES:
                raise UserError(f"{path} exceeds the limit of {MAX_UNCOMPRESSED_BYTES >> 30} GiB unzipped")
            if len({member.filename for member in results}) < len(results):
                raise UserError(f"{path} contains two result files of the same name; recreate the zip")
            contents = {member.filename: archive.read(member) for member in results}
            return {member.filename: b"" for member in files} | contents
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"{path} is not a readable zip: {error}") from None


def _find_file_name_errors(
    name: str, match: re.Match[str] | None, expected: Collection[str], task: int
) -> Iterator[str]:
    if not match:
        yield "files that are not result files"
        return
    if match[0] != name:
        yield "files in a directory, not at the root of the zip"
    if int(match[1]) != task:
        yield "files of the other task, which has its own server"
    elif match[0] not in expected:
        yield "files not named for a class of this version, in its exact spelling"


def _decode_lines(content: bytes, errors: dict[str, list[int]]) -> list[str]:
    text = content.decode("utf-8", "replace")
    if text.startswith("\ufeff"):
        errors["files that begin with a byte order mark"] = [1]
    if not text:
        errors["empty files; give the class one line with score 0"] = [1]
    return text.removeprefix("\ufeff").splitlines()


def _find_line_error(fields: list[str], field_count: int) -> str | None:
    if len(fields) != field_count:
        if fields == [""]:
            return "blank lines"
        if len(" ".join(fields).replace(",", " ").split()) == field_count:
            return "lines whose fields are not separated by single spaces"
        return f"lines that do not have {field_count} fields"
    try:
        values = list(map(float, fields[1:]))
    except ValueError:
        return "lines with text where a number belongs"
    if not math.isfinite(sum(values)):
        return "lines with NaN or infinity"
    if field_count == _FIELD_COUNTS[2] and (values[3] < values[1] or values[4] < values[2]):
        return "boxes that are not xmin ymin xmax ymax"
    return None


def _find_scene_name_error(
    name: str, scene_names: Collection[str] | None, seen_scenes: set[str]
) -> str | None:
    if name in seen_scenes:
        return None
    if parse_tile_name(name):
        return "results on tiles, not scenes; join them with `d2q merge`"
    if name.lower().endswith(IMAGE_SUFFIXES):
        return "scene names with a file suffix"
    if not (name in scene_names if scene_names else _DOTA_SCENE_PATTERN.fullmatch(name)):
        return "scenes not in the test split" if scene_names else "scene names unlike DOTA's, such as P0006"
    seen_scenes.add(name)
    return None
