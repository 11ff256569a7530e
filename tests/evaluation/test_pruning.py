import numpy as np
import pytest

from d2q.data import Scene
from d2q.data.structures import Detections
from d2q.evaluation import score
from d2q.evaluation.pruning import prune_detections
from d2q.geometry.boxes import convert_boxes_to_corners

CLASS_NAMES = ("car", "helicopter")


def create_results(background_count, score_scale):
    """One scene of 500 cars and 20 helicopters. A tenth of the objects score like the background."""
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [500, 20])
    corners = convert_boxes_to_corners([[30 * index, 0, 20, 10, 0] for index in range(len(labels))])
    background = convert_boxes_to_corners(
        rng.uniform([0, 100, 9, 9, 0], [9000, 9000, 30, 30, 3], (background_count, 5))
    )
    object_scores = np.where(
        rng.random(len(labels)) < 0.1, rng.beta(2, 30, len(labels)), rng.beta(8, 3, len(labels))
    )
    detections = Detections(
        np.concatenate([corners, background]),
        score_scale * np.concatenate([object_scores, rng.beta(2, 30, background_count)]),
        np.concatenate([labels, rng.integers(2, size=background_count)]),
        CLASS_NAMES,
    )
    return {"a": detections}, [Scene("a", None, corners, labels, np.zeros(len(labels), bool))]


@pytest.mark.parametrize("score_scale", [1, 0.05])
def test_pruning_keeps_the_map_at_any_score_scale(score_scale):
    detections, scenes = create_results(120_000, score_scale)
    pruned = prune_detections(detections)
    assert len(pruned["a"]) < len(detections["a"]) / 4
    actual, expected = (score(results, scenes, CLASS_NAMES).mean.ap for results in (pruned, detections))
    assert expected - 0.1 < actual <= expected


def test_small_split_is_unchanged():
    detections, _ = create_results(15_000, 1)
    np.testing.assert_array_equal(prune_detections(detections)["a"].scores, detections["a"].scores)
