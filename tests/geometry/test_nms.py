import numpy as np
import pytest
import shapely

from d2q.errors import UserError
from d2q.geometry import apply_polygon_nms, nms
from d2q.geometry.boxes import convert_boxes_to_corners


def apply_reference_nms(corners, scores, iou, groups):
    polygons, kept = shapely.polygons(corners), []
    for index in np.argsort(-scores, kind="stable"):
        candidates = polygons[[other for other in kept if groups[other] == groups[index]]]
        candidates = candidates[shapely.intersects(candidates, polygons[index])]
        intersections = shapely.area(shapely.intersection(candidates, polygons[index]))
        if not (
            intersections / (shapely.area(candidates) + polygons[index].area - intersections) > iou
        ).any():
            kept.append(index)
    return kept


@pytest.mark.parametrize(
    ("extent", "iou", "class_count"), [(60, 0.3, 1), (400, 0.1, 1), (150, 0.5, 7), (300, 0, 3)]
)
def test_nms_matches_reference_implementation(extent, iou, class_count, monkeypatch):
    monkeypatch.setattr(nms, "_BOXES_PER_TREE", 200)
    rng = np.random.default_rng(extent)
    corners = convert_boxes_to_corners(
        rng.uniform([0, 0, 10, 4, 0], [extent, extent, 50, 20, np.pi], (700, 5))
    )
    scores, groups = rng.random(700).round(2), rng.integers(0, class_count, 700)  # rounded, to make ties
    assert apply_polygon_nms(corners, scores, iou, groups).tolist() == apply_reference_nms(
        corners, scores, iou, groups
    )


def test_suppressed_box_does_not_suppress_others():
    boxes = convert_boxes_to_corners([[x, 0, 10, 10, 0] for x in (0, 4, 8)])
    assert apply_polygon_nms(boxes.reshape(3, 8).tolist(), [0.9, 0.8, 0.7], 0.3).tolist() == [0, 2]


def test_box_is_kept_when_iou_equals_threshold():
    boxes = convert_boxes_to_corners([[0, 0, 4, 4, 0], [1, 0, 2, 4, 0]])
    assert apply_polygon_nms(boxes, [0.5, 0.9], 0.5).tolist() == [1, 0]
    assert apply_polygon_nms(boxes, [0.5, 0.9], 0.49).tolist() == [1]


def test_identical_boxes_reduce_to_highest_score():
    boxes = np.repeat(convert_boxes_to_corners([5, 5, 10, 4, 1]), 50_000, axis=0)
    assert apply_polygon_nms(boxes, np.arange(50_000), 0.5).tolist() == [49_999]


def test_empty_input_and_zero_area_boxes():
    assert apply_polygon_nms([], [], 0.5).tolist() == []
    assert apply_polygon_nms(np.zeros((2, 4, 2)), [0.1, 0.2], 0.5).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("corners", "scores", "iou"),
    [(np.full((1, 8), np.nan), [1], 0.5), (np.ones((2, 8)), [1], 0.5), (np.ones((1, 8)), [1], 30)],
)
def test_invalid_input_raises_user_error(corners, scores, iou):
    with pytest.raises(UserError):
        apply_polygon_nms(corners, scores, iou)
