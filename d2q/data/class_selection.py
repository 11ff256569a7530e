"""Transformations of a dataset's classes. Each returns `dataset` itself if it changes nothing."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.formats.annotations import is_region_class, normalize_class_name
from d2q.data.formats.errors import wrap_parse_errors
from d2q.data.structures import Dataset, Scene, compute_class_mask
from d2q.errors import UserError
from d2q.geometry.boxes import convert_corners_to_polygons

logger = logging.getLogger(__name__)

# Contains every image, so that a region needs no image size: scoring may have only the labels.
_IMAGE_PLANE = shapely.box(-1e6, -1e6, 1e7, 1e7)


def exclude_classes(dataset: Dataset, ignore_classes: Sequence[str]) -> Dataset:
    """Remove the objects of `ignore_classes`, and subtract their area from each scene's `region`.

    Training replaces that area with padding, so it gives no positive, negative or hard negative. Scoring
    skips each detection whose center is in it. Area under an object of another class stays in the region.
    """
    if not ignore_classes:
        return dataset
    if unknown_names := [name for name in ignore_classes if name not in dataset.class_names]:
        raise UserError(
            f"--ignore-classes (data.ignore_classes) has {unknown_names[0]!r}, and the dataset's classes are "
            f"{', '.join(dataset.class_names)}"
        )
    is_kept = np.array([name not in ignore_classes for name in dataset.class_names])
    if not is_kept.any():
        raise UserError("--ignore-classes (data.ignore_classes) has every class of the dataset")
    logger.info("Ignored in training and scoring: %s", _format_object_counts(dataset, ~is_kept))
    return _filter_classes(_map_scenes(dataset, partial(_subtract_from_region, ~is_kept)), is_kept)


def select_classes(dataset: Dataset, class_names: Sequence[str]) -> Dataset:
    """Remove the objects of all but `class_names`, which makes them background. Empty keeps all."""
    is_kept = compute_class_mask(dataset.class_names, class_names)
    if not class_names or is_kept.all():
        return dataset
    if removed_counts := _format_object_counts(dataset, ~is_kept):
        # A model may have classes that the data lacks, but beside a removed class that suggests a typo.
        if unknown_names := [name for name in class_names if name not in dataset.class_names]:
            raise UserError(
                f"--classes (data.class_names, or the checkpoint) has {unknown_names[0]!r}, which the "
                f"dataset lacks, and omits {removed_counts}"
            )
        logger.info("Not among the selected classes, and so background: %s", removed_counts)
    return _filter_classes(dataset, is_kept)


def merge_classes(dataset: Dataset, single_class: str | None) -> Dataset:
    """Give every object the class `single_class`."""
    single_class = parse_single_class(single_class)
    if single_class is None or dataset.class_names == (single_class,):
        return dataset
    merged = _map_scenes(dataset, lambda scene: replace(scene, labels=np.zeros_like(scene.labels)))
    heading_classes = rename_heading_classes(
        dict.fromkeys(compress(dataset.class_names, _count_objects(dataset)), single_class),
        dataset.heading_classes,
    )
    return replace(
        merged, class_names=(single_class,), protocol="custom", version=None, heading_classes=heading_classes
    )


def rename_heading_classes(new_names: Mapping[str, str], heading_classes: Sequence[str]) -> tuple[str, ...]:
    """`new_names` has every class. A merged class has a heading only if all of its members do."""
    without_heading = {new for old, new in new_names.items() if old not in heading_classes}
    return tuple(name for name in dict.fromkeys(new_names.values()) if name not in without_heading)


def select_heading_classes(
    heading: bool | Sequence[str] | None, class_names: Sequence[str], detected_names: Sequence[str] = ()
) -> tuple[str, ...]:
    """Return those of `class_names` that the option `heading` selects. None selects `detected_names`."""
    if isinstance(heading, bool):
        return tuple(class_names) if heading else ()
    if unknown_names := [name for name in heading or () if name not in class_names]:
        raise UserError(
            f"--heading (data.heading) must be true, false or class names, but has {unknown_names[0]!r}, and "
            f"the classes are {', '.join(class_names)}"
        )
    return tuple(name for name in class_names if name in (detected_names if heading is None else heading))


def parse_single_class(single_class: object) -> str | None:
    """Return `single_class`, normalized as the label readers normalize class names."""
    if single_class is None:
        return None
    with wrap_parse_errors(lambda: "--single-class (data.single_class)"):
        name = normalize_class_name(single_class)
    if is_region_class(name):
        raise UserError(f"--single-class (data.single_class) cannot be {name!r}, which marks a region")
    return name


def _subtract_from_region(is_ignored_class: NDArray[np.bool_], scene: Scene) -> Scene:
    if not (is_ignored := is_ignored_class[scene.labels]).any():
        return scene
    ignored = convert_corners_to_polygons(scene.corners[is_ignored])
    kept = convert_corners_to_polygons(scene.corners[~is_ignored])
    overlapping = kept[np.unique(shapely.STRtree(kept).query(ignored, "intersects")[1])]
    ignored_area, kept_area = (
        shapely.union_all(polygons[shapely.area(polygons) > 0]) for polygons in (ignored, overlapping)
    )
    region = _IMAGE_PLANE if scene.region is None else scene.region
    return replace(scene, region=region - (ignored_area - kept_area))


def _filter_classes(dataset: Dataset, is_kept: NDArray[np.bool_]) -> Dataset:
    new_labels = np.cumsum(is_kept, dtype=np.int64) - 1

    def filter_objects(scene: Scene) -> Scene:
        scene = scene.select_objects(is_kept[scene.labels])
        return replace(scene, labels=new_labels[scene.labels])

    if _count_objects(dataset)[~is_kept].any():  # DOTA's protocols would count a removed class as AP 0
        dataset = replace(dataset, protocol="custom", version=None)
    class_names = tuple(dataset.class_names[label] for label in np.flatnonzero(is_kept))
    heading_classes = tuple(name for name in dataset.heading_classes if name in class_names)
    filtered = _map_scenes(dataset, filter_objects)
    return replace(filtered, class_names=class_names, heading_classes=heading_classes)


def _map_scenes(dataset: Dataset, transform: Callable[[Scene], Scene]) -> Dataset:
    splits, subsets = (
        {name: list(map(transform, scenes)) for name, scenes in groups.items()}
        for groups in (dataset.splits, dataset.subsets)
    )
    return replace(dataset, splits=splits, subsets=subsets)


def _count_objects(dataset: Dataset) -> NDArray[np.int64]:
    """Return the object counts `[num_classes]` over all splits."""
    labels = [scene.labels for scenes in dataset.splits.values() for scene in scenes]
    return np.bincount(np.concatenate([np.zeros(0, np.int64), *labels]), minlength=len(dataset.class_names))


def _format_object_counts(dataset: Dataset, is_listed: NDArray[np.bool_]) -> str:
    """Describe the classes selected by `is_listed` `[num_classes]`, omitting those without objects."""
    counts = zip(dataset.class_names, (_count_objects(dataset) * is_listed).tolist(), strict=True)
    return ", ".join(f"{count:,} object{'s' * (count > 1)} of {name}" for name, count in counts if count)
