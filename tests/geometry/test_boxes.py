import cv2
import numpy as np
import pytest
import shapely

from d2q.geometry.boxes import (
    compute_axis_aligned_bounds,
    compute_enclosing_box,
    compute_min_area_rectangles,
    compute_signed_areas,
    convert_boxes_to_corners,
    convert_corners_to_boxes,
    convert_corners_to_detectron2,
    convert_detectron2_to_corners,
    normalize_quadrilaterals,
)

BOXES = np.random.default_rng(0).uniform([0, 0, 1, 1, -7], [2e4, 2e4, 300, 300, 7], (500, 5))


def compute_max_hausdorff_distance(first, second):
    return shapely.hausdorff_distance(shapely.multipoints(first), shapely.multipoints(second)).max()


def test_corners_match_opencv_box_points():
    expected = [cv2.boxPoints(((x, y), (w, h), np.degrees(angle))) for x, y, w, h, angle in BOXES]
    assert compute_max_hausdorff_distance(convert_boxes_to_corners(BOXES), expected) < 0.01


def test_signed_areas_and_bounds_match_box_dimensions():
    corners = convert_boxes_to_corners(BOXES)
    np.testing.assert_allclose(compute_signed_areas(corners), BOXES[:, 2] * BOXES[:, 3])
    np.testing.assert_allclose(compute_signed_areas(corners[:, ::-1]), -BOXES[:, 2] * BOXES[:, 3])
    np.testing.assert_array_equal(
        compute_axis_aligned_bounds(corners), shapely.bounds(shapely.polygons(corners))
    )


def test_angles_round_trip():
    corners = convert_boxes_to_corners(BOXES)
    boxes = convert_corners_to_boxes(corners)
    assert (boxes[:, 2] >= boxes[:, 3]).all() and (np.abs(boxes[:, 4]) <= np.pi / 2).all()
    assert compute_max_hausdorff_distance(convert_boxes_to_corners(boxes), corners) < 1e-8
    assert (
        compute_max_hausdorff_distance(
            convert_detectron2_to_corners(convert_corners_to_detectron2(corners)), corners
        )
        < 1e-8
    )


def test_detectron2_angles_are_counterclockwise():
    # The worked example in the documentation of Detectron2's RotatedBoxes.
    expected = [[4, 5], [4, 1], [6, 1], [6, 5]]
    np.testing.assert_allclose(convert_detectron2_to_corners([5, 3, 4, 2, 90])[0], expected)


def test_normalized_quadrilaterals_are_simple_and_clockwise():
    corners = np.random.default_rng(1).uniform(0, 100, (2000, 4, 2))
    actual = normalize_quadrilaterals(corners)
    polygons, was_simple = shapely.polygons(actual), shapely.is_valid(shapely.polygons(corners))
    assert shapely.is_valid(polygons).all() and (compute_signed_areas(actual) > 0).all()
    assert compute_max_hausdorff_distance(actual, corners) == 0
    np.testing.assert_allclose(actual[was_simple, :2].sum(axis=1), corners[was_simple, :2].sum(axis=1))
    assert shapely.equals(polygons[was_simple], shapely.polygons(corners[was_simple])).all()


def test_min_area_rectangles_match_opencv():
    rng = np.random.default_rng(0)
    polygons = [rng.uniform(0, 50, (count, 2)) for count in rng.integers(3, 40, 100)]
    rectangles = compute_min_area_rectangles(np.concatenate(polygons) + 2e4, list(map(len, polygons))) - 2e4
    for points, box in zip(polygons, shapely.polygons(rectangles), strict=True):
        assert box.area == pytest.approx(np.prod(cv2.minAreaRect(points.astype(np.float32))[1]), rel=1e-4)
        assert box.buffer(1e-6).contains(shapely.multipoints(points))


def test_enclosing_box_keeps_a_quadrilateral():
    kite = [[0, 0], [4, 1], [5, 5], [1, 4]]
    assert compute_enclosing_box([*kite, kite[0]]).tolist() == kite
    assert abs(compute_signed_areas(compute_enclosing_box([*kite, [0, 1]]))) > compute_signed_areas(
        np.array(kite)
    )


def test_min_area_rectangles_of_point_line_and_triangle():
    points = np.array([[1, 2], [1, 2], [3, 4], [5, 6], [0, 0], [4, 0], [0, 3]], float)
    assert np.abs(compute_signed_areas(compute_min_area_rectangles(points, [1, 3, 3]))) == pytest.approx(
        [0, 0, 12]
    )
