"""Dataset builders for the detection configs: training tiles and evaluation scenes."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d2q.data.splits import require_images
from d2q.data.structures import Scene
from d2q.data.tiling.crop_schedule import CONSTANT_CROP_SCHEDULE, CropSchedule
from d2q.data.tiling.estimation import estimate_crop_size
from d2q.data.tiling.sampling import CropIndex, HardNegativeSampler, Tile, TileIndex
from d2q.engine.sources import DataSource
from d2q.errors import UserError


class TrainingTileDataset:
    """Tiles with their `repeat_factors` `[N]`. An item is a list: four tiles for a mosaic, or else one."""

    def __init__(
        self,
        tiles: TileIndex | CropIndex,
        repeat_factors: NDArray[np.float64],
        mosaic_probability: float,
        hard_negatives: HardNegativeSampler | None = None,
        crop_schedule: CropSchedule = CONSTANT_CROP_SCHEDULE,
    ) -> None:
        self.tiles = tiles
        self.repeat_factors = repeat_factors
        self.mosaic_probability = mosaic_probability
        self.hard_negatives = hard_negatives
        self.cumulative_probabilities = np.cumsum(repeat_factors) / repeat_factors.sum()
        self.crop_schedule = crop_schedule

    def set_crop_size(self, size: int) -> None:
        for crop_source in (self.tiles, self.hard_negatives):
            if isinstance(crop_source, CropIndex | HardNegativeSampler):
                crop_source.size = size

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> list[Tile]:
        extra_count = 3 * (np.random.rand() < self.mosaic_probability)
        extra_indices = np.searchsorted(self.cumulative_probabilities[:-1], np.random.rand(extra_count))
        tiles = [self.tiles[tile_index] for tile_index in (index, *extra_indices)]
        return list(map(self.hard_negatives.sample_crop, tiles)) if self.hard_negatives else tiles


def training_tiles(
    data: DataSource,
    names: Any = None,
    rare_share: float = 0.0,
    empty_share: float = 1.0,
    mosaic: float = 0.0,
    alarm_share: float = 0.0,
    max_crop_size: int | None = None,
    crop_growth_period: int = 2000,
) -> TrainingTileDataset:
    """Build the training dataset: whole tiles, or object-centered crops if `data.crop_size` is set.

    Args:
        names: `DatasetCatalog` names that replace `data`'s training splits.
        rare_share, empty_share: `rare_fraction` and `empty_fraction` of `compute_repeat_factors`.
        mosaic: probability of a four-tile mosaic.
        alarm_share: maximum probability of replacing a crop with a mined hard negative.
        max_crop_size: px. Crops grow up to this size, as far as the object sizes require.
        crop_growth_period: iterations between increases of the crop size.
    """
    data = replace(data, train_names=names) if names else data
    tiles = data.training_tiles
    data.cache.populate(scene.image_path for scene in tiles.scenes)
    if not data.crop_size:
        return TrainingTileDataset(tiles, tiles.compute_repeat_factors(rare_share, empty_share), mosaic)
    crops = CropIndex(tiles, data.compute_crop_size(tiles.tiling.size))
    hard_negatives = HardNegativeSampler(tiles, crops.size, alarm_share) if alarm_share else None
    if (max_crop_size or 0) % 32 or crop_growth_period < 1:
        raise UserError(
            f"max_crop_size must be a multiple of 32 and crop_growth_period at least 1, "
            f"not {max_crop_size} and {crop_growth_period}"
        )
    required_size = estimate_crop_size(tiles.scenes, tiles.scene_scales * max(tiles.tiling.scales))
    max_size = min(max_crop_size or crops.size, tiles.tiling.size)
    schedule = CropSchedule.from_range(crops.size, required_size, max_size, crop_growth_period)
    return TrainingTileDataset(
        crops, crops.compute_repeat_factors(rare_share, empty_share), mosaic, hard_negatives, schedule
    )


def evaluation_scenes(data: DataSource, names: Any = None) -> list[Scene]:
    """Build the evaluation dataset. `names` are `DatasetCatalog` names that replace `data`'s test split."""
    data = replace(data, test_names=names) if names else data
    require_images(data.evaluation_scenes)
    data.split_selection.check_classes(data.evaluation_scenes)
    return data.evaluation_scenes
