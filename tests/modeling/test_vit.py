"""Plain ViT backbones, and backbone weights from a local file."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from d2q.errors import UserError
from d2q.modeling import TimmBackbone
from d2q.modeling.vit import WindowedViT

IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class PatchMeanModel(nn.Module):
    """Has no context, so its features do not depend on the windows."""

    def __init__(self):
        super().__init__()
        self.pretrained_cfg = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

    def prune_intermediate_layers(self, *_, **__):
        pass

    def forward_intermediates(self, windows, **_):
        assert windows.shape[2:] == (96, 96)
        return [F.avg_pool2d(windows, 16)]


@pytest.mark.parametrize("size", [(32, 64), (96, 96), (64, 128), (160, 352), (512, 224)])
def test_blended_windows_keep_every_patch_at_its_position(size):
    images = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(WindowedViT(PatchMeanModel(), 96, 3)(images), F.avg_pool2d(images, 16))


def test_weights_file_reproduces_timms_features_under_its_own_normalization(tmp_path):
    model = timm.create_model("test_vit", num_classes=7).eval()
    assert model.pretrained_cfg["mean"] == model.pretrained_cfg["std"] == (0.5, 0.5, 0.5)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "vit.pth")
    backbone = TimmBackbone("test_vit", weights_path=str(tmp_path / "vit.pth"), window_size=160).eval()
    images = torch.rand(2, 3, 160, 160)
    actual = backbone((images - IMAGENET_MEAN) / IMAGENET_STD)["stride16"].flatten(2).mT
    torch.testing.assert_close(actual, model.forward_features(images * 2 - 1)[:, 1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["vit_small_patch14_reg4_dinov2", "eva02_tiny_patch14_224"])
def test_patch_14_gives_power_of_two_strides_at_any_size(name):
    backbone = TimmBackbone(
        name, False, strides=[4, 8, 16, 32], channels=4, window_size=64, checkpointing=True
    )
    features = backbone(torch.randn(1, 4, 32, 96))
    for key, (channels, stride) in backbone.output_shape().items():
        assert features[key].shape == (1, channels, 32 // stride, 96 // stride)
    sum(level.sum() for level in features.values()).backward()
    assert [key for key, weight in backbone.named_parameters() if weight.grad is None] == []


def test_weights_file_loads_into_a_convolutional_backbone(tmp_path):
    expected = timm.create_model("test_resnet").state_dict()
    save_file(expected, tmp_path / "resnet.safetensors")
    backbone = TimmBackbone("test_resnet", False, weights_path=str(tmp_path / "resnet.safetensors"))
    del expected["fc.weight"], expected["fc.bias"]
    torch.testing.assert_close(backbone.body.state_dict(), expected, atol=0, rtol=0)


def test_invalid_weights_files_and_arguments_are_rejected(tmp_path):
    weights = timm.create_model("test_vit").state_dict()
    torch.save({key: weights[key] for key in weights if "blocks.1." not in key}, tmp_path / "partial.pth")
    torch.save(weights | {"norm.weight": torch.ones(3)}, tmp_path / "resized.pth")
    (tmp_path / "corrupt.safetensors").write_text("corrupt")
    for name, expected in {
        "absent.pth": "not a file",
        "partial.pth": "lacks 4 of the weights.*blocks.1",
        "resized.pth": "size mismatch for norm.weight",
        "corrupt.safetensors": "cannot load",
    }.items():
        with pytest.raises(UserError, match=expected):
            TimmBackbone("test_vit", weights_path=str(tmp_path / name))
    with pytest.raises(UserError, match="window_size must be a multiple of 16"):
        TimmBackbone("test_vit", False, window_size=100)
    with pytest.raises(UserError, match="a ViT has strides"):
        TimmBackbone("test_vit", False, strides=[8, 14])


def test_onnx_graph_of_several_windows_matches_pytorch_at_another_batch_size(tmp_path):
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    backbone, images = TimmBackbone("test_vit", False, window_size=64).eval(), torch.randn(3, 3, 96, 128)
    del backbone.body.model.blocks[1:]  # the export time grows with the depth
    options = dict(
        input_names=["images"], dynamic_axes={"images": {0: "batch"}}, opset_version=18, dynamo=False
    )
    torch.onnx.export(backbone, (images[:2],), tmp_path / "vit.onnx", **options)
    actual = onnxruntime.InferenceSession(tmp_path / "vit.onnx").run(None, {"images": images.numpy()})
    expected = list(backbone(images).values())
    torch.testing.assert_close(list(map(torch.from_numpy, actual)), expected, atol=1e-4, rtol=0)
