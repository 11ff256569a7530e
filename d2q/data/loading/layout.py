"""Discovery of a dataset's image files, label files and split lists, and of each directory's split."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse, groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from d2q.data import dota
from d2q.data.diagnostics import Diagnostic
from d2q.data.filesystem import LABEL_SUFFIXES, is_ignored_file, walk_directory
from d2q.data.formats.regions import REGION_SUFFIXES
from d2q.data.formats.text_fields import detect_text_format
from d2q.data.formats.yolo import (
    CLASS_LIST_FILE_NAMES,
    YAML_SUFFIXES,
    YoloClassNames,
    YoloConfig,
    find_yolo_config,
    resolve_dataset_path,
)
from d2q.data.loading.prediction_inputs import list_prediction_inputs
from d2q.data.parsers import read_text
from d2q.data.raster.files import filter_image_names
from d2q.data.split_names import infer_sibling_splits, parse_split_name
from d2q.errors import UserError
from d2q.filesystem.output_directory import list_unmodified_outputs

logger = logging.getLogger(__name__)

_IMAGE_SET_FILE_PATTERN = re.compile(r"(train|val|test)[\w-]*\.txt", re.IGNORECASE)
_SPLIT_LIST_FILE_PATTERN = re.compile(r"(train|val|valid|validation|test|trainval)\.txt", re.IGNORECASE)
_LIST_FILE_PATTERN = re.compile(
    r"(train|val|valid|validation|test|trainval|labels)(\..*)?\.txt", re.IGNORECASE
)
# Axis-aligned copies of the labels, DOTA-v2.0's metadata files, and masks, which share their images' stems.
_SKIPPED_DIRECTORY_PATTERN = re.compile(
    r"(.*[-_ ])?hbb([-_ ].*)?|.*reclabeltxt|.*task2_gt|horizontal.bounding.*|meta|(land)?masks?"
    r"|segmentation(s|class|object)?",
    re.IGNORECASE,
)


class DirectoryListing(NamedTuple):
    path: Path
    directory_parts: tuple[str, ...]  # relative to the dataset root
    split: str | None
    image_file_names: list[str]  # file names
    label_file_names: list[str]


class SplitList(NamedTuple):
    name: str  # of a split, or of a subset such as test_inshore
    path: Path
    directory_parts: tuple[str, ...]  # the directory that it is for, relative to the dataset root
    lines: list[str]  # stems or paths
    is_exhaustive: bool  # scenes that are in no exhaustive list are excluded

    @property
    def origin(self) -> Path:
        """The YAML or directory that defines the list. Lists with the same origin form one partition."""
        return self.path if self.path.suffix.lower() in YAML_SUFFIXES else self.path.parent


@dataclass
class DatasetLayout:
    directories: list[DirectoryListing] = field(default_factory=list)
    split_lists: list[SplitList] = field(default_factory=list)
    region_paths: set[Path] = field(default_factory=set)
    yolo_class_names: YoloClassNames | None = None
    version: str | None = None  # the DOTA version, from a directory name
    bands: tuple[int, ...] | None = None
    prediction_outputs: set[Path] = field(default_factory=set)  # unmodified outputs of `d2q predict`
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def exclude_prediction_outputs(self, directory: Path, names: list[str]) -> list[str]:
        self.prediction_outputs |= list_unmodified_outputs(directory)
        outputs = self.prediction_outputs
        output_names = {name for name in names if outputs and directory / name in outputs}
        if not output_names:
            return names
        location = str(directory / min(output_names))
        self.diagnostics.append(Diagnostic("own-result", location, len(output_names)))
        return [name for name in names if name not in output_names]


def scan_dataset_layout(root: Path, version: str | None = None) -> DatasetLayout:
    """`root` is a directory, a YOLO YAML, or a label file with images in its tree or a sibling directory."""
    if not root.exists():
        raise UserError(f"{root}: no such file or directory")
    if root.is_file() and not root.name.lower().endswith(LABEL_SUFFIXES + YAML_SUFFIXES):
        hint = "; unpack it first" if root.suffix.lower() in (".zip", ".tar", ".gz", ".rar", ".7z") else ""
        raise UserError(f"{root}: a dataset must be a directory, a YOLO YAML or a label file{hint}")
    layout, config = DatasetLayout(), None
    if root.is_file() and root.suffix.lower() in LABEL_SUFFIXES:
        _scan_directory_tree(layout, root.parent, with_labels=False)
        layout.directories.append(DirectoryListing(root.parent, (), None, [], [root.name]))
    elif config := find_yolo_config(root):
        _scan_yolo_splits(layout, config)
        if root.is_dir() and any(directory.label_file_names for directory in layout.directories):
            _report_unused_files(layout, root)
    if not any(directory.label_file_names for directory in layout.directories):
        # The labels are in another format, or elsewhere. A YAML still defines the splits.
        yaml_layout = layout
        missing_splits = [item for item in layout.diagnostics if item.kind == "missing-split"]
        layout = DatasetLayout(diagnostics=missing_splits)
        _scan_directory_tree(layout, root if root.is_dir() else root.parent)
        _select_dota_version(layout, root, version)
        if config and yaml_layout.directories:
            if not any(directory.image_file_names for directory in layout.directories):
                return yaml_layout
            layout.split_lists = _build_yaml_lists(config, yaml_layout, is_exhaustive=True)
    if not any(directory.image_file_names for directory in layout.directories):
        directory = (root if root.is_dir() else root.parent).absolute()
        _scan_sibling_image_directories(layout, Path(os.path.normpath(directory)))
        for parent, paths in groupby(list_prediction_inputs(directory), lambda path: path.parent):
            layout.directories.append(DirectoryListing(parent, (), None, [path.name for path in paths], []))
    return layout


def _scan_directory_tree(layout: DatasetLayout, root: Path, with_labels: bool = True) -> None:
    tree = [(path, path.relative_to(root).parts, names) for path, names in walk_directory(root)]
    splits = _infer_directory_splits([parts for _, parts, _ in tree])
    for path, parts, names in tree:
        if any(map(_SKIPPED_DIRECTORY_PATTERN.fullmatch, parts)):
            if _SKIPPED_DIRECTORY_PATTERN.fullmatch(parts[-1]) and with_labels:
                logger.info("Skipping %s, whose name indicates axis-aligned boxes, masks or metadata", path)
            continue
        if "imagesets" in map(str.lower, parts) or (parts == ("Main",) and "train.txt" in names):
            # VOC's Action and Layout lists are of people, not of scenes.
            parent = tuple(takewhile(lambda part: part.lower() not in ("imagesets", "main"), parts))
            list_names = () if parts[-1] in ("Action", "Layout") else names
            for name in filter(_IMAGE_SET_FILE_PATTERN.fullmatch, list_names):
                layout.split_lists.append(_read_split_list(path / name, parent, is_exhaustive=True))
            continue
        if with_labels:
            layout.split_lists += _find_partial_lists(path, parts, names)
        names = layout.exclude_prediction_outputs(path, names)
        regions = {name for name in names if name.lower().endswith(REGION_SUFFIXES)}
        layout.region_paths.update(path / name for name in regions)
        images = filter_image_names(names)
        others = sorted(set(names).difference(images, regions)) if with_labels else []
        labels = list(filter(_is_label_file, others))
        unknown = (name for name in others if not _is_label_file(name) and not is_ignored_file(name))
        layout.diagnostics += [Diagnostic("unknown-file", str(path / name)) for name in unknown]
        if images or labels:
            layout.directories.append(DirectoryListing(path, parts, splits[parts], images, labels))


def _read_split_list(path: Path, parts: tuple[str, ...], is_exhaustive: bool) -> SplitList:
    lines = list(filter(None, map(str.strip, read_text(path).splitlines())))
    return SplitList(path.stem.lower(), path, parts, lines, is_exhaustive)


def _find_partial_lists(directory: Path, parts: tuple[str, ...], names: list[str]) -> list[SplitList]:
    """Read non-exhaustive split lists from YAML files below the root, or else from train.txt and siblings."""
    lists = []
    for name in (name for name in names if parts and name.lower().endswith(YAML_SUFFIXES)):
        with suppress(UserError):  # another dataset's YAML, or another program's
            config, yaml_layout = find_yolo_config(directory / name), DatasetLayout()
            assert config
            _scan_yolo_splits(yaml_layout, config)
            lists += _build_yaml_lists(config, yaml_layout, is_exhaustive=False)
    paths = [directory / name for name in names if _SPLIT_LIST_FILE_PATTERN.fullmatch(name)]
    if lists or len(paths) < 2:
        return lists
    lists = [_read_split_list(path, parts, is_exhaustive=False) for path in paths]
    # Exclude the label files of images named train.png and val.png.
    return [item for item in lists if item.lines and not detect_text_format("\n".join(item.lines[:8]))]


def _build_yaml_lists(config: YoloConfig, yaml_layout: DatasetLayout, is_exhaustive: bool) -> list[SplitList]:
    lines: dict[str, list[str]] = defaultdict(list)
    for directory in yaml_layout.directories:
        relative = Path(os.path.relpath(directory.path, config.path.parent))
        lines[str(directory.split)] += [f"{relative}/{name}" for name in directory.image_file_names]
    return [SplitList(split, config.path, (), paths, is_exhaustive) for split, paths in lines.items()]


def _infer_directory_splits(directory_parts: list[tuple[str, ...]]) -> dict[tuple[str, ...], str | None]:
    """Parents must precede children in `directory_parts`. The innermost split wins, as in trainval/val."""
    children = defaultdict(list)
    for parts in filter(None, directory_parts):
        children[parts[:-1]].append(parts[-1])
    splits: dict[tuple[str, ...], str | None] = {(): None}
    for parent in directory_parts:
        splits |= {
            (*parent, name): split or splits[parent]
            for name, split in infer_sibling_splits(children[parent]).items()
        }
    return splits


def _is_label_file(name: str) -> bool:
    is_sidecar = name.lower().endswith((".shp.xml", "_rpc.txt", ".aux.xml"))
    return name.lower().endswith(LABEL_SUFFIXES) and not is_sidecar


def _scan_sibling_image_directories(layout: DatasetLayout, label_directory: Path) -> None:
    """Find the images of a label-only directory: val/images for val/labelTxt, images/val for labels/val."""
    image_directory = _replace_path_component(label_directory, "labels", "images")
    if image_directory != label_directory and image_directory.is_dir():
        _scan_directory_tree(layout, image_directory, with_labels=False)
    elif label_directory.name.lower().startswith(("label", "annotation")):
        for name in ("images", "JPEGImages"):
            _scan_directory_tree(layout, label_directory.parent / name, with_labels=False)


def _replace_path_component(path: Path, old: str, new: str) -> Path:
    """Replace the last component of `path` that equals `old` with `new`."""
    parts = list(path.parts)
    if old in parts:
        parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts)


def _select_dota_version(layout: DatasetLayout, root: Path, requested_version: str | None) -> None:
    """Keep the label directories of one DOTA version if there are several."""

    def get_version(directory: DirectoryListing) -> str | None:
        parsed_versions = map(dota.parse_directory_version, reversed(directory.directory_parts))
        version = next(filter(None, parsed_versions), None)
        return version if any(name.lower().endswith(".txt") for name in directory.label_file_names) else None

    versions = {directory.path: get_version(directory) for directory in layout.directories}
    named_versions = set(filter(None, versions.values()))
    if not named_versions:
        parent_versions = map(dota.parse_directory_version, root.resolve().parts[:-4:-1])
        layout.version = next(filter(None, parent_versions), None)
        return
    for directory in layout.directories:  # an unversioned labelTxt beside later versions is v1.0
        is_label_directory = directory.label_file_names and "labeltxt" in map(
            str.lower, directory.directory_parts
        )
        if is_label_directory and versions[directory.path] is None:
            siblings = (other for other in layout.directories if other.split == directory.split)
            if any(versions[sibling.path] for sibling in siblings):
                versions[directory.path] = None if "dota-v1.0" in named_versions else "dota-v1.0"
    available = sorted(set(filter(None, versions.values())))
    layout.version = requested_version or available[0]
    if layout.version not in available:
        raise UserError(f"{root} has labels for {', '.join(available)}, but none for {layout.version}")
    if len(available) > 1 and not requested_version:
        message = "Using the %s labels; --version (data.version) chooses among %s"
        logger.info(message, layout.version, ", ".join(available))
    layout.directories = [
        directory
        if versions[directory.path] in (None, layout.version)
        else directory._replace(label_file_names=[])
        for directory in layout.directories
    ]


def _scan_yolo_splits(layout: DatasetLayout, config: YoloConfig) -> None:
    layout.yolo_class_names, layout.bands = config.class_names, config.bands
    locations, missing = config.resolve_split_paths()
    layout.diagnostics += [Diagnostic("missing-split", f"{config.path}: {entry}") for entry in missing]
    if "val" in locations and locations["val"] == locations.get("train"):
        logger.info("%s validates on its training images, so its val split is not used", config.path)
        del locations["val"]
    for split, split_locations in locations.items():
        for location in split_locations:
            for image_directory, names in _list_yolo_images(layout, config, location):
                label_directory = _find_yolo_label_directory(image_directory)
                _, file_names = next(walk_directory(label_directory), (label_directory, []))
                file_names = layout.exclude_prediction_outputs(label_directory, file_names)
                text_names = [name for name in file_names if name.lower().endswith(".txt")]
                if location.is_file():  # a list file selects a subset of the directory
                    stems = {Path(name).stem for name in names}
                    text_names = [name for name in text_names if Path(name).stem in stems]
                parts = image_directory.parts
                layout.directories.append(DirectoryListing(image_directory, parts, split, names, []))
                layout.directories.append(DirectoryListing(label_directory, parts, split, [], text_names))
                for suffix in REGION_SUFFIXES:
                    layout.region_paths.update(image_directory.glob(f"*{suffix}"))


def _find_yolo_label_directory(image_directory: Path) -> Path:
    """Follow Ultralytics' or YOLOv5-OBB's convention, or else find the same split under another name."""
    label_directory = _replace_path_component(image_directory, "images", "labels")
    for directory in (label_directory, _replace_path_component(image_directory, "images", "labelTxt")):
        if directory.is_dir():
            return directory

    def get_split_key(directory: Path) -> str:
        return parse_split_name(directory.name) or directory.name.lower()

    for directory in sorted(label_directory.parent.glob("*/")):
        has_images = _replace_path_component(directory, "labels", "images").is_dir()
        if not has_images and get_split_key(directory) == get_split_key(label_directory):
            return directory
    return image_directory


def _report_unused_files(layout: DatasetLayout, root: Path) -> None:
    """Report the images and labels in `root` that its YAML does not reference, once per directory."""
    used: dict[Path, set[str]] = defaultdict(set)
    for directory in layout.directories:
        used[directory.path.resolve()].update(directory.image_file_names, directory.label_file_names)
    full_layout = DatasetLayout()
    _scan_directory_tree(full_layout, root)
    layout.diagnostics += [item for item in full_layout.diagnostics if item.kind == "unknown-file"]
    for directory in full_layout.directories:
        names = {*directory.image_file_names, *filterfalse(is_auxiliary_file, directory.label_file_names)}
        if unused := names - used[directory.path.resolve()]:
            location = str(directory.path / min(unused))
            layout.diagnostics.append(Diagnostic("unused-file", location, len(unused)))


def is_auxiliary_file(name: str) -> bool:
    """Whether `name`, which matches no image, is a class list, a split list or an ignored file."""
    is_list = name.lower() in CLASS_LIST_FILE_NAMES or bool(_LIST_FILE_PATTERN.fullmatch(name))
    return is_list or is_ignored_file(name)


def _list_yolo_images(
    layout: DatasetLayout, config: YoloConfig, location: Path
) -> Iterator[tuple[Path, list[str]]]:
    """Yield (directory, image names) for `location`, which is a directory or a list file."""
    if location.is_dir():
        for directory, names in walk_directory(location):
            if images := filter_image_names(names):
                yield directory, images
        return
    names_by_directory: dict[Path, list[str]] = {}
    for line in dict.fromkeys(filter(None, map(str.strip, read_text(location).splitlines()))):
        if image := resolve_dataset_path(line, [location.parent, config.path.parent]):
            names_by_directory.setdefault(image.parent, []).append(image.name)
        else:
            layout.diagnostics.append(Diagnostic("missing-scene", f"{location}: {line}"))
    yield from names_by_directory.items()
