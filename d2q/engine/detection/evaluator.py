"""The detector's Detectron2 evaluator."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from torch.utils.tensorboard import SummaryWriter

from d2q.data.structures import Detections
from d2q.engine.detection.meta_arch import D2QDETR
from d2q.engine.sources import DataSource
from d2q.engine.training.meta_arch import BatchedInputs
from d2q.evaluation import DetectionMetrics
from d2q.inference.evaluation import Evaluation
from d2q.serialization.metadata import EVALUATION_MIN_SCORE, ModelMetadata

logger = logging.getLogger(__name__)

TENSORBOARD_IMAGE_SIZE = 1024  # px


class RotatedEvaluator(DatasetEvaluator):
    """Evaluates whole scenes against their ground-truth quadrilaterals, as the DOTA devkit does.

    Detections below `min_score` are dropped. After `evaluate`, the main process has `metrics` (None without
    labels). It writes them, the submission zips, the report and visualizations to `output_dir`, if set.
    """

    def __init__(
        self, data: DataSource, output_dir: str | None = None, min_score: float = EVALUATION_MIN_SCORE
    ) -> None:
        self.data, self.output_dir, self.min_score = data, output_dir, min_score
        self.model_name = "The model"
        self.should_calibrate_thresholds = False
        self.evaluation: Evaluation | None = None
        self.reset()

    @property
    def metrics(self) -> DetectionMetrics | None:
        return self.evaluation.metrics if self.evaluation else None

    def reset(self) -> None:
        self.detections_by_scene: dict[str, Detections] = {}
        self.card: ModelMetadata | None = None

    def process(self, inputs: BatchedInputs, outputs: BatchedInputs) -> None:
        for scene, output in zip(inputs, outputs, strict=True):
            instances, self.card = output["instances"], output["card"]
            fields = ("pred_corners", "scores", "pred_classes")
            corners, scores, labels = (instances.get(name).cpu().numpy() for name in fields)
            detections = Detections(
                corners,
                scores,
                labels,
                output["card"].class_names,
                heading_classes=output["card"].heading_classes,
            )
            self.detections_by_scene[scene["image_id"]] = detections[scores >= self.min_score]

    def evaluate(self) -> dict[str, Any]:
        shards, data = comm.gather(self.detections_by_scene), self.data
        if not comm.is_main_process():
            return {}
        detections = {name: shard[name] for shard in shards for name in shard}
        split = "+".join(data.evaluation_splits)
        scenes, training_overlap_note = data.split_selection.evaluation_scenes_and_note
        dataset = replace(data.dataset, heading_classes=data.label_heading_classes)
        self.evaluation = Evaluation(
            detections, scenes, dataset, split, self.card or data.card, training_overlap_note
        )
        if self.should_calibrate_thresholds and data.is_validation_split:
            self.evaluation.update_metadata()
        if self.output_dir:
            directory, source = Path(self.output_dir), f" of {data.root}" if data.root else ""
            subtitle = f"{self.model_name}, on the {split} split{source}"
            self.evaluation.write_outputs(directory, subtitle, directory.parent / "metrics.json")
        if self.metrics is None:
            logger.info("The split %s has no labeled objects, so there are no metrics", split)
            return {}
        return {"rotated": {key: self.metrics.to_json()[key] for key in ("mAP", "AP50", "AP75", "AP50:95")}}

    def prepare_evaluation(self, model_name: str, is_training: bool) -> None:
        self.model_name, self.should_calibrate_thresholds = model_name, is_training

    def apply_thresholds(self, model: D2QDETR) -> None:
        """Store the calibrated score thresholds, if any, in the model metadata."""
        if self.evaluation:
            model.card = self.evaluation.card

    def add_summaries(self, writer: SummaryWriter, iteration: int) -> None:
        if self.evaluation is None:
            return
        split = self.evaluation.split
        for name, metrics in self.metrics.class_metrics.items() if self.metrics else ():
            writer.add_scalar(f"AP on {split}/{name}", metrics.ap, iteration)
        for scene, image in self.evaluation.draw_visualizations(TENSORBOARD_IMAGE_SIZE):
            writer.add_image(f"{split}/{scene.name}", image, iteration, dataformats="HWC")
