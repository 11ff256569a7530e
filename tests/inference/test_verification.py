"""A model file either rebuilds the saved network, or refuses to load without a trusted config."""

import pytest
import torch
from torch import nn

from d2q.data.tiling.grid import Tiling
from d2q.errors import UserError
from d2q.inference.backends.pytorch import TorchNetwork
from d2q.keypoints.matcher import load_matcher, save_matcher
from d2q.keypoints.network import D2Former
from d2q.modeling import OrientedDETR, SmallConvNet
from d2q.modeling.neck import Neck
from d2q.serialization.detector import load_detector, save_detector
from d2q.serialization.metadata import ModelMetadata
from d2q.serialization.verification import (
    CROSS_DEVICE_TOLERANCE,
    are_outputs_equal,
    build_probe_tile,
    compute_probe_outputs,
    stack_outputs,
)

METADATA = ModelMetadata(("car", "van"), Tiling(64, 16))


def build_network(**network_kwargs):
    torch.manual_seed(0)
    sizes = dict(width=16, hidden=16, heads=2, encoder_layers=1, decoder_layers=1, last_queries=10)
    network = OrientedDETR(SmallConvNet((8, 8, 16, 16), (0, 0, 0, 0), "batch"), 2, **sizes | network_kwargs)
    for parameter in network.parameters():  # zero-initialized heads would mask the preceding layers
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network


class CustomNeck(Neck):
    pass


def replace_activation(network, monkeypatch):
    network.backbone.stages[1][1] = nn.SiLU()


def add_parameter(network, monkeypatch):
    network.neck.gain = nn.Parameter(torch.ones(1))


def change_attribute(network, monkeypatch):
    network.backbone.stages[1][0][1].eps = 1.0


def change_nonpersistent_buffer(network, monkeypatch):
    network.pixel_std /= 2


def register_hook(network, monkeypatch):
    network.neck.register_forward_hook(lambda _, __, feature_maps: [2 * level for level in feature_maps])


def patch_method(network, monkeypatch):
    monkeypatch.setattr(Neck, "forward", lambda *arguments, original=Neck.forward: original(*arguments)[::1])


def patch_class(network, monkeypatch):
    monkeypatch.setattr("d2q.modeling.detector.Neck", CustomNeck)
    network.neck = build_network().neck


@pytest.mark.parametrize(
    ("modify", "expected"),
    [
        (replace_activation, r"backbone\.stages\.1\.1 is a SiLU"),
        (add_parameter, r"neck\.gain"),
        (change_attribute, "different outputs"),
        (change_nonpersistent_buffer, "different outputs"),
        (register_hook, "different outputs"),
        (patch_method, "patch_method"),
        (patch_class, r"test_verification\.CustomNeck"),
    ],
)
def test_modified_network_needs_a_trusted_config(tmp_path, monkeypatch, modify, expected):
    network, path = build_network(), tmp_path / "model.safetensors"
    modify(network, monkeypatch)
    save_detector(path, network, METADATA)
    with pytest.raises(UserError, match=f"{expected}.*--trust-config"):
        load_detector(path)
    assert load_detector(path, lambda _: network) == (network, METADATA)


def test_trusted_config_must_reproduce_the_saved_outputs(tmp_path):
    network, path = build_network(), tmp_path / "model.safetensors"
    replace_activation(network, None)
    save_detector(path, network, METADATA)
    network.backbone.stages[1][1] = nn.GELU()
    with pytest.raises(UserError, match="does not reproduce"):
        load_detector(path, lambda _: network)


def test_saving_leaves_the_training_state_unchanged(tmp_path):
    network = build_network()
    network.neck.eval()

    def get_state():
        weights = {key: weight.clone() for key, weight in network.state_dict().items()}
        return weights, [module.training for module in network.modules()], torch.get_rng_state()

    expected = get_state()
    save_detector(tmp_path / "model.safetensors", network, METADATA)
    torch.testing.assert_close(get_state(), expected, atol=0, rtol=0)
    load_detector(tmp_path / "model.safetensors")


def test_prediction_does_not_overwrite_the_input_of_an_inserted_relu():
    network = build_network(decoupled=False)
    layer = network.decoder.layers[-1]
    layer.class_head = nn.Sequential(nn.ReLU(), layer.class_head)
    expected = compute_probe_outputs(network, METADATA)
    actual = stack_outputs(TorchNetwork(network, METADATA, "cpu")(build_probe_tile(METADATA)))
    assert are_outputs_equal(expected, actual, CROSS_DEVICE_TOLERANCE)


def test_modified_matcher_does_not_load_as_the_builtin_one(tmp_path):
    network, path = D2Former(), tmp_path / "matcher.safetensors"
    save_matcher(path, network)
    load_matcher(path)
    network.activation = nn.SiLU()
    save_matcher(path, network)
    with pytest.raises(UserError, match="activation is a SiLU"):
        load_matcher(path)
