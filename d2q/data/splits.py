"""Selection of a dataset's training and evaluation scenes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from d2q.data.holdout import drop_objects_outside_region
from d2q.data.raster.reader import read_raster_info
from d2q.data.raster.resampling import compute_square_grid
from d2q.data.spatial_overlap import subtract_spatial_overlap
from d2q.data.structures import Dataset, Scene
from d2q.data.tiling.grid import Tiling
from d2q.data.tiling.resolution import compute_gsd_scale, resample_scene
from d2q.data.tiling.sampling import TileIndex
from d2q.data.training_record import TrainingRecord, count_objects, hold_out_unseen, select_unseen_scenes
from d2q.errors import UserError, prefix_errors

logger = logging.getLogger(__name__)


class SceneCollection:
    """Scenes whose labels index `class_names`, with each image's size, GSD and bit depth.

    `scenes` and `sizes` are on each image's `SquareGrid`, which is what the network is trained on.
    """

    def __init__(self, scenes: Sequence[Scene], class_names: tuple[str, ...]) -> None:
        require_images(scenes)
        self.class_names = class_names
        self.scenes: list[Scene] = []
        self.gsds: list[float | None] = []
        self.high_bit_depth_paths: list[Path] = []
        sizes = []
        for scene in scenes:
            info = read_raster_info(scene.image_path)
            with prefix_errors(scene.image_path):
                grid = compute_square_grid(info.georeference, info.size)
            self.scenes.append(resample_scene(scene, grid))
            self.gsds.append(info.gsd)
            sizes.append(grid.size)
            if not info.is_8_bit:
                self.high_bit_depth_paths.append(scene.image_path)
        self.sizes = np.array(sizes)  # [S, 2]: width, height
        self._tile_index_cache: dict[tuple[Tiling, float | None], TileIndex] = {}

    def compute_scale_factors(self, gsd: float | None) -> list[float]:
        """Return the factor that resamples each scene to `gsd` m/px."""
        pairs = zip(self.scenes, self.gsds, strict=True)
        return [compute_gsd_scale(gsd, scene_gsd, scene.image) for scene, scene_gsd in pairs]

    def get_tile_index(self, tiling: Tiling, gsd: float | None) -> TileIndex:
        """Return the tile index, which is cached because counting objects per tile takes seconds."""
        if (tiling, gsd) not in self._tile_index_cache:
            scales = self.compute_scale_factors(gsd)
            self._tile_index_cache[tiling, gsd] = TileIndex(self.scenes, self.sizes, tiling, scales)
        return self._tile_index_cache[tiling, gsd]


@dataclass(frozen=True)
class SplitSelection:
    """The scenes of `dataset` that a run trains on and evaluates on.

    Training uses `train_splits`, minus a holdout if `needs_validation` is set and there is no val split. With
    `excludes_spatial_overlap`, areas that overlap the validation or evaluation splits are excluded from
    training. Images in `record`, which the initial model was trained on, are neither held out nor evaluated.
    """

    dataset: Dataset
    train_splits: tuple[str, ...]
    evaluation_splits: tuple[str, ...]
    needs_validation: bool
    class_names: tuple[str, ...]
    record: TrainingRecord
    excludes_spatial_overlap: bool

    @property
    def uses_holdout(self) -> bool:
        return self.needs_validation and "val" not in self.dataset.splits

    @cached_property
    def training_collection(self) -> SceneCollection:
        """The training scenes, with labels that index `class_names`."""
        scenes, dataset_classes = self._training_scenes, self.dataset.class_names
        scenes = list(map(drop_objects_outside_region, scenes))
        if not any(len(scene.labels) for scene in scenes):
            raise UserError("the training scenes have no objects; `d2q check` shows what was read")
        if self.class_names != dataset_classes:
            self.check_classes(scenes)
            label_map = np.array(
                [self.class_names.index(name) if name in self.class_names else -1 for name in dataset_classes]
            )
            scenes = [replace(scene, labels=label_map[scene.labels]) for scene in scenes]
        return SceneCollection(scenes, self.class_names)

    @cached_property
    def evaluation_scenes_and_note(self) -> tuple[list[Scene], str]:
        """The evaluation scenes, and a note for the report if the model was trained on any of them."""
        scenes = self.get_scenes(self.evaluation_splits)
        if any(map(self._is_trained_on, self.evaluation_splits)):
            return scenes, "the model was trained on this split, so these metrics overstate its accuracy"
        if self.uses_holdout and self.evaluation_splits == ("val",):
            return scenes, ""
        require_images(scenes)
        return select_unseen_scenes(self.dataset, self.evaluation_splits, self.record)

    @property
    def updated_record(self) -> TrainingRecord:
        """The model's training record after training on this selection."""
        return self.record.add_run(self._training_scenes, self._train_and_holdout_scenes[1])

    def get_scenes(self, splits: Sequence[str]) -> list[Scene]:
        """Return the scenes of `splits`, with the dataset's class indices. "val" may be the holdout."""
        if self.uses_holdout and list(splits) == ["val"]:
            return self._train_and_holdout_scenes[1]
        if not (scenes := [scene for split in splits for scene in self.dataset.get_split(split)]):
            raise UserError(f"there are no scenes in {', '.join(splits)}")
        return scenes

    def check_classes(self, scenes: Sequence[Scene]) -> None:
        labels = {label for scene in scenes for label in np.unique(scene.labels)}
        present_classes = {self.dataset.class_names[label] for label in labels}
        if unknown := sorted(present_classes - set(self.class_names)):
            raise UserError(
                f"the data has objects of {', '.join(unknown)}, "
                f"and the model's classes are {', '.join(self.class_names)}"
            )

    @cached_property
    def _train_and_holdout_scenes(self) -> tuple[list[Scene], list[Scene]]:
        if not any(scene.is_labeled for scenes in self.dataset.splits.values() for scene in scenes):
            raise UserError("the dataset has no labels that d2q reads; `d2q check` lists the skipped files")
        scenes = self.get_scenes(self.train_splits)
        if unlabeled := [scene.name for scene in scenes if not scene.is_labeled]:
            raise UserError(f"{len(unlabeled)} training scenes, such as {unlabeled[0]}, have no labels")
        require_images(scenes)
        if not self.uses_holdout:
            return scenes, []
        return _hold_out_cached(tuple(scenes), self.record, self.excludes_spatial_overlap)

    @cached_property
    def _training_scenes(self) -> list[Scene]:
        scenes = self._train_and_holdout_scenes[0]
        splits = [*self.evaluation_splits, *(["val"] if self.needs_validation else [])]
        splits = [split for split in dict.fromkeys(splits) if not self._is_trained_on(split)]
        splits = [split for split in splits if not (split == "val" and self.uses_holdout)]
        evaluation_scenes = [
            scene for split in splits for scene in self.dataset.get_split(split) if scene.is_labeled
        ]
        if not self.excludes_spatial_overlap or not evaluation_scenes:
            return scenes
        require_images(evaluation_scenes)
        remaining, split_names = subtract_spatial_overlap(scenes, evaluation_scenes), " or ".join(splits)
        if not count_objects(remaining) and count_objects(scenes):
            raise UserError(
                f"every training object is in an area that overlaps {split_names}. "
                "Split the data by location, or set data.exclude_shared_ground=false."
            )
        if changed_scenes := set(scenes) - set(remaining):
            object_count = count_objects(map(drop_objects_outside_region, scenes))
            excluded_count = object_count - count_objects(map(drop_objects_outside_region, remaining))
            example = min(scene.name for scene in changed_scenes)
            message = "Not training on the overlap with %s: %d of %d objects, in %d scene(s) such as %s"
            logger.info(message, split_names, excluded_count, object_count, len(changed_scenes), example)
        return remaining

    def _is_trained_on(self, split: str) -> bool:
        """Return whether `train_splits` include `split`: by name, through trainval, or as a subset."""
        if split in self.dataset.subsets:
            trained = {scene.image for name in self.train_splits for scene in self.dataset.get_split(name)}
            return all(scene.image in trained for scene in self.dataset.subsets[split])
        names, trained_names = (
            {*splits, *(("train", "val") if "trainval" in splits else ())}
            for splits in ([split], self.train_splits)
        )
        return not names.isdisjoint(trained_names) and not (split == "val" and self.uses_holdout)


@lru_cache(maxsize=1)  # a run that ends on a test split has a second `SplitSelection`, for validation
def _hold_out_cached(
    scenes: tuple[Scene, ...], record: TrainingRecord, infer_tiles: bool
) -> tuple[list[Scene], list[Scene]]:
    return hold_out_unseen(scenes, record, infer_tiles)


def select_evaluation_split(dataset: Dataset, train_splits: Sequence[str] = ()) -> str | None:
    """Return "val", or "test" if val is trained on or missing and test exists. None if neither is usable."""
    splits = dataset.splits
    if "val" in splits:
        return "test" if "val" in train_splits and "test" in splits else "val"
    return "test" if any(scene.is_labeled for scene in splits.get("test", [])) else None


def require_images(scenes: Sequence[Scene]) -> None:
    if missing_names := [scene.name for scene in scenes if scene.image is None]:
        raise UserError(f"{len(missing_names)} scenes, such as {missing_names[0]}, have labels but no image")
