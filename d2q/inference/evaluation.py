"""Evaluating a detector on a dataset, during training and in `d2q eval`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from d2q.data.class_selection import rename_heading_classes, select_heading_classes
from d2q.data.protocols import build_label_map, get_protocol
from d2q.data.raster.channels import Image
from d2q.data.raster.reader import open_raster
from d2q.data.raster.writers import write_jpeg
from d2q.data.splits import require_images, select_evaluation_split
from d2q.data.structures import Dataset, Detections, Scene
from d2q.data.training_record import TrainingRecord, has_unseen_objects, select_unseen_scenes
from d2q.errors import UserError
from d2q.evaluation import write_submission
from d2q.evaluation.error_layer import ERROR_LAYER_FILE_NAME, write_error_layer
from d2q.evaluation.matching import DetectionMatches
from d2q.evaluation.metrics import DetectionMetrics, evaluate_detections
from d2q.evaluation.pruning import prune_detections
from d2q.evaluation.report import write_report
from d2q.evaluation.thresholds import select_min_scores
from d2q.filesystem.atomic import write_json
from d2q.geometry import apply_polygon_nms
from d2q.inference.detector import Detector
from d2q.inference.postprocessing import NMS_IOU_THRESHOLD, filter_by_score
from d2q.inference.visualization import VISUALIZATION_DIRECTORY_NAME, draw_detections
from d2q.progress import track_progress, track_stage
from d2q.serialization.metadata import EVALUATION_MIN_SCORE, ModelMetadata

logger = logging.getLogger(__name__)

OUTPUT_FILE_PATTERNS = (
    "scores.json",
    "report.html",
    ERROR_LAYER_FILE_NAME,
    "Task1.zip",
    "Task2.zip",
    f"{VISUALIZATION_DIRECTORY_NAME}/*.jpg",
)
VISUALIZATION_COUNT = 4
MAX_EVALUATION_IMAGE_SIZE = 4096  # px


class Evaluation:
    """The results of `detections`, keyed by scene name. `metrics` is None if `scenes` have no objects."""

    def __init__(
        self,
        detections: Mapping[str, Detections],
        scenes: Sequence[Scene],
        dataset: Dataset,
        split: str,
        card: ModelMetadata,
        training_overlap_note: str = "",
    ) -> None:
        self.training_overlap_note = training_overlap_note  # shown in the report
        # In the scenes' order, so that the output does not depend on the number of ranks.
        self.detections = prune_detections(
            {scene.name: detections[scene.name] for scene in scenes if scene.name in detections}
        )
        self.scenes, self.dataset, self.split, self.card = scenes, dataset, split, card
        self.matches: DetectionMatches | None = None
        self.metrics: DetectionMetrics | None = None
        if any(len(scene.labels) for scene in scenes):
            with track_stage("Computing AP"):
                self.matches, self.metrics = evaluate_detections(
                    self.detections,
                    scenes,
                    dataset.class_names,
                    dataset.protocol,
                    heading_classes=dataset.heading_classes,
                )

    def update_metadata(self) -> None:
        """Store the metrics and the F1-optimal score thresholds, if any, in `card`."""
        self.card = replace(self.card, validation=self.metrics.to_json() if self.metrics else None)
        if self.matches and (min_scores := select_min_scores(self.matches, self.card.class_names)):
            self.card = replace(self.card, min_scores=min_scores)

    def draw_visualizations(self, max_size: int = MAX_EVALUATION_IMAGE_SIZE) -> Iterator[tuple[Scene, Image]]:
        """Yield the first `VISUALIZATION_COUNT` scenes, with the boxes that pass the thresholds."""
        for scene in self.scenes[:VISUALIZATION_COUNT]:
            if scene.name in self.detections:
                filtered_detections = filter_by_score(
                    self.detections[scene.name], self.card.resolve_min_scores(None)
                )
                yield (
                    scene,
                    draw_detections(scene.image_path, filtered_detections, self.card, max_size=max_size),
                )

    @track_stage("Writing the submission and the report")
    def write_outputs(self, directory: Path, subtitle: str, metrics_file: Path | None = None) -> None:
        """Write the files of `OUTPUT_FILE_PATTERNS`. `subtitle` is for the report."""
        card, protocol = self.card, self.dataset.version or self.dataset.protocol
        write_submission(self.detections, card.class_names, directory, protocol, self.split)
        for name in ("scores.json", "report.html"):  # stale if this evaluation has no metrics
            (directory / name).unlink(missing_ok=True)
        if self.matches and self.metrics:
            write_json(directory / "scores.json", self.metrics.to_json())
            subtitle += f"; {self.training_overlap_note}" if self.training_overlap_note else ""
            open_image = partial(open_raster, bands=card.bands, radiometry=card.radiometry)
            write_report(
                directory / "report.html",
                self.matches,
                self.metrics,
                subtitle,
                metrics_file,
                open_image,
                card.min_scores_by_class,
            )
            write_error_layer(directory / ERROR_LAYER_FILE_NAME, self.matches, card.min_scores_by_class)
        else:
            (directory / ERROR_LAYER_FILE_NAME).unlink(missing_ok=True)
        for scene, image in self.draw_visualizations():
            write_jpeg(directory / VISUALIZATION_DIRECTORY_NAME / f"{scene.image_path.stem}.jpg", image)


def predict_scenes(
    detector: Detector,
    scenes: Sequence[Scene],
    min_score: float = EVALUATION_MIN_SCORE,
    scales: Sequence[float] | None = None,
    gsd: float | None = None,
) -> dict[str, Detections]:
    """Return the detections in image px, without point sets, keyed by scene name."""
    tasks = track_progress(detector.scan(scenes, min_score, scales, gsd), "Detecting", len(scenes))
    return {
        scene.name: replace(task.detections(), points=None) for task, scene in zip(tasks, scenes, strict=True)
    }


def evaluate_detector(
    detector: Detector,
    dataset: Dataset,
    split: str | None = None,
    class_name_map: Mapping[str, str] | None = None,
    min_score: float = EVALUATION_MIN_SCORE,
    scales: Sequence[float] | None = None,
    gsd: float | None = None,
    protocol: str | None = None,
    heading: bool | Sequence[str] | None = None,
) -> Evaluation:
    """Evaluate on `split`: by default val, else a labeled test split, else the whole dataset.

    Without an explicit `split`, areas that the model was trained on are excluded. If the dataset has no val
    split, "val" selects everything that the model was not trained on.

    `class_name_map` renames the classes of the model and the dataset. Classes with one new name are merged.
    `protocol` defaults to the dataset's. `heading` selects the dataset's classes whose labels have the front
    edge first; None detects them.
    """
    heading_classes = select_heading_classes(heading, dataset.class_names, dataset.heading_classes)
    dataset = replace(dataset, heading_classes=heading_classes)
    card, class_name_map = detector.card, class_name_map or {}
    split, scenes, training_overlap_note = _select_scenes(dataset, split, card.training_record)
    if not any(len(scene.labels) for scene in scenes):
        raise UserError(f"split {split!r} has no labeled objects; use `d2q predict` for unlabeled images")
    if unknown_names := sorted(class_name_map.keys() - {*card.class_names, *dataset.class_names}):
        raise UserError(f"neither the model nor the data has a class {unknown_names[0]!r} to rename")
    data_names, data_labels = _rename_classes(dataset.class_names, class_name_map)
    model_names, model_labels = _rename_classes(card.class_names, class_name_map)
    if data_names != dataset.class_names:
        heading_classes = _remap_heading_classes(dataset.class_names, heading_classes, class_name_map)
        dataset = replace(
            dataset, class_names=data_names, protocol="custom", version=None, heading_classes=heading_classes
        )
        scenes = [replace(scene, labels=data_labels[scene.labels]) for scene in scenes]
    dataset = replace(dataset, protocol=get_protocol(protocol or dataset.protocol).name)
    _check_shared_classes(model_names, data_names, scenes)

    detections = predict_scenes(detector, scenes, min_score, scales, gsd)
    if model_names != card.class_names:
        heading_classes = _remap_heading_classes(card.class_names, card.heading_classes, class_name_map)
        detections = {
            name: replace(_remap_labels(boxes, model_names, model_labels), heading_classes=heading_classes)
            for name, boxes in detections.items()
        }
        thresholds = card.resolve_min_scores(None)
        min_scores = [float(thresholds[model_labels == label].min()) for label in range(len(model_names))]
        card = replace(
            card, class_names=model_names, min_scores=tuple(min_scores), heading_classes=heading_classes
        )
    return Evaluation(detections, scenes, dataset, split, card, training_overlap_note)


def _select_scenes(
    dataset: Dataset, split: str | None, record: TrainingRecord
) -> tuple[str, list[Scene], str]:
    """Return the split's name, the scenes to evaluate, and the note from `select_unseen_scenes`."""
    training_scenes = dataset.splits.get("train", [])
    if split == "val" and "val" not in dataset.splits and record.find_training_scenes(training_scenes):
        if not has_unseen_objects(training_scenes, record):
            raise UserError("the dataset has no val split, and the model was trained on all of its objects")
        return split, *select_unseen_scenes(dataset, ["train"], record)
    name = split or select_evaluation_split(dataset) or "train"
    require_images(dataset.get_split(name))
    return name, *select_unseen_scenes(dataset, [name], record, include_training_scenes=split is not None)


