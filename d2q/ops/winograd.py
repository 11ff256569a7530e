"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), for fp32 inference on a CPU."""

import torch
from torch import Tensor, nn

_STRIP_CHANNELS = 16
# With fewer channels the transforms dominate, and with more the transformed filters overflow the caches.
_CHANNEL_COUNTS = range(2 * _STRIP_CHANNELS, 256 + 1, _STRIP_CHANNELS)
# G, for the interpolation points 0, 1, -1, 2, -2 and infinity.
_FILTER_TRANSFORM = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # times 24

torch.library.define("d2q::convolve_winograd", "(Tensor input, Tensor filters, Tensor bias) -> Tensor")


def supports_convolution(conv: nn.Conv2d) -> bool:
    """Whether `convolve_winograd` computes `conv`, and is faster than a direct convolution."""
    return (
        conv.kernel_size == (3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and (conv.groups, conv.padding_mode) == (1, "zeros")
        and conv.in_channels in _CHANNEL_COUNTS
        and conv.out_channels in _CHANNEL_COUNTS
    )


def transform_filters(weight: Tensor) -> Tensor:
    """Convert `weight` `[K, C, 3, 3]` to the `filters` `[36, K / 16, C, 16]` of `convolve_winograd`."""
    transform = torch.tensor(_FILTER_TRANSFORM, dtype=torch.float64) / 24
    filters = (transform @ weight.detach().double() @ transform.T).flatten(2)
    return filters.unflatten(0, (-1, _STRIP_CHANNELS)).permute(3, 0, 2, 1).float().contiguous()


def convolve_winograd(features: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """Map `features` `[B, C, H, W]` to channels-last `[B, K, H, W]`. It needs the extension to be loaded."""
    bias = features.new_zeros(filters.shape[1] * _STRIP_CHANNELS) if bias is None else bias
    pixels = features.permute(0, 2, 3, 1).contiguous()
    return torch.ops.d2q.convolve_winograd(pixels, filters, bias).permute(0, 3, 1, 2)
