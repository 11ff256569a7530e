"""Precision, recall and F1 as functions of the score threshold, and threshold selection."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from d2q.data.protocols import build_label_map
from d2q.evaluation.matching import IGNORED, TRUE_POSITIVE, DetectionMatches
from d2q.geometry import apply_polygon_nms
from d2q.geometry.boxes import FloatArray
from d2q.geometry.overlap import IndexArray

MIN_CLASS_OBJECT_COUNT = 20  # for a per-class threshold
MIN_SCORE_THRESHOLD = 0.1
CLASS_AGNOSTIC_IOU_THRESHOLD = (
    0.6  # of class-agnostic NMS; a soccer field inside its running track has a lower IoU
)
DEFAULT_MIN_SCORE = 0.3  # without validation data, or without a true positive in it


class ThresholdCurve(NamedTuple):
    """Precision, recall and F1 in percent, at each distinct score as the threshold, in descending order."""

    score: FloatArray
    precision: FloatArray
    recall: FloatArray
    f1: FloatArray

    @classmethod
    def from_outcomes(
        cls, scores: FloatArray, outcomes: NDArray[np.int8], object_count: int
    ) -> "ThresholdCurve":
        scores, outcomes = scores[outcomes != IGNORED], outcomes[outcomes != IGNORED]
        last_indices = np.flatnonzero(np.diff(scores, append=-np.inf))
        numerators = 100 * np.cumsum(outcomes == TRUE_POSITIVE)[last_indices]
        precision, recall = numerators / (last_indices + 1), numerators / max(object_count, 1)
        return cls(
            scores[last_indices], precision, recall, 2 * numerators / (last_indices + 1 + object_count)
        )

    def select_best_threshold(self) -> float | None:
        """Return the midpoint between the score with the highest F1 and the next lower score."""
        if not self.f1.any():
            return None
        midpoint = np.append(self.score, 0)[self.f1.argmax() :][:2].mean()
        return round(max(float(midpoint), MIN_SCORE_THRESHOLD), 3)


def compute_kept_mask(
    corners: FloatArray, scores: FloatArray, min_scores: FloatArray, image_indices: IndexArray
) -> NDArray[np.bool_]:
    """Apply prediction's filters to `corners` `[N, 4, 2]`: `min_scores` `[N]`, then class-agnostic NMS."""
    indices = np.flatnonzero(scores >= min_scores)
    keep = apply_polygon_nms(
        corners[indices], scores[indices], CLASS_AGNOSTIC_IOU_THRESHOLD, image_indices[indices]
    )
    is_kept = np.zeros(len(scores), bool)
    is_kept[indices[keep]] = True
    return is_kept


def format_min_score(min_score: float) -> str:
    """Format with two decimals, or the three of `ThresholdCurve.select_best_threshold` if needed."""
    return f"{min_score:.3f}".removesuffix("0")


def select_min_scores(matches: DetectionMatches, class_names: Sequence[str]) -> tuple[float, ...] | None:
    """Return the threshold with the highest F1 for each of `class_names`, or None without a true positive.

    Classes with fewer than MIN_CLASS_OBJECT_COUNT objects take the best threshold over all classes.
    """
    outcomes, counts = matches.compute_outcomes(), matches.count_objects().tolist()
    default = ThresholdCurve.from_outcomes(matches.scores, outcomes, sum(counts)).select_best_threshold()
    if default is None:
        return None
    thresholds = {}
    for label, count in enumerate(counts):
        if count >= MIN_CLASS_OBJECT_COUNT:
            mask = matches.detections.labels == label
            curve = ThresholdCurve.from_outcomes(matches.scores[mask], outcomes[mask], count)
            thresholds[label] = curve.select_best_threshold()
    labels = build_label_map(tuple(class_names), matches.class_names).tolist()
    return tuple(thresholds.get(label) or default for label in labels)
