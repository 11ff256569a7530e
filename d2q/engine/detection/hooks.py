"""Hooks that change the detector's training data: hard negative mining, crop growth and augmentation."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

from d2q.data.cache import SceneCache
from d2q.data.structures import Detections
from d2q.data.tiling.crop_schedule import CONSTANT_CROP_SCHEDULE, CropSchedule
from d2q.data.tiling.grid import pad_image
from d2q.data.tiling.sampling import HardNegativeSampler, Tile
from d2q.engine.augmentations import AffineCrop, RandomPlacement, build_identity_crop
from d2q.engine.detection.datasets import TrainingTileDataset
from d2q.engine.detection.mappers import TrainingMapper, read_crop
from d2q.engine.training.data_loader import build_test_loader
from d2q.engine.training.evaluation import broadcast_buffers
from d2q.geometry.boxes import FloatArray
from d2q.inference.backends.interface import TileNetwork
from d2q.modeling import OrientedDETR
from d2q.progress import track_progress
from d2q.runtime.devices import autocast

logger = logging.getLogger(__name__)

MINING_RUN_FRACTIONS = (0.2, 0.4, 0.6)  # of `max_iter`
MINING_PIXEL_FRACTION = 0.12  # of the run's training pixels, per round; about 3% of the run time
MIN_MINING_ITERATION = 50  # earlier false positives are noise
# The query count is proportional to crop_size ** exponent. Below 2, since density falls off from the center.
QUERY_GROWTH_EXPONENT = 4 / 3
SCALE_JITTER_START_EPOCH = 3  # earlier, large-scale jitter only slows convergence
SCALE_JITTER_COOLDOWN_FRACTION = 0.25  # of `max_iter`


class AlarmSearch(HookBase):
    """Hard negative mining hook: finds false positives in training tiles, at `MINING_RUN_FRACTIONS`.

    Each round takes the next tiles of a seeded permutation, shards them across ranks and all-gathers the
    results. Checkpoints key the hook's state by this class's name.
    """

    def __init__(
        self,
        hard_negatives: HardNegativeSampler,
        cache: SceneCache,
        total_batch_size: int,
        seed: int,
        crop_schedule: CropSchedule = CONSTANT_CROP_SCHEDULE,
    ) -> None:
        self.hard_negatives, self.cache, self.crop_schedule = hard_negatives, cache, crop_schedule
        self.first_step_pixel_count = total_batch_size * hard_negatives.size**2
        self.tile_order = np.random.default_rng(seed).permutation(len(hard_negatives.tiles))
        self.mining_round_count = self.mined_tile_count = 0

    def after_step(self) -> None:
        trainer, completed_steps = self.trainer, self.trainer.iter + 1
        due_count = sum(completed_steps >= fraction * trainer.max_iter for fraction in MINING_RUN_FRACTIONS)
        can_mine = MIN_MINING_ITERATION <= completed_steps < trainer.max_iter
        if due_count <= self.mining_round_count or not can_mine:
            return
        total_cost = self.crop_schedule.compute_total_cost(trainer.max_iter)
        run_pixel_count = total_cost * self.first_step_pixel_count
        tile_indices = self._select_next_tiles(MINING_PIXEL_FRACTION * run_pixel_count)
        with trainer.ema.apply_ema_weights(), autocast(trainer.model.device, trainer.step.dtype):
            broadcast_buffers(trainer.model)
            network = trainer.model.build_tile_network()
        local_rows = self.mine_tiles(network, tile_indices, trainer.loader.num_workers)
        self.hard_negatives.update_hard_negatives(
            {index: rows for shard in comm.all_gather(local_rows) for index, rows in shard.items()}
        )
        self.mining_round_count, self.mined_tile_count = due_count, self.mined_tile_count + len(tile_indices)
        trainer.restart_data_loader(completed_steps)
        logger.info(
            "Mined %d tiles; training on %d hard negatives", len(tile_indices), len(self.hard_negatives.table)
        )

    def _select_next_tiles(self, pixel_budget: float) -> list[int]:
        tile_indices = []
        for index in np.roll(self.tile_order, -self.mined_tile_count).tolist():
            tile_indices.append(index)
            crop = _build_unpadded_crop(self.hard_negatives.tiles[index])
            pixel_budget -= max(crop.width * crop.height, self.hard_negatives.size**2)
            if pixel_budget <= 0:
                break
        return tile_indices

    def mine_tiles(
        self, network: TileNetwork, tile_indices: list[int], num_workers: int
    ) -> dict[int, FloatArray]:
        """Run `network` on this rank's shard. Returns `HardNegativeSampler` rows `[N, 5]` by tile index."""
        loader = build_test_loader(tile_indices, self._read_tile, network.batch_size, num_workers)
        rows_by_tile = {}
        for samples in track_progress(loader, "Mining hard negatives", len(loader)):
            height, width, _ = np.max([sample["pixels"].shape for sample in samples], axis=0).tolist()
            outputs = network(np.stack([pad_image(sample["pixels"], height, width) for sample in samples]))
            for sample, corners, scores, labels, _ in zip(samples, *outputs, strict=True):
                index, tile = sample["index"], self.hard_negatives.tiles[sample["index"]]
                corners = corners.astype(np.float64) / tile.scale + tile.window[:2]
                rows_by_tile[index] = self.hard_negatives.find_hard_negatives(
                    Detections(corners, scores, labels, network.card.class_names), index
                )
        return rows_by_tile

    def _read_tile(self, index: int) -> dict[str, Any]:
        tile = self.hard_negatives.tiles[index]
        pixels = read_crop(tile, _build_unpadded_crop(tile), self.cache, allow_downsampling=True)
        return {"index": index, "pixels": pixels}

    def state_dict(self) -> dict[str, Any]:
        table = torch.from_numpy(self.hard_negatives.table)
        return {"searches": self.mining_round_count, "tiles_searched": self.mined_tile_count, "table": table}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mining_round_count, self.mined_tile_count = state["searches"], state["tiles_searched"]
        self.hard_negatives.set_hard_negatives(state["table"].numpy())


