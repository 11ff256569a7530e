"""Removal of spatial overlap between two lists of scenes, to prevent leakage between splits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import shapely

from d2q.data.footprints import (
    MIN_OVERLAP_FRACTION,
    compute_common_frame_transforms,
    compute_scene_region,
    find_overlapping_scenes,
    trace_valid_region,
    transform_geometry,
)
from d2q.data.raster.digests import compute_image_digest
from d2q.data.raster.reader import open_raster, read_image_size, read_raster_info
from d2q.data.structures import Scene
from d2q.data.tiling.grid import compute_in_region_mask
from d2q.data.tiling.provenance import infer_tile_provenance, is_overlap_correlated

SPLIT_MARGIN = 1.5  # px between the regions of two splits; exceeds a pixel's diagonal
_MAX_VERIFIED_SOURCES = 4
_MAX_VERIFIED_SIDE = 4096  # px; a larger image is not decoded to verify its name

# A scene's index and its overlapping region in px. None is the whole image.
type _Overlap = tuple[int, shapely.Geometry | None]


def subtract_spatial_overlap(scenes: Sequence[Scene], others: Sequence[Scene]) -> list[Scene]:
    """Return `scenes` minus the areas that the regions of `others` cover. All scenes must have images.

    Overlap is detected between copies of a file, tiles of one source image and georeferenced rasters. A scene
    without overlap is returned as is, a partly covered one gets a smaller `region`, and a fully covered one
    is dropped.
    """
    remaining = list(scenes)
    for find_overlaps in (_find_duplicate_images, _find_tile_overlaps, _find_footprint_overlaps):
        overlaps = defaultdict(list)
        for index, region in find_overlaps(remaining, others) if remaining and others else ():
            overlaps[index].append(region)
        reduced = (_subtract_regions(scene, overlaps[index]) for index, scene in enumerate(remaining))
        remaining = [scene for scene in reduced if scene is not None]
    return remaining


def _find_duplicate_images(scenes: Sequence[Scene], others: Sequence[Scene]) -> Iterator[_Overlap]:
    regions = defaultdict(list)
    for other in others:
        regions[compute_image_digest(other.image_path)].append(other.region)
    for index, scene in enumerate(scenes):
        yield from ((index, region) for region in regions.get(compute_image_digest(scene.image_path), []))


def _find_tile_overlaps(scenes: Sequence[Scene], others: Sequence[Scene]) -> Iterator[_Overlap]:
    """Match tiles by source name. Splits may reuse names, so a sample is verified by comparing pixels."""
    all_scenes = [*scenes, *others]
    provenances = infer_tile_provenance(all_scenes)
    sources: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, provenance in enumerate(provenances):
        sources[provenance.source][index >= len(scenes)].append(index)

    def compute_source_region(index: int) -> shapely.Geometry:
        return transform_geometry(compute_scene_region(all_scenes[index]), provenances[index].transform)

    pairs_by_source = []
    for index_lists in sources.values():
        if all(index_lists) and any(
            provenances[index].is_derived for indices in index_lists for index in indices
        ):
            regions, other_regions = (
                np.array(list(map(compute_source_region, indices))) for indices in index_lists
            )
            rows, columns = shapely.STRtree(other_regions).query(regions, "intersects")
            areas = shapely.area(shapely.intersection(regions[rows], other_regions[columns]))
            order = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
            pairs_by_source.append([(index_lists[0][rows[i]], index_lists[1][columns[i]]) for i in order])

    def verify_pair(index: int, other_index: int) -> bool | None:
        provenance, other_provenance = provenances[index], provenances[other_index]
        pair = all_scenes[index], all_scenes[other_index]
        is_large = max(max(read_image_size(scene.image_path)) for scene in pair) > _MAX_VERIFIED_SIDE
        if provenance.is_augmented or other_provenance.is_augmented or is_large:
            return None
        return is_overlap_correlated(*pair, ~provenance.transform @ other_provenance.transform)

    sampled_sources = islice(filter(None, pairs_by_source), _MAX_VERIFIED_SOURCES)
    results = [verify_pair(*pairs[0]) for pairs in sampled_sources]
    if False in results and True not in results:
        return
    for index, other_index in (pair for pairs in pairs_by_source for pair in pairs):
        transform = ~provenances[index].transform @ provenances[other_index].transform
        if provenances[index].is_augmented:
            yield index, None
        else:
            yield index, transform_geometry(compute_scene_region(all_scenes[other_index]), transform)


def _find_footprint_overlaps(scenes: Sequence[Scene], others: Sequence[Scene]) -> Iterator[_Overlap]:
    others = [other for other in others if read_raster_info(other.image_path).georeference]
    overlapped = defaultdict(list)
    for earlier, later in find_overlapping_scenes([*others, *scenes]) if others else ():
        if earlier < len(others) <= later:
            overlapped[earlier].append(later - len(others))
    for other_index, indices in overlapped.items():
        other, neighbors = others[other_index], [scenes[index] for index in indices]
        if (transforms := compute_common_frame_transforms([other, *neighbors])) is None:
            yield from ((index, None) for index in indices)
            continue
        to_other = [~transforms[0] @ transform for transform in transforms[1:]]
        regions = list(map(transform_geometry, map(compute_scene_region, neighbors), to_other))
        overlap = compute_scene_region(other) & shapely.union_all(regions)
        with open_raster(other.image_path) as raster:  # nodata pixels do not count as overlap
            valid_region = trace_valid_region(raster, overlap) & compute_scene_region(other)
        for index, transform in zip(indices, to_other, strict=True):
            yield index, transform_geometry(valid_region, ~transform)


def _subtract_regions(scene: Scene, overlaps: Sequence[shapely.Geometry | None]) -> Scene | None:
    if not overlaps:
        return scene
    if any(region is None for region in overlaps):
        return None
    scene_region, overlap = compute_scene_region(scene), shapely.union_all(overlaps)
    if (scene_region & overlap).area <= MIN_OVERLAP_FRACTION * min(scene_region.area, overlap.area):
        return scene
    region = scene_region - overlap.buffer(SPLIT_MARGIN, join_style="mitre")
    if region.buffer(-SPLIT_MARGIN).is_empty:
        return None
    scene = replace(scene, region=region)
    # Evaluation includes an object by its center, and training by its visible fraction.
    has_center_inside = shapely.intersects_xy(region, *scene.corners.mean(axis=1).T)
    is_visible = compute_in_region_mask(scene, read_image_size(scene.image_path))
    return scene.select_objects(has_center_inside | is_visible)
