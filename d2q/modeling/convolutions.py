"""Convolution and normalization layers, optionally equivariant to 90° rotations, and a Gabor stem."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from d2q.errors import UserError

NUM_ROTATIONS = 4
STEM_KERNEL_SIZE, STEM_STRIDE = 6, 4
STEM_INVARIANT_CHANNELS = 8  # the stem's first output channels, whose filters start isotropic
_GRAY, _RED_BLUE, _GREEN_MAGENTA = (1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (-1.0, 2.0, -1.0)


def build_group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(32, max(1, channels // 8), channels), channels)


class ChannelLayerNorm(nn.LayerNorm):
    """Normalizes each pixel of `[B, C, H, W]`, so unlike GroupNorm it is independent of the image's size."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


_NORM_BUILDERS: dict[str, Callable[[int], nn.Module]] = {
    "group": build_group_norm,
    "batch": partial(nn.BatchNorm2d, momentum=0.05),
    "layer": ChannelLayerNorm,
}


class C4Conv2d(nn.Module):
    """A rotation-equivariant group convolution (Cohen and Welling, 2016), for imagery with no canonical up.

    Each learned filter is applied at 0°, 90°, 180° and 270°. Channels are in groups of four, one per
    rotation, except for the first `invariant_channels` inputs. `groups` is 1, or `in_channels` (depthwise).
    """

    rotation_indices: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int,
        padding: int,
        groups: int = 1,
        invariant_channels: int = 0,
    ) -> None:
        super().__init__()
        if out_channels % NUM_ROTATIONS or (in_channels - invariant_channels) % NUM_ROTATIONS:
            raise UserError(
                f"with model.backbone.symmetric, widths must be multiples of {NUM_ROTATIONS}, "
                f"got {in_channels=} and {out_channels=}"
            )
        if groups > 1:
            in_channels = invariant_channels = 1
        self.stride, self.padding, self.groups = stride, padding, groups
        self.filter_shape = kernel_size, kernel_size, in_channels
        fan_in, filter_count = math.prod(self.filter_shape), out_channels // NUM_ROTATIONS
        self.weight = nn.Parameter(torch.empty(filter_count, fan_in).uniform_(-1, 1) / math.sqrt(fan_in))
        # A 90° rotation also shifts each group of input channels cyclically.
        order = torch.arange(in_channels)
        order[invariant_channels:] = order[invariant_channels:].view(-1, NUM_ROTATIONS).roll(1, 1).flatten()
        indices = [torch.arange(fan_in).view(self.filter_shape)]
        for _ in range(NUM_ROTATIONS - 1):
            indices.append(indices[-1].rot90()[..., order])
        self.register_buffer("rotation_indices", torch.stack(indices).flatten(), persistent=False)

    def expand_filters(self) -> Tensor:
        """`[out_channels, in_channels / groups, kernel_size, kernel_size]`, in channels-last format."""
        filters = self.weight.gather(1, self.rotation_indices.expand(len(self.weight), -1))
        return filters.view(-1, *self.filter_shape).permute(0, 3, 1, 2)

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(features, self.expand_filters(), None, self.stride, self.padding, groups=self.groups)

    def to_conv2d(self) -> nn.Conv2d:
        filters = self.expand_filters().detach()
        out_channels, group_channels, kernel_size, _ = filters.shape
        arguments = group_channels * self.groups, out_channels, kernel_size, self.stride, self.padding
        conv = nn.Conv2d(*arguments, groups=self.groups, bias=False)
        conv.weight = nn.Parameter(filters)
        return conv


