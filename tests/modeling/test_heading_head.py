import numpy as np
import torch

from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.modeling.heading import compute_heading_loss, roll_front_edge_first


def sample_boxes(count):
    """Return corners whose first edge faces the returned compass bearings, in radians."""
    rng = np.random.default_rng(0)
    bearings = rng.uniform(0, 2 * np.pi, count)
    boxes = np.column_stack([rng.uniform(-500, 500, (count, 2)), rng.uniform(3, 90, (count, 2)), bearings])
    return torch.from_numpy(convert_boxes_to_corners(boxes)), torch.from_numpy(bearings)


def build_vectors(bearings):
    return torch.stack([bearings.sin(), -bearings.cos()], -1)


def test_front_edge_is_recovered_from_any_corner_order_within_45_degrees():
    expected, bearings = sample_boxes(200)
    vectors = build_vectors(bearings + torch.linspace(-0.77, 0.77, 200))
    for shift in range(4):
        assert roll_front_edge_first(expected.roll(shift, 1), vectors).equal(expected)


def test_loss_grows_with_the_heading_error():
    corners, bearings = sample_boxes(50)
    losses = [compute_heading_loss(8 * build_vectors(bearings + error), corners) for error in (0, 1.6, np.pi)]
    assert (losses[0] < 0.01).all() and (losses[1] > 5).all() and (losses[2] > 15).all()
