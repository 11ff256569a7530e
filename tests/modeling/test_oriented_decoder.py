"""The oriented decoder's geometry against Shapely, its target assignment, and rotation equivariance."""

import copy

import numpy as np
import pytest
import shapely
import torch
from torch.nn import functional as F

from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.modeling import SetCriterion, SmallConvNet, Targets, point_sets
from d2q.modeling.convolutions import C4Conv2d
from d2q.modeling.decoder_base import Predictions
from d2q.modeling.detector import DetectorOutputs
from d2q.modeling.oriented_decoder.boxes import OrientedBoxes
from d2q.modeling.oriented_decoder.heads import GridHead
from d2q.modeling.oriented_decoder.proposals import (
    TOPK_TOKENS_PER_OBJECT,
    Proposals,
    assign_tokens,
    decode_boxes,
    encode_boxes,
)
from d2q.modeling.tokens import TokenGrid


def build_corners(*rows):
    return torch.tensor(convert_boxes_to_corners(np.array(rows, float))).float()


@pytest.fixture
def rectangles():
    """Random angles, including squares and multiples of 45°."""
    rows = np.random.default_rng(0).uniform([0, 0, 4, 4, -7], [500, 500, 90, 90, 7], (300, 5))
    rows[:100, 3], rows[::3, 4] = rows[:100, 2], np.arange(100) * np.pi / 4
    return build_corners(*rows)


def compute_ious(first, second):
    first, second = shapely.polygons(first.numpy()), shapely.polygons(second.numpy())
    return shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))


def test_box_fit_recovers_rectangles_from_corners_and_grids(rectangles):
    for points in (rectangles, point_sets.build_point_grid(rectangles)):
        torch.testing.assert_close(
            OrientedBoxes.from_points(points).compute_corners(), rectangles, atol=1e-3, rtol=0
        )


def test_box_fit_to_noisy_points_has_higher_iou_than_min_area_rect(rectangles):
    noisy = point_sets.build_point_grid(rectangles) + torch.randn(
        300, 9, 2, generator=torch.Generator().manual_seed(0)
    )
    min_area_rectangles = shapely.oriented_envelope(shapely.multipoints(noisy.numpy()))
    envelopes = torch.tensor(shapely.get_coordinates(min_area_rectangles).reshape(-1, 5, 2))
    assert (
        compute_ious(GridHead.points_to_corners(noisy), rectangles).mean()
        > compute_ious(envelopes, rectangles).mean() + 0.02
    )


def test_box_fit_to_coincident_points_is_finite():
    assert OrientedBoxes.from_points(torch.full((9, 2), 7.0)).compute_corners().isfinite().all()


def test_box_encoding_round_trips_and_is_invariant_to_corner_order(rectangles):
    centers, sizes = rectangles.mean(1) + 5, torch.full((300,), 24.0)
    deltas = [
        encode_boxes(OrientedBoxes.from_points(rectangles.roll(k, 1)), centers, sizes) for k in range(4)
    ]
    torch.testing.assert_close(deltas[1:], deltas[:1] * 3, atol=1e-3, rtol=0)
    decoded = decode_boxes(deltas[0], centers, sizes)
    assert (
        compute_ious(decoded.compute_corners(), rectangles).min() > 0.999
        and (decoded.half_width >= decoded.half_height).all()
    )


@pytest.mark.parametrize("first_corner", range(4))
def test_point_loss_is_normalized_by_target_half_sides(first_corner):
    target, shifted = build_corners([50, 50, 80, 10, 0]), build_corners([54, 51, 80, 10, 0])
    loss = GridHead.compute_point_loss(point_sets.build_point_grid(shifted), target.roll(first_corner, 1))
    assert loss.item() == pytest.approx((4 / 40 + 1 / 5) / 2, abs=1e-5)


def test_c4_convolutions_are_rotation_equivariant():
    torch.manual_seed(0)
    layers = [
        C4Conv2d(3, 8, 3, 1, 1, invariant_channels=3),
        C4Conv2d(8, 8, 3, 2, 1, groups=8),
        C4Conv2d(8, 12, 3, 1, 1),
    ]
    network, image = torch.nn.Sequential(*layers), torch.randn(1, 3, 9, 9)
    expected = network(image).rot90(1, (2, 3)).unflatten(1, (-1, 4)).roll(1, 2).flatten(1, 2)
    torch.testing.assert_close(network(image.rot90(1, (2, 3))), expected)
    assert layers[2].expand_filters().flatten(1).unique(dim=0).shape[0] == 12


def test_gabor_stem_filters_have_zero_mean_except_gray_blobs():
    filters = SmallConvNet(symmetric=True).stages[0][0][0].expand_filters()
    assert F.conv2d(torch.ones(1, 3, 6, 6), filters).flatten().abs().gt(1e-4).sum() == 2  # the two gray blobs
    assert torch.linalg.matrix_rank(filters.flatten(1)) >= 12  # filters occur in pairs of opposite sign


