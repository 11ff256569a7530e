"""Score a model that was trained without DOTA on DOTA's classes: `python -m benchmarks.aerial MODEL DOTA`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from d2q import Detector
from d2q.data import Scene, load_dataset
from d2q.data.structures import Detections
from d2q.evaluation.matching import IGNORED, TRUE_POSITIVE
from d2q.evaluation.metrics import evaluate_detections
from d2q.geometry import apply_polygon_nms
from d2q.inference.evaluation import predict_scenes

HEADLINE_CLASSES = ("plane", "ship", "vehicle", "tennis-court", "storage-tank")
# The two sets draw the line between small and large vehicles differently, so both are merged.
COMMON_NAMES = dict.fromkeys(["car", "truck", "small-vehicle", "large-vehicle"], "vehicle") | {
    "soccer-field": "soccer-ball-field",
    "running-track": "ground-track-field",
    "jetty": "harbor",
}


def map_labels(source_names: Sequence[str], class_names: Sequence[str]) -> np.ndarray:
    """Return the index in `class_names` of each of `source_names`, or -1."""
    names = [COMMON_NAMES.get(name, name) for name in source_names]
    return np.array([class_names.index(name) if name in class_names else -1 for name in names])


def merge_detection_classes(detections: Detections, class_names: tuple[str, ...]) -> Detections:
    labels = map_labels(detections.class_names, class_names)[detections.labels]
    heading_classes = tuple(COMMON_NAMES.get(name, name) for name in detections.heading_classes)
    merged = replace(detections, labels=labels, class_names=class_names, heading_classes=heading_classes)
    merged = merged[labels >= 0]
    return merged[apply_polygon_nms(merged.corners, merged.scores, 0.5, merged.labels)]


def load_scenes(root: str, split: str, step: int) -> tuple[list[Scene], tuple[str, ...]]:
    dataset = load_dataset(root)
    class_names = tuple(dict.fromkeys(COMMON_NAMES.get(name, name) for name in dataset.class_names))
    label_map = map_labels(dataset.class_names, class_names)
    return [replace(s, labels=label_map[s.labels]) for s in dataset.get_split(split)[::step]], class_names


def print_scores(detector: Detector, scenes: Sequence[Scene], class_names: tuple[str, ...]) -> None:
    """Print each class's area AP50, and its F1 and heading accuracy at the model's own thresholds."""
    all_detections, min_scores = predict_scenes(detector, scenes), detector.card.resolve_min_scores(None)
    kept_detections = {name: d[d.scores >= min_scores[d.labels]] for name, d in all_detections.items()}
    (_, metrics), (matches, kept_metrics) = (
        evaluate_detections(
            {name: merge_detection_classes(d, class_names) for name, d in detections.items()},
            scenes,
            class_names,
            heading_classes=("plane", "ship", "vehicle"),
        )
        for detections in (all_detections, kept_detections)
    )
    rows, outcomes = {}, matches.compute_outcomes()
    for name, row in metrics.class_metrics.items():
        class_outcomes = outcomes[matches.detections.labels == class_names.index(name)]
        f1 = (
            2
            * np.sum(class_outcomes == TRUE_POSITIVE)
            / (np.sum(class_outcomes != IGNORED) + row.object_count)
        )
        if row.detection_count:
            rows[name] = row.ap50, f1, kept_metrics.heading_accuracies.get(name, np.nan)
    means = map(fmean, zip(*(rows[name] for name in HEADLINE_CLASSES), strict=True))
    print(f"{len(scenes)} scenes\n\n| class | AP50 | F1 | headings within 30°, % |\n|---|--:|--:|--:|")
    for name, (ap50, f1, heading_accuracy) in [
        *rows.items(),
        ("mean of " + ", ".join(HEADLINE_CLASSES), means),
    ]:
        print(f"| {name} | {ap50:.1f} | {f1:.2f} | {heading_accuracy:.1f} |".replace("nan", ""))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dota_root")
    parser.add_argument("--split", default="val")
    parser.add_argument("--step", type=int, default=1, help="use every STEP-th scene")
    options = parser.parse_args()
    print_scores(Detector.load(options.model), *load_scenes(options.dota_root, options.split, options.step))
