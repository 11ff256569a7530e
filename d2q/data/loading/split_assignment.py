"""Assignment of records to splits, by directory or by split list (`ImageSets`, YAML, `train.txt`)."""

from collections import defaultdict
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from d2q.data.diagnostics import Diagnostic, DiagnosticCollector
from d2q.data.filesystem import parse_scene_stem, split_declared_path
from d2q.data.formats.annotations import MULTI_IMAGE_FORMATS
from d2q.data.loading.image_index import ImageIndex, ImageReference
from d2q.data.loading.layout import SplitList
from d2q.data.loading.pairing import are_annotations_equivalent, are_images_equivalent
from d2q.data.loading.records import DatasetRecord, deduplicate_scene_names
from d2q.data.split_names import parse_split_name
from d2q.errors import UserError

_SPLIT_ORDER = ("train", "val", "trainval", "test")


class SplitListAssignment(NamedTuple):
    splits: dict[str, list[DatasetRecord]]
    subsets: dict[str, list[DatasetRecord]]  # named subsets of the splits, such as test_inshore
    unlisted: list[DatasetRecord]  # records to assign by directory


def apply_split_lists(
    records: list[DatasetRecord], split_lists: list[SplitList], diagnostics: DiagnosticCollector
) -> SplitListAssignment:
    """Exhaustive lists, if there are any, override the others and exclude what they omit."""
    is_exhaustive = any(split_list.is_exhaustive for split_list in split_lists)
    split_lists = [split_list for split_list in split_lists if split_list.is_exhaustive == is_exhaustive]
    subset_lists = [split_list for split_list in split_lists if not split_list.name.isalpha()]
    main_lists = [split_list for split_list in split_lists if split_list.name.isalpha()]
    if any(parse_split_name(split_list.name) == "train" for split_list in main_lists):
        main_lists = [split_list for split_list in main_lists if split_list.name != "trainval"]

    members: dict[str, dict[int, DatasetRecord]] = defaultdict(dict)
    splits_by_origin: dict[int, dict[Path, set[str]]] = defaultdict(lambda: defaultdict(set))
    for split_list, listed in zip(main_lists, _resolve_lists(main_lists, records, diagnostics), strict=True):
        name = split_list.name
        split = "train" if name == "trainval" else parse_split_name(name) or name
        members[split] |= {id(record): record for record in listed}
        for record in listed:
            splits_by_origin[id(record)][split_list.origin].add(split)
    if "train" in members and "val" in members and members["val"].keys() == members["train"].keys():
        del members["val"]  # a placeholder for tools that require val; d2q creates a holdout instead

    listed = [record for record in records if id(record) in splits_by_origin]
    with diagnostics.capture_errors("ambiguous-label"):
        for record in listed:
            _require_consistent_splits(record, splits_by_origin[id(record)])
    subsets: dict[str, list[DatasetRecord]] = defaultdict(list)
    subset_records = _resolve_lists(subset_lists, listed, diagnostics)
    for split_list, subset in zip(subset_lists, subset_records, strict=True):
        subsets[split_list.name] += subset

    unlisted = [record for record in records if id(record) not in splits_by_origin]
    if is_exhaustive:
        listed_stems = {record.stem for record in listed}
        diagnostics += [
            Diagnostic("duplicate-stem", f"{record.location}, left out")
            if record.stem in listed_stems
            else Diagnostic("unlisted", record.location)
            for record in unlisted
        ]
    splits = {split: list(by_id.values()) for split, by_id in members.items()}
    return SplitListAssignment(splits, subsets, [] if is_exhaustive else unlisted)


def _resolve_lists(
    split_lists: list[SplitList], records: list[DatasetRecord], diagnostics: DiagnosticCollector
) -> list[list[DatasetRecord]]:
    """Return the records of each of `split_lists`."""
    references = [
        [_build_reference(split_list, line) for line in dict.fromkeys(split_list.lines)]
        for split_list in split_lists
    ]
    index = ImageIndex(records, (reference for group in references for reference in group))
    resolved: list[list[DatasetRecord]] = []
    for group in references:
        resolved.append([])
        for reference in group:
            location = f"{reference.source}: {reference.declared_path}"
            if not (candidates := index.find_match(reference).records):
                diagnostics.append(Diagnostic("missing-scene", location))
                continue
            with diagnostics.capture_errors("ambiguous-label"):
                first, *others = candidates
                for other in others:
                    if not _are_records_equivalent(first, other):
                        raise UserError(
                            f"{location} matches both {first.location} and {other.location}; list its path"
                        )
                resolved[-1].append(first)
    return resolved


def _build_reference(split_list: SplitList, line: str) -> ImageReference:
    stems, split = (split_declared_path(line)[1], parse_scene_stem(line)), parse_split_name(split_list.name)
    return ImageReference(
        split_list.path, split_list.directory_parts, stems, line, split, overrides_split=True
    )


def _are_records_equivalent(first: DatasetRecord, second: DatasetRecord) -> bool:
    if first.image and second.image and not are_images_equivalent(first.image, second.image):
        return False
    if first.annotation and second.annotation:
        return are_annotations_equivalent(first.annotation, second.annotation, first.image)
    return True


