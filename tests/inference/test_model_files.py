import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from d2q import Detector
from d2q.data.tiling.grid import Tiling
from d2q.demo import generate_scene
from d2q.errors import UserError
from d2q.inference.backends.loader import load_network
from d2q.inference.onnx_export import export_onnx
from d2q.modeling import OrientedDETR, SmallConvNet, TimmBackbone
from d2q.serialization import metadata
from d2q.serialization.detector import load_detector, save_detector
from d2q.serialization.metadata import ModelMetadata
from d2q.serialization.saved_model import read_model_file, write_model_file

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
METADATA = ModelMetadata(("péniche", "a/b"), Tiling(128, 32, (1.0, 0.5)), bands=(4, 1, 2), gsd=0.3)
TILES = np.stack([generate_scene(np.random.default_rng(seed), 256, 256)[0][:128, :128] for seed in range(2)])


def save_random_detector(path, backbone=None, **network_kwargs):
    torch.manual_seed(0)
    sizes = dict(width=32, hidden=32, heads=2, encoder_layers=1, decoder_layers=2, last_queries=10)
    network = OrientedDETR(
        backbone or SmallConvNet((8, 8, 16, 16), (0, 1, 0, 0)), 2, **sizes | network_kwargs
    ).eval()
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    save_detector(path, network, METADATA)
    return network


@pytest.mark.parametrize("norm", [None, "frozen", "group"])
def test_model_file_reproduces_the_networks_outputs(tmp_path, norm):
    backbone = norm and TimmBackbone("resnet10t", pretrained=False, norm=norm)
    network = save_random_detector(tmp_path / "model.safetensors", backbone, rcnn_head=norm is None, fpn=True)
    loaded = load_network(tmp_path / "model.safetensors", "cpu")
    assert loaded.card == METADATA
    for actual, expected in zip(loaded(TILES), network(torch.from_numpy(TILES)), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=0.01)


def test_conv1x1_linear_matches_linear_on_large_tiles(tmp_path):
    network, tiles = (
        save_random_detector(tmp_path / "model.safetensors", two_stage=False),
        np.tile(TILES, (1, 5, 5, 1)),
    )
    actual = load_network(tmp_path / "model.safetensors", "cpu")(tiles)
    np.testing.assert_allclose(actual.points, network(torch.from_numpy(tiles))[3].detach(), atol=0.01)


def test_mixed_precision_scores_are_close_to_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr("d2q.inference.backends.pytorch.get_amp_dtype", lambda _: torch.bfloat16)
    save_random_detector(tmp_path / "model.safetensors", two_stage=False, dynamic=False, rcnn_head=True)
    fp32_outputs, mixed_outputs = (
        load_network(tmp_path / "model.safetensors", "cpu", is_mixed)(TILES) for is_mixed in (False, True)
    )
    assert 0 < np.abs(mixed_outputs.scores - fp32_outputs.scores).max() < 0.005


def test_truncated_or_corrupted_file_is_rejected(tmp_path):
    path = tmp_path / "model.safetensors"
    save_random_detector(path)
    original = path.read_bytes()
    bit_flipped = original[:-99] + bytes([original[-99] ^ 1]) + original[-98:]
    for contents in (
        b"",
        original[:50],
        original[:-1],
        bit_flipped,
        original.replace(b"0.3", b"0.6"),
        original.replace(b"format", b"formal"),
    ):
        path.write_bytes(contents)
        with pytest.raises(UserError, match="corrupt"):
            load_detector(path)


def test_missing_external_matcher_and_newer_files_have_specific_errors(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    with pytest.raises(UserError, match="no such model file"):
        load_detector(path)
    save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(UserError, match="not written by d2q"):
        load_detector(path)
    write_model_file(path, "matcher", {}, {})
    with pytest.raises(UserError, match="holds a matcher"):
        load_detector(path)
    with monkeypatch.context() as patch:
        patch.setattr(metadata, "FORMAT_VERSION", metadata.FORMAT_VERSION + 1)
        save_random_detector(path)
    with pytest.raises(UserError, match="newer d2q"):
        load_detector(path)


@pytest.mark.parametrize(
    "backbone", [dict(kind="collections.Counter"), dict(kind="timm", name="local-dir:elsewhere")]
)
def test_model_file_can_select_only_allowlisted_backbones(tmp_path, backbone):
    path = tmp_path / "model.safetensors"
    save_random_detector(path)
    header, weights = read_model_file(path)
    write_model_file(path, "detector", header | {"backbone": backbone}, weights)
    with pytest.raises(UserError, match=r"cannot build|timm has no"):
        load_detector(path)


@pytest.mark.parametrize(
    "network_kwargs",
    [
        {},
        dict(rcnn_head=True, points_head=False, two_stage=False, decoder_layers=1),
        dict(own_axes=True, fpn=True, separable_fpn=True),
    ],
)
def test_onnx_runtime_equals_pytorch_on_standard_operators(tmp_path, network_kwargs):
    onnx = pytest.importorskip("onnx")
    backbone = (
        SmallConvNet((12, 8, 16, 16), (0, 1, 0, 0), "batch", True) if "own_axes" in network_kwargs else None
    )
    save_random_detector(tmp_path / "model.safetensors", backbone, **network_kwargs)
    export_onnx(tmp_path / "model.safetensors", tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(graph)
    assert {node.domain for node in graph.graph.node} == {""}
    exported, native = (load_network(tmp_path / name, "cpu") for name in ("model.onnx", "model.safetensors"))
    actual, expected = exported(TILES), native(TILES)
    assert exported.card == METADATA
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_allclose(actual.corners, expected.corners, atol=0.1)


@pytest.mark.parametrize("name", ["demo.safetensors", "random.onnx"])
def test_format_2_file_gives_the_recorded_detections(name):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    path = RELEASED_DIRECTORY / "2" / name
    expected = json.loads(path.with_name(f"{path.stem}-on-val0.json").read_text())
    actual = Detector.load(path, "cpu")(RELEASED_DIRECTORY / "1/scenes/val/images/val0.png")
    np.testing.assert_allclose(actual.corners, expected["corners"], atol=0.1)
    np.testing.assert_allclose(actual.scores, expected["scores"], atol=1e-3)
    assert actual.labels.tolist() == expected["labels"]
