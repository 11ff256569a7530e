"""Error analysis at IoU 0.5: the confusion matrix, AP by object size, and the cause of each error.

Throughout, `outcomes` `[D]` are from `DetectionMatches.compute_outcomes`, and `is_kept` `[D]` is true for the
detections that reach their class's minimum score.
"""

import itertools
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from d2q.data.protocols import build_label_map
from d2q.evaluation.matching import (
    FALSE_POSITIVE,
    MATCH_IOU_THRESHOLD,
    TRUE_POSITIVE,
    ConcatenatedBoxes,
    DetectionMatches,
    find_best_matches,
)
from d2q.evaluation.metrics import PrecisionRecallCurve
from d2q.evaluation.thresholds import DEFAULT_MIN_SCORE, compute_kept_mask, select_min_scores
from d2q.geometry import compute_polygon_iou
from d2q.geometry.boxes import FloatArray, compute_signed_areas
from d2q.geometry.overlap import BoxIndex, IndexArray

# Lower bounds on the square root of the area.
SIZE_RANGES = {"under 16 px": 0, "16 to 32 px": 16, "32 to 96 px": 32, "96 px and over": 96}
_MIN_IOU = 0.1  # a box with a lower IoU is attributed to a neighboring object


class DetectionErrors(NamedTuple):
    confusion_matrix: IndexArray  # [num_classes + 1, num_classes + 1]: true by predicted; background is last
    false_negatives: IndexArray  # object indices, by ascending score of their match, then descending area
    false_positives: IndexArray  # detection indices, by descending score
    misclassifications: IndexArray  # [2, M]: false negatives, and false positives of another class on them


