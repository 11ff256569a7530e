"""Resolution of image references in label files, split lists and feature attributes.

Images with a matching name are filtered by directory keys. Ties are never broken by order or by elimination.
"""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from d2q.data.filesystem import normalize_scene_name, split_declared_path
from d2q.data.loading.records import DatasetRecord
from d2q.data.split_names import is_split_compatible, parse_split_name

# Words in a directory name that describe the content type rather than a subset of scenes.
_DIRECTORY_STOP_WORD_PATTERN = re.compile(
    r"(^(jpe?g|png|all)[-_ ]?)?(image|img)(ry|s)?|label([-_ ]?(txt|xml)|me|s)?|annot(ation)?s?"
    r"|bounding.boxes|(?<![a-z])(anns?|gt)(?![a-z])"
)
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's


class ImageReference(NamedTuple):
    source: Path  # the file that contains the reference
    directory_parts: tuple[str, ...]  # its directory, relative to the dataset root
    stems: tuple[str, ...]  # the image's possible stems, by priority
    declared_path: str = ""
    split: str | None = None
    is_per_image: bool = False  # `source` describes one image, so its directory outranks `declared_path`
    may_be_stale: bool = False  # `declared_path` only breaks ties
    overrides_split: bool = False  # the image may be in the directory of another split

    @property
    def declared_directories(self) -> tuple[str, ...]:
        return split_declared_path(self.declared_path)[0]


class ImageMatch(NamedTuple):
    records: list[DatasetRecord]  # several if the reference is ambiguous
    name_rank: int = 0  # 0 if the first stem matches exactly


@lru_cache(maxsize=1 << 16)
def compute_directory_key(parts: tuple[str, ...]) -> tuple[str, ...]:
    """Strip stop words: site/images_may and site/labels_may both give ("site", "may")."""
    names: list[str | None] = []
    for part in map(normalize_scene_name, parts):
        remainder = " ".join(re.findall(r"[^\W_]+", _DIRECTORY_STOP_WORD_PATTERN.sub(" ", part.casefold())))
        split = parse_split_name(part)
        names += [split] if split and remainder.isalpha() else [split, remainder]  # train1 is not train2
    return tuple(filter(None, names))


class ImageIndex:
    """An index of `records` for `references`. Lookup time is independent of the number of duplicate names."""

    def __init__(self, records: Sequence[DatasetRecord], references: Iterable[ImageReference]) -> None:
        self._records_by_name: dict[Hashable, list[DatasetRecord]] = defaultdict(list)
        self._groups: dict[Hashable, _NameGroup] = {}
        directory_tokens_by_stem: dict[str, set[str]] = defaultdict(set)
        for record in records:
            for key in _list_name_keys(record):
                self._records_by_name[key].append(record)
            directory_tokens_by_stem[record.stem].update(compute_directory_key(record.directory_parts))
        self._image_directory_tokens = set().union(*directory_tokens_by_stem.values())
        # An unrelated image in a directory of labels must not bind those labels to it.
        self._label_directory_tokens = {
            name
            for reference in references
            for name in compute_directory_key(reference.directory_parts)
            if name in directory_tokens_by_stem.get(reference.stems[0], ())
        }

    def find_match(self, reference: ImageReference) -> ImageMatch:
        for name_rank, key in enumerate(_generate_lookup_keys(reference)):
            candidates = self._find_candidates(key, reference)
            records = [record for record in candidates if not self._has_directory_conflict(reference, record)]
            if records:
                return ImageMatch(records, name_rank)
        return ImageMatch([])

    def _find_candidates(self, key: Hashable, reference: ImageReference) -> list[DatasetRecord]:
        split = None if reference.overrides_split else reference.split
        records = self._records_by_name.get(key, [])
        if len(records) < 2:
            return [record for record in records if is_split_compatible(record.split, split)]
        if (key, split) not in self._groups:
            compatible = [record for record in records if is_split_compatible(record.split, split)]
            self._groups[key, split] = _NameGroup(compatible)
        return self._groups[key, split].filter_records(_generate_reference_keys(reference))

    def _has_directory_conflict(self, reference: ImageReference, record: DatasetRecord) -> bool:
        """Whether `reference` names a directory in the dataset other than that of `record`."""
        if reference.is_per_image and reference.directory_parts == record.directory_parts:
            return False
        label_key = compute_directory_key(reference.directory_parts)
        image_key = compute_directory_key(record.directory_parts)
        declared = compute_directory_key(reference.declared_directories)
        path_directory_tokens = (
            set() if reference.may_be_stale else self._image_directory_tokens.intersection(declared)
        )
        if not image_key:  # a generic image directory conflicts only with a declared path
            return bool(path_directory_tokens)
        named_directory_tokens = path_directory_tokens | self._label_directory_tokens.intersection(label_key)
        unmatched_directory_tokens = set(image_key).difference(label_key, declared, [reference.split])
        return bool(named_directory_tokens.difference(image_key) and unmatched_directory_tokens)


