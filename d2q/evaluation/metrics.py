"""Precision-recall curves, and average precision (AP) by class."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d2q.data.protocols import EvaluationProtocol, build_label_map, get_protocol
from d2q.data.structures import Detections, Scene
from d2q.errors import UserError
from d2q.evaluation.matching import IGNORED, TRUE_POSITIVE, DetectionMatches, match_detections
from d2q.geometry.boxes import FloatArray
from d2q.geometry.headings import compute_heading_differences, compute_headings

AP_METHODS = {"voc07": "11-point", "area": "area"}
MAX_HEADING_ERROR = 30  # degrees
_IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
_Z_95 = 1.96  # standard deviations of a two-sided 95% interval
# As in the devkit, rounding puts 0.3, 0.6 and 0.7 one ulp too high. Published scores depend on that.
_VOC07_RECALL_THRESHOLDS = np.arange(0.0, 1.1, 0.1)


class PrecisionRecallCurve(NamedTuple):
    """One point per true positive. `precision` is interpolated: the maximum at that recall or above."""

    recall: FloatArray
    precision: FloatArray

    @classmethod
    def from_outcomes(cls, outcomes: NDArray[np.int8], object_count: int) -> "PrecisionRecallCurve":
        """`outcomes` `[D]` are from `DetectionMatches.compute_outcomes`, in descending order of score."""
        ranks = np.flatnonzero(outcomes[outcomes != IGNORED] == TRUE_POSITIVE) + 1
        true_positives = np.arange(1, len(ranks) + 1)
        return cls(
            true_positives / max(object_count, 1), np.maximum.accumulate((true_positives / ranks)[::-1])[::-1]
        )

    def interpolate_precision(self, recalls: FloatArray) -> FloatArray:
        return np.append(self.precision, 0.0)[np.searchsorted(self.recall, recalls)]

    def compute_average_precision(self, method: str) -> float:
        """Return the AP in percent. `method` is a key of AP_METHODS."""
        if method == "voc07":
            return 100 * float(self.interpolate_precision(_VOC07_RECALL_THRESHOLDS).mean())
        return 100 * float((np.diff(self.recall, prepend=0.0) * self.precision).sum())


class ClassMetrics(NamedTuple):
    """Counts, then percentages: the protocol's AP, and area AP at IoU 0.5, 0.75 and over 0.5 to 0.95."""

    object_count: int
    detection_count: int
    recall: float
    ap: float
    ap50: float
    ap75: float
    ap50_95: float


@dataclass(frozen=True)
class DetectionMetrics:
    protocol: EvaluationProtocol
    ap_method: str  # a key of AP_METHODS
    task: int
    class_metrics: dict[str, ClassMetrics]
    classes_without_objects: tuple[str, ...]  # AP 0 under a DOTA protocol; excluded otherwise
    # By class: the percentage of true positives whose heading is within MAX_HEADING_ERROR of the label's.
    heading_accuracies: dict[str, float] = field(default_factory=dict)

    def __repr__(self) -> str:
        mean = self.mean
        return f"<DetectionMetrics: mAP {mean.ap:.2f}, AP75 {mean.ap75:.2f}, {mean.object_count:,} objects>"

    @property
    def mean(self) -> ClassMetrics:
        """The counts summed, and the percentages averaged, over the classes."""
        object_counts, detection_counts, *percentages = zip(*self.class_metrics.values(), strict=True)
        return ClassMetrics(sum(object_counts), sum(detection_counts), *map(fmean, percentages))

    @property
    def map_interval(self) -> tuple[float, float]:
        """An approximate 95% confidence interval of the mAP, in percent, for independent objects.

        It is Wilson's interval for a proportion. A bootstrap would give a perfect score zero width.
        """
        rows = [row for row in self.class_metrics.values() if row.object_count]
        mean = fmean(row.ap for row in rows) / 100
        # Classes weigh equally in the mean, so the rare ones decide the effective number of objects.
        effective_count = len(rows) ** 2 / sum(1 / row.object_count for row in rows)
        z_squared_over_n = _Z_95**2 / effective_count
        center = (mean + z_squared_over_n / 2) / (1 + z_squared_over_n)
        radius = math.sqrt(z_squared_over_n * mean * (1 - mean) + z_squared_over_n**2 / 4) / (
            1 + z_squared_over_n
        )
        scale = 100 * len(rows) / len(self.class_metrics)  # a class without objects is exactly 0
        return scale * max(center - radius, 0), scale * min(center + radius, 1)

    @property
    def confidence_interval_text(self) -> str:
        (low, high), object_count = self.map_interval, self.mean.object_count
        count_text = f"{object_count:,} object{'s' * (object_count > 1)}"
        return f"From {count_text}, the 95% confidence interval of the mAP is {low:.0f} to {high:.0f}."

    @property
    def title(self) -> str:
        difficult = "ignored" if self.protocol.ignores_difficult else "counted"
        return (
            f"Protocol {self.protocol.name}, Task {self.task}: "
            f"{AP_METHODS[self.ap_method]} AP at IoU 0.5, difficult objects {difficult}"
        )

    @property
    def footnote(self) -> str:
        if not self.classes_without_objects:
            return ""
        treatment = "counted as 0" if self.protocol.class_names else "excluded"
        return f"No labeled objects, so {treatment}: {', '.join(self.classes_without_objects)}"

    @property
    def heading_note(self) -> str:
        note = f"The heading column is the percentage of true positives within {MAX_HEADING_ERROR} degrees."
        return note if self.heading_accuracies else ""

    def to_json(self) -> dict[str, Any]:
        mean = self.mean
        return {
            "mAP": mean.ap,
            "mAP_interval": list(self.map_interval),
            "objects": mean.object_count,
            "classes": {name: row.ap for name, row in self.class_metrics.items()},
            "AP50": mean.ap50,
            "AP75": mean.ap75,
            "AP50:95": mean.ap50_95,
            "protocol": self.protocol.name,
            "ap": self.ap_method,
            "task": self.task,
            "classes_without_objects": list(self.classes_without_objects),
        } | ({"heading_accuracy": dict(self.heading_accuracies)} if self.heading_accuracies else {})

    def format_rows(self) -> list[list[str]]:
        """Return the table's cells: a header row, one row per class, and the mean."""
        header = ["class", "objects", "detections", "recall", "AP", "area AP50", "AP75", "AP50:95"]
        rows = [header] + [
            [name, *(f"{count:,}" for count in row[:2]), *(f"{value:.2f}" for value in row[2:])]
            for name, row in [*self.class_metrics.items(), ("all (mAP)", self.mean)]
        ]
        if accuracies := self.heading_accuracies:
            values = [*map(accuracies.get, self.class_metrics), fmean(accuracies.values())]
            cells = ["heading", *("-" if value is None else f"{value:.2f}" for value in values)]
            rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
        return rows

    def table(self) -> str:
        rows = self.format_rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        header, *body, mean = (
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows
        )
        separator = "-" * len(header)
        lines = [self.title, "", header, separator, *body, separator, mean, ""]
        notes = filter(None, (self.confidence_interval_text, self.heading_note, self.footnote))
        return "\n".join([*lines, *notes])


