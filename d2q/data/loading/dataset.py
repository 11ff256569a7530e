"""Loading of a `Dataset` from any supported layout and label format."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data import dota
from d2q.data.class_selection import exclude_classes, merge_classes, parse_single_class, select_classes
from d2q.data.diagnostics import (
    DIAGNOSTIC_DESCRIPTIONS,
    FATAL_DIAGNOSTIC_KINDS,
    Diagnostic,
    DiagnosticCollector,
    log_diagnostics,
)
from d2q.data.formats.annotations import ImageAnnotations, check_box_angle
from d2q.data.formats.regions import read_regions
from d2q.data.loading.class_mapping import (
    build_class_mapping,
    diagnose_similar_classes,
    find_heading_classes,
)
from d2q.data.loading.label_reader import LabelFileReader
from d2q.data.loading.layout import DatasetLayout, scan_dataset_layout
from d2q.data.loading.pairing import pair_by_name
from d2q.data.loading.records import DatasetRecord, build_image_records, build_label_record
from d2q.data.loading.split_assignment import assign_splits
from d2q.data.loading.vector_pairing import pair_by_footprint
from d2q.data.raster.files import OPENCV_SUFFIXES, find_text_sidecars
from d2q.data.structures import Dataset, Scene
from d2q.data.tiling.names import parse_source_scene_name, parse_tile_name
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray, are_axis_aligned, compute_signed_areas, normalize_quadrilaterals
from d2q.progress import track_progress

MIN_AREA = 1e-3  # px²; the corners of a smaller box are collinear up to rounding
_MIN_BOXES_FOR_AXIS_ALIGNED_WARNING = 100  # so many unrotated boxes suggest that an export dropped the angles
_BOX_CHUNK_SIZE = 1 << 15  # fits in the CPU cache


class AnnotatedRecord(NamedTuple):
    record: DatasetRecord
    annotations: ImageAnnotations
    is_labeled: bool

    @property
    def label_location(self) -> str:
        return self.record._replace(image=None).location


def build_scenes(
    items: list[AnnotatedRecord],
    labels_by_name: dict[str, int],
    diagnostics: list[Diagnostic],
    for_training: bool,
) -> list[Scene]:
    """Build one split's scenes in a single batch. Zero-area boxes are dropped only if `for_training`."""
    if not items:
        return []
    scene_indices = np.repeat(np.arange(len(items)), [len(item.annotations.class_names) for item in items])
    corners = np.concatenate([item.annotations.compute_corners() for item in items])
    for start in range(0, len(corners), _BOX_CHUNK_SIZE):
        chunk = slice(start, start + _BOX_CHUNK_SIZE)
        corners[chunk] = normalize_quadrilaterals(corners[chunk])
    names = chain.from_iterable(item.annotations.class_names for item in items)
    labels = np.fromiter(map(labels_by_name.__getitem__, names), np.int64, len(scene_indices))
    flag_values = chain.from_iterable(item.annotations.difficult_flags for item in items)
    flags = np.fromiter(flag_values, np.int8, len(scene_indices))

    # Flag 2 marks a mostly truncated box in DOTA devkit tiles, and a valid one in mmrotate's.
    tiles = [parse_tile_name(item.record.stem) for item in items]
    in_tile = np.array([tile is not None for tile in tiles])[scene_indices]
    is_devkit_tile = np.array([tile is not None and tile.window_size is None for tile in tiles])
    is_devkit_truncated = (flags == 2) & is_devkit_tile[scene_indices]
    difficult = (flags == 1) | ((flags == 2) & ~in_tile)
    is_degenerate = (compute_signed_areas(corners) < MIN_AREA) & ~is_devkit_truncated
    is_duplicate = (
        _find_duplicate_boxes(corners, labels, scene_indices) & ~is_degenerate & ~is_devkit_truncated
    )
    degenerate_kind = "zero-area" if for_training else "zero-area-scored"
    masks = {
        "tile-scrap": is_devkit_truncated,
        degenerate_kind: is_degenerate,
        "duplicate-object": is_duplicate,
    }
    for kind, mask in masks.items():
        for scene_index, count in zip(*np.unique(scene_indices[mask], return_counts=True), strict=True):
            diagnostics.append(Diagnostic(kind, items[scene_index].label_location, int(count)))
    has_many_boxes = len(corners) >= _MIN_BOXES_FOR_AXIS_ALIGNED_WARNING
    if for_training and has_many_boxes and are_axis_aligned(corners).all():
        diagnostics.append(Diagnostic("all-upright", items[scene_indices[0]].label_location, len(corners)))

    keep_mask = ~(is_devkit_truncated | is_degenerate) if for_training else ~is_devkit_truncated
    split_indices = np.searchsorted(scene_indices[keep_mask], np.arange(1, len(items)))
    columns = (np.split(column[keep_mask], split_indices) for column in (corners, labels, difficult))
    scenes = []
    for item, boxes, box_labels, is_difficult in zip(items, *columns, strict=True):
        stem, image, gsd = item.record.stem, item.record.image, item.annotations.gsd
        region = shapely.union_all(item.annotations.regions) if item.annotations.regions else None
        scenes.append(Scene(stem, image, boxes, box_labels, is_difficult, item.is_labeled, region, gsd))
    return scenes


