"""Evaluation of result files against a label directory or a dataset."""

import logging
from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from d2q.data import load_labels
from d2q.data.class_selection import rename_heading_classes, select_heading_classes
from d2q.data.protocols import get_protocol
from d2q.data.structures import Dataset, Detections, Scene
from d2q.errors import UserError
from d2q.evaluation.metrics import DetectionMetrics, evaluate_detections
from d2q.results.readers import ResultReader

logger = logging.getLogger(__name__)


def evaluate_result_files(
    results_path: Path,
    labels_path: Path,
    protocol: str | None = None,
    ap: str | None = None,
    task: int = 1,
    split: str | None = None,
    class_field: str | None = None,
    box_angle: str | None = None,
    report: Path | None = None,
    heading: bool | Sequence[str] | None = None,
    **class_options: Any,
) -> DetectionMetrics:
    """`protocol` defaults to the dataset's, and `split` to the one that contains the results' scenes.

    `heading` selects the classes whose labels and results have the front edge first; None detects them.
    `class_options` are `load_dataset`'s `class_names`, `ignore_classes` and `single_class`.
    """
    if report and task != 1:
        raise UserError(f"--report requires --task 1 (oriented boxes), got --task {task}")
    reader = ResultReader(results_path, task)
    is_dota_protocol = protocol and get_protocol(protocol).class_names
    dataset = load_labels(
        labels_path, protocol if is_dota_protocol else None, class_field, box_angle, **class_options
    )
    if is_dota_protocol and dataset.version is None:
        raise UserError(
            f"--protocol {protocol} scores all of its classes; with --classes, --ignore-classes or "
            "--single-class, omit --protocol, and give --ap voc07 for DOTA's AP"
        )
    all_scenes = list(chain(*dataset.splits.values()))
    predicted_names = reader.list_scene_names({scene.name: scene.image for scene in all_scenes})
    scenes = dataset.get_split(split) if split else _select_predicted_scenes(dataset, predicted_names)
    detections = reader.read_detections({scene.name: scene.image for scene in scenes})
    if class_options.get("single_class"):
        for name, boxes in detections.items():
            new_names = dict.fromkeys(boxes.class_names, dataset.class_names[0])
            detections[name] = replace(
                boxes,
                labels=np.zeros_like(boxes.labels),
                class_names=dataset.class_names,
                heading_classes=rename_heading_classes(new_names, boxes.heading_classes),
            )
    heading_classes = select_heading_classes(heading, dataset.class_names, dataset.heading_classes)
    if heading:
        detections = {
            name: replace(boxes, heading_classes=boxes.class_names) for name, boxes in detections.items()
        }
    # match_detections raises the error for scenes that the labels lack.
    empty = Detections(np.zeros((0, 4, 2)), np.zeros(0), np.zeros(0, np.int64), ())
    detections |= dict.fromkeys(sorted(predicted_names - _get_scene_names(all_scenes)), empty)

    protocol = protocol or dataset.protocol
    matches, metrics = evaluate_detections(
        detections, scenes, dataset.class_names, protocol, ap, task, heading_classes
    )
    if empty_count := len(_get_scene_names(scenes) - detections.keys()):
        logger.info("%d of the %d scenes have no detections", empty_count, len(scenes))
    if report:
        from d2q.evaluation.report import write_report  # imports the raster readers

        write_report(report, matches, metrics, f"The results in {results_path}, on {labels_path}")
    return metrics


def _select_predicted_scenes(dataset: Dataset, predicted_names: Set[str]) -> list[Scene]:
    """Return the one split that contains all `predicted_names`, or else every split that contains any."""
    scene_names = {split: _get_scene_names(scenes) for split, scenes in dataset.splits.items()}
    covering_splits = [split for split in scene_names if predicted_names <= scene_names[split]]
    selected_splits = covering_splits or [
        split for split in scene_names if predicted_names & scene_names[split]
    ]
    scenes = [scene for split in selected_splits for scene in dataset.splits[split]]
    has_duplicates = len(_get_scene_names(scenes)) < sum(len(scene_names[split]) for split in selected_splits)
    if len(covering_splits) > 1 or has_duplicates:
        raise UserError(f"the results' scene names match {' and '.join(selected_splits)}; specify --split")
    if selected_splits and len(scene_names) > 1:
        logger.info("scoring against %s", " and ".join(selected_splits))
    return scenes


def _get_scene_names(scenes: list[Scene]) -> set[str]:
    return {scene.name for scene in scenes}
