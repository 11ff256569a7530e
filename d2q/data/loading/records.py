"""`DatasetRecord`, the intermediate form of an image and its labels before a `Scene` is built."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from d2q.data.diagnostics import Diagnostic
from d2q.data.filesystem import normalize_scene_name, parse_scene_stem, split_declared_path
from d2q.data.formats.annotations import MULTI_IMAGE_FORMATS, AnnotationSource
from d2q.data.loading.layout import DirectoryListing
from d2q.data.split_names import parse_split_name


class DatasetRecord(NamedTuple):
    """An image, its labels, or both."""

    stem: str
    split: str | None
    directory_parts: tuple[str, ...]  # its directory, relative to the dataset root
    image: Path | None = None
    annotation: AnnotationSource | None = None

    @property
    def image_path(self) -> Path:
        assert self.image
        return self.image

    @property
    def is_from_multi_image_file(self) -> bool:
        return self.annotation is not None and self.annotation.format in MULTI_IMAGE_FORMATS

    @property
    def location(self) -> str:
        if self.image or not self.annotation:
            return str(self.image)
        source, image_name = self.annotation.source, self.annotation.image_name
        return f"{source}: {image_name}" if self.is_from_multi_image_file else str(source)


def build_image_records(directory: DirectoryListing) -> list[DatasetRecord]:
    paths = (directory.path / name for name in directory.image_file_names)
    return [
        DatasetRecord(normalize_scene_name(path.stem), directory.split, directory.directory_parts, path)
        for path in paths
    ]


def build_label_record(directory: DirectoryListing, annotation: AnnotationSource) -> DatasetRecord:
    """A standard split declared in the label file takes precedence over the directory's split."""
    is_standard_split = parse_split_name(annotation.split or "")
    split = annotation.split if is_standard_split else directory.split or annotation.split
    if annotation.format in MULTI_IMAGE_FORMATS:
        stem = parse_scene_stem(annotation.image_name or "")
    else:
        stem = normalize_scene_name(annotation.source.stem)
    return DatasetRecord(stem, split, directory.directory_parts, None, annotation)


def deduplicate_scene_names(
    records: list[DatasetRecord], diagnostics: list[Diagnostic]
) -> list[DatasetRecord]:
    """Prefix duplicate stems with their directory names, because results are keyed by scene name."""
    indices_by_stem = defaultdict(list)
    for index, record in enumerate(records):
        indices_by_stem[record.stem].append(index)
    names, renamed = set(indices_by_stem), list(records)
    for indices in (indices for indices in indices_by_stem.values() if len(indices) > 1):
        common_parts = set.intersection(*(set(_get_directories(records[index])) for index in indices))
        for index in indices:
            record = records[index]
            prefixes = [part for part in _get_directories(record) if part not in common_parts]
            name = "_".join([*prefixes, record.stem])
            while name in names:
                name += "_"
            names.add(name)
            renamed[index] = record._replace(stem=name)
            diagnostics.append(Diagnostic("duplicate-stem", f"{record.location}, kept as {name}"))
    return renamed


def _get_directories(record: DatasetRecord) -> tuple[str, ...]:
    if record.image or not (record.annotation and record.is_from_multi_image_file):
        return record.directory_parts
    return (*record.directory_parts, *split_declared_path(record.annotation.image_name or "")[0])