def _build_unpadded_crop(tile: Tile) -> AffineCrop:
    """The identity crop, padded only to a multiple of 32 px. Coarse tiles can be mostly padding."""
    content_size = np.subtract(tile.scene_size, tile.window[:2]) * tile.scale
    width, height = (min(tile.size, 32 * math.ceil(side / 32)) for side in content_size)
    return AffineCrop(build_identity_crop(tile).matrix, width, height)


class CropGrowthHook(HookBase):
    """Sets the crop size before each step, and scales the network's training query count with it."""

    def __init__(self, dataset: TrainingTileDataset, network: OrientedDETR) -> None:
        self.dataset, self.network, self.initial_query_count = dataset, network, network.training_queries
        self.initial_crop_size = self.crop_size = dataset.crop_schedule.get_size(0)

    def before_step(self) -> None:
        size = self.dataset.crop_schedule.get_size(self.trainer.iter)
        if size == self.crop_size:
            return
        self.crop_size = size
        self.dataset.set_crop_size(size)
        growth = (size / self.initial_crop_size) ** QUERY_GROWTH_EXPONENT
        query_count = round(self.initial_query_count * growth)
        self.network.training_queries = min(query_count, self.network.decoder.query_counts[0])
        self.trainer.restart_data_loader(self.trainer.iter)
        logger.info("Training on crops of %d px from iteration %d", size, self.trainer.iter)


class AugmentationScheduler(HookBase):
    """Switches the geometric augmentation, `mapper.placement`, during training.

    From `SCALE_JITTER_START_EPOCH`, scale jitter (if enabled) widens to `max_scale_jitter`, against
    overfitting on small datasets. It narrows again for the last `SCALE_JITTER_COOLDOWN_FRACTION` of the run,
    or classes that differ mainly in size would be confused.

    The last `min(no_augmentation_fraction * max_iter, steps_per_epoch)` steps have no rotation, flip or
    scaling, so that the model learns the data's viewing angles, shadow directions and sharpness.
    """

    def __init__(
        self,
        mapper: TrainingMapper,
        steps_per_epoch: float,
        max_scale_jitter: float,
        no_augmentation_fraction: float,
    ) -> None:
        self.mapper = mapper
        self.steps_per_epoch = steps_per_epoch
        self.no_augmentation_fraction = no_augmentation_fraction
        self.default_augmentation = self.scale_jitter_augmentation = default = mapper.placement
        if type(default) is RandomPlacement and 1 < default.zoom < max_scale_jitter:
            self.scale_jitter_augmentation = RandomPlacement(
                default.rotation, max_scale_jitter, default.shift
            )

    def before_step(self) -> None:
        augmentation = self._select_augmentation(self.trainer.iter, self.trainer.max_iter)
        if augmentation is not self.mapper.placement:
            self.mapper.placement = augmentation
            self.trainer.restart_data_loader(self.trainer.iter)

    def _select_augmentation(self, iteration: int, max_iter: int) -> Callable[[Tile], AffineCrop]:
        if max_iter - iteration <= min(self.no_augmentation_fraction * max_iter, self.steps_per_epoch):
            return build_identity_crop
        jitter_start = SCALE_JITTER_START_EPOCH * self.steps_per_epoch
        jitter_end = (1 - SCALE_JITTER_COOLDOWN_FRACTION) * max_iter
        uses_jitter = jitter_start <= iteration < jitter_end
        return self.scale_jitter_augmentation if uses_jitter else self.default_augmentation
