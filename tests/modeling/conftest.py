import numpy as np
import pytest
import torch

from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.modeling import OrientedDETR, SmallConvNet, Targets


@pytest.fixture
def make_network():
    """Builds a minimal detector. `perturbed` adds noise to the weights, many of which start at zero."""

    def build(backbone=None, perturbed=False, **options):
        torch.manual_seed(0)
        sizes = dict(
            width=32, hidden=32, heads=2, encoder_layers=1, decoder_layers=3, first_queries=24, last_queries=8
        )
        network = OrientedDETR(backbone or SmallConvNet((8, 8, 16, 16), (0, 0, 0, 0)), 3, **sizes | options)
        for parameter in network.parameters() if perturbed else []:
            parameter.data += 0.03 * torch.randn_like(parameter)
        return network

    return build


@pytest.fixture
def make_batch():
    """Builds images and targets, with `counts[i]` objects in image i."""

    def build(*counts, size=128):
        rng = np.random.default_rng(0)
        boxes = [
            rng.uniform([10, 10, 8, 8, 0], [size - 10, size - 10, 40, 20, 3], (count, 5)) for count in counts
        ]
        corners = [torch.tensor(convert_boxes_to_corners(image_boxes)) for image_boxes in boxes]
        targets = Targets.from_sequences(
            corners, [torch.tensor(rng.integers(3, size=count)) for count in counts]
        )
        return torch.tensor(rng.integers(256, size=(len(counts), size, size, 3), dtype=np.uint8)), targets

    return build
