import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from d2q.cli.main import app
from d2q.data.tiling.grid import Tiling
from d2q.demo import generate_scene
from d2q.errors import UserError
from d2q.inference.backends.loader import load_network
from d2q.inference.onnx_export import export_onnx
from d2q.modeling import OrientedDETR, SmallConvNet
from d2q.serialization.detector import save_detector
from d2q.serialization.metadata import ModelMetadata

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

DEMO_MODEL = Path(__file__).parents[1] / "released/2/demo.safetensors"
OLD_ONNX_MODEL = DEMO_MODEL.with_name("random.onnx")


def generate_tiles(count, height, width):
    return np.stack([generate_scene(np.random.default_rng(seed), width, height)[0] for seed in range(count)])


@pytest.fixture(scope="module")
def fp32_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "fp32.onnx"
    export_onnx(DEMO_MODEL, path)
    return path


def assert_same_boxes(actual_outputs, expected_outputs, corner_tolerance, score_tolerance):
    """Every confident expected box has an actual one with its label, in any order."""
    assert actual_outputs[0].shape == expected_outputs[0].shape
    tiles = zip(*actual_outputs[:3], *expected_outputs[:3], strict=True)
    for corners, scores, labels, expected_corners, expected_scores, expected_labels in tiles:
        is_confident = expected_scores > 0.5
        errors = np.abs(expected_corners[is_confident, None] - corners).max(axis=(2, 3))
        errors[expected_labels[is_confident, None] != labels] = np.inf
        indices = errors.argmin(axis=1)
        assert len(indices) > 2
        assert errors.min(axis=1).max() < corner_tolerance
        np.testing.assert_allclose(scores[indices], expected_scores[is_confident], atol=score_tolerance)


def test_batch_height_and_width_are_dynamic(fp32_path):
    exported, native = load_network(fp32_path, "cpu"), load_network(DEMO_MODEL, "cpu")
    assert exported.is_translation_invariant
    tiles = generate_tiles(3, 416, 608)
    assert_same_boxes(exported.session.run(None, {"tiles": tiles}), native(tiles), 0.01, 1e-3)
    smallest = tiles[:1, :32, :32].copy()
    np.testing.assert_allclose(exported(smallest).corners, native(smallest).corners, atol=0.01)


def test_graph_meets_the_requirements_of_tensorrt_and_openvino(fp32_path):
    nodes = onnx.load(fp32_path).graph.node
    assert [node.op_type for node in nodes if "tiles" in node.input] == ["Cast"]
    assert not {"IsNaN", "If", "Loop", "NonZero"} & {node.op_type for node in nodes}
    assert str(Path(__file__).parents[2]).encode() not in fp32_path.read_bytes()  # no stack traces


def test_openvino_equals_onnx_runtime(fp32_path):
    openvino = pytest.importorskip("openvino")
    model = openvino.Core().compile_model(fp32_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    tiles = generate_tiles(2, 416, 608)
    assert_same_boxes(model(tiles).to_tuple(), load_network(fp32_path, "cpu")(tiles), 0.01, 1e-3)


def test_fp16_keeps_coordinates_in_fp32(fp32_path):
    from d2q.inference.backends.onnx_fp16 import convert_to_fp16

    model = onnx.load(fp32_path)
    convert_to_fp16(model.graph)
    assert model.ByteSize() < 0.65 * fp32_path.stat().st_size
    onnx.checker.check_model(model)
    # On a CPU, ONNX Runtime computes in fp32 and skips the rounding of every tensor that is not an output.
    fp16_names = [name for node in model.graph.node for name in node.output if name.endswith("_fp16")]
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, None) for name in fp16_names
    )
    tiles = generate_tiles(1, 256, 2560)  # fp16 has steps of 2 px beyond 2,048
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    outputs = session.run(None, {"tiles": tiles})
    assert outputs[0].dtype == np.float32 and outputs[0][outputs[1] > 0.5].max() > 2048
    assert_same_boxes(outputs, load_network(fp32_path, "cpu")(tiles), 0.25, 0.03)


@pytest.fixture
def heading_model_path(tmp_path):
    torch.manual_seed(0)
    sizes = dict(width=32, hidden=32, heads=2, encoder_layers=0, decoder_layers=1, last_queries=10)
    network = OrientedDETR(
        SmallConvNet((8, 8, 16, 16), (0, 0, 0, 0), "batch"), 2, True, own_axes=True, **sizes
    )
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    card = ModelMetadata(("ship", "car"), Tiling(128, 32), heading_classes=("ship",))
    save_detector(tmp_path / "model.safetensors", network.eval(), card)
    return tmp_path / "model.safetensors"


def test_fp16_export_of_a_heading_model_keeps_the_corner_order(heading_model_path, tmp_path):
    path = tmp_path / "model.onnx"
    assert CliRunner().invoke(app, ["export", str(heading_model_path), str(path), "--fp16"]).exit_code == 0
    assert any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in onnx.load(path).graph.initializer)
    tiles = generate_tiles(1, 256, 288)
    actual, expected = (load_network(model, "cpu")(tiles).corners[0] for model in (path, heading_model_path))
    assert np.median(np.abs(expected[:, None] - actual).max(axis=(2, 3)).min(axis=1)) < 0.25


def test_trace_that_fixes_the_batch_size_is_refused(heading_model_path, tmp_path, monkeypatch):
    forward = SmallConvNet.forward
    monkeypatch.setattr(SmallConvNet, "forward", lambda self, images: forward(self, images[: len(images)]))
    with pytest.raises(UserError, match=r"not written: on probe tiles of shape \(2,"):
        export_onnx(heading_model_path, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_file_with_static_axes_runs_tile_by_tile():
    network = load_network(OLD_ONNX_MODEL, "cpu")
    size = network.card.tiling.size
    assert not network.is_translation_invariant
    assert len(network(np.zeros((2, size, size, 3), np.uint8)).scores) == 2


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="has CUDA")
def test_cuda_never_falls_back_to_the_cpu_silently(monkeypatch, caplog):
    with pytest.raises(UserError, match="onnxruntime-gpu"):
        load_network(OLD_ONNX_MODEL, "cuda")
    # Like onnxruntime-gpu without cuDNN: the provider is listed, and the session starts without it.
    providers = ["CUDAExecutionProvider", *onnxruntime.get_available_providers()]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    session_class = onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda model, options, names: session_class(model, options, names[1:]),
    )
    with pytest.raises(UserError, match="device 'cuda:0' is not available"):
        load_network(OLD_ONNX_MODEL, "cuda:0")
    with caplog.at_level(logging.WARNING):
        load_network(OLD_ONNX_MODEL)
    assert "running on the CPU" in caplog.text
    with pytest.raises(UserError, match="invalid device 'cuda:x'"):
        load_network(OLD_ONNX_MODEL, "cuda:x")