def score(
    detections: Mapping[str, Detections],
    scenes: Sequence[Scene],
    class_names: Sequence[str],
    protocol: str = "custom",
    ap: str | None = None,
    task: int = 1,
    heading_classes: Sequence[str] = (),
) -> DetectionMetrics:
    """Evaluate `detections`, keyed by scene name, against `scenes`, whose labels index `class_names`.

    `ap` is "voc07" or "area", and defaults to the protocol's. `task` 2 compares axis-aligned bounds.
    `heading_classes` are those whose labels have the front edge first.
    """
    return evaluate_detections(detections, scenes, class_names, protocol, ap, task, heading_classes)[1]


def evaluate_detections(
    detections: Mapping[str, Detections],
    scenes: Sequence[Scene],
    class_names: Sequence[str],
    protocol: str = "custom",
    ap: str | None = None,
    task: int = 1,
    heading_classes: Sequence[str] = (),
) -> tuple[DetectionMatches, DetectionMetrics]:
    """Like `score`, but also return the matches from which the metrics were computed."""
    if ap is not None and ap not in AP_METHODS:
        raise UserError(f"ap must be {' or '.join(AP_METHODS)}, got {ap!r}")
    if task not in (1, 2):
        raise UserError(f"task must be 1 (oriented boxes) or 2 (axis-aligned boxes), got {task!r}")
    resolved = get_protocol(protocol)
    matches = match_detections(detections, scenes, class_names, resolved, task)
    metrics = compute_metrics(matches, resolved, ap or resolved.ap_method, task)
    accuracies = compute_heading_accuracies(matches, heading_classes) if task == 1 else {}
    return matches, replace(metrics, heading_accuracies=accuracies)


def compute_heading_accuracies(matches: DetectionMatches, heading_classes: Sequence[str]) -> dict[str, float]:
    """Return `DetectionMetrics.heading_accuracies`, for the `heading_classes` that have true positives."""
    heading_labels = build_label_map(tuple(heading_classes), matches.class_names)
    is_scored = matches.has_heading & np.isin(matches.detections.labels, heading_labels)
    is_scored &= matches.compute_outcomes() == TRUE_POSITIVE
    boxes, objects = matches.detections[is_scored], matches.ground_truth[matches.matched_indices[is_scored]]
    errors = compute_heading_differences(compute_headings(boxes.corners), compute_headings(objects.corners))
    return {
        matches.class_names[label]: 100 * float((errors[boxes.labels == label] <= MAX_HEADING_ERROR).mean())
        for label in np.unique(boxes.labels).tolist()
    }


def compute_metrics(
    matches: DetectionMatches, protocol: EvaluationProtocol, ap_method: str, task: int = 1
) -> DetectionMetrics:
    counts = matches.count_objects().tolist()
    if not any(counts):
        raise UserError("the labels contain no objects to score against")
    outcomes = [matches.compute_outcomes(iou) for iou in _IOU_THRESHOLDS]
    classes = {}
    for label, (name, object_count) in enumerate(zip(matches.class_names, counts, strict=True)):
        if object_count or protocol.class_names:
            indices = np.flatnonzero(matches.detections.labels == label)
            curves = [PrecisionRecallCurve.from_outcomes(row[indices], object_count) for row in outcomes]
            all_point_aps = [curve.compute_average_precision("area") for curve in curves]
            recall = 100 * float(curves[0].recall.max(initial=0))
            aps = (
                curves[0].compute_average_precision(ap_method),
                all_point_aps[0],
                all_point_aps[5],
                fmean(all_point_aps),
            )
            classes[name] = ClassMetrics(object_count, len(indices), recall, *aps)
    empty_classes = tuple(name for name, count in zip(matches.class_names, counts, strict=True) if not count)
    return DetectionMetrics(protocol, ap_method, task, classes, empty_classes)
