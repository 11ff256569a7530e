"""A validation split for datasets that have none, with no spatial overlap with the training split."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely
from affine import Affine

from d2q.data.footprints import (
    compute_common_frame_transforms,
    compute_scene_region,
    find_overlapping_scenes,
    transform_geometry,
)
from d2q.data.raster.files import find_duplicate_files
from d2q.data.raster.georeference import transform_points
from d2q.data.raster.reader import read_image_size
from d2q.data.spatial_overlap import SPLIT_MARGIN
from d2q.data.structures import Scene
from d2q.data.tiling.grid import compute_in_region_mask
from d2q.data.tiling.provenance import TileProvenance, infer_tile_provenance
from d2q.errors import UserError
from d2q.geometry.boxes import convert_corners_to_polygons
from d2q.geometry.components import find_components

logger = logging.getLogger(__name__)

BLOCK_SPLIT_MIN_SIZE = 1024  # px; with few scenes, larger ones are split into spatial blocks
_TARGET_BLOCK_COUNT = 20  # per scene group
HOLD_OUT_FRACTION = 0.15
HOLD_OUT_HINT = "to hold some out. Label more scenes, or add data.test_split=train to train and score on all."


class HoldOutError(UserError):
    """No validation objects can be separated from the training objects."""


def create_holdout_split(
    scenes: Sequence[Scene],
    fraction: float = HOLD_OUT_FRACTION,
    seed: int = 0,
    infer_tiles: bool = True,
    is_quiet: bool = False,
) -> tuple[list[Scene], list[Scene]]:
    """Split `scenes` into training and validation scenes.

    Scenes are held out together with their tiles, copies and overlapping rasters. If there are too few such
    groups and they are large, spatial blocks are held out instead: a scene may then be in both splits, with
    disjoint `region`s and objects.

    Args:
        fraction: The approximate fraction to hold out, between 0 and 1.
        infer_tiles: Passed to `infer_tile_provenance`.
    """
    if not 0 < fraction < 1:
        raise UserError(f"the holdout `fraction` must be between 0 and 1, not {fraction}")
    scenes = list(map(drop_objects_outside_region, scenes))
    groups = _group_related_scenes(scenes, infer_tile_provenance(scenes, infer_tiles))
    rng = np.random.default_rng(seed)
    nonempty_groups = [group for group in groups if len(group.labels)]
    if not nonempty_groups:
        raise UserError("the dataset has no objects to train on")
    validation: list[Scene] = []
    if len(nonempty_groups) == 1 or (
        len(nonempty_groups) * fraction < 1
        and any(group.longest_side > BLOCK_SPLIT_MIN_SIZE for group in nonempty_groups)
    ):
        pairs = [_split_by_block(group, fraction, rng) for group in groups]
        train, validation = ([scene for pair in pairs for scene in pair[index]] for index in (0, 1))
        description = f"blocks of {len(validation)} scene(s)"
    if not any(len(scene.labels) for scene in validation):  # also where each scene's objects are in one block
        train, validation = _split_by_scene(groups, fraction, np.random.default_rng(seed))
        description = f"{len(validation)} of {len(scenes)} scenes"
    counts = [sum(len(scene.labels) for scene in split) for split in (validation, scenes)]
    if not counts[0]:
        raise HoldOutError(f"there are too few objects, or they lie too close together, {HOLD_OUT_HINT}")
    if not is_quiet:
        message = "No validation split: holding out %s, with %d of %d objects (seed %d)"
        logger.info(message, description, *counts, seed)
    return train, validation


def drop_objects_outside_region(scene: Scene) -> Scene:
    if scene.region is None:
        return scene
    return scene.select_objects(compute_in_region_mask(scene, read_image_size(scene.image_path)))


@dataclass(frozen=True)
class _SceneGroup:
    """Overlapping scenes, which must be assigned to one split or be split spatially."""

    scenes: list[Scene]
    provenances: list[TileProvenance]
    source_count: int  # the number of distinct source images

    @cached_property
    def transforms(self) -> list[Affine]:
        """The transforms from each scene's pixels to a common frame."""
        map_transforms = compute_common_frame_transforms(self.scenes) if self.source_count > 1 else None
        return map_transforms or [provenance.transform for provenance in self.provenances]

    @cached_property
    def extent(self) -> shapely.Geometry:
        regions = map(compute_scene_region, self.scenes)
        return shapely.union_all(list(map(transform_geometry, regions, self.transforms)))

    @property
    def longest_side(self) -> float:
        return float(np.ptp(np.reshape(self.extent.bounds, (2, 2)), axis=0).max())

    @property
    def labels(self) -> np.ndarray:
        return np.concatenate([scene.labels for scene in self.scenes])


def _group_related_scenes(
    scenes: Sequence[Scene], provenances: Sequence[TileProvenance]
) -> list[_SceneGroup]:
    """Group the tiles of one image, copies of one file, and rasters whose footprints overlap."""
    source_names = {
        scene.image: scene.name
        for scene, provenance in zip(scenes, provenances, strict=True)
        if scene.image and not provenance.is_derived
    }
    canonical_paths = find_duplicate_files(source_names)
    sources = [
        source_names[canonical_paths[scene.image]] if scene.image in canonical_paths else provenance.source
        for scene, provenance in zip(scenes, provenances, strict=True)
    ]
    first_indices = {source: index for index, source in reversed(list(enumerate(sources)))}
    pairs = [*enumerate(first_indices[source] for source in sources), *find_overlapping_scenes(scenes)]
    groups = []
    for indices in sorted(
        find_components(len(scenes), pairs), key=lambda group: min(sources[i] for i in group)
    ):
        group_scenes, source_count = [scenes[i] for i in indices], len({sources[i] for i in indices})
        groups.append(_SceneGroup(group_scenes, [provenances[i] for i in indices], source_count))
    return groups


