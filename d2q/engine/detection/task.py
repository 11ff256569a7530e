"""The detector's steps of a run: config resolution, initialization, hooks and data checks."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, cast

from detectron2.config import instantiate
from detectron2.engine import HookBase
from detectron2.utils import comm

from d2q.data.raster.reader import verify_image
from d2q.data.splits import SceneCollection
from d2q.data.structures import Scene
from d2q.data.tiling.resolution import is_same_resolution
from d2q.data.training_record import TrainingRecord, has_unseen_objects, select_unseen_scenes
from d2q.engine.config import escape_class_name
from d2q.engine.detection import architecture, initialization
from d2q.engine.detection.datasets import TrainingTileDataset
from d2q.engine.detection.hooks import AlarmSearch, AugmentationScheduler, CropGrowthHook
from d2q.engine.detection.mappers import TrainingMapper
from d2q.engine.detection.meta_arch import D2QDETR
from d2q.engine.sources import DataSource
from d2q.engine.training.checkpoints import load_weights_strict
from d2q.engine.training.data_loader import compute_steps_per_epoch, get_dataset_and_mapper
from d2q.engine.training.task import Task, load_external_weights
from d2q.engine.training.trainer import Trainer
from d2q.errors import UserError
from d2q.serialization.detector import check_reference_outputs
from d2q.serialization.saved_model import SavedModel
from d2q.serialization.upgrade import read_run_config
from d2q.threads import map_in_threads

logger = logging.getLogger(__name__)

_PER_OBJECT_AP_STD = 25  # AP50:95 percentage points; a heuristic
_MIN_OBJECTS_FOR_HOLDOUT = 130  # with fewer, the holdout has under 20 objects, too few for model selection


class DetectionTask(Task[D2QDETR]):
    """Trains a detector whose config defines the model metadata and loaders directly, as in pretraining."""

    def apply_saved_config(self, saved: SavedModel) -> None:
        architecture.apply_saved_architecture(self.config.model, saved)

    def resolve_training_config(self, saved: SavedModel, is_resumed: bool) -> dict[str, Any]:
        if is_resumed:
            self.apply_saved_config(saved)
        else:
            architecture.apply_saved_architecture(self.config.model, saved)
        if self.config.model.get("rcnn_head") and not saved.location:
            raise UserError("model.rcnn_head=true needs a trained detector; set train.init_checkpoint=FILE")
        extra_state = self._resolve_data_config(saved, is_resumed)
        return extra_state | super().resolve_training_config(saved, is_resumed)

    def load_weights(self, model: D2QDETR, saved: SavedModel) -> None:
        """With custom code, also compare the outputs: equal weight shapes do not imply an equal network."""
        load_weights_strict(model, model.get_training_only_weights() | saved.weights, saved.location)
        # Overriding an argument for evaluation, such as the query count, changes the outputs on purpose.
        if saved.custom_code and (
            model.network.init_kwargs == saved.network or "custom_code" not in model.get_metadata()
        ):
            check_reference_outputs(model.network, saved)

    def load_initial_weights(self, model: D2QDETR, saved: SavedModel) -> None:
        if saved.checkpoint_format:
            initialization.transfer_weights(model, saved)
        elif saved.location:
            load_external_weights(model, saved.location)
        elif name := self.config.train.get("shipped_start"):
            initialization.load_pretrained_weights(model, name)

    def build_hooks(self, trainer: Trainer) -> list[HookBase]:
        """Return the hooks that change the sampling and the augmentations during the run."""
        (dataset, mapper), train = get_dataset_and_mapper(trainer.loader), self.config.train
        if not isinstance(mapper, TrainingMapper):
            return []
        hooks: list[HookBase] = []
        if negatives := getattr(dataset, "hard_negatives", None):
            batch_size = self.config.dataloader.train.total_batch_size
            hooks.append(AlarmSearch(negatives, mapper.cache, batch_size, train.seed, dataset.crop_schedule))
        if isinstance(dataset, TrainingTileDataset):
            hooks.append(CropGrowthHook(dataset, cast(D2QDETR, trainer.model).network))
        max_scale_jitter = train.get("wide_zoom") or 1
        no_augmentation_fraction = train.get("plain_finish") or 0
        return [
            *hooks,
            AugmentationScheduler(
                mapper, compute_steps_per_epoch(trainer.loader), max_scale_jitter, no_augmentation_fraction
            ),
        ]

    def _resolve_data_config(self, saved: SavedModel, is_resumed: bool) -> dict[str, Any]:
        return {}


class DatasetDetectionTask(DetectionTask):
    """Trains or evaluates a detector on the `DataSource` in the config's `data` section."""

    def build_data_source(self) -> DataSource:
        """Instantiate the `data` section with its current values."""
        return instantiate(self.config.data)

    def apply_saved_config(self, saved: SavedModel) -> None:
        """Also take the classes and every unset `data` value from the run that wrote `saved`."""
        super().apply_saved_config(saved)
        config, data, saved_data = self.config, self.build_data_source(), saved.data_config
        if not saved_data:
            return
        if data.class_names and list(data.class_names) != saved_data["class_names"]:
            raise UserError(
                f"data.class_names={list(data.class_names)} differs from the checkpoint's classes, "
                f"{saved_data['class_names']}"
            )
        self._update_data_config({"heading_classes": saved_data.get("heading_classes", [])})
        has_query_counts = data.queries is not None or config.model.get("first_queries") is not None
        if saved.is_model_file and saved.network and not has_query_counts:
            config.model.first_queries = saved.network["first_queries"]
        config.data.overlap = data.compute_overlap(saved_data["tile_size"])
        is_unset = {key: config.data.get(key) is None for key in saved_data} | {"gsd": not data.gsd}
        self._update_data_config({key: value for key, value in saved_data.items() if is_unset[key]})

    def resolve_evaluation_config(self, saved: SavedModel) -> None:
        """Unless the config names a split, exclude the scenes that `saved` was trained on."""
        self.apply_saved_config(saved)
        data, record = self.build_data_source(), _get_training_record(saved)
        if not (data.root or data.test_names):
            return
        is_default_split = not (data.test_split or data.test_names)
        if data.evaluation_splits != ("val",) or "val" in data.dataset.splits:  # no holdout is needed
            if is_default_split:
                self._update_selection_config(asdict(record))
            else:
                select_unseen_scenes(
                    data.dataset, data.evaluation_splits, record, include_training_scenes=True
                )  # only warns
        elif record.trained_images:
            if is_default_split or record.find_training_scenes(_get_training_scenes(data)):
                self._update_selection_config(asdict(record))
                self.config.data.update(test_split="train", train_splits=[])
        else:  # without a training record, recompute the holdout as the run did
            self.config.data.exclude_shared_ground = False
            training_root = (read_run_config(Path(saved.location)) or {"data": {}})["data"].get("root")
            if is_default_split and (
                training_root is None or Path(training_root).resolve() != Path(str(data.root)).resolve()
            ):
                self.config.data.update(
                    test_split="train", train_splits=[] if saved.data_config else ["train"]
                )

    def prepare_training(self, model: D2QDETR, saved: SavedModel, is_resumed: bool) -> None:
        data = self.build_data_source()
        model.card = replace(model.card, training_record=data.split_selection.updated_record)
        _log_data_summary(data, model.network.decoder.query_counts[-1])
        if saved.location and not is_resumed and self.config.train.get("score_start"):
            initialization.evaluate_initial_model(saved, data, str(model.device))

    def build_validation_task(self) -> Self:
        """Model selection uses the val split, never a test split."""
        task = super().build_validation_task()
        if self.config.train.keep_best:
            if "val" in self.build_data_source().train_splits:
                raise UserError(
                    "train.keep_best=true selects the model on val, which is in data.train_splits; "
                    "remove it there or set train.keep_best=false"
                )
            task.config.data.test_split = "val"
        return task

    def check_evaluation_data(self, validation_task: Self) -> None:
        """Decode this rank's shard of the evaluation images."""
        sources = self.build_data_source(), validation_task.build_data_source()
        if any(data.is_validation_split and not _count_objects(data.evaluation_scenes) for data in sources):
            raise UserError("the val split has no objects to validate on; `d2q check` shows what was read")
        paths = list(dict.fromkeys(scene.image_path for data in sources for scene in data.evaluation_scenes))
        local_paths = paths[comm.get_rank() :: comm.get_world_size()]
        map_in_threads(lambda path: verify_image(path, sources[0].card.bands), local_paths, "Checking images")

    def estimate_evaluation_cost(self, model: D2QDETR) -> float:
        data = self.build_data_source()
        card, tiling = data.card, data.card.tiling
        tiles = SceneCollection(data.evaluation_scenes, card.class_names).get_tile_index(tiling, card.gsd)
        sample_count = len(tiles) * (tiling.size / data.compute_crop_size(tiling.size)) ** 2
        step_count = sample_count / self.config.dataloader.train.total_batch_size
        # On a CPU, inference takes a third of a training step. On a GPU, postprocessing dominates.
        return step_count / (3 if model.device.type == "cpu" else 1)

    def estimate_metric_standard_error(self) -> float:
        object_count = _count_objects(self.build_data_source().evaluation_scenes)
        return _PER_OBJECT_AP_STD / object_count**0.5 if object_count else 0.0

    def is_validation_required(self) -> bool:
        """Score thresholds are calibrated on val, so a final evaluation on a test split does not suffice."""
        return bool(self.config.train.keep_best and not self.build_data_source().is_validation_split)

    def _resolve_data_config(self, saved: SavedModel, is_resumed: bool) -> dict[str, Any]:
        config, selection = self.config, self._resolve_selection(saved, is_resumed)
        data = self.build_data_source()
        if config.train.keep_best is None:
            config.train.keep_best = _has_validation_data(data)
        if data.crop_size and architecture.uses_absolute_positions(config.model):
            config.data.largest_tile = min(data.largest_tile, data.crop_size)  # predict at the training size
        if saved.data_config and data.bands is None:
            config.data.bands = saved.data_config["bands"]
        if (
            is_resumed
            and not saved.training_state.get("resamples_images", True)
            and _requires_resampling(data)
        ):
            config.data.gsd = 0.0
        if not is_resumed:
            supports_heading = config.model.get("own_axes") and not config.model.get("rcnn_head")
            heading_classes = data.label_heading_classes if supports_heading or data.heading else ()
            self._update_data_config({"heading_classes": heading_classes})
        card = self.build_data_source().card
        architecture.set_input_channels(config.model, card.channel_count)
        self._update_data_config(data_config := card.to_data_config())
        return {"data": data_config, "selection": selection}

    def _resolve_selection(self, saved: SavedModel, is_resumed: bool) -> dict[str, Any]:
        """Resolve the values that select the training and evaluation scenes. A resumed run keeps them."""
        self._update_selection_config(
            saved.training_state["selection"] if is_resumed else asdict(_get_training_record(saved))
        )
        data = self.build_data_source()
        needs_holdout = data.trained_images and "val" not in data.dataset.splits
        if needs_holdout and not has_unseen_objects(_get_training_scenes(data), data.split_selection.record):
            logger.info("The initial model was trained on all of these scenes, so none can be held out")
            self.config.train.keep_best = bool(self.config.train.keep_best)
            if data.evaluation_splits == ("val",) and not data.test_split:
                self.config.data.test_split = data.resolved_train_splits[0]
        keys = ("exclude_shared_ground", "trained_images", "held_out_images")
        return {key: getattr(data, key) for key in keys}

    def _update_data_config(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            has_class_names = key in ("class_names", "heading_classes")
            self.config.data[key] = list(map(escape_class_name, value)) if has_class_names else value

    def _update_selection_config(self, values: dict[str, Any]) -> None:
        """An empty string only overwrites an existing key, so that most configs never list these keys."""
        data = self.config.data
        data.update({key: value for key, value in values.items() if value != "" or key in data})


def _get_training_record(saved: SavedModel) -> TrainingRecord:
    return saved.card.training_record if saved.card else TrainingRecord()


def _get_training_scenes(data: DataSource) -> list[Scene]:
    return data.split_selection.get_scenes(data.resolved_train_splits)


def _count_objects(scenes: Sequence[Scene]) -> int:
    return sum(len(scene.labels) for scene in scenes)


def _has_validation_data(data: DataSource) -> bool:
    """False if val is a training split, or if a holdout only for validation would be too small."""
    if "val" in data.resolved_train_splits:
        return False
    if data.is_validation_split or "val" in data.dataset.splits:
        return True
    if (object_count := _count_objects(_get_training_scenes(data))) < _MIN_OBJECTS_FOR_HOLDOUT:
        logger.info("Training on all %d objects, which are too few for a validation holdout", object_count)
    return object_count >= _MIN_OBJECTS_FOR_HOLDOUT


def _requires_resampling(data: DataSource) -> bool:
    gsds = data.split_selection.training_collection.gsds
    return any(gsd and data.gsd and not is_same_resolution(gsd, data.gsd) for gsd in gsds)


def _log_data_summary(data: DataSource, query_count: int) -> None:
    tiles, card, tiling = data.training_tiles, data.card, data.card.tiling
    message = "%d scenes, %d objects; classes: %s"
    logger.info(message, len(tiles.scenes), _count_objects(tiles.scenes), ", ".join(card.class_names))
    if card.heading_classes:
        logger.info("Learning the heading of: %s", ", ".join(card.heading_classes))
    if resampled_count := int((tiles.scene_scales != 1).sum()):
        logger.info("Resampling %d of them to %.3g m pixels", resampled_count, card.gsd)
    message = "%d tiles of %d px, with overlap %d at scales %s"
    logger.info(message, len(tiles), tiling.size, tiling.overlap, list(tiling.scales))
    if data.crop_size:
        logger.info("Training on crops of %d px around the objects", data.compute_crop_size(tiling.size))
    object_counts = tiles.count_objects()
    overflow_fraction = (object_counts - query_count).clip(min=0).sum() / max(int(object_counts.sum()), 1)
    message = "%.2f%% of the objects exceed the %d queries per tile, and need re-tiling at inference"
    logger.info(message, 100 * overflow_fraction, query_count)
    if unassigned_count := tiles.object_assignments[2]:
        message = "%d objects are too large for any tile; add a coarser scale to data.scales"
        logger.warning(message, unassigned_count)
    if set(data.evaluation_splits).isdisjoint(data.resolved_train_splits):
        logger.info("Evaluation will use %s", "+".join(data.evaluation_splits))
    else:
        logger.warning("Evaluation will use %s, which is also trained on", "+".join(data.evaluation_splits))
