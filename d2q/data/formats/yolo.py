"""YOLO-OBB label files, and the dataset YAML that lists class names and split locations.

A line is `class x1 y1 x2 y2 x3 y3 x4 y4`, normalized by the image's width and height.
"""

import math
import os
import re
from collections.abc import Sequence
from itertools import cycle
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from d2q.data.formats.annotations import ImageAnnotations, normalize_class_name
from d2q.data.formats.errors import ParseError, wrap_parse_errors
from d2q.data.formats.text_fields import (
    is_dota_line,
    is_header,
    is_number,
    reject_center_size_angle,
    split_fields,
)
from d2q.data.parsers import read_text
from d2q.errors import UserError
from d2q.filesystem.output_directory import list_unmodified_outputs
from d2q.geometry.boxes import FloatArray

MAX_UNNAMED_CLASSES = 10_000
YAML_SUFFIXES = (".yaml", ".yml")
CLASS_LIST_FILE_NAMES = ("classes.txt", "obj.names", "classes.names")
_MAX_NORMALIZED_COORDINATE = 20  # a box may extend far outside a small tile; larger values are pixels
_SPLIT_KEYS = ("train", "val", "test", "trainval", "test-challenge")
_YAML_NULL_VALUES = ("", "null", "~", "None")
_MAX_CHANNELS = 512

YoloClassNames = tuple[str | None, ...]  # by class index; None for a skipped index


def read_yolo(path: Path, class_names: Sequence[str | None] | None, image: Path | None) -> ImageAnnotations:
    """Read a label file, scaled to the pixels of `image`. Without `class_names`, indices are the names."""
    from d2q.data.raster.reader import read_image_size

    if image is None:
        raise UserError(f"{path}: YOLO labels are normalized by the image size, and its image was not found")
    size, annotations, line_number = read_image_size(image), ImageAnnotations(), 0
    with wrap_parse_errors(lambda: f"{path}, line {line_number}"):
        for line_number, line in enumerate(read_text(path).split("\n"), 1):  # noqa: B007
            try:
                values = list(map(float, line.split()))
            except ValueError:
                values = [] if is_header(line) else _parse_line(line)
            if not values:
                continue
            if len(values) == 6:
                reject_center_size_angle(split_fields(line))
            coordinates = _parse_polygon(values[1:], size)
            polygon = list(map(mul, coordinates, cycle(size)))
            annotations.add_polygon(_get_class_name(values[0], class_names), polygon)
    return annotations


def _parse_polygon(values: list[float], size: tuple[int, int]) -> list[float]:
    """Validate the `values` after the class index, and drop a prediction's score and track id."""
    count = len(values)
    has_track_id = bool(values) and values[-1] >= 1 and values[-1].is_integer()
    if count == 9 or (count == 10 and has_track_id and (values[-1] > 1 or _is_rectangle(values[:8], size))):
        values = values[:8]
    elif count > 8 and count % 3 == 1 and set(values[6::3]) <= {0, 1, 2}:
        raise ParseError("this is an axis-aligned box with keypoints, not a polygon")
    elif count < 6 or count % 2 or (count == 6 and has_track_id):
        hint = ", which is an axis-aligned box" if 4 <= count <= 6 else ""
        raise ParseError(f"expected a class index and 8 coordinates, but found {count + 1} numbers{hint}")
    if len(values) == 8 and not math.hypot(*values) < _MAX_NORMALIZED_COORDINATE:
        raise ParseError("the corners must be normalized by the image size, to about [0, 1]")
    if len(values) != 8 and not all(-1 < value < 2 for value in values):
        raise ParseError(
            "polygon coordinates must be normalized to about [0, 1]; these may be keypoints or ids"
        )
    return values


def _is_rectangle(coordinates: list[float], size: tuple[int, int]) -> bool:
    a, b, c, d = np.reshape(coordinates, (4, 2)) * size
    return bool(np.abs(a + c - b - d).max() < 1 and abs(math.dist(a, c) - math.dist(b, d)) < 1)


