"""Rendering of the report's template, `page.html`."""

from collections.abc import Callable, Mapping
from pathlib import Path

import jinja2
import numpy as np
from numpy.typing import NDArray

from d2q.data.raster.reader import Raster, open_raster
from d2q.evaluation.matching import DetectionMatches
from d2q.evaluation.metrics import DetectionMetrics, PrecisionRecallCurve
from d2q.evaluation.report.charts import (
    Chart,
    build_line_chart,
    build_loss_charts,
    build_validation_chart,
    read_metric_history,
)
from d2q.evaluation.report.crops import CROP_SIZE, ErrorExample, extract_error_crops
from d2q.evaluation.report.error_analysis import (
    compute_ap_by_size,
    compute_errors,
    compute_operating_point,
    describe_false_negative,
    describe_false_positive,
    select_kept_detections,
    select_round_robin,
)
from d2q.evaluation.thresholds import ThresholdCurve, format_min_score
from d2q.filesystem.atomic import write_atomically
from d2q.geometry.boxes import FloatArray
from d2q.geometry.overlap import IndexArray

_MAX_CROP_COUNT = 12  # per error type


def write_report(
    path: Path,
    matches: DetectionMatches,
    metrics: DetectionMetrics,
    subtitle: str = "",
    metrics_file: Path | None = None,
    open_image: Callable[[Path], Raster] = open_raster,
    model_min_scores: Mapping[str, float] | None = None,
) -> None:
    """Write the HTML report. `subtitle` names the model and data; `metrics_file` adds training curves.

    Errors are counted at `model_min_scores`, the thresholds that prediction uses, keyed by class name.
    """
    outcomes, counts = matches.compute_outcomes(), matches.count_objects()
    detections, class_names = matches.detections, matches.class_names
    class_charts = {
        class_names[label]: _build_precision_recall_chart(outcomes[detections.labels == label], counts[label])
        for label in np.flatnonzero(counts)
    }
    history = read_metric_history(metrics_file) if metrics_file and metrics_file.is_file() else {}

    min_scores, is_kept = select_kept_detections(matches, model_min_scores)
    errors = compute_errors(matches, outcomes, is_kept)
    false_negatives = _select_false_negatives(matches, errors.false_negatives, is_kept)
    false_positives = _select_false_positives(matches, errors.false_positives)
    crops = extract_error_crops(false_negatives + false_positives, matches, is_kept, open_image)
    thresholds = ThresholdCurve.from_outcomes(matches.scores, outcomes, int(counts.sum()))
    confusion = errors.confusion_matrix
    matrix_labels = np.flatnonzero((confusion.sum(axis=0) + confusion.sum(axis=1))[:-1]).tolist()

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        metrics=metrics,
        scene_count=len({scene.name for scene in matches.scenes}),
        class_charts=class_charts,
        has_model=model_min_scores is not None,
        min_scores={name: _format_range(min_scores[[label]]) for label, name in enumerate(class_names)},
        min_score_range=_format_range(min_scores),
        operating_point=compute_operating_point(matches, outcomes, is_kept),
        threshold_chart=_build_threshold_chart(thresholds) if thresholds.f1.any() else None,
        ap_by_size=compute_ap_by_size(matches, outcomes, metrics.ap_method),
        confusion_names=[class_names[label] for label in matrix_labels],
        confusion=confusion[np.ix_([*matrix_labels, -1], [*matrix_labels, -1])].tolist(),
        subtitle=subtitle,
        loss_charts=build_loss_charts(history),
        validation_chart=build_validation_chart(history),
        errors=errors,
        false_negatives=crops[: len(false_negatives)],
        false_positives=crops[len(false_negatives) :],
        crop_size=CROP_SIZE,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


def _build_precision_recall_chart(outcomes: NDArray[np.int8], object_count: int) -> Chart:
    curve = PrecisionRecallCurve.from_outcomes(outcomes, object_count)
    recall = np.repeat(np.append(0.0, curve.recall), 2)[1:]  # a step function that ends at precision 0
    precision = np.append(np.repeat(curve.precision, 2), 0.0)
    return build_line_chart({"precision": (100 * recall, 100 * precision)}, 100, 100)


def _build_threshold_chart(thresholds: ThresholdCurve) -> Chart:
    max_score = float(thresholds.score.max(initial=1.0))
    # Most detections score low, so sample evenly by score and not by rank.
    counts = np.unique(np.searchsorted(-thresholds.score, -np.linspace(0, max_score, 200), side="right"))
    score, precision, recall, f1 = (values[counts[counts > 0] - 1] for values in thresholds)
    lines = {"F1": (score, f1), "precision": (score, precision), "recall": (score, recall)}
    return build_line_chart(lines, max_score, 100)


def _format_range(min_scores: FloatArray) -> str:
    values = np.unique(min_scores[~np.isnan(min_scores)]).tolist()
    return " to ".join(map(format_min_score, values[:: max(len(values) - 1, 1)]))


def _select_false_negatives(
    matches: DetectionMatches, indices: IndexArray, is_kept: NDArray[np.bool_]
) -> list[ErrorExample]:
    boxes, examples = matches.ground_truth, []
    for index in indices[select_round_robin(boxes.labels[indices], _MAX_CROP_COUNT)]:
        title = matches.class_names[boxes.labels[index]]
        caption = describe_false_negative(matches, index, is_kept)
        examples.append(ErrorExample(boxes.scene_indices[index], boxes.corners[index], title, caption))
    return examples


def _select_false_positives(matches: DetectionMatches, indices: IndexArray) -> list[ErrorExample]:
    boxes, examples = matches.detections, []
    for index in indices[select_round_robin(boxes.labels[indices], _MAX_CROP_COUNT)]:
        title = f"{matches.class_names[boxes.labels[index]]} {matches.scores[index]:.2f}"
        caption = describe_false_positive(matches, index)
        examples.append(ErrorExample(boxes.scene_indices[index], boxes.corners[index], title, caption))
    return examples
