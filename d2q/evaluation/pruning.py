"""Dropping the low-scoring detections of a large split that cannot affect AP measurably."""

from collections.abc import Mapping

import numpy as np

from d2q.data.structures import Detections

# AP gains at most the precision at each rank. A class with N objects has precision below N / K after rank K,
# so a limit that is a large multiple of N costs little, whatever the scale of the scores.
MIN_TOPK_PER_CLASS = 10_000  # so that small splits lose nothing
DETECTIONS_PER_SCENE = 20
DETECTIONS_PER_OBJECT = 8
OBJECT_SCORE_RATIO = 0.5  # detections with this ratio to their class's top score estimate its object count


def prune_detections(detections: Mapping[str, Detections]) -> dict[str, Detections]:
    """Each class's highest-scoring detections over all the scenes, by scene name. It needs no labels."""
    scores = np.concatenate([np.zeros(0), *(scene.scores for scene in detections.values())])
    labels = np.concatenate([np.zeros(0, np.int64), *(scene.labels for scene in detections.values())])
    min_scores = np.full(labels.max(initial=0) + 1, -np.inf)
    for label in np.unique(labels):
        class_scores = scores[labels == label]
        object_count = np.count_nonzero(class_scores >= OBJECT_SCORE_RATIO * class_scores.max())
        topk = (
            max(MIN_TOPK_PER_CLASS, DETECTIONS_PER_SCENE * len(detections))
            + DETECTIONS_PER_OBJECT * object_count
        )
        if topk < len(class_scores):
            min_scores[label] = np.partition(class_scores, -topk)[-topk]
    return {name: scene[scene.scores >= min_scores[scene.labels]] for name, scene in detections.items()}
