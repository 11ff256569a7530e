"""From the stored results of rasters, mosaics and seams to the objects of each image."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.structures import Detections
from d2q.geometry.boxes import FloatArray, compute_signed_areas, orient_clockwise
from d2q.geometry.components import find_components
from d2q.geometry.crs import WGS84, compute_geodesic_centers, project_conformally
from d2q.geometry.overlap import BoxIndex, compute_grouped_argmax
from d2q.inference.batch.areas import AreasOfInterest
from d2q.inference.batch.layout import SpatialLayout, compute_lon_lat, transform_pixels
from d2q.inference.batch.store import DetectionStore, JobResult
from d2q.inference.postprocessing import compute_truncation_mask, suppress_cross_image_duplicates

_TYPICAL_BOX_SIZE = 20  # px; polygon overlap has tolerances that suit boxes in pixels


class DeduplicatedDetections(NamedTuple):
    """In image px, by descending score."""

    kept: Detections  # an object of an acquisition is kept in exactly one image
    duplicates: Detections  # those whose centers lie in this image too, and that are kept in another

    @property
    def all_detections(self) -> Detections:
        return concatenate_detections([self.kept, self.duplicates], self.kept[:0])


@dataclass(eq=False)
class _PartialResult:
    """The detections of one result that lie in one image, in that image's pixels."""

    image_index: int
    result: JobResult
    detections: Detections
    is_truncated: NDArray[np.bool_]


def deduplicate_detections(
    layout: SpatialLayout, acquisitions: Sequence[int], store: DetectionStore, areas: AreasOfInterest | None
) -> list[DeduplicatedDetections]:
    """The objects of each image of `layout`."""
    images, partial_results = layout.images, defaultdict(list)
    for partial_result in _load_partial_results(layout, acquisitions, store):
        partial_results[partial_result.image_index].append(partial_result)
    pairs = [pair for pair in layout.touching_pairs if acquisitions[pair[0]] == acquisitions[pair[1]]]
    if not areas and images and images[0].format != "gpkg":  # format 2 wrote these images' files unmerged
        pairs = [pair for pair in pairs if not all(images[index].is_migrated for index in pair)]
    for component in find_components(len(images), pairs):
        _suppress_duplicates([part for index in component for part in partial_results[index]], layout, areas)

    kept = [
        concatenate_detections([part.detections for part in partial_results[index]], store.no_detections)
        for index in range(len(images))
    ]
    duplicates: dict[int, list[Detections]] = defaultdict(list)
    for first, second in pairs:
        for source, target in ((first, second), (second, first)):
            duplicates[target] += _select_duplicates(kept[source], source, target, layout)
    return [
        DeduplicatedDetections(detections, concatenate_detections(duplicates[index], store.no_detections))
        for index, detections in enumerate(kept)
    ]


def concatenate_detections(parts: Sequence[Detections], empty: Detections) -> Detections:
    """Sorted by descending score, or `empty` if all `parts` are. The result has points if all `parts` do."""
    parts = [part for part in parts if len(part)]
    if not parts:
        return empty
    if len(parts) == 1:
        return parts[0]
    points = [part.points for part in parts if part.points is not None]
    detections = Detections(
        np.concatenate([part.corners for part in parts]),
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.labels for part in parts]),
        empty.class_names,
        np.concatenate(points) if len(points) == len(parts) else None,
        empty.heading_classes,
    )
    return detections[np.argsort(-detections.scores, kind="stable")]


def _load_partial_results(
    layout: SpatialLayout, acquisitions: Sequence[int], store: DetectionStore
) -> Iterator[_PartialResult]:
    images = layout.images
    indices_by_key: dict[str, dict[str, int]] = defaultdict(dict)
    for index, image in enumerate(images):
        for key in image.result_keys:
            indices_by_key[key][image.fingerprint] = index
    for key, indices_by_fingerprint in indices_by_key.items():
        if (result := store.load_result(key)) is None:  # a seam of an interrupted command
            continue
        # -1 for a member that has since been removed, or predicted in another job.
        indices = np.array([indices_by_fingerprint.get(fingerprint, -1) for fingerprint in result.revisions])
        if result.is_seam and (indices.min() < 0 or len({acquisitions[index] for index in indices}) > 1):
            continue
        owners = _find_owner_indices(result, indices >= 0)
        order = np.argsort(owners, kind="stable")
        members, starts = np.unique(owners[order], return_index=True)
        for member, rows in zip(members, np.split(order, starts[1:]), strict=False):
            if indices[member] >= 0:
                detections, (start, end) = result.detections[rows], result.bounds[member].reshape(2, 2)
                bounds = ((0, 0), result.size) if result.is_seam else (start, end)
                is_truncated = compute_truncation_mask(detections.corners, *bounds)
                yield _PartialResult(
                    int(indices[member]), result, _translate_detections(detections, -start), is_truncated
                )


