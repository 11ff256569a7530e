import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from d2q.data.tiling.grid import Tiling
from d2q.inference.backends.cpu_layers import replace_cpu_layers
from d2q.inference.backends.pytorch import TorchNetwork
from d2q.modeling import OrientedDETR, SmallConvNet
from d2q.ops import winograd
from d2q.serialization.metadata import ModelMetadata


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(1, 1, 1), (0, 4, 4), (2, 3, 9), (3, 21, 18), (1, 32, 64)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_output_matches_a_direct_convolution_in_fp64(shape, has_bias):
    features, weight = torch.randn(shape[0], 32, *shape[1:]), torch.randn(48, 32, 3, 3) / 17
    bias = torch.randn(48) * has_bias
    actual = winograd.convolve_winograd(
        features, winograd.transform_filters(weight), bias if has_bias else None
    )
    expected = F.conv2d(features.double(), weight.double(), bias.double(), padding=1)
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=0)


def test_mismatched_arguments_are_refused():
    filters = winograd.transform_filters(torch.randn(32, 32, 3, 3))
    with pytest.raises(RuntimeError, match="must match the channels"):
        winograd.convolve_winograd(torch.randn(1, 48, 4, 4), filters, None)
    with pytest.raises(RuntimeError, match="fp32"):
        winograd.convolve_winograd(torch.randn(1, 32, 4, 4).double(), filters, None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(stride=2),
        dict(dilation=2),
        dict(groups=2),
        dict(padding=0),
        dict(padding_mode="reflect"),
        dict(kernel_size=1),
        dict(kernel_size=1, padding=0, stride=2, groups=2),
    ],
)
@torch.no_grad()
def test_replaced_layers_compute_the_same_function(options):
    conv, features = nn.Conv2d(64, 32, **dict(kernel_size=3, padding=1) | options), torch.randn(1, 64, 64, 65)
    expected = conv(features)
    replace_cpu_layers(conv)
    torch.testing.assert_close(conv(features), expected, atol=1e-4, rtol=0)


def test_cpu_backend_runs_the_kernel_and_keeps_the_scores():
    sizes = dict(width=64, hidden=32, heads=2, encoder_layers=0, decoder_layers=1, last_queries=5)
    backbone = SmallConvNet((8, 32, 32, 16), (0, 1, 1, 0), "batch")
    network = OrientedDETR(backbone, 2, own_axes=True, **sizes).eval()
    tiles = np.random.default_rng(0).integers(0, 256, (1, 512, 512, 3), np.uint8)
    backend = TorchNetwork(copy.deepcopy(network), ModelMetadata(("a", "b"), Tiling(512, 96)), "cpu")
    with torch.profiler.profile(acc_events=True) as profile:
        actual = backend(tiles)
    assert sum(event.name == "d2q::convolve_winograd" for event in profile.events()) == 4
    np.testing.assert_allclose(actual.scores, network(torch.from_numpy(tiles))[1].detach(), rtol=1e-4)