def _parse_line(line: str) -> list[float]:
    fields = split_fields(line)
    reject_center_size_angle(fields)
    if is_dota_line(fields) and not is_number(fields[8]):
        raise ParseError("this is a DOTA line (corners in pixels, then a class name) in a YOLO directory")
    if invalid_fields := [field for field in fields if not is_number(field)]:
        raise ParseError(f"expected a class index and 8 coordinates, but found {invalid_fields[0][:40]!r}")
    return list(map(float, fields))


def _get_class_name(index: float, class_names: Sequence[str | None] | None) -> str:
    if not index.is_integer() or not 0 <= index < MAX_UNNAMED_CLASSES:
        raise ParseError(f"the line must begin with a class index, not {index:g}")
    if class_names is None:
        return str(int(index))
    if index >= len(class_names) or (name := class_names[int(index)]) is None:
        raise ParseError(f"class {index:g} is not among the {len(class_names)} class names, indexed from 0")
    return name


def format_yolo_labels(
    corners: FloatArray, labels: Sequence[int], size: tuple[int, int], scores: Sequence[float] | None = None
) -> str:
    """Return a label file's text for `corners` `[N, 4, 2]` in pixels and class indices `labels` `[N]`.

    `size` is the image's (width, height). `scores` `[N]` become a tenth column.
    """
    columns: list[Any] = [labels, (corners / size).reshape(-1, 8), *([] if scores is None else [scores])]
    line = "%d" + " %.9g" * (8 if scores is None else 9) + "\n"
    return "".join(line % tuple(row) for row in np.column_stack(columns).tolist())


class YoloConfig(NamedTuple):
    path: Path
    class_names: YoloClassNames
    entries: dict[str, Any]  # with keys in lower case, since CVAT writes Train and Validation

    @property
    def bands(self) -> tuple[int, ...] | None:
        """The 1-based band indices implied by the `channels` key, or None for the default."""
        with wrap_parse_errors(lambda: f"{self.path}, channels"):
            count = round(float(self.entries.get("channels") or 3))
        return tuple(range(1, count + 1)) if 1 < count <= _MAX_CHANNELS and count != 3 else None

    def resolve_split_paths(self) -> tuple[dict[str, list[Path]], list[str]]:
        """Return each split's image directories and list files, and the missing `val` entries."""
        declared_entries = {split: self._get_split_entries(split) for split in _SPLIT_KEYS}
        root = self._resolve_root(next(filter(None, declared_entries.values()), []))
        paths_by_split, missing_val = {}, []
        for split, entries in declared_entries.items():
            paths = {entry: resolve_dataset_path(entry, [root]) for entry in entries}
            missing = [entry for entry, path in paths.items() if path is None]
            # Templates and exports often declare splits that do not exist.
            if missing and split != "test" and (split != "val" or len(missing) < len(paths)):
                raise UserError(f"{self.path}: {split} is {missing[0]!r}, which does not exist")
            missing_val += missing if split == "val" else []
            if existing := [path for path in paths.values() if path]:
                paths_by_split[split] = existing
        return paths_by_split, missing_val

    def _get_split_entries(self, split: str) -> list[str]:
        keys = ("val", "validation", "valid") if split == "val" else (split,)
        value: Any = next(filter(None, map(self.entries.get, keys)), [])
        return list(map(str, value if isinstance(value, list) else [value]))

    def _resolve_root(self, entries: list[str]) -> Path:
        """Return the root of all splits: the `path` key if it resolves, or else the YAML's directory."""
        directory = self.path.parent
        declared = Path(str(self.entries.get("path") or ".").replace("\\", "/"))
        roots = [directory / declared, declared, directory / "datasets" / declared, directory / declared.name]
        roots = [*roots, directory.absolute().parent / "datasets" / declared] if declared.parts else []
        valid_roots = (root for root in roots if any(resolve_dataset_path(path, [root]) for path in entries))
        return next(valid_roots, directory)


