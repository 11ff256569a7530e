"""Backbones: modules that return named feature maps and describe them with `output_shape()`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from d2q.errors import UserError
from d2q.modeling.convolutions import (
    STEM_INVARIANT_CHANNELS,
    STEM_KERNEL_SIZE,
    STEM_STRIDE,
    ConvFactory,
    GaborStem,
    build_group_norm,
)
from d2q.modeling.timm_models import create_timm_model, get_pretrained_config, list_feature_strides
from d2q.modeling.vit import MIN_WINDOW_SIZE, PATCH_SIZE, SimpleFeaturePyramid, WindowedViT


class ShapeSpec(NamedTuple):
    """The fields of Detectron2's `ShapeSpec` that the neck reads."""

    channels: int
    stride: int


class TimmBackbone(nn.Module):
    """Any timm model that has feature maps at `strides`, or a plain ViT with a simple feature pyramid.

    `norm` is "frozen" (FrozenBatchNorm; the default if `pretrained`) or "group" (GroupNorm), since batch
    statistics are too noisy with one tile per GPU. `input_size` in px is for fixed-size models such as Swin.
    `checkpointing` enables activation checkpointing, and `channels` is the number of input channels.
    `weights_path` is a local state dict to load instead of the download; a saved model does not refer to it.
    `window_size` is the side in px of a plain ViT's attention windows.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool = True,
        norm: str | None = None,
        strides: Sequence[int] = (8, 16, 32),
        input_size: int = 1024,
        checkpointing: bool = False,
        channels: int = 3,
        weights_path: str | None = None,
        window_size: int = 224,
    ) -> None:
        super().__init__()
        norm = norm or ("frozen" if pretrained or weights_path else "group")
        if norm not in ("frozen", "group"):
            raise UserError(f'model.backbone.norm must be "frozen" or "group", not {norm!r}')
        self.init_kwargs: dict[str, Any] = dict(
            name=name, norm=norm, strides=list(strides), input_size=input_size
        )
        self.init_kwargs["channels"] = self.input_channels = channels
        options: dict[str, Any] = {"in_chans": channels}  # timm tiles the pretrained first layer's weights
        if getattr(get_pretrained_config(name), "fixed_input_size", False):
            options["img_size"] = input_size
        available = list_feature_strides(name, **options)
        self.body: Any
        self.pyramid: SimpleFeaturePyramid | None = None
        if set(strides) <= set(available):
            options |= dict(features_only=True, out_indices=[available.index(stride) for stride in strides])
            self.body = create_timm_model(name, pretrained, weights_path, **options)
            widths = self.body.feature_info.channels()
        elif len(set(available)) == 1:
            self.init_kwargs["window_size"] = window_size
            self.body = _create_windowed_vit(
                name, pretrained, weights_path, available[0], window_size, channels
            )
            self.pyramid = SimpleFeaturePyramid(self.body.model.num_features, strides)
            widths = self.pyramid.out_channels
        else:
            raise UserError(f"model.backbone.strides is {list(strides)}, but {name} has strides {available}")
        self.channels_last = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        if checkpointing:
            # Per-block checkpointing in the stages saves more memory than per-stage in the body.
            body, *stages = (m for m in self.body.modules() if hasattr(m, "grad_checkpointing"))
            for module in stages or [body]:
                module.grad_checkpointing = True
            for module in self.body.children():
                if isinstance(module, nn.ReLU):
                    module.inplace = False  # it would overwrite the checkpoint's saved input
        for path, module in list(self.body.named_modules()):
            if isinstance(module, nn.BatchNorm2d) and norm == "frozen":
                module.requires_grad_(False)
            elif isinstance(module, nn.BatchNorm2d):
                # Some of timm's BatchNorms include the activation.
                activation = getattr(module, "act", nn.Identity())
                group_norm = build_group_norm(module.num_features)
                self.body.set_submodule(path, nn.Sequential(group_norm, activation))
        levels = zip(widths, strides, strict=True)
        self.output_shapes = {f"stride{stride}": ShapeSpec(width, stride) for width, stride in levels}
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def fuse_batch_norms(self) -> None:
        """Fuse each frozen BatchNorm into the preceding convolution, for inference."""
        if self.pyramid is None and any(type(module) is nn.BatchNorm2d for module in self.modules()):
            from torch.fx.experimental.optimization import fuse

            self.body = fuse(self.body.eval(), inplace=True)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.output_shapes

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        levels = self.body(images) if self.pyramid is None else self.pyramid(self.body(images))
        levels = [level.permute(0, 3, 1, 2) if self.channels_last else level for level in levels]
        return dict(zip(self.output_shapes, levels, strict=True))


def _create_windowed_vit(
    name: str, pretrained: bool, weights_path: str | None, patch_size: int, window_size: int, channels: int
) -> WindowedViT:
    if window_size % PATCH_SIZE or window_size < MIN_WINDOW_SIZE:
        raise UserError(
            f"model.backbone.window_size must be a multiple of {PATCH_SIZE} and at least {MIN_WINDOW_SIZE}, "
            f"got {window_size}"
        )
    options = dict(img_size=window_size, in_chans=channels)
    options |= {} if patch_size == PATCH_SIZE else {"patch_size": PATCH_SIZE}
    if set(list_feature_strides(name, **options)) != {PATCH_SIZE}:
        raise UserError(f"{name} has only stride {patch_size}, which timm cannot change to {PATCH_SIZE}")
    model = create_timm_model(name, pretrained, weights_path, num_classes=0, **options)
    return WindowedViT(model, window_size, channels)


class SmallConvNet(nn.Module):
    """A residual network small enough to train from scratch on a CPU.

    Stage i has stride `4 << i`, `widths[i]` channels and `depths[i]` residual blocks. `symmetric` makes the
    convolutions rotation-equivariant. It and `norm` also apply to the neck; see `ConvFactory`.
    """

    def __init__(
        self,
        widths: Sequence[int] = (24, 48, 96, 128),
        depths: Sequence[int] = (0, 1, 1, 1),
        norm: str = "group",
        symmetric: bool = False,
        channels: int = 3,
    ) -> None:
        super().__init__()
        self.init_kwargs: dict[str, Any] = dict(
            widths=list(widths), depths=list(depths), norm=norm, symmetric=symmetric
        )
        self.init_kwargs["channels"] = self.input_channels = channels
        self.conv_factory = factory = ConvFactory(norm, symmetric)
        if symmetric and depths[0]:
            raise UserError(f"with model.backbone.symmetric, depths[0] must be 0, got {depths[0]}")
        # The stem has stride 4: on a CPU, resolution costs more than channels.
        if symmetric:
            stem = factory.append_norm(GaborStem(widths[0], channels), widths[0])
        else:
            stem = factory.build_layer(channels, widths[0], STEM_KERNEL_SIZE, STEM_STRIDE)
        input_layers = [stem]
        for i, (in_channels, out_channels) in enumerate(pairwise(widths)):
            invariant_channels = 0 if i else STEM_INVARIANT_CHANNELS
            input_layers.append(factory.build_layer(in_channels, out_channels, 3, 2, 1, invariant_channels))
        self.stages = nn.ModuleList(
            nn.Sequential(
                layer, nn.ReLU(inplace=True), *(_ResidualBlock(width, factory) for _ in range(depth))
            )
            for layer, width, depth in zip(input_layers, widths, depths, strict=True)
        )
        self.output_shapes = {f"stride{4 << i}": ShapeSpec(width, 4 << i) for i, width in enumerate(widths)}

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.output_shapes

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features, feature_maps = images, {}
        for name, stage in zip(self.output_shapes, self.stages, strict=True):
            features = feature_maps[name] = stage(features)
        return feature_maps


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, factory: ConvFactory) -> None:
        super().__init__()
        first, second = factory.build_layer(width, width), factory.build_layer(width, width)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second)

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.body(features)).relu_()
