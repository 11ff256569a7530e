"""Training sample indices: tiles, object-centered crops and mined hard negatives.

They store NumPy arrays rather than Python objects, so forked data loader workers share their memory.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from d2q.data.structures import Detections, Scene
from d2q.data.tiling.estimation import (
    MIN_CLASS_OBJECT_COUNT,
    OBJECT_TO_CROP_RATIO_RANGE,
    compute_object_extents,
)
from d2q.data.tiling.grid import Image, Tiling, assign_objects_to_tiles, compute_window_region_mask
from d2q.geometry.boxes import FloatArray, compute_axis_aligned_bounds, compute_axis_aligned_extents
from d2q.geometry.overlap import BoxIndex

CELL_TO_CROP_RATIO = 2 / 3  # objects in one grid cell of this size usually appear in the same crop
CLASS_BALANCE_EXPONENT = 0.8  # 1 would sample all classes equally often
MIN_HARD_NEGATIVE_SCORE = 0.12
MAX_HARD_NEGATIVE_IOF = 0.3  # a detection with more overlap is a localization error, not background
MAX_PROBABILITY_PER_HARD_NEGATIVE = 0.002  # prevents overfitting to a few hard negatives
MAX_HARD_NEGATIVES = 50_000


class CropTarget(NamedTuple):
    """The square that a training crop must contain, in scene pixels."""

    center: FloatArray  # [2]
    extent: float


class Tile(NamedTuple):
    scene: Scene
    scene_size: tuple[int, int]  # width, height
    window: tuple[int, int, int]  # x, y and side, in the scene's pixels
    size: int  # output size, in px
    crop_target: CropTarget | None = None
    pixels: Image | None = None  # for an in-memory scene

    @property
    def scale(self) -> float:
        """Tile pixels per scene pixel."""
        return self.size / self.window[2]


class TileIndex:
    """A sequence of the `Tile`s of all `scenes`, ordered by scene.

    `scene_sizes` `[S, 2]` holds widths and heights in px. `scene_scales` `[S]` multiplies `tiling.scales`.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        scene_sizes: NDArray[np.int64],
        tiling: Tiling,
        scene_scales: Sequence[float] = (),
    ) -> None:
        self.scenes, self.scene_sizes, self.tiling = scenes, scene_sizes, tiling
        for scene in scenes:  # build the lazy spatial indices before the loader forks its workers
            scene.find_intersecting_objects(np.zeros(2), np.zeros(2))
        self.scene_scales = np.array(scene_scales) if len(scene_scales) else np.ones(len(scenes))
        windows = []
        for scene, size, scale in zip(scenes, scene_sizes, self.scene_scales, strict=True):
            scene_windows = tiling.multiply_scales(scale).compute_windows(*size)
            windows.append(scene_windows[compute_window_region_mask(scene_windows, scene.region)])
        self.windows = np.concatenate(windows)
        self.start_indices = np.cumsum([0, *map(len, windows)])

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Tile:
        x, y, side = self.windows[index].tolist()
        scene_index = int(np.searchsorted(self.start_indices, index, side="right")) - 1
        width, height = self.scene_sizes[scene_index].tolist()
        return Tile(self.scenes[scene_index], (width, height), (x, y, side), self.tiling.size)

    @cached_property
    def object_assignments(self) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
        """The tile indices `[M]` and labels `[M]` of all assignments, and the unassigned object count."""
        tile_indices, labels, unassigned_count = [], [], 0
        for scene, size, scale, start in zip(
            self.scenes, self.scene_sizes, self.scene_scales, self.start_indices, strict=False
        ):
            assignment = assign_objects_to_tiles(scene, tuple(size), self.tiling.multiply_scales(scale))
            in_region = compute_window_region_mask(assignment.windows, scene.region)
            object_indices = list(itertools.compress(assignment.object_indices, in_region))
            object_counts = [len(indices) for indices in object_indices]
            tile_indices.append(start + np.repeat(np.arange(len(object_indices)), object_counts))
            labels.append(scene.labels[np.concatenate([scene.labels[:0], *object_indices])])
            unassigned_count += int(assignment.is_unassigned.sum())
        return np.concatenate(tile_indices), np.concatenate(labels), unassigned_count

    def count_objects(self) -> NDArray[np.int64]:
        return np.bincount(self.object_assignments[0], minlength=len(self))

    def compute_repeat_factors(self, rare_fraction: float, empty_fraction: float) -> FloatArray:
        """Return `[T]`: the expected number of times that an epoch samples each tile.

        A tile's factor is `max(1, sqrt(rare_fraction / f))`, where `f` is the fraction of non-empty tiles
        with its rarest class (Gupta et al., LVIS). Empty tiles are at most `empty_fraction` of an epoch.
        """
        tile_indices, labels, _ = self.object_assignments
        occupied = self.count_objects() > 0
        tiles_with_class = np.bincount(np.unique(labels * len(self) + tile_indices) // len(self))
        repeat_factors = np.ones(len(self))
        class_factors = np.sqrt(rare_fraction * occupied.sum() / tiles_with_class[labels])
        np.maximum.at(repeat_factors, tile_indices, class_factors)
        if occupied.any() and not occupied.all() and empty_fraction < 1:
            max_empty_count = repeat_factors[occupied].sum() * empty_fraction / (1 - empty_fraction)
            repeat_factors[~occupied] = min(1, max_empty_count / (~occupied).sum())
        return repeat_factors


class CropIndex:
    """A sequence of `size` px crops: one per object, then one at a random position in each of `tiles`.

    Aerial scenes are mostly background, so object-centered crops converge faster than whole tiles.
    """

    def __init__(self, tiles: TileIndex, size: int) -> None:
        self.tiles, self.size, scenes = tiles, size, tiles.scenes
        self.scales = sorted(tiles.tiling.scales, reverse=True)
        self.scene_indices = np.repeat(np.arange(len(scenes)), [len(scene.labels) for scene in scenes])
        self.centers = np.concatenate([scene.corners.mean(axis=1) for scene in scenes])
        self.labels = np.concatenate([scene.labels for scene in scenes])
        self.extents = compute_object_extents(scenes)

    def __len__(self) -> int:
        return len(self.labels) + len(self.tiles)

    def __getitem__(self, index: int) -> Tile:
        """Uses NumPy's global RNG, as the augmentations do."""
        if index >= len(self.labels):
            tile = self.tiles[index - len(self.labels)]
            (x, y, side), scene, scene_size = tile.window, tile.scene, tile.scene_size
            scale, content_size = tile.scale, np.minimum(side, np.subtract(scene_size, (x, y)))
            target = CropTarget((x, y) + np.random.rand(2) * content_size, 0.0)
        else:
            scene_index = int(self.scene_indices[index])
            target = CropTarget(self.centers[index], self.extents[index])
            scene = self.tiles.scenes[scene_index]
            scene_size = tuple(self.tiles.scene_sizes[scene_index].tolist())
            scene_scale = self.tiles.scene_scales[scene_index]
            scale = scene_scale * self._sample_scale(scene_scale * target.extent)
        return build_centered_crop(target, scene, scene_size, scale, self.size)

    def _sample_scale(self, extent: float) -> float:
        """Sample a scale within an octave below the finest one at which an object of `extent` px fits."""
        max_extent = self.size * np.random.uniform(*OBJECT_TO_CROP_RATIO_RANGE)
        finest_scale = next((scale for scale in self.scales if extent * scale <= max_extent), self.scales[-1])
        candidates = [scale for scale in self.scales if finest_scale / 2 < scale <= finest_scale]
        return candidates[np.random.randint(len(candidates))]

    def compute_repeat_factors(self, rare_fraction: float, empty_fraction: float) -> FloatArray:
        """Return `[len(self)]`: the expected number of times that an epoch samples each crop.

        An epoch has as many pixels as the non-empty tiles, and `empty_fraction` of its crops are random. An
        object's density weight is multiplied by `max(1, (rare_fraction / f) ** e * c ** (e - 0.5))`. Here `f`
        is its class's fraction of the total weight, and `e` is `CLASS_BALANCE_EXPONENT`. `c` is the class's
        weight, capped at `MIN_CLASS_OBJECT_COUNT` and relative to the largest; it limits overfitting.
        """
        scales = self.scales[0] * self.tiles.scene_scales[self.scene_indices, None]
        weights = compute_density_weights(self.centers * scales, self.size, self.scene_indices, self.labels)
        class_counts = np.bincount(self.labels, weights)[self.labels]
        rarity = rare_fraction * weights.sum() / class_counts
        capped_counts = class_counts.clip(max=MIN_CLASS_OBJECT_COUNT)
        class_count_factor = (capped_counts / capped_counts.max()) ** (CLASS_BALANCE_EXPONENT - 0.5)
        weights *= (rarity**CLASS_BALANCE_EXPONENT * class_count_factor).clip(min=1)
        background_weights = np.full(len(self.tiles), empty_fraction / len(self.tiles))
        occupied_count = max(1, np.count_nonzero(self.tiles.count_objects()))
        probabilities = np.concatenate([weights * (1 - empty_fraction) / weights.sum(), background_weights])
        return probabilities * occupied_count * (self.tiles.tiling.size / self.size) ** 2


def build_centered_crop(
    target: CropTarget, scene: Scene, scene_size: tuple[int, int], scale: float, size: int
) -> Tile:
    side = max(1, round(size / scale))
    x, y = np.round(target.center - side / 2).astype(int).tolist()
    return Tile(scene, scene_size, (x, y, side), size, target)


def compute_density_weights(
    centers: FloatArray, crop_size: int, *group_keys: NDArray[np.int64]
) -> FloatArray:
    """Return `[N]`: `1 / sqrt(n)`, for the `n` objects with the same grid cell and `group_keys` `[N]`.

    `centers` `[N, 2]` and `crop_size` are in crop pixels.
    """
    rows = np.column_stack([*group_keys, (centers / (CELL_TO_CROP_RATIO * crop_size)).astype(np.int64)])
    rows = rows - rows.min(axis=0)
    keys = np.ravel_multi_index(tuple(rows.T), rows.max(axis=0) + 1)
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return 1 / np.sqrt(sizes[groups], dtype=np.float64)


class HardNegativeSampler:
    """Samples `size` px crops around mined false positives, with at most `sampling_probability`.

    Object-centered and random crops rarely contain the background that causes false positives.
    """

    def __init__(self, tiles: TileIndex, size: int, sampling_probability: float) -> None:
        self.tiles, self.size, self.sampling_probability = tiles, size, sampling_probability
        self.set_hard_negatives(np.zeros((0, 5)))

    def set_hard_negatives(self, table: FloatArray) -> None:
        """`table` `[N, 5]` has rows of (tile index, x, y, extent, weight), with lengths in scene pixels."""
        self.table, self.cumulative_weights = table, np.cumsum(table[:, 4]) / table[:, 4].sum()

    def find_hard_negatives(self, detections: Detections, tile_index: int) -> FloatArray:
        """Return table rows `[N, 5]` for the false positives in a tile's `detections`, in scene pixels."""
        tile = self.tiles[tile_index]
        detections = detections[detections.scores >= MIN_HARD_NEGATIVE_SCORE]
        centers = detections.corners.mean(axis=1)
        detections = detections[((centers > 0) & (centers < tile.scene_size)).all(axis=1)]
        if len(detections):
            detections = detections[_compute_ground_truth_iof(detections, tile.scene) < MAX_HARD_NEGATIVE_IOF]
        if not len(detections):
            return self.table[:0]
        centers, extents = detections.corners.mean(axis=1), compute_axis_aligned_extents(detections.corners)
        weights = detections.scores**2 * compute_density_weights(centers * tile.scale, self.size)
        return np.column_stack([np.full(len(detections), tile_index), centers, extents, weights])

    def update_hard_negatives(self, rows_by_tile: Mapping[int, FloatArray]) -> None:
        """Replace the rows of the tiles in `rows_by_tile`, keeping the highest-weighted rows overall."""
        retained_rows = self.table[~np.isin(self.table[:, 0], list(rows_by_tile))]
        table = np.concatenate([retained_rows, *(rows_by_tile[index] for index in sorted(rows_by_tile))])
        self.set_hard_negatives(table[np.argsort(-table[:, 4], kind="stable")[:MAX_HARD_NEGATIVES]])

    def sample_crop(self, crop: Tile) -> Tile:
        """Randomly replace `crop` with a hard negative crop. Uses NumPy's global RNG."""
        probability = min(self.sampling_probability, MAX_PROBABILITY_PER_HARD_NEGATIVE * len(self.table))
        if not len(self.table) or np.random.rand() >= probability:
            return crop
        row_index = np.searchsorted(self.cumulative_weights[:-1], np.random.rand())
        tile_index, x, y, extent, _ = self.table[row_index]
        tile, target = self.tiles[int(tile_index)], CropTarget(np.array([x, y]), extent)
        return build_centered_crop(target, tile.scene, tile.scene_size, tile.scale, self.size)


def _compute_ground_truth_iof(detections: Detections, scene: Scene) -> FloatArray:
    """Return `[N]`: each detection's intersection with same-class ground truth, divided by its area."""
    bounds = compute_axis_aligned_bounds(detections.corners)
    indices = scene.find_intersecting_objects(bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0))
    boxes = BoxIndex(detections.corners, detections.labels)
    objects = BoxIndex(scene.corners[indices], scene.labels[indices])
    intersection_areas = np.zeros(len(detections))
    for box_indices, object_indices in boxes.query_candidate_pairs(objects, np.arange(len(detections))):
        areas = boxes.compute_intersection_areas(
            objects, box_indices, object_indices, np.zeros(len(box_indices))
        )
        np.add.at(intersection_areas, box_indices, areas)
    return intersection_areas / boxes.areas
