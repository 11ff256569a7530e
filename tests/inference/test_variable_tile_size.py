from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from d2q.data.tiling.grid import PAD_COLOR, Tiling
from d2q.demo import generate_scene
from d2q.inference.backends.interface import compute_max_tile_size
from d2q.inference.backends.loader import load_network
from d2q.inference.backends.pytorch import TorchNetwork
from d2q.modeling import OrientedDETR, SmallConvNet, TimmBackbone
from d2q.serialization.metadata import ModelMetadata

DEMO_MODEL = Path(__file__).parents[1] / "released/2/demo.safetensors"  # 150 detections in 512 px
SIZES = dict(width=32, hidden=32, heads=2, encoder_layers=0, decoder_layers=1, last_queries=5, own_axes=True)


def build_network(norm="batch", **kwargs):
    return OrientedDETR(SmallConvNet((8, 8, 16, 16), (0, 0, 0, 0), norm), 2, **SIZES | kwargs)


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({}, True),
        (dict(encoder_layers=1, translation_invariant=True), True),
        (dict(encoder_layers=1), False),
        (dict(norm="group", translation_invariant=True), False),
        (dict(own_axes=False, translation_invariant=True), False),
    ],
)
def test_translation_invariance_follows_from_the_layers(kwargs, expected):
    assert build_network(**kwargs).is_translation_invariant is expected


@pytest.mark.parametrize(("name", "expected"), [("resnet18", True), ("seresnet18", False)])
def test_global_pooling_in_a_backbone_is_not_translation_invariant(name, expected):
    with torch.device("meta"):
        backbone = TimmBackbone(name, pretrained=False, norm="frozen")
        network = OrientedDETR(backbone, 2, **SIZES, translation_invariant=True)
    assert network.is_translation_invariant is expected


def test_shifted_content_in_a_larger_tile_gives_shifted_boxes():
    network = load_network(DEMO_MODEL, "cpu")
    content = generate_scene(np.random.default_rng(0), 256, 256)[0]

    def detect_objects(height, width, x, y):
        tile = np.full((1, height, width, 3), PAD_COLOR, np.uint8)
        tile[0, y : y + 256, x : x + 256] = content
        corners, scores, _, _ = network(tile)
        return corners[scores > 0.5].mean(axis=1) - (x, y), scores.shape[1]

    expected, reference_count = detect_objects(512, 512, 128, 128)
    actual, count = detect_objects(512, 1024, 608, 96)
    assert (reference_count, count) == (150, 300)
    assert len(actual) == len(expected) > 2
    assert np.abs(expected[:, None] - actual).max(axis=2).min(axis=1).max() < 0.2


def test_max_tile_size_bounds_the_query_count():
    card = ModelMetadata(("a", "b"), Tiling(512, 96), queries=150)

    def compute_size(norm, query_count):
        network = TorchNetwork(build_network(norm), replace(card, queries=query_count), "cpu")
        return compute_max_tile_size(network)

    assert compute_size("group", 150) == compute_size("batch", 5000) == compute_size("batch", None) == 512
    assert 512 < compute_size("batch", 300) < compute_size("batch", 150) < compute_size("batch", 1) == 2048
    assert compute_size("batch", 150) % 32 == 0
