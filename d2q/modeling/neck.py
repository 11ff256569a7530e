"""Projects a backbone's feature maps to a common channel count."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from d2q.errors import UserError
from d2q.modeling.convolutions import ConvFactory


class Neck(nn.Module):
    """A 1 x 1 projection for each of `strides`, and strided convolutions for those beyond the backbone's.

    `fpn` adds a top-down pathway with 3 x 3 output convolutions. `separable` ones take a quarter of the time.
    """

    def __init__(
        self,
        input_shapes: Mapping[str, Any],
        strides: Sequence[int],
        out_channels: int,
        fpn: bool,
        separable: bool,
        factory: ConvFactory,
    ) -> None:
        super().__init__()
        names = {shape.stride: name for name, shape in input_shapes.items()}
        self.in_features = [names[stride] for stride in strides if stride in names]
        level_count = len(self.in_features)
        if not level_count or any(stride not in names for stride in strides[:level_count]):
            raise UserError(f"model.strides is {list(strides)}, but the backbone has strides {sorted(names)}")
        in_channels = [input_shapes[name].channels for name in self.in_features]
        self.projections = nn.ModuleList(
            _build_conv_norm(factory, channels, out_channels, 1) for channels in in_channels
        )
        self.smoothing = nn.ModuleList(  # the FPN's output convolutions
            _build_output_conv(factory, out_channels, separable) for _ in in_channels[:-1] if fpn
        )
        self.extra = nn.ModuleList(
            _build_conv_norm(factory, out_channels if i else in_channels[-1], out_channels, 3, 2)
            for i in range(len(strides) - level_count)
        )

    def forward(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        """One feature map `[B, out_channels, H, W]` per stride, finest first."""
        levels = [conv(features[name]) for name, conv in zip(self.in_features, self.projections, strict=True)]
        for i in reversed(range(len(self.smoothing))):
            levels[i] = self.smoothing[i](levels[i] + F.interpolate(levels[i + 1], levels[i].shape[2:]))
        coarsest = features[self.in_features[-1]]
        for conv in self.extra:
            coarsest = conv(coarsest)
            levels.append(coarsest)
        return levels


def _build_conv_norm(
    factory: ConvFactory, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Module:
    layer = factory.build_layer(in_channels, out_channels, kernel_size, stride)
    if isinstance(conv := layer[0], nn.Conv2d):
        nn.init.xavier_uniform_(conv.weight)
    return layer


def _build_output_conv(factory: ConvFactory, channels: int, separable: bool) -> nn.Module:
    if not separable:
        return _build_conv_norm(factory, channels, channels, 3)
    depthwise = factory.build_layer(channels, channels, groups=channels)
    return nn.Sequential(depthwise, factory.build_layer(channels, channels, 1), nn.ReLU(inplace=True))
