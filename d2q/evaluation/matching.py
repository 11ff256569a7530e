"""Matching of detections to ground truth, as in the DOTA devkit."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.protocols import EvaluationProtocol, build_label_map
from d2q.data.structures import Detections, Scene
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray, compute_axis_aligned_bounds, convert_bounds_to_corners
from d2q.geometry.overlap import BoxIndex, IndexArray, compute_grouped_argmax

logger = logging.getLogger(__name__)

MATCH_IOU_THRESHOLD = 0.5
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1


@dataclass(frozen=True, eq=False)
class ConcatenatedBoxes:
    """The boxes of several scenes, concatenated."""

    corners: FloatArray  # [N, 4, 2]
    labels: IndexArray  # [N], indices into the evaluated classes
    scene_indices: IndexArray  # [N], indices into the evaluated scenes

    def __getitem__(self, selection: IndexArray | NDArray[np.bool_]) -> "ConcatenatedBoxes":
        return ConcatenatedBoxes(
            self.corners[selection], self.labels[selection], self.scene_indices[selection]
        )


@dataclass(frozen=True, eq=False)
class DetectionMatches:
    class_names: tuple[str, ...]
    scenes: list[Scene]
    ground_truth: ConcatenatedBoxes
    is_ignored: NDArray[np.bool_]  # [T]: objects that count as neither true positives nor false negatives
    detections: ConcatenatedBoxes  # in descending order of score
    scores: FloatArray  # [D]
    matched_indices: IndexArray  # [D]: the same-class object with the highest IoU, or -1
    ious: FloatArray  # [D]: that IoU, or 0 where it does not exceed MATCH_IOU_THRESHOLD
    has_heading: NDArray[np.bool_]  # [D]: whether a detection's first edge is the front

    def compute_outcomes(self, iou_threshold: float = MATCH_IOU_THRESHOLD) -> NDArray[np.int8]:
        """Return TRUE_POSITIVE, FALSE_POSITIVE or IGNORED `[D]`. A duplicate is never matched again."""
        outcomes = np.full(len(self.scores), FALSE_POSITIVE, np.int8)
        matched = np.flatnonzero(self.ious > iou_threshold)
        _, first_indices = np.unique(self.matched_indices[matched], return_index=True)
        outcomes[matched[first_indices]] = TRUE_POSITIVE
        outcomes[matched[self.is_ignored[self.matched_indices[matched]]]] = IGNORED
        return outcomes

    def count_objects(self) -> IndexArray:
        """Return the number of non-ignored objects `[num_classes]`, the denominators of recall."""
        return np.bincount(self.ground_truth.labels[~self.is_ignored], minlength=len(self.class_names))


def match_detections(
    detections: Mapping[str, Detections],
    scenes: Sequence[Scene],
    class_names: Sequence[str],
    protocol: EvaluationProtocol,
    task: int = 1,
) -> DetectionMatches:
    """Match `detections`, keyed by scene name, to the objects of `scenes`, labeled with `class_names`."""
    if unknown_names := sorted(detections.keys() - {scene.name for scene in scenes}):
        raise UserError(
            f"{len(unknown_names)} of the results' {len(detections)} scenes have no labels, such as "
            f"{unknown_names[0]!r}. Score against the predicted split; tile results need `d2q merge` first"
        )
    scenes = [scene for scene in scenes if scene.is_labeled]
    if not scenes:
        raise UserError("none of the scenes has labels to score against")
    evaluated_classes = protocol.class_names or tuple(class_names)

    ground_truth, is_ignored = _concatenate_ground_truth(scenes, class_names, evaluated_classes, protocol)
    boxes, scores, has_heading = _concatenate_detections(detections, scenes, evaluated_classes)
    object_corners, corners = ground_truth.corners, boxes.corners
    if task == 2:
        object_corners, corners = map(_compute_inclusive_boxes, (np.trunc(object_corners), corners))
    indices, ious = find_best_matches(
        BoxIndex(corners, boxes.scene_indices * len(evaluated_classes) + boxes.labels),
        BoxIndex(object_corners, ground_truth.scene_indices * len(evaluated_classes) + ground_truth.labels),
    )
    order = np.argsort(-scores, kind="stable")
    boxes, scores, indices, ious = boxes[order], scores[order], indices[order], ious[order]
    return DetectionMatches(
        evaluated_classes, scenes, ground_truth, is_ignored, boxes, scores, indices, ious, has_heading[order]
    )


def find_best_matches(detections: BoxIndex, ground_truth: BoxIndex) -> tuple[IndexArray, FloatArray]:
    """Return the index `[D]` and IoU `[D]` of the object that each detection overlaps most.

    They are -1 and 0 unless the IoU exceeds MATCH_IOU_THRESHOLD. Ties go to the lowest index.
    """
    best_indices, best_ious = np.full(len(detections.areas), -1), np.zeros(len(detections.areas))
    for rows, columns in detections.query_candidate_pairs(ground_truth, np.arange(len(best_indices))):
        ious = detections.compute_ious(ground_truth, rows, columns, MATCH_IOU_THRESHOLD)
        above_threshold = np.flatnonzero(ious > MATCH_IOU_THRESHOLD)
        best = above_threshold[
            compute_grouped_argmax(rows[above_threshold], ious[above_threshold], columns[above_threshold])
        ]
        best_indices[rows[best]], best_ious[rows[best]] = columns[best], ious[best]
    return best_indices, best_ious


def _concatenate_ground_truth(
    scenes: list[Scene],
    class_names: Sequence[str],
    evaluated_classes: tuple[str, ...],
    protocol: EvaluationProtocol,
) -> tuple[ConcatenatedBoxes, NDArray[np.bool_]]:
    labels = np.concatenate([scene.labels for scene in scenes])
    ground_truth = ConcatenatedBoxes(
        np.concatenate([scene.corners for scene in scenes]),
        build_label_map(tuple(class_names), evaluated_classes)[labels],
        np.repeat(np.arange(len(scenes)), [len(scene.labels) for scene in scenes]),
    )
    is_ignored = ~np.concatenate([_compute_region_mask(scene.corners, scene) for scene in scenes])
    if protocol.ignores_difficult:
        is_ignored |= np.concatenate([scene.difficult for scene in scenes])

    is_known = ground_truth.labels >= 0
    if not is_known.all():
        unknown_classes = ", ".join(class_names[label] for label in np.unique(labels[~is_known]).tolist())
        if not is_known.any():
            raise UserError(
                f"{protocol.name} has none of the labels' classes ({unknown_classes}); use custom"
            )
        logger.warning("%s does not score these labeled classes: %s", protocol.name, unknown_classes)
    return ground_truth[is_known], is_ignored[is_known]


def _concatenate_detections(
    detections: Mapping[str, Detections], scenes: list[Scene], evaluated_classes: tuple[str, ...]
) -> tuple[ConcatenatedBoxes, FloatArray, NDArray[np.bool_]]:
    no_indices = np.zeros(0, np.int64)
    parts = [(np.zeros((0, 4, 2)), no_indices, no_indices, np.zeros(0), np.zeros(0, bool))]
    unknown_classes: set[str] = set()
    for index, scene in enumerate(scenes):
        if (boxes := detections.get(scene.name)) is not None:
            labels = build_label_map(tuple(boxes.class_names), evaluated_classes)[boxes.labels]
            unknown_classes.update(boxes.class_names[label] for label in np.unique(boxes.labels[labels < 0]))
            mask = (labels >= 0) & _compute_region_mask(boxes.corners, scene)
            boxes, indices = boxes[mask], np.full(mask.sum(), index)
            parts.append((boxes.corners, labels[mask], indices, boxes.scores, boxes.has_heading))
    if unknown_classes:
        logger.warning("detections of unknown classes are skipped: %s", ", ".join(sorted(unknown_classes)))
    corners, labels, indices, scores, has_heading = map(np.concatenate, zip(*parts, strict=True))
    return ConcatenatedBoxes(corners, labels, indices), scores, has_heading


def _compute_region_mask(corners: FloatArray, scene: Scene) -> NDArray[np.bool_]:
    if scene.region is None:
        return np.ones(len(corners), bool)
    shapely.prepare(scene.region)
    return np.asarray(shapely.intersects_xy(scene.region, *corners.mean(axis=1).T))


def _compute_inclusive_boxes(corners: FloatArray) -> FloatArray:
    """Return axis-aligned boxes that include their last pixel row and column, as Task 2 compares them."""
    return convert_bounds_to_corners(compute_axis_aligned_bounds(corners) + np.array([0, 0, 1, 1]))