def resolve_dataset_path(entry: str, base_directories: list[Path]) -> Path | None:
    """Resolve `entry` or a suffix of it in `base_directories`, since it may be from another machine."""
    path = Path(entry.strip().replace("\\", "/"))
    # The first suffix is also Ultralytics' fallback, which drops the "../" that Roboflow writes.
    end = len(path.parts) - (path.parts[:1] != ("..",))
    path_suffixes = [Path(*path.parts[start:]) for start in range(1, end)]
    for relative in [path, *path_suffixes, *([Path(path.name)] if path.suffix else [])]:
        for base_directory in base_directories:
            if os.path.exists(base_directory / relative):  # noqa: PTH110 (Path.exists raises on EACCES)
                return Path(os.path.normpath(base_directory / relative))
    return None


def find_yolo_config(root: Path) -> YoloConfig | None:
    """Read `root` if it is a file, or else the YAML in that directory that declares classes."""
    if root.is_file():
        config = _read_config(root)
        if config is None:
            raise UserError(f"{root}: a YOLO dataset YAML must list its classes under `names`")
        return config
    paths = sorted(path for path in root.glob("[!.]*.[yY]*") if path.suffix.lower() in YAML_SUFFIXES)
    configs = [config for config in map(_read_config, paths) if config]
    if configs and (len(configs) > 1 or any((root / name).is_file() for name in CLASS_LIST_FILE_NAMES)):
        prediction_outputs = list_unmodified_outputs(root)  # the user's class list takes precedence
        configs = [config for config in configs if config.path not in prediction_outputs]
    if any(config.entries != configs[0].entries for config in configs):
        files = ", ".join(config.path.name for config in configs)
        raise UserError(f"{root} has several YAML files ({files}); pass one instead of the directory")
    return configs[0] if configs else None


def find_class_names(directory: Path) -> YoloClassNames | None:
    """Read class names from a YAML or classes.txt in `directory` or up to two levels above it."""
    for parent in [directory.absolute(), *list(directory.absolute().parents)[:2]]:
        if config := find_yolo_config(parent):
            return config.class_names
        for path in filter(Path.is_file, (parent / name for name in CLASS_LIST_FILE_NAMES)):
            return read_class_names(path)
    return None


def read_class_names(path: Path) -> tuple[str, ...]:
    with wrap_parse_errors(path.__str__):
        return tuple(normalize_class_name(line) for line in read_text(path).splitlines() if line.strip())


def _read_config(path: Path) -> YoloConfig | None:
    import yaml

    text = read_text(path)
    if not re.search(r"""\b(names|nc)["']?\s*:""", text):
        return None
    try:
        # BaseLoader keeps scalars as strings, which preserves class names such as "no" and "007".
        entries = yaml.load(text.expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(entries, dict):
        return None
    entries = {str(key).lower(): value for key, value in entries.items() if value not in _YAML_NULL_VALUES}
    if not isinstance(entries.get("names"), list | dict) and not {"nc", "train"} <= entries.keys():
        return None
    if "kpt_shape" in entries:
        raise UserError(
            f"{path} has kpt_shape, so its labels are axis-aligned boxes with keypoints, not polygons"
        )
    with wrap_parse_errors(lambda: f"{path}, names"):
        return YoloConfig(path, _parse_class_names(entries.get("names"), entries.get("nc")), entries)


def _parse_class_names(names: Any, declared_count: str | None) -> YoloClassNames:
    count = None if declared_count is None else min(float(declared_count), MAX_UNNAMED_CLASSES + 1)
    if not isinstance(names, list | dict):
        names = [f"class_{index}" for index in range(int(count or 0))]  # Ultralytics' default names
    if count not in (None, len(names)):
        raise ParseError(f"there are {len(names)}, but nc is {declared_count}")
    pairs = enumerate(names) if isinstance(names, list) else names.items()
    names_by_index = {int(index): normalize_class_name(name) for index, name in pairs}
    if not names_by_index or min(names_by_index) < 0 or max(names_by_index) >= MAX_UNNAMED_CLASSES:
        raise ParseError(f"expected class indices from 0 to {MAX_UNNAMED_CLASSES - 1:,}")
    return tuple(map(names_by_index.get, range(max(names_by_index) + 1)))
