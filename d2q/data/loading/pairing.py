"""Pairing of labels with images by name. Ambiguity is an error unless the candidates are equivalent."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2q.data import dota
from d2q.data.diagnostics import DiagnosticCollector
from d2q.data.filesystem import normalize_scene_name, parse_scene_stem, split_declared_path
from d2q.data.formats.annotations import AnnotationSource
from d2q.data.loading.image_index import ImageIndex, ImageReference, compute_directory_key
from d2q.data.loading.records import DatasetRecord
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray

_THUMBNAIL_SIZE = 256  # px
_PIXEL_TOLERANCE = 16  # of 255; JPEG compression changes a thumbnail by less
_CORNER_TOLERANCE = 1.5  # px; formats round coordinates differently


def are_images_equivalent(first: Path, second: Path) -> bool:
    """True for identical files, and for one image in two file formats."""
    from d2q.data.raster.reader import open_raster  # lazy: imports OpenCV

    if filecmp.cmp(first, second, shallow=False):
        return True
    if first.suffix.lower() == second.suffix.lower():
        return False
    with open_raster(first) as first_raster, open_raster(second) as second_raster:
        width, height = first_raster.size
        if second_raster.size != (width, height):
            return False
        size = (min(width, _THUMBNAIL_SIZE), min(height, _THUMBNAIL_SIZE))
        thumbnails = [raster.read(0, 0, width, height, size) for raster in (first_raster, second_raster)]
    return bool(np.ptp(thumbnails, axis=0).max() <= _PIXEL_TOLERANCE)


def are_annotations_equivalent(first: AnnotationSource, second: AnnotationSource, image: Path | None) -> bool:
    """True if both contain the same objects, in any order and format."""
    first_annotations, second_annotations = first.read_annotations(image), second.read_annotations(image)
    first_names = map(dota.normalize_spelling, first_annotations.class_names)
    second_names = map(dota.normalize_spelling, second_annotations.class_names)
    first_corners, second_corners = first_annotations.compute_corners(), second_annotations.compute_corners()
    return are_boxes_equal(first_corners, first_names, second_corners, second_names, _CORNER_TOLERANCE)


def are_boxes_equal(
    first: FloatArray,
    first_names: Iterable[str],
    second: FloatArray,
    second_names: Iterable[str],
    tolerance: float,
) -> bool:
    """Whether two sets of boxes `[N, 4, 2]` with class names are equal in any order, to `tolerance` px."""
    if len(first) != len(second) or not len(first):
        return len(first) == len(second)
    from scipy.spatial import KDTree

    labels = np.unique([*first_names, *second_names], return_inverse=True)[1]
    # Each axis is sorted, since formats differ in the starting corner and the winding order.
    coordinates = np.sort(np.concatenate([first, second]), axis=1).reshape(-1, 8)
    keys = np.split(np.column_stack([coordinates / tolerance, 2 * labels]), 2)
    return all(KDTree(data).query(query, p=np.inf)[0].max() <= 1 for data, query in (keys, keys[::-1]))


class _LabelCandidate(NamedTuple):
    label: DatasetRecord
    reference: ImageReference
    name_rank: int


def pair_by_name(
    images: list[DatasetRecord], labels: list[DatasetRecord], diagnostics: DiagnosticCollector
) -> tuple[list[DatasetRecord], list[DatasetRecord], list[DatasetRecord]]:
    """Return (pairs, unpaired images, unpaired labels). An embedded image is used as a fallback."""
    pairs, used_ids = _pair_with_files(images, labels, diagnostics) if images else ([], set())
    unpaired = []
    for record in (label for label in labels if id(label) not in used_ids):
        if record.annotation and record.annotation.extract_image:
            with diagnostics.capture_errors("malformed-label"):
                pairs.append(record._replace(image=record.annotation.extract_image()))
        else:
            unpaired.append(record)
    return pairs, [image for image in images if id(image) not in used_ids], unpaired


def _pair_with_files(
    images: list[DatasetRecord], labels: list[DatasetRecord], diagnostics: DiagnosticCollector
) -> tuple[list[DatasetRecord], set[int]]:
    """Return the pairs, and the `id` of every record that is paired or reported in an error."""
    references = list(map(_build_reference, labels))
    index, candidates_by_image = ImageIndex(images, references), defaultdict(list)
    pairs: list[DatasetRecord] = []
    used_ids: set[int] = set()
    for label, reference in zip(labels, references, strict=True):
        matching_images, name_rank = index.find_match(reference)
        if len(matching_images) > 1:
            if label.annotation and label.annotation.extract_image:
                continue
            used_ids.add(id(label))
            with diagnostics.capture_errors("ambiguous-label"):
                _require_one_image(label, matching_images)
                used_ids.remove(id(label))
        if matching_images and id(label) not in used_ids:
            candidates_by_image[id(matching_images[0])].append(_LabelCandidate(label, reference, name_rank))
    for image in images:
        if label_candidates := candidates_by_image.get(id(image)):
            used_ids.add(id(image))
            if len(label_candidates) == 1:
                selected_labels = [label_candidates[0].label]
            else:
                selected_labels = _resolve_label_candidates(image, label_candidates, diagnostics, used_ids)
            used_ids.update(map(id, selected_labels))
            pairs += [
                image._replace(split=label.split or image.split, annotation=label.annotation)
                for label in selected_labels
            ]
    return sorted(pairs, key=lambda record: (record.directory_parts, record.stem)), used_ids


def _build_reference(label: DatasetRecord) -> ImageReference:
    assert label.annotation
    declared_path = label.annotation.image_name or ""
    return ImageReference(
        label.annotation.source,
        label.directory_parts,
        (label.stem, parse_scene_stem(declared_path)) if declared_path else (label.stem,),
        declared_path,
        label.split,
        is_per_image=not label.is_from_multi_image_file,
        # No tool reads VOC's <folder> and <path>, so they stay as they were when files are moved.
        may_be_stale=label.annotation.format == "xml",
    )


def _require_one_image(label: DatasetRecord, candidates: list[DatasetRecord]) -> None:
    first = candidates[0].image_path
    for candidate in candidates[1:]:
        if candidate.split != candidates[0].split or not are_images_equivalent(first, candidate.image_path):
            raise UserError(
                f"{label.location} matches both {first} and {candidate.image}; declare the image's path "
                "in the labels, keep each image and its labels in one directory, or remove one image"
            )


def _resolve_label_candidates(
    image: DatasetRecord,
    candidates: list[_LabelCandidate],
    diagnostics: DiagnosticCollector,
    used_ids: set[int],
) -> list[DatasetRecord]:
    """Return the most specific candidates, one per split, or none if they conflict."""
    ranks = [_rank_label_candidate(image, candidate) for candidate in candidates]
    best_rank = min(ranks)
    labels = [candidate.label for candidate, rank in zip(candidates, ranks, strict=True) if rank == best_rank]
    with diagnostics.capture_errors("ambiguous-label"):
        for label in labels[1:]:
            assert labels[0].annotation and label.annotation
            if not are_annotations_equivalent(labels[0].annotation, label.annotation, image.image):
                raise UserError(
                    f"{labels[0].location} and {label.location} give different objects for {image.image}; "
                    "remove one, or pass the label file or directory to use instead of the dataset root"
                )
        return _select_one_per_split(labels)
    used_ids.update(map(id, labels))
    return []


def _rank_label_candidate(image: DatasetRecord, candidate: _LabelCandidate) -> tuple[int, ...]:
    """Return a sort key; lower is more specific."""
    reference, directory_tokens = candidate.reference, set(compute_directory_key(image.directory_parts))
    label_key = compute_directory_key(reference.directory_parts)
    declared_key = compute_directory_key(reference.declared_directories)
    file_name = split_declared_path(reference.declared_path)[1]
    has_other_suffix = file_name != parse_scene_stem(file_name) and (
        file_name.casefold() != normalize_scene_name(image.image_path.name).casefold()
    )
    return (
        candidate.name_rank,
        len(directory_tokens.difference(label_key, declared_key, [reference.split])),
        len(set(label_key).difference(directory_tokens, [reference.split])),
        has_other_suffix and not reference.may_be_stale,
    )


def _select_one_per_split(labels: list[DatasetRecord]) -> list[DatasetRecord]:
    """Select among equivalent `labels`. A specific split takes precedence over no split and trainval."""
    by_split: dict[str | None, DatasetRecord] = {}
    # YOLO comes last, because it has no difficult flag.
    for label in sorted(labels, key=lambda item: bool(item.annotation and item.annotation.format == "yolo")):
        by_split.setdefault(label.split, label)
    for general_split in (None, "trainval"):
        if len(by_split) > 1:
            by_split.pop(general_split, None)
    return list(by_split.values())