def _find_owner_indices(result: JobResult, is_current: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each object, the member in which its center is furthest from an edge, a current one if possible."""
    if len(result.bounds) == 1 or not len(result.detections):
        return np.zeros(len(result.detections), np.int64)
    centers = result.detections.corners.mean(axis=1)
    tree = shapely.STRtree(shapely.box(*result.bounds.T))
    detection_indices, members = tree.query_nearest(shapely.points(centers))
    bounds = result.bounds[members]
    margins = np.minimum(
        centers[detection_indices] - bounds[:, :2], bounds[:, 2:] - centers[detection_indices]
    ).min(axis=1)
    return members[
        compute_grouped_argmax(detection_indices, np.where(is_current[members], margins, -np.inf), members)
    ]


def _suppress_duplicates(
    parts: Sequence[_PartialResult], layout: SpatialLayout, areas: AreasOfInterest | None
) -> None:
    """Remove, from the `parts` of connected images, each box for which another result has a better one."""
    if len({id(part.result) for part in parts}) < 2 and not any(part.result.is_seam for part in parts):
        return
    lengths = [len(part.detections) for part in parts]
    result_ids = np.repeat([id(part.result) for part in parts], lengths)
    is_seam = np.repeat([part.result.is_seam for part in parts], lengths)
    is_truncated = np.concatenate([part.is_truncated for part in parts])
    scores = np.concatenate([part.detections.scores for part in parts])
    labels = np.concatenate([part.detections.labels for part in parts])
    lon_lat = np.concatenate(
        [compute_lon_lat(layout.images[part.image_index], part.detections.corners) for part in parts]
    )
    corners = _normalize_boxes(project_conformally(lon_lat, WGS84))

    # Only boxes that overlap a box of another result enter NMS, so no other box changes.
    boxes = BoxIndex(corners, np.zeros_like(labels))
    is_overlapping, is_complete_seam_box = np.zeros(len(labels), bool), is_seam & ~is_truncated
    for indices, other_indices in boxes.query_candidate_pairs(boxes, np.arange(len(labels))):
        is_overlapping[indices[result_ids[indices] != result_ids[other_indices]]] = True
        # A nodata collar truncates objects inside a raster's bounds, where only the seam has complete boxes.
        is_truncated[indices[is_complete_seam_box[other_indices] & ~is_seam[indices]]] = True
    rows, is_kept = np.flatnonzero(is_overlapping), ~is_overlapping
    if len(rows):
        keeps_all_classes = any(part.result.keeps_all_classes for part in parts)
        kept_rows = suppress_cross_image_duplicates(
            corners[rows], scores[rows], labels[rows], is_truncated[rows], result_ids[rows], keeps_all_classes
        )
        is_kept[rows[kept_rows]] = True
    if areas:  # after NMS, since a box outside the areas still suppresses a truncated box inside them
        rows = np.flatnonzero(is_seam)
        centers = shapely.points(compute_geodesic_centers(lon_lat[rows]))
        inside, _ = areas.spatial_index.query(centers, "intersects")
        is_kept[np.delete(rows, inside)] = False
    for part, mask in zip(parts, np.split(is_kept, np.cumsum(lengths)[:-1]), strict=True):
        part.detections = part.detections[mask]


def _normalize_boxes(corners: FloatArray) -> FloatArray:
    corners = corners - corners[0, 0]
    median_area = np.median(np.abs(compute_signed_areas(corners - corners[:, :1])))
    return corners * _TYPICAL_BOX_SIZE / np.sqrt(median_area or 1)


def _select_duplicates(
    detections: Detections, source: int, target: int, layout: SpatialLayout
) -> list[Detections]:
    """The `detections` of image `source` whose centers lie inside image `target`, in its pixels."""
    source_image, target_image = layout.images[source], layout.images[target]
    if not len(detections):
        return []
    if (offset := layout.get_grid_offset(target, source)) is not None:
        if ((offset >= target_image.size) | (offset + source_image.size <= 0)).any():
            return []
        detections = _translate_detections(detections, offset)
    else:
        corners = orient_clockwise(transform_pixels(detections.corners, source_image, target_image))
        detections = replace(detections, corners=corners, points=None)
    centers = detections.corners.mean(axis=1)
    return [detections[((centers > 0) & (centers < target_image.size)).all(axis=1)]]


def _translate_detections(detections: Detections, offset: NDArray[np.int64]) -> Detections:
    points = None if detections.points is None else detections.points + offset
    return replace(detections, corners=detections.corners + offset, points=points)