def _find_duplicate_boxes(
    corners: FloatArray, labels: NDArray[np.int64], scene_indices: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Return an `[N]` mask of the boxes that repeat an earlier box of the same scene and class."""
    coordinates = corners.reshape(-1, 8)
    # Sorting by a linear hash makes equal boxes adjacent.
    hashes = np.einsum("nk,k->n", coordinates, np.sqrt(np.arange(2, 10) + np.pi))
    order = np.argsort(hashes + labels * np.e + scene_indices * 1e7)
    previous, current = order[:-1], order[1:]
    is_same_scene = scene_indices[previous] == scene_indices[current]
    candidates = np.flatnonzero(is_same_scene & (coordinates[previous, 0] == coordinates[current, 0]))
    previous, current = previous[candidates], current[candidates]
    is_duplicate = np.zeros(len(coordinates), bool)
    is_same_box = (coordinates[previous] == coordinates[current]).all(axis=1)
    is_duplicate[current] = is_same_box & (labels[previous] == labels[current])
    return is_duplicate


def load_dataset(
    root: str | os.PathLike[str],
    version: str | float | None = None,
    class_field: str | None = None,
    box_angle: str | None = None,
    single_class: str | None = None,
    ignore_classes: Sequence[str] = (),
    class_names: Sequence[str] = (),
    *,
    images_required: bool | None = True,
    continue_on_error: bool = False,
) -> Dataset:
    """Load a dataset from `root`: a directory, a YOLO YAML or a label file (see `docs/data.md`).

    `version` selects the DOTA label version. `class_field` is the vector field or XML tag with the class
    name. `box_angle` is the convention of nonstandard angles. Labeled scenes without a split go to "train".
    Skipped files and objects are logged and listed in `Dataset.problems`.

    Then, in order: objects of `ignore_classes` are subtracted from the annotated regions; all other objects
    get the class `single_class`, if set; and those outside a non-empty `class_names` become background.

    With `continue_on_error`, malformed files are also listed instead of raising, and nothing is logged.
    `images_required=None` accepts a directory with only labels.
    """
    check_box_angle(box_angle)
    single_class = parse_single_class(single_class)
    root, diagnostics = Path(root).expanduser(), DiagnosticCollector(continue_on_error)
    dota_version = dota.parse_version(version) if version else None
    with _disable_garbage_collection():
        layout = scan_dataset_layout(root, dota_version)
        diagnostics += layout.diagnostics
        images = [record for directory in layout.directories for record in build_image_records(directory)]
        names = {name.lower() for image in images for name in (image.stem, image.image_path.name)}
        reader = LabelFileReader(
            diagnostics, names, class_field, box_angle, layout.yolo_class_names, single_class
        )
        labels = [
            build_label_record(directory, annotation)
            for directory in layout.directories
            for annotation in reader.read_directory(directory)
        ]
        is_scoring = images_required is False
        keep_orphans = is_scoring or (images_required is None and not images)
        pairs, images, labels = pair_by_name(images, labels, diagnostics)
        if reader.layers:
            vector_pairs, images = pair_by_footprint(images, reader.layers, diagnostics)
            pairs += vector_pairs
        predicted_stems = {path.stem for path in layout.prediction_outputs}
        splits, subsets = assign_splits(
            pairs, images, labels, layout.split_lists, diagnostics, keep_orphans, predicted_stems
        )
        unpaired = labels and not pairs and not keep_orphans
        if (unpaired or not splits) and not (continue_on_error and diagnostics):
            raise UserError(_format_empty_dataset_error(root, labels, diagnostics))
        annotated_splits = {
            name: _read_split(records, layout, diagnostics, not is_scoring)
            for name, records in splits.items()
        }
        dataset = _build_dataset(annotated_splits, subsets, dota_version, layout, diagnostics, not is_scoring)
    if not continue_on_error:
        log_diagnostics(diagnostics)
    if any(diagnostic.kind in FATAL_DIAGNOSTIC_KINDS for diagnostic in diagnostics) and continue_on_error:
        # The files that failed may contain the classes that the options name.
        ignore_classes = [name for name in ignore_classes if name in dataset.class_names]
        class_names = [name for name in class_names if name in dataset.class_names]
    return select_classes(merge_classes(exclude_classes(dataset, ignore_classes), single_class), class_names)


def load_labels(
    path: str | os.PathLike[str],
    version: str | float | None = None,
    class_field: str | None = None,
    box_angle: str | None = None,
    continue_on_error: bool = False,
    **class_options: Any,
) -> Dataset:
    """Like `load_dataset`, for evaluation: images are optional, and zero-area boxes are kept (as in DOTA)."""
    dataset = load_dataset(
        path,
        version,
        class_field,
        box_angle,
        images_required=False,
        continue_on_error=continue_on_error,
        **class_options,
    )
    if not any(scene.is_labeled for scenes in dataset.splits.values() for scene in scenes):
        raise UserError(f"{path} contains images, but no labels")
    return dataset


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Parsing allocates millions of acyclic containers, which the collector would traverse repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _format_empty_dataset_error(
    root: Path, labels: list[DatasetRecord], diagnostics: DiagnosticCollector
) -> str:
    if labels:
        return f"{root} has labels, such as {labels[0].location}, but no image of the same name"
    if diagnostics:
        description, location = DIAGNOSTIC_DESCRIPTIONS[diagnostics[0].kind], diagnostics[0].location
        return f"{root} has no usable scene ({description}: {location}); try `d2q check`"
    return f"{root} contains no images and no labels in a supported format"


def _read_split(
    records: list[DatasetRecord], layout: DatasetLayout, diagnostics: DiagnosticCollector, with_images: bool
) -> list[AnnotatedRecord]:
    is_labeled = any(record.annotation for record in records)
    annotated_records = []
    for record in track_progress(records, "Reading labels"):
        with diagnostics.capture_errors("malformed-label"):
            source = record.annotation
            annotations = source.read_annotations(record.image) if source else ImageAnnotations()
            if record.image and layout.region_paths:
                annotations.regions += read_regions(record.image, layout.region_paths)
            annotations.compute_corners()
            if annotations.regions and (outside_count := _count_outside_regions(annotations)):
                diagnostics.append(Diagnostic("outside-region", record.location, outside_count))
            if record.image and with_images and _needs_image_metadata(record.image, annotations):
                with diagnostics.capture_errors("unreadable-image"):
                    _apply_image_metadata(record, annotations)
            diagnostics += annotations.diagnostics
            annotated_records.append(AnnotatedRecord(record, annotations, is_labeled))
    return annotated_records


def _count_outside_regions(annotations: ImageAnnotations) -> int:
    region, centers = shapely.union_all(annotations.regions), annotations.compute_corners().mean(axis=1)
    return int((~shapely.intersects_xy(region, *centers.T)).sum())


def _needs_image_metadata(image: Path, annotations: ImageAnnotations) -> bool:
    """Whether there is a declared size to validate, or a GSD to read from the georeference."""
    if annotations.declared_size or annotations.gsd:
        return bool(annotations.declared_size)
    return image.suffix.lower() not in OPENCV_SUFFIXES or bool(find_text_sidecars(image))


def _apply_image_metadata(record: DatasetRecord, annotations: ImageAnnotations) -> None:
    from d2q.data.raster.reader import open_raster

    assert record.image
    with open_raster(record.image) as raster:
        annotations.gsd = annotations.gsd or raster.gsd
        if record.annotation and annotations.declared_size not in (None, (raster.width, raster.height)):
            sizes = "{} x {}, not {} x {}".format(*annotations.declared_size or (), *raster.size)
            location = f"{record.annotation.source}: {record.stem} as {sizes}"
            annotations.diagnostics.append(Diagnostic("size-mismatch", location))


def _build_dataset(
    annotated_splits: dict[str, list[AnnotatedRecord]],
    subsets: dict[str, list[str]],
    version: str | None,
    layout: DatasetLayout,
    diagnostics: DiagnosticCollector,
    for_training: bool,
) -> Dataset:
    all_items = [item for items in annotated_splits.values() for item in items]
    sources = [item.record.annotation for item in all_items if item.record.annotation]
    formats = tuple(dict.fromkeys(source.format for source in sources))
    class_lists = {id(source.class_names): source.class_names for source in sources}.values()
    declared_names = [name for names in class_lists for name in names]
    used_names = set().union(*(item.annotations.class_names for item in all_items))
    class_mapping = build_class_mapping(used_names, declared_names, formats, version, layout.version)
    diagnostics += diagnose_similar_classes(class_mapping.names)
    if "yolo" in formats and not declared_names and class_mapping.names:
        names = class_mapping.names
        diagnostics.append(Diagnostic("unnamed-classes", f"0 to {names[-1]}", len(names)))
    splits = {
        name: build_scenes(items, class_mapping.labels_by_name, diagnostics, for_training)
        for name, items in annotated_splits.items()
    }
    diagnostics += _diagnose_shared_scenes(splits)
    by_name = {scene.name: scene for scenes in splits.values() for scene in scenes}
    is_dota = class_mapping.version and _is_dota_protocol_applicable(splits, len(class_mapping.names))
    return Dataset(
        class_mapping.names,
        splits,
        str(class_mapping.version) if is_dota else "custom",
        class_mapping.version,
        {name: [by_name[stem] for stem in stems if stem in by_name] for name, stems in subsets.items()},
        formats,
        tuple(diagnostics),
        tuple(dict.fromkeys(source.source for source in sources)),
        layout.bands,
        find_heading_classes([item.annotations for item in all_items], class_mapping),
    )


def _is_dota_protocol_applicable(splits: dict[str, list[Scene]], class_count: int) -> bool:
    """Require untiled scenes and every class in each labeled split: DOTA gives an absent class AP 0."""
    for scenes in splits.values():
        unique_labels = set().union(*(scene.labels.tolist() for scene in scenes))
        lacks_class = len(unique_labels) < class_count
        if any(parse_tile_name(scene.name) or (scene.is_labeled and lacks_class) for scene in scenes):
            return False
    return True


def _diagnose_shared_scenes(splits: dict[str, list[Scene]]) -> list[Diagnostic]:
    """Report files or tiled source scenes shared with train. Stems alone may repeat across splits."""

    def get_identity(scene: Scene) -> object:
        source = parse_source_scene_name(scene.name)
        return source if source != scene.name else scene.image

    train_identities = set(map(get_identity, splits.get("train", []))) - {None}
    return [
        Diagnostic("shared-scene", f"{scene.name} in {name}")
        for name, scenes in splits.items()
        for scene in scenes
        if name not in ("train", "trainval") and get_identity(scene) in train_identities
    ]
