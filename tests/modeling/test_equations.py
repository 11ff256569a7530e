"""The paper's equations, on cases with closed-form results."""

import math

import pytest
import torch
from scipy.linalg import sqrtm

from d2q.modeling import SetCriterion, Targets, point_sets
from d2q.modeling.decoder_base import Predictions, compute_query_counts
from d2q.modeling.detector import DetectorOutputs
from d2q.modeling.matcher import match_targets
from d2q.modeling.point_decoder.heads import AngleHead, PointsHead

# At a logit of 0, the focal loss is alpha * (1/2)² * ln 2.
POSITIVE_LOSS, NEGATIVE_LOSS = 0.25 / 4 * math.log(2), 0.75 / 4 * math.log(2)


def build_square(x, y=0.0):
    return torch.tensor([[0.0, 0], [10, 0], [10, 10], [0, 10]]) + torch.tensor([x, y])


def build_outputs(*shifts, logits=None):
    """One layer of one image 100 px wide, with one class: 10 px squares translated in x by `shifts`."""
    points = point_sets.build_point_grid(torch.stack([build_square(x) for x in shifts]))[None]
    logits = torch.tensor(logits or [0.0] * len(shifts)).view(1, -1, 1)
    return DetectorOutputs([], [Predictions(logits, points)], [], None, PointsHead, 100)


def build_targets(*shifts):
    return Targets.from_sequences(
        [torch.stack([build_square(x) for x in shifts])], [torch.zeros(len(shifts))]
    )


def compute_losses(criterion, outputs, targets):
    return {name: value.item() for name, value in criterion(outputs, targets).items()}


def test_equation_1_query_counts():
    assert compute_query_counts(2000, 1000, 0.5, 6) == [2000, 1500, 1250, 1125, 1062, 1031]


def test_equation_3_losses():
    # The matched query is 2 px off: IoU 80/120, and the enclosing convex hull equals the union.
    expected = dict(
        loss_class=2 * (POSITIVE_LOSS + NEGATIVE_LOSS), loss_l1=5 * 2 / 100, loss_giou=2 * (1 - 2 / 3)
    )
    assert compute_losses(SetCriterion(), build_outputs(60, 2), build_targets(0)) == pytest.approx(expected)


def test_equation_2_changes_the_class_target_only():
    outputs, targets = build_outputs(5), build_targets(0)  # IoU 50/150
    regression = dict(loss_l1=5 * 5 / 100, loss_giou=2 * (1 - 1 / 3))
    assert compute_losses(SetCriterion(), outputs, targets) == pytest.approx(
        dict(loss_class=2 * NEGATIVE_LOSS, **regression)
    )
    assert compute_losses(SetCriterion(reassign=False), outputs, targets) == pytest.approx(
        dict(loss_class=2 * POSITIVE_LOSS, **regression)
    )


def test_equation_2_reassigns_at_exactly_the_threshold():
    half_square = point_sets.build_point_grid(build_square(0) * torch.tensor([0.5, 1]))[None, None]
    outputs = build_outputs(0)._replace(decoded=[Predictions(torch.zeros(1, 1, 1), half_square)])
    assert compute_losses(SetCriterion(), outputs, build_targets(0))["loss_class"] == pytest.approx(
        2 * NEGATIVE_LOSS
    )


def test_iou_aware_loss_is_minimal_at_the_target_score():
    score = (2 / 3) ** 1.5
    outputs = build_outputs(2, logits=[math.log(score / (1 - score))])
    logits = outputs.decoded[0].logits.requires_grad_()
    loss = SetCriterion(iou_aware=True)(outputs, build_targets(0))["loss_class"]
    assert loss.item() == pytest.approx(-score * math.log(score) - (1 - score) * math.log(1 - score))
    assert torch.autograd.grad(loss, logits)[0].abs() < 1e-6


def test_equation_4_for_disjoint_shapes():
    # Two squares of area 100 in an enclosing convex hull of area 300.
    assert compute_losses(SetCriterion(), build_outputs(20), build_targets(0))["loss_giou"] == pytest.approx(
        2 * (1 + 1 / 3)
    )


def test_matching_is_optimal_where_greedy_is_not():
    # The query at 3 is the nearest to both targets, and must go to the second.
    assert match_targets(build_outputs(3, -4), build_targets(0, 7), 2, 5, 2)[0, 0, :3].tolist() == [1, 0, -1]


def test_matching_prefers_the_higher_score_for_equal_boxes():
    assert match_targets(build_outputs(1, 1, logits=[-2.0, 2.0]), build_targets(0), 2, 5, 2)[0, 0, 0] == 1


@pytest.mark.parametrize("first_corner", range(4))
def test_point_loss_is_invariant_to_corner_order(first_corner):
    targets = Targets.from_sequences([build_square(0).roll(first_corner, 0)[None]], [torch.zeros(1)])
    # The errors are 2 px in x and 0 in y: a mean of 1 px, divided by the size of 10 px.
    assert compute_losses(SetCriterion(point_weight=3), build_outputs(2), targets)[
        "loss_points"
    ] == pytest.approx(0.3)


def test_angle_head_targets_use_the_long_edge_convention():
    box = point_sets.build_rectangles(*map(torch.tensor, ([50.0, 20], 10.0, 30.0, math.radians(30))))
    assert AngleHead.encode_targets(box, 100).tolist() == pytest.approx(
        [0.5, 0.2, 0.3, 0.1, -60 / 180], abs=1e-5
    )


def test_sampling_frame_is_the_square_root_of_the_covariance():
    points = (
        torch.randn(9, 2, generator=torch.Generator().manual_seed(0)) @ torch.tensor([[20.0, 9], [-2, 4]])
        + 70
    )
    frame = point_sets.compute_covariance_frames(points)
    expected = sqrtm((points.T.cov(correction=0) + torch.eye(2)).double().numpy())
    torch.testing.assert_close(frame, torch.cat([torch.tensor(expected).float(), points.mean(0)[:, None]], 1))
