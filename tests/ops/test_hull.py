import cv2
import numpy as np
import pytest
import shapely
import torch

from d2q.geometry.boxes import compute_signed_areas, convert_boxes_to_corners
from d2q.ops import convex_giou, convex_iou, min_area_rect


def compute_shapely_ious(points, polygons):
    """IoU and GIoU of aligned pairs."""
    points, polygons = points.double().cpu().numpy(), polygons.double().cpu().numpy()
    points, polygons = points - polygons[:, :1], polygons - polygons[:, :1]
    first, second, enclosing = (
        shapely.convex_hull(shapely.multipoints(point_set))
        for point_set in (points, polygons, np.concatenate([points, polygons], 1))
    )
    intersection = shapely.area(shapely.intersection(first, second, grid_size=1e-9))
    union_area = shapely.area(first) + shapely.area(second) - intersection
    return intersection / union_area, intersection / union_area - 1 + union_area / shapely.area(enclosing)


def assert_matches_shapely(points, polygons, device):
    points, polygons = (
        torch.tensor(np.array(array), dtype=torch.float32, device=device) for array in (points, polygons)
    )
    for op, expected in zip((convex_iou, convex_giou), compute_shapely_ious(points, polygons), strict=True):
        np.testing.assert_allclose(op(points, polygons, aligned=True).cpu(), expected, atol=1e-4)
        np.testing.assert_allclose(
            op(points[:, None], polygons[:, None]).flatten().cpu(), expected, atol=1e-4
        )


def sample_boxes(rng, count, center=0, size=None):
    sizes = rng.uniform(4, 80, (count, 2)) if size is None else np.tile(size, (count, 1))
    centers = center + rng.uniform(-20, 20, (count, 2))
    return convert_boxes_to_corners(np.column_stack([centers, sizes, rng.uniform(-4, 4, count)]))


def build_point_grid(boxes):
    return np.concatenate([boxes, (boxes + np.roll(boxes, 1, 1)) / 2, boxes.mean(1, keepdims=True)], 1)


def test_iou_and_giou_match_closed_form(device):
    square = torch.tensor([[[0.0, 0], [2, 0], [2, 2], [0, 2]]], device=device)
    # Intersection 1, union 7. The enclosing convex hull is a 3 x 3 square minus two corners of area 1/2.
    assert convex_iou(square + 1, square).item() == pytest.approx(1 / 7)
    assert convex_giou(square + 1, square).item() == pytest.approx(1 / 7 - 1 / 8)


@pytest.mark.parametrize("count", range(3, 17))
def test_random_point_sets_match_shapely(count, device):
    rng = np.random.default_rng(count)
    points = rng.normal(0, 15, (101, count, 2)) + rng.uniform(-60, 60, (101, 1, 2))
    assert_matches_shapely(points, sample_boxes(rng, 101), device)


@pytest.mark.parametrize("center", [0, 20_000])
@pytest.mark.parametrize("size", [None, (1, 6), (4, 400)])
def test_coincident_edges_match_shapely(center, size, device):
    rng = np.random.default_rng(0)
    boxes = sample_boxes(rng, 150, center, size)
    edge = boxes[:, 1:2] - boxes[:, :1]
    for points in (
        boxes,
        boxes[:, ::-1],
        boxes + edge,
        boxes + edge / 3,
        boxes + rng.normal(0, 1e-4, boxes.shape),
    ):
        assert_matches_shapely(points, boxes, device)
        assert_matches_shapely(build_point_grid(points), boxes[:, ::-1], device)
        assert_matches_shapely(np.tile(points, (1, 3, 1)), boxes[:, [0, 2, 1, 3]], device)


def test_degenerate_lattice_points_match_shapely(device):
    rng = np.random.default_rng(1)
    points, polygons = rng.integers(0, 4, (2000, 7, 2)), rng.integers(0, 4, (2000, 4, 2))
    has_area = shapely.area(shapely.convex_hull(shapely.multipoints(polygons))) > 0
    assert_matches_shapely(points[has_area], polygons[has_area], device)


def test_pairwise_matches_aligned_for_noncontiguous_input(device):
    rng = np.random.default_rng(2)
    points = torch.tensor(rng.normal(0, 30, (2, 9, 37, 2)), device=device).transpose(1, 2)
    polygons = torch.tensor(sample_boxes(rng, 22), device=device).view(2, 11, 4, 2)
    pairs = points[:, :, None].expand(-1, -1, 11, -1, -1), polygons[:, None].expand(-1, 37, -1, -1, -1)
    torch.testing.assert_close(convex_giou(points, polygons), convex_giou(*pairs, aligned=True))
    torch.testing.assert_close(convex_giou(points[1], polygons[1]), convex_giou(*pairs, aligned=True)[1])