class GaborStem(C4Conv2d):
    """A first layer initialized with Gabor filters and isotropic color filters.

    Random filters would nearly all respond to mean intensity, which a short training run cannot correct.
    """

    def __init__(self, out_channels: int, in_channels: int = 3) -> None:
        equivariant_channels, size = out_channels - STEM_INVARIANT_CHANNELS, STEM_KERNEL_SIZE
        if equivariant_channels <= 0:
            raise UserError(
                f"with model.backbone.symmetric, widths[0] must exceed {STEM_INVARIANT_CHANNELS}, "
                f"got {out_channels}"
            )
        arguments = in_channels, equivariant_channels, size, STEM_STRIDE
        super().__init__(*arguments, padding=1, invariant_channels=in_channels)
        x = (torch.arange(size) - (size - 1) / 2).expand(size, -1)
        gaussian = (-(x**2 + x.T**2) / 6).exp()

        def build_zero_mean_filter(kernel: Tensor) -> Tensor:
            return _colorize_filter(kernel - kernel.sum() * gaussian / gaussian.sum(), _GRAY, in_channels)

        # With their 180° rotations, two phases cover edges and lines of both polarities.
        gabor_filters = [
            build_zero_mean_filter(gaussian * (frequency * coordinate + phase * math.pi).cos())
            for frequency in (1.0, 2.0)  # radians per pixel
            for coordinate in (x, (x + x.T) / math.sqrt(2))
            for phase in (0.25, 0.75)
        ][: equivariant_channels // NUM_ROTATIONS]
        self.weight.data[: len(gabor_filters)] = torch.stack(gabor_filters).flatten(1)
        gaussian_filters = [
            _colorize_filter(gaussian, color, in_channels) for color in (_GRAY, _RED_BLUE, _GREEN_MAGENTA)
        ]
        isotropic_filters = torch.stack([*gaussian_filters, build_zero_mean_filter(gaussian**3)]).flatten(1)
        self.spots = nn.Parameter(torch.cat([isotropic_filters, -isotropic_filters]))

    def expand_filters(self) -> Tensor:
        rotated_filters = super().expand_filters().permute(0, 2, 3, 1)
        return torch.cat([self.spots.view(-1, *self.filter_shape), rotated_filters]).permute(0, 3, 1, 2)


def repeat_channels(weight: Tensor, channels: int, dim: int) -> Tensor:
    """Tile a first layer's `weight` to `channels` inputs along `dim`, keeping about its response to gray."""
    source_channels = weight.shape[dim]
    return weight.index_select(dim, torch.arange(channels) % source_channels) * (source_channels / channels)


def _colorize_filter(kernel: Tensor, color: tuple[float, ...], channels: int) -> Tensor:
    weight = repeat_channels(kernel[..., None] * torch.tensor(color), channels, dim=-1)
    return weight / weight.norm()


@dataclass(frozen=True)
class ConvFactory:
    """Builds conv-norm layers. `norm` is "group", "batch" or "layer"; `symmetric` selects `C4Conv2d`."""

    norm: str = "group"
    symmetric: bool = False

    def __post_init__(self) -> None:
        if self.norm not in _NORM_BUILDERS:
            raise UserError(f"model.backbone.norm must be one of {list(_NORM_BUILDERS)}, not {self.norm!r}")

    def build_layer(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        groups: int = 1,
        invariant_channels: int = 0,
    ) -> nn.Sequential:
        arguments = in_channels, out_channels, kernel_size, stride, max(0, kernel_size - stride + 1) // 2
        if self.symmetric:
            return self.append_norm(C4Conv2d(*arguments, groups, invariant_channels), out_channels)
        return self.append_norm(nn.Conv2d(*arguments, groups=groups, bias=False), out_channels)

    def append_norm(self, conv: nn.Module, channels: int) -> nn.Sequential:
        return nn.Sequential(conv, _NORM_BUILDERS[self.norm](channels))


def fuse_conv_layers(network: nn.Module) -> None:
    """Convert `ConvFactory`'s layers to `nn.Conv2d` and fuse their BatchNorms, in place, for inference."""
    for layer in [
        module for module in network.modules() if type(module) is nn.Sequential and len(module) > 1
    ]:
        if isinstance(layer[0], C4Conv2d):
            layer[0] = layer[0].to_conv2d()
        if type(layer[0]) is nn.Conv2d and type(layer[1]) is nn.BatchNorm2d:
            layer[0], layer[1] = fuse_conv_bn_eval(layer[0].eval(), layer[1].eval()), nn.Identity()


# Sigmoids are left out, because they usually belong to a squeeze-and-excitation block, which pools globally.
_LOCAL_LAYER_TYPES = (
    *(nn.Conv2d, C4Conv2d, nn.Linear, nn.BatchNorm2d, nn.LayerNorm, nn.MaxPool2d, nn.AvgPool2d),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Identity, nn.Dropout),
    *(nn.Sequential, nn.ModuleList),  # may be empty
)


def has_only_local_layers(network: nn.Module) -> bool:
    """Whether every layer is of a type with a bounded receptive field. An unknown type counts as global.

    GroupNorm is global, and so is a container with parameters of its own, such as position embeddings.
    """
    return all(
        isinstance(module, _LOCAL_LAYER_TYPES)
        for module in network.modules()
        if not list(module.children()) or list(module.parameters(recurse=False))
    )
