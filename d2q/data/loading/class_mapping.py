"""A dataset's class list, from the names in its label files."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from d2q.data import dota
from d2q.data.diagnostics import Diagnostic
from d2q.data.formats.annotations import ImageAnnotations, is_region_class
from d2q.errors import UserError


class ClassMapping(NamedTuple):
    names: tuple[str, ...]
    labels_by_name: dict[str, int]  # keyed by every spelling in the dataset
    version: str | None  # set if `names` is the class list of a DOTA version


def build_class_mapping(
    used_names: Collection[str],
    declared_names: Sequence[str],
    formats: Collection[str],
    version: str | None,
    version_hint: str | None,
) -> ClassMapping:
    """Return DOTA's class list for DOTA data, or else `declared_names` and then the sorted other names.

    `version` is the requested DOTA version. `version_hint` is the one parsed from a directory name.
    """
    all_names = dict.fromkeys([*declared_names, *sorted(used_names)])
    class_names = [name for name in all_names if not is_region_class(name)]
    normalized = {name: dota.normalize_spelling(name) for name in class_names}
    earliest_version = dota.find_earliest_version(normalized.values())
    if version and (earliest_version is None or earliest_version > version):
        unknown_names = [name for name in class_names if normalized[name] not in dota.CLASSES[version]]
        raise UserError(f"{version} has no class {unknown_names[0]!r}; change the version, or leave it unset")
    if earliest_version:
        is_whole_list = sorted(normalized.values()) == sorted(dota.CLASSES[earliest_version])
        # A subset of DOTA's names in another format, such as SSDD's "ship", does not imply DOTA.
        has_dota_spelling = all(name == normalized[name] for name in class_names)
        is_dota = "dota" in formats and not declared_names and has_dota_spelling
        if version or is_whole_list or is_dota or (version_hint and not class_names):
            selected_version = version or max(earliest_version, version_hint or earliest_version)
            dota_names = dota.CLASSES[selected_version]
            labels_by_name = {name: dota_names.index(normalized[name]) for name in class_names}
            return ClassMapping(dota_names, labels_by_name, selected_version)
    if class_names and not declared_names and "yolo" in formats and all(map(str.isdecimal, class_names)):
        class_names = list(map(str, range(max(map(int, class_names)) + 1)))
    return ClassMapping(tuple(class_names), {name: index for index, name in enumerate(class_names)}, None)


def diagnose_similar_classes(names: Sequence[str]) -> list[Diagnostic]:
    names_by_spelling = defaultdict(list)
    for name in names:
        names_by_spelling[dota.normalize_spelling(name)].append(repr(name))
    return [
        Diagnostic("similar-classes", ", ".join(group), len(group))
        for group in names_by_spelling.values()
        if len(group) > 1
    ]


def find_heading_classes(annotations: list[ImageAnnotations], mapping: ClassMapping) -> tuple[str, ...]:
    """Return the classes that have a heading in every label file that has objects of them."""
    with_heading, without_heading = set[str](), set[str]()
    for image_annotations in annotations:
        names = set(image_annotations.class_names)
        with_heading |= names & image_annotations.heading_classes
        without_heading |= names - image_annotations.heading_classes
    labels = {mapping.labels_by_name[name] for name in with_heading}
    labels -= {mapping.labels_by_name[name] for name in without_heading}
    return tuple(mapping.names[label] for label in sorted(labels))
