import numpy as np
import pytest
import shapely

from d2q.geometry import compute_intersection_areas, compute_polygon_iou
from d2q.geometry.boxes import convert_boxes_to_corners


def filter_valid_pairs(first, second):
    valid = shapely.is_valid(shapely.polygons(first)) & shapely.is_valid(shapely.polygons(second))
    return first[valid], second[valid]


def compute_shapely_intersection_areas(first, second):
    return shapely.area(shapely.intersection(shapely.polygons(first), shapely.polygons(second)))


@pytest.mark.parametrize("offset", [0, 20_000])
def test_intersection_of_simple_quadrilaterals_matches_shapely(offset):
    """Random corners give both windings, and many concave shapes."""
    first, second = filter_valid_pairs(*np.random.default_rng(0).uniform(0, 50, (2, 8000, 4, 2)) + offset)
    assert len(first) > 1000
    np.testing.assert_allclose(
        compute_intersection_areas(first, second),
        compute_shapely_intersection_areas(first, second),
        atol=1e-7,
    )


def test_intersection_with_shared_edges_and_repeated_corners_matches_shapely():
    first, second = filter_valid_pairs(
        *np.random.default_rng(1).integers(0, 4, (2, 20_000, 4, 2)).astype(float)
    )
    assert len(first) > 1000
    np.testing.assert_allclose(
        compute_intersection_areas(first, second),
        compute_shapely_intersection_areas(first, second),
        atol=1e-9,
    )


@pytest.mark.parametrize("angle", [0, 1e-15, 1e-9, 0.3, np.pi / 4, np.pi / 2])
def test_iou_is_invariant_to_corner_order(angle):
    box = convert_boxes_to_corners([19_000, 19_000, 6, 1, angle])
    for reordered in (box, box[:, ::-1], np.roll(box, 1, axis=1)):
        assert compute_polygon_iou(box, reordered) == pytest.approx(1, abs=1e-9)


def test_iou_matches_analytic_values():
    square = convert_boxes_to_corners([0, 0, 2, 2, 0])
    assert compute_polygon_iou(square, convert_boxes_to_corners([0, 0, 2, 2, np.pi / 4])) == pytest.approx(
        2**-0.5
    )
    assert compute_polygon_iou(square, convert_boxes_to_corners([0.5, 0, 1, 2, 0])) == 0.5
    assert compute_polygon_iou(square * 0, square * 0) == 0
    assert compute_polygon_iou(square[:0], square[:0]).shape == (0,)
