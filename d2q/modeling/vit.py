"""Adapts a plain ViT, which has one feature map and a fixed input size, to detection on any input size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2q.errors import UserError
from d2q.modeling.convolutions import ChannelLayerNorm

PATCH_SIZE = 16  # px; timm resamples the patch embedding of a model that was pretrained with another size
MIN_WINDOW_OVERLAP = 2  # patches
MIN_WINDOW_SIZE = 2 * MIN_WINDOW_OVERLAP * PATCH_SIZE  # px
PYRAMID_STRIDES = (4, 8, 16, 32)


class WindowedViT(nn.Module):
    """Runs a timm `model` on overlapping windows of `window_size` px, and blends their last feature maps.

    The position embedding and the number of tokens that attend to each other are thus the same on a training
    crop and on a larger prediction tile, and the cost is linear in the area.
    """

    input_scale: Tensor
    input_shift: Tensor

    def __init__(self, model: Any, window_size: int, channels: int) -> None:
        from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

        super().__init__()
        model.prune_intermediate_layers(1, prune_head=True)
        self.model, self.window_size = model, window_size
        # The detector normalizes with ImageNet's statistics, and many ViTs were pretrained with others.
        statistics = [model.pretrained_cfg["mean"], model.pretrained_cfg["std"]]
        statistics += [IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD]
        mean, std, imagenet_mean, imagenet_std = (
            torch.tensor(values).repeat(channels)[:channels, None, None] for values in statistics
        )
        self.register_buffer("input_scale", imagenet_std / std)
        self.register_buffer("input_shift", (imagenet_mean - mean) / std)

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` `[B, channels, H, W]` to `[B, C, H / 16, W / 16]`. H and W are multiples of 16."""
        size, (height, width) = self.window_size, images.shape[2:]
        if min(height, width) < size:
            images = F.pad(images, (0, max(0, size - width), 0, max(0, size - height)))
        images = images * self.input_scale + self.input_shift
        side = size // PATCH_SIZE
        rows, row_weights = _lay_out_windows(images.shape[2] // PATCH_SIZE, side, images.device)
        columns, column_weights = _lay_out_windows(images.shape[3] // PATCH_SIZE, side, images.device)

        patches = images.unflatten(3, (-1, PATCH_SIZE)).unflatten(2, (-1, PATCH_SIZE))
        patches = patches.index_select(2, rows).index_select(4, columns)
        row_count, column_count = len(rows) // side, len(columns) // side
        windows = patches.reshape(-1, images.shape[1], row_count, size, column_count, size)
        windows = windows.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        (features,) = self.model.forward_intermediates(windows, indices=1, norm=True, intermediates_only=True)

        features = features.unflatten(0, (-1, row_count, column_count)).permute(0, 1, 4, 2, 5, 3)
        features = column_weights @ features.flatten(3, 4).flatten(1, 2)  # [B, len(rows), W / 16, C]
        features = (row_weights @ features.flatten(2)).unflatten(2, features.shape[2:])
        return features[:, : height // PATCH_SIZE, : width // PATCH_SIZE].permute(0, 3, 1, 2)


def _lay_out_windows(length: int, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cover `length` patches along one axis with N evenly spaced windows of `side` patches.

    Returns the windows' patch indices `[N * side]`, and the weights `[length, N * side]` that blend them. A
    patch's weight grows with its distance from its window's border, where it has the least context.
    """
    gap_count = -(-(length - side) // (side - MIN_WINDOW_OVERLAP))
    starts = torch.arange(gap_count + 1, device=device) * (length - side) // max(gap_count, 1)
    offsets = torch.arange(side, device=device)
    indices = (starts[:, None] + offsets).flatten()
    border_distances = torch.minimum(offsets + 1, side - offsets).repeat(gap_count + 1).float()
    weights = (torch.arange(length, device=device)[:, None] == indices) * border_distances
    return indices, weights / weights.sum(1, keepdim=True)


class SimpleFeaturePyramid(nn.Module):
    """ViTDet's resampling of one feature map to `strides` (Li et al., 2022). The neck projects the levels."""

    def __init__(self, in_channels: int, strides: Sequence[int]) -> None:
        super().__init__()
        if not set(strides) <= set(PYRAMID_STRIDES):
            raise UserError(
                f"model.backbone.strides is {list(strides)}, but a ViT has strides {list(PYRAMID_STRIDES)}"
            )
        self.out_channels = [in_channels // max(1, PATCH_SIZE // stride) for stride in strides]
        self.levels = nn.ModuleList(_build_resampler(in_channels, stride) for stride in strides)

    def forward(self, features: Tensor) -> list[Tensor]:
        return [level(features) for level in self.levels]


def _build_resampler(channels: int, stride: int) -> nn.Module:
    if stride >= PATCH_SIZE:
        return nn.MaxPool2d(2) if stride > PATCH_SIZE else nn.Identity()
    upsampler = nn.ConvTranspose2d(channels, channels // 2, 2, 2)
    if stride == PATCH_SIZE // 2:
        return upsampler
    second_upsampler = nn.ConvTranspose2d(channels // 2, channels // 4, 2, 2)
    return nn.Sequential(upsampler, ChannelLayerNorm(channels // 2), nn.GELU(), second_upsampler)