@pytest.mark.parametrize("symmetric", [False, True])
def test_batch_norm_fusion_preserves_detections(make_network, make_batch, symmetric):
    backbone = SmallConvNet((12, 8, 16, 16), (0, 1, 0, 0), "batch", symmetric)
    network = make_network(backbone, perturbed=True, own_axes=True, fpn=True, separable_fpn=True)
    images, _ = make_batch(0, 0)
    for _ in range(20):
        network.compute_outputs(images)
    fused = copy.deepcopy(network.eval())
    fused.fuse_batch_norms()
    assert not any(isinstance(module, torch.nn.BatchNorm2d | C4Conv2d) for module in fused.modules())
    torch.testing.assert_close(fused(images), network(images), atol=0.01, rtol=0)


@pytest.mark.parametrize("counts", [(0, 0), (5, 0), (400, 1)], ids=["empty", "few", "more than queries"])
def test_all_parameters_get_finite_gradients(make_network, make_batch, counts):
    network, (images, targets) = make_network(own_axes=True, training_queries=12), make_batch(*counts)
    targets.corners[0, 0] = 9  # a zero-area box
    outputs = network.compute_outputs(images)
    assert [layer.logits.shape[1] for layer in outputs.decoded] == [12, 8, 6]
    loss = sum(SetCriterion(point_weight=1, shared_boxes=1, crowd_damping=0.5)(outputs, targets).values())
    assert all(
        gradient.isfinite().all() for gradient in torch.autograd.grad(loss, list(network.parameters()))
    )
    assert network.eval()(images)[1].shape[1] == 12


def test_each_object_gets_topk_positive_tokens_and_one_ranking_target():
    corners = build_corners([20, 20, 5, 3, 1], [80, 70, 60, 24, 0.5], [100, 20, 30, 10, 2])
    targets = Targets.from_sequences([corners], [torch.tensor([0, 1, 0])])
    grid = TokenGrid([(16, 16), (8, 8)], [8, 16], torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    logits, deltas = (
        torch.randn(1, 320, 2, generator=generator),
        0.1 * torch.randn(1, 320, 7, generator=generator),
    )
    token_targets = assign_tokens(
        Proposals(logits, logits, deltas, grid), targets, OrientedBoxes.from_points(targets.corners)
    )
    for index, polygon in enumerate(shapely.polygons(corners.numpy())):
        is_assigned = ((token_targets.target_indices == index) & (token_targets.scores > 0))[0]
        assert (
            2 <= is_assigned.sum() <= TOPK_TOKENS_PER_OBJECT
            and (token_targets.ranking_scores[0, is_assigned] > 0).sum() == 1
        )
        assert shapely.distance(polygon, shapely.points(grid.centers[is_assigned].numpy())).max() < 9
    assert token_targets.target_indices.max() == 2 and (token_targets.box_weights > 0).equal(
        token_targets.scores > 0
    )


def compute_loss(criterion, predicted_corners, target_corners, labels, name="loss_giou"):
    predictions = Predictions(
        torch.zeros(1, len(predicted_corners), 2), point_sets.build_point_grid(predicted_corners)[None]
    )
    targets = Targets.from_sequences([target_corners], [torch.tensor(labels)])
    return criterion(DetectorOutputs([], [predictions], [], None, GridHead, 100), targets)[name].item()


def test_one_to_many_box_loss_applies_to_overlapping_unmatched_queries():
    target, predicted_corners = (
        build_corners([5, 5, 10, 10, 0]),
        build_corners(*([x, 5, 10, 10, 0] for x in (5, 7, 60))),
    )
    assert compute_loss(SetCriterion(giou_weight=1), predicted_corners, target, [0]) == pytest.approx(
        0, abs=1e-5
    )
    loss = compute_loss(SetCriterion(giou_weight=1, shared_boxes=1), predicted_corners, target, [0])
    assert loss == pytest.approx((1 - 2 / 3) / 2, abs=1e-5)


def test_crowd_damping_normalizes_by_per_class_count():
    target_corners = build_corners(*([20 * i, 5, 10, 10, 0] for i in range(13)))
    criterion = SetCriterion(giou_weight=1, crowd_damping=0.5)
    loss = compute_loss(criterion, target_corners + torch.tensor([2, 0]), target_corners, [0] * 12 + [1])
    assert loss == pytest.approx((12 / 2 + 1) / 3, abs=1e-4)
    damped, undamped = (
        compute_loss(variant, target_corners, target_corners, [0] * 12 + [1], "loss_class")
        for variant in (criterion, SetCriterion())
    )
    assert damped / undamped == pytest.approx((12 / 2 + 1) / 13)


def test_own_axes_rejects_denoising_queries(make_network):
    with pytest.raises(UserError, match="own_axes=false"):
        make_network(own_axes=True, denoising_pairs=4)