@pytest.mark.parametrize("op", [convex_iou, convex_giou])
@pytest.mark.parametrize("count", [3, 4, 7, 9, 13])
def test_gradcheck(op, count, device):
    rng = np.random.default_rng(count)
    points = rng.normal(0, 12, (12, count, 2)) + rng.uniform(-40, 40, (12, 1, 2))
    polygons = torch.tensor(sample_boxes(rng, 12), device=device)
    points = torch.tensor(points, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda inputs: op(inputs, polygons, aligned=True), [points])


def test_zero_area_sets_have_finite_values_and_gradients(device):
    box = torch.tensor([[0.0, 0], [4, 0], [4, 2], [0, 2]], device=device)
    line = torch.linspace(0, 1, 4, device=device)[:, None] * torch.tensor([3.0, 7], device=device)
    shapes = torch.stack([box, box * 0, box * 0 + 1, line, line + 20_000, box * 1e-7, box * 1e-20])
    points = shapes.repeat_interleave(len(shapes), 0).requires_grad_()
    values = convex_giou(points, shapes.repeat(len(shapes), 1, 1), aligned=True)
    values.sum().backward()
    assert values.abs().max() <= 1 and points.grad.isfinite().all()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_nonfinite_point_gives_nan_only_for_its_set(value, device):
    points = torch.rand(10, 9, 2, device=device, generator=torch.Generator(device).manual_seed(0))
    polygons = points[:, :4].clone()
    points[range(9), range(9), 0] = value
    assert convex_giou(points, polygons, aligned=True).isnan().tolist() == [True] * 9 + [False]
    assert convex_iou(points, polygons).isnan().all(1).tolist() == [True] * 9 + [False]


def test_empty_input(device):
    points, polygons = torch.rand(3, 9, 2, device=device), torch.rand(2, 4, 2, device=device)
    assert convex_giou(points[:0], polygons).shape == (0, 2)
    assert convex_giou(points, polygons[:0]).shape == (3, 0)
    assert convex_iou(points[:0], polygons[:0], aligned=True).shape == (0,)
    assert min_area_rect(points[:0]).shape == (0, 4, 2)


def test_half_precision_input_is_computed_in_fp32(device):
    points = torch.rand(5, 9, 2, device=device).bfloat16()
    torch.testing.assert_close(
        convex_iou(points, points[:, :4]), convex_iou(points.float(), points[:, :4].float())
    )


def test_invalid_shapes_are_rejected():
    with pytest.raises(RuntimeError, match="3 to 16"):
        convex_iou(torch.rand(2, 17, 2), torch.rand(2, 4, 2))
    with pytest.raises(RuntimeError, match="polygons"):
        convex_iou(torch.rand(2, 9, 2), torch.rand(2, 5, 2))
    with pytest.raises(ValueError, match="incompatible shapes"):
        convex_iou(torch.rand(2, 9, 2), torch.rand(3, 4, 2), aligned=True)


def test_opcheck(device):
    points, polygons = torch.rand(5, 9, 2, device=device), torch.rand(5, 4, 2, device=device)
    torch.library.opcheck(torch.ops.d2q.hull_pairwise, (points[None], polygons[None], True))
    torch.library.opcheck(torch.ops.d2q.hull_aligned, (points.requires_grad_(), polygons, True))


@pytest.mark.parametrize("count", [3, 4, 9, 16])
def test_min_area_rect_encloses_points_and_matches_opencv_area(count, device):
    rng = np.random.default_rng(count)
    points = (rng.normal(0, 1, (200, count, 2)) @ rng.normal(0, 20, (200, 2, 2)) + 500).astype(np.float32)
    points[0], points[1, 1:] = 7, points[1, 1]
    corners = min_area_rect(torch.tensor(points, device=device)).double().cpu().numpy()
    expected = [np.prod(cv2.minAreaRect(point_set)[1]) for point_set in points]
    np.testing.assert_allclose(compute_signed_areas(corners), expected, rtol=1e-3, atol=0.02)
    rectangles = shapely.convex_hull(shapely.multipoints(corners))
    assert shapely.distance(rectangles[:, None], shapely.points(points)).max() < 1e-3