def _sample_holdout_indices(
    counts: np.ndarray, weights: np.ndarray, target: float, rng: np.random.Generator
) -> list[int]:
    """Sample rows of `counts` `[N, classes]` with total weight near `target`; no class is exhausted."""
    remaining_counts, selected, weight = counts.sum(axis=0), [], 0.0
    order = [index for index in rng.permutation(len(counts)).tolist() if counts[index].any()]
    for index in order:
        keeps_all_classes = (remaining_counts > counts[index])[counts[index] > 0].all()
        if weight + weights[index] / 2 <= target and keeps_all_classes:
            selected.append(index)
            remaining_counts, weight = remaining_counts - counts[index], weight + weights[index]
    return selected or ([min(order, key=lambda index: counts[index].sum())] if len(order) > 1 else [])


def _split_by_scene(
    groups: list[_SceneGroup], fraction: float, rng: np.random.Generator
) -> tuple[list[Scene], list[Scene]]:
    labels = [group.labels for group in groups]
    class_count = int(np.concatenate(labels).max()) + 1
    counts = np.array([np.bincount(group_labels, minlength=class_count) for group_labels in labels])
    empty_indices = np.flatnonzero(~counts.any(axis=1))
    weights = np.array([group.source_count for group in groups])
    target = fraction * (weights.sum() - weights[empty_indices].sum())
    selected = set(_sample_holdout_indices(counts, weights, target, rng))
    selected |= set(rng.permutation(empty_indices)[: round(fraction * len(empty_indices))].tolist())
    train: list[Scene] = []
    validation: list[Scene] = []
    for index, group in enumerate(groups):
        (validation if index in selected else train).extend(group.scenes)
    return train, validation


def _split_by_block(
    group: _SceneGroup, fraction: float, rng: np.random.Generator
) -> tuple[list[Scene], list[Scene]]:
    """Assign each object to the block of its center, and adjust the boundary so that it crosses no object."""
    labels, extent = group.labels, group.extent
    if not len(labels):
        return group.scenes, []
    scene_corners = (scene.corners for scene in group.scenes)
    corners = np.concatenate(list(map(transform_points, scene_corners, group.transforms)))
    low, high = np.reshape(extent.bounds, (2, 2))
    target_size = math.sqrt(np.prod(high - low) / _TARGET_BLOCK_COUNT)
    shape = np.clip(np.round((high - low) / target_size), 1, _TARGET_BLOCK_COUNT).astype(int)
    block_size = (high - low) / shape
    cells = np.clip((corners.mean(axis=1) - low) // block_size, 0, shape - 1).astype(int)
    block_indices = np.ravel_multi_index(tuple(cells.T), tuple(shape))
    counts = np.zeros((shape.prod(), labels.max() + 1), int)
    np.add.at(counts, (block_indices, labels), 1)
    selected = _sample_holdout_indices(counts, counts.sum(axis=1), fraction * len(labels), rng)
    if not selected:
        return group.scenes, []
    origins = low + block_size * np.transpose(np.unravel_index(selected, tuple(shape)))
    blocks = shapely.box(*origins.T, *(origins + block_size).T)
    block_region = shapely.union_all(shapely.buffer(blocks, 1e-6, join_style="mitre"))
    is_validation = np.isin(block_indices, selected)
    polygons = convert_corners_to_polygons(corners)
    on_border = np.zeros(len(labels), bool)
    on_border[shapely.STRtree(polygons).query(block_region.boundary, "dwithin", 2 * SPLIT_MARGIN)] = True
    validation_objects = shapely.union_all(polygons[on_border & is_validation])
    training_objects = shapely.union_all(polygons[on_border & ~is_validation])
    excluded = training_objects.buffer(SPLIT_MARGIN, join_style="mitre")
    validation_region = block_region.union(validation_objects).difference(excluded)
    training_region = extent.envelope.difference(validation_region.buffer(SPLIT_MARGIN, join_style="mitre"))
    masks = np.split(is_validation, np.cumsum([len(scene.labels) for scene in group.scenes])[:-1])
    train = _restrict_scenes_to_region(group, training_region, [~mask for mask in masks])
    return train, _restrict_scenes_to_region(group, validation_region, masks)


def _restrict_scenes_to_region(
    group: _SceneGroup, region: shapely.Geometry, masks: list[np.ndarray]
) -> list[Scene]:
    scenes = []
    for scene, transform, mask in zip(group.scenes, group.transforms, masks, strict=True):
        scene_region = transform_geometry(region, ~transform).intersection(compute_scene_region(scene))
        if scene_region.area:
            restricted = replace(scene.select_objects(mask), region=scene_region)
            # An object that two tiles truncate differently may have been assigned to both splits.
            scenes.append(drop_objects_outside_region(restricted) if len(masks) > 1 else restricted)
    return scenes