class _NameGroup:
    """Records with the same name, and an inverted index from directory keys to their indices."""

    def __init__(self, records: list[DatasetRecord]) -> None:
        self.records = records
        self.indices_by_key: dict[Hashable, set[int]] = defaultdict(set)
        for index, record in enumerate(records):
            for key in _generate_record_keys(record):
                self.indices_by_key[key].add(index)

    def filter_records(self, keys: Iterable[Hashable]) -> list[DatasetRecord]:
        """Filter by `keys` in order, skipping a key that matches no remaining record."""
        remaining: set[int] | None = None
        for indices in map(self.indices_by_key.get, keys):
            if indices and len(indices) < len(self.records):
                remaining = indices if remaining is None else (remaining & indices or remaining)
                if len(remaining) == 1:
                    break
        return self.records if remaining is None else [self.records[index] for index in sorted(remaining)]


def _list_name_keys(record: DatasetRecord) -> list[Hashable]:
    keys: list[Hashable] = [("stem", record.stem), ("casefolded", record.stem.casefold())]
    if record.image:  # some tools name a.png's labels a.png.txt
        keys.append(("file name", normalize_scene_name(record.image.name).casefold()))
    if _UPLOAD_PREFIX_PATTERN.match(record.stem):
        keys.append(("unprefixed", _UPLOAD_PREFIX_PATTERN.sub("", record.stem)))
    return keys


def _generate_lookup_keys(reference: ImageReference) -> Iterator[Hashable]:
    for stem in reference.stems:
        yield from (("stem", stem), ("casefolded", stem.casefold()), ("file name", stem.casefold()))
    # Only one side may have a prefix: 20240501-a is not 20240601-a.
    for stem in reference.stems:
        yield from (("stem", _UPLOAD_PREFIX_PATTERN.sub("", stem)), ("unprefixed", stem))


def _generate_record_keys(record: DatasetRecord) -> Iterator[Hashable]:
    """Yield the directory keys that match `record`."""
    directory_key = compute_directory_key(record.directory_parts)
    yield from (("parts", record.directory_parts), ("location", directory_key), ("split", record.split))
    yield from (("within", name) for name in directory_key)
    if record.image:
        yield "file name", normalize_scene_name(record.image.name).casefold()
        yield "directory", (directories := _resolve_directories(record.image.parent))
    else:
        declared_path = record.annotation and record.annotation.image_name
        directories = _casefold_names((*record.directory_parts, *split_declared_path(declared_path or "")[0]))
    yield from (("path suffix", directories[start:]) for start in range(len(directories)))


def _generate_reference_keys(reference: ImageReference) -> Iterator[Hashable]:
    """Yield the directory keys of `reference`, from the most to the least specific."""
    directory_key, declared = compute_directory_key(reference.directory_parts), reference.declared_directories
    directory_keys = [("within", name) for name in reversed(directory_key)]
    directory_keys += [("split", reference.split)] if reference.split else []
    if reference.is_per_image:
        yield "parts", reference.directory_parts
    if declared and not reference.may_be_stale:
        yield "directory", _resolve_directories(reference.source.parent.joinpath(*declared))
    if reference.is_per_image:
        yield from directory_keys
    yield from (("path suffix", _casefold_names(declared[start:])) for start in range(len(declared)))
    yield from (("within", name) for name in reversed(compute_directory_key(declared)))
    yield from directory_keys
    yield from (("parts", declared[start:]) for start in range(len(declared)))  # may/a.png, not old/may/a.png
    yield "file name", split_declared_path(reference.declared_path)[1].casefold()
    yield "parts", reference.directory_parts
    yield from (("location", directory_key[:end]) for end in range(len(directory_key), -1, -1))
    yield "split", None


@lru_cache(maxsize=1 << 12)
def _resolve_directories(directory: Path) -> tuple[str, ...]:
    return _casefold_names(Path(os.path.normpath(directory.absolute())).parts)


def _casefold_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(normalize_scene_name(name).casefold() for name in names)