def select_kept_detections(
    matches: DetectionMatches, model_min_scores: Mapping[str, float] | None
) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return `[num_classes]` thresholds, and `is_kept`.

    The thresholds are the model's (NaN for a class it lacks), or else the best by F1.
    """
    boxes = matches.detections
    if model_min_scores is None:  # result files are evaluated without further NMS
        selected = select_min_scores(matches, matches.class_names)
        min_scores = np.full(len(matches.class_names), selected or DEFAULT_MIN_SCORE)
        return min_scores, matches.scores >= min_scores[boxes.labels]
    model_labels = build_label_map(matches.class_names, tuple(model_min_scores))
    min_scores = np.array([*model_min_scores.values(), np.nan])[model_labels]
    is_kept = compute_kept_mask(boxes.corners, matches.scores, min_scores[boxes.labels], boxes.scene_indices)
    return min_scores, is_kept


def compute_errors(
    matches: DetectionMatches, outcomes: NDArray[np.int8], is_kept: NDArray[np.bool_]
) -> DetectionErrors:
    ground_truth, detections, is_not_ignored = matches.ground_truth, matches.detections, ~matches.is_ignored
    is_true_positive = outcomes == TRUE_POSITIVE
    match_scores = np.full(len(ground_truth.labels), -np.inf)
    match_scores[matches.matched_indices[is_true_positive]] = matches.scores[is_true_positive]
    is_unmatched = is_not_ignored.copy()
    is_unmatched[matches.matched_indices[is_kept & is_true_positive]] = False
    false_positives = np.flatnonzero(is_kept & (outcomes == FALSE_POSITIVE))
    object_indices, _ = find_best_matches(
        BoxIndex(detections.corners[false_positives], detections.scene_indices[false_positives]),
        BoxIndex(ground_truth.corners, ground_truth.scene_indices),
    )

    # The top-scoring false positive on an unmatched object is one misclassification, not two errors.
    candidates = np.flatnonzero(np.append(is_unmatched, False)[object_indices])
    misclassified, first_indices = np.unique(object_indices[candidates], return_index=True)
    background = len(matches.class_names)
    predicted_labels = np.where(is_unmatched, background, ground_truth.labels)
    pairs = np.stack([misclassified, false_positives[candidates[first_indices]]])
    predicted_labels[misclassified] = detections.labels[pairs[1]]
    matrix = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(matrix, (ground_truth.labels[is_not_ignored], predicted_labels[is_not_ignored]), 1)
    np.add.at(matrix[background], detections.labels[np.delete(false_positives, candidates[first_indices])], 1)

    false_negatives = np.flatnonzero(is_unmatched)
    areas = np.abs(compute_signed_areas(ground_truth.corners[false_negatives]))
    order = np.lexsort((-areas, match_scores[false_negatives]))
    is_other_class = predicted_labels[misclassified] != ground_truth.labels[misclassified]
    return DetectionErrors(matrix, false_negatives[order], false_positives, pairs[:, is_other_class])


def compute_operating_point(
    matches: DetectionMatches, outcomes: NDArray[np.int8], is_kept: NDArray[np.bool_]
) -> dict[str, float]:
    """Precision, recall and F1 of the kept detections, in percent, over all classes."""
    true_positive_count, false_positive_count = (
        int((outcomes[is_kept] == outcome).sum()) for outcome in (TRUE_POSITIVE, FALSE_POSITIVE)
    )
    object_count = int(matches.count_objects().sum())
    return {
        "precision": 100 * true_positive_count / max(true_positive_count + false_positive_count, 1),
        "recall": 100 * true_positive_count / object_count,
        "f1": 200 * true_positive_count / (true_positive_count + false_positive_count + object_count),
    }


def compute_ap_by_size(
    matches: DetectionMatches, outcomes: NDArray[np.int8], ap_method: str
) -> dict[str, tuple[int, float | None]]:
    """Return the object count and the mAP, over the classes with objects, for each of SIZE_RANGES.

    As in COCO, a true positive takes the size of its object, and a false positive that of its box.
    """
    object_sizes, sizes = (
        np.digitize(np.sqrt(np.abs(compute_signed_areas(boxes.corners))), list(SIZE_RANGES.values())) - 1
        for boxes in (matches.ground_truth, matches.detections)
    )
    sizes[outcomes == TRUE_POSITIVE] = object_sizes[matches.matched_indices[outcomes == TRUE_POSITIVE]]
    rows = {}
    for size_index, name in enumerate(SIZE_RANGES):
        counts = np.bincount(matches.ground_truth.labels[(object_sizes == size_index) & ~matches.is_ignored])
        aps = []
        for label in np.flatnonzero(counts):
            mask = (sizes == size_index) & (matches.detections.labels == label)
            curve = PrecisionRecallCurve.from_outcomes(outcomes[mask], int(counts[label]))
            aps.append(curve.compute_average_precision(ap_method))
        rows[name] = (int(counts.sum()), fmean(aps) if aps else None)
    return rows


def select_round_robin(labels: IndexArray, count: int) -> list[int]:
    """Return the first `count` indices into `labels` `[N]`, in round-robin order over the classes."""
    queues = sorted(np.flatnonzero(labels == label)[:count].tolist() for label in np.unique(labels))
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*queues))
    return [index for index in interleaved if index is not None][:count]


def describe_false_negative(matches: DetectionMatches, object_index: int, is_kept: NDArray[np.bool_]) -> str:
    indices, ious = _find_overlaps(matches.ground_truth, object_index, matches.detections)
    if not len(indices):
        return "not detected at any score"
    label = matches.ground_truth.labels[object_index]
    is_same_class, is_match = matches.detections.labels[indices] == label, ious > MATCH_IOU_THRESHOLD
    # The detection that explains the error. Prefer one that matches, then a kept one, then the same class.
    best = np.lexsort((-ious * ~is_match, ~is_same_class, ~is_kept[indices], ~is_match))[0]
    index = indices[best]
    class_name, score = matches.class_names[matches.detections.labels[index]], matches.scores[index]
    if not is_match[best]:
        box = "its best box" if is_same_class[best] else f"a box of class {class_name}"
        return f"{box} has IoU {ious[best]:.2f}, at score {score:.2f}"
    if (matched_index := matches.matched_indices[index]) not in (-1, object_index):
        corners = matches.ground_truth.corners
        iou = compute_polygon_iou(corners[[object_index]], corners[[matched_index]])[0]
        if iou <= MATCH_IOU_THRESHOLD:
            return "one box covers both this label and its neighbor"
        if is_same_class[best]:
            return f"a duplicate label: the box matched another label, at IoU {iou:.2f} with this one"
        return f"also labeled as {class_name}, and detected as that"
    if is_same_class[best]:
        return f"detected only at score {score:.2f}"
    return f"detected as {class_name}, at score {score:.2f}"


def describe_false_positive(matches: DetectionMatches, detection_index: int) -> str:
    if matches.matched_indices[detection_index] >= 0:
        return "a duplicate detection"
    indices, ious = _find_overlaps(matches.detections, detection_index, matches.ground_truth)
    if not len(indices):
        return "on background"
    label, iou = matches.ground_truth.labels[indices[ious.argmax()]], ious.max()
    if label == matches.detections.labels[detection_index]:
        return f"a localization error, at IoU {iou:.2f}"
    class_name = matches.class_names[label]
    if iou > MATCH_IOU_THRESHOLD:
        return f"labeled as {class_name}"
    return f"on a label of {class_name}, at IoU {iou:.2f}"


def _find_overlaps(
    boxes: ConcatenatedBoxes, index: int, other_boxes: ConcatenatedBoxes
) -> tuple[IndexArray, FloatArray]:
    """Return the ascending indices and the IoUs of the `other_boxes` that overlap `boxes[index]`."""
    indices = np.flatnonzero(other_boxes.scene_indices == boxes.scene_indices[index])
    corners = other_boxes.corners[indices]
    ious = compute_polygon_iou(np.broadcast_to(boxes.corners[index], corners.shape), corners)
    return indices[ious >= _MIN_IOU], ious[ious >= _MIN_IOU]