def find_unknown_classes(
    model_names: Sequence[str], data_names: Sequence[str], scenes: Sequence[Scene]
) -> tuple[list[str], int]:
    """Return the classes in `scenes` that the model lacks, and the number of those that it has."""
    labels = np.unique(np.concatenate([scene.labels for scene in scenes]))
    names = tuple(data_names[label] for label in labels.tolist())
    is_known = build_label_map(names, tuple(model_names)) >= 0
    return [names[index] for index in np.flatnonzero(~is_known)], int(is_known.sum())


def _check_shared_classes(
    model_names: tuple[str, ...], data_names: tuple[str, ...], scenes: Sequence[Scene]
) -> None:
    unknown_names, shared_count = find_unknown_classes(model_names, data_names, scenes)
    if not shared_count:
        raise UserError(
            f"the model's classes are {', '.join(model_names)}, and the data's are "
            f"{', '.join(unknown_names)}; map them with --rename OLD=NEW"
        )
    if unknown_names:
        logger.warning("the model lacks these classes, whose AP is 0: %s", ", ".join(unknown_names))


def _rename_classes(
    names: tuple[str, ...], class_name_map: Mapping[str, str]
) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """Return the new class names, and the map `[C]` from old to new labels."""
    new_names = [class_name_map.get(name, name) for name in names]
    unique_names = tuple(dict.fromkeys(new_names))
    return unique_names, np.array([unique_names.index(name) for name in new_names])


def _remap_heading_classes(
    names: Sequence[str], heading_classes: Sequence[str], class_name_map: Mapping[str, str]
) -> tuple[str, ...]:
    return rename_heading_classes({name: class_name_map.get(name, name) for name in names}, heading_classes)


def _remap_labels(
    detections: Detections, names: tuple[str, ...], new_labels: NDArray[np.int64]
) -> Detections:
    """Map the labels, and repeat per-class NMS, since merged classes may have duplicate boxes."""
    detections = replace(detections, labels=new_labels[detections.labels], class_names=names)
    keep = apply_polygon_nms(detections.corners, detections.scores, NMS_IOU_THRESHOLD, detections.labels)
    return detections[keep]