def _require_consistent_splits(record: DatasetRecord, splits_by_origin: dict[Path, set[str]]) -> None:
    (first_origin, first_splits), *others = splits_by_origin.items()
    for origin, splits in others:
        if splits != first_splits:
            raise UserError(
                f"{record.location} is in {' and '.join(sorted(first_splits))} by {first_origin}, and in "
                f"{' and '.join(sorted(splits))} by {origin}; remove one, or pass the YAML to use instead "
                "of the dataset root"
            )


def assign_splits(
    pairs: list[DatasetRecord],
    images: list[DatasetRecord],
    labels: list[DatasetRecord],
    split_lists: list[SplitList],
    diagnostics: DiagnosticCollector,
    keep_orphan_labels: bool,
    predicted_stems: Set[str],
) -> tuple[dict[str, list[DatasetRecord]], dict[str, list[str]]]:
    """Return the records of each split and the scene names of each subset.

    `images` and `labels` are the unpaired records. The only label of an image in `predicted_stems` is an
    unmodified prediction, so it must not be treated as a background image.
    """
    records = list(pairs)
    paired_keys = {(record.stem, split) for record in pairs for split in (record.split, None)}
    orphans, seen_origins = [], set(map(_get_label_origin, pairs))
    for record in (*labels, *images):
        if (record.stem, record.split) in paired_keys:
            diagnostics.append(Diagnostic("duplicate-stem", f"{record.location}, left out"))
        elif record.image or (keep_orphan_labels and not (pairs and _needs_image(record))):
            orphans.append(record)
        else:
            diagnostics.append(Diagnostic("orphan-label", record.location))
            if (origin := _get_label_origin(record)) not in seen_origins:
                diagnostics.append(Diagnostic("unpaired-labels", str(origin)))
                seen_origins.add(origin)
    records += orphans
    assignment = SplitListAssignment({}, {}, records)
    if split_lists:
        assignment = apply_split_lists(records, split_lists, diagnostics)
    splits = assignment.splits
    for name, members in _group_by_directory_split(assignment.unlisted, has_splits=bool(splits)).items():
        splits.setdefault(name, []).extend(members)
    if "trainval" in splits and "train" not in splits:
        splits["train"] = splits.pop("trainval")
    assigned = {}
    scene_names: dict[int, str] = {}  # by the id of each record
    for name in sorted(splits, key=lambda name: ((*_SPLIT_ORDER, name).index(name), name)):
        if members := _filter_unlabeled_images(name, splits[name], predicted_stems, diagnostics):
            assigned[name] = deduplicate_scene_names(members, diagnostics)
            scene_names |= {id(old): new.stem for old, new in zip(members, assigned[name], strict=True)}
    subsets = {
        name: [scene_names[id(record)] for record in members if id(record) in scene_names]
        for name, members in assignment.subsets.items()
    }
    return assigned, subsets


def _get_label_origin(record: DatasetRecord) -> Path:
    """Return the multi-image label file of `record`, or the directory of its per-image file."""
    assert record.annotation
    source = record.annotation.source
    return source if record.annotation.format in MULTI_IMAGE_FORMATS else source.parent


def _needs_image(record: DatasetRecord) -> bool:
    return record.annotation is not None and record.annotation.format == "yolo"


def _group_by_directory_split(
    records: list[DatasetRecord], has_splits: bool
) -> dict[str, list[DatasetRecord]]:
    has_labels = any(record.annotation for record in records)
    splits, has_train = defaultdict(list), any(record.split == "train" for record in records)
    for record in records:
        # Without a train split, names such as CVAT's "batch 1" are groups rather than splits.
        split = record.split if has_train or parse_split_name(record.split or "") else None
        splits[split or ("train" if has_labels else "")].append(record)
    unassigned = splits.pop("", [])
    if "train" in splits and not any(record.annotation or record.split for record in splits["train"]):
        unassigned = splits.pop("train")
    return splits | ({"unsorted" if splits or has_splits else "test": unassigned} if unassigned else {})


def _filter_unlabeled_images(
    split: str, records: list[DatasetRecord], predicted_stems: Set[str], diagnostics: list[Diagnostic]
) -> list[DatasetRecord]:
    """Drop unlabeled images, unless the whole split is unlabeled or they are YOLO background images."""
    unlabeled = [record for record in records if record.annotation is None]
    if len(unlabeled) == len(records) and split != "unsorted":
        return records
    # Background images must be near labeled ones, which excludes directories of plots or previews.
    labeled = (record for record in records if record.annotation and record.annotation.format == "yolo")
    yolo_directories, background_ids = {record.directory_parts for record in labeled}, set()
    for record in unlabeled:
        parts = record.directory_parts
        is_near_labels = parts in yolo_directories or (yolo_directories and "images" in parts)
        if is_background := is_near_labels and record.stem not in predicted_stems:
            background_ids.add(id(record))
        kind = "background-image" if is_background else "orphan-image"
        diagnostics.append(Diagnostic(kind, record.location))
    return [record for record in records if record.annotation or id(record) in background_ids]
