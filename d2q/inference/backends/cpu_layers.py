"""Faster forms of convolutions and linear layers, for eager fp32 inference on a CPU."""

import torch
from torch import Tensor, nn

from d2q.modeling.layers import ZeroInitLinear
from d2q.ops import native, winograd

_MIN_ONEDNN_INPUT_SIZE = 1 << 18  # elements; a smaller input does not repay oneDNN's overhead


def replace_cpu_layers(network: nn.Module) -> None:
    """Change the classes of `network`'s layers in place. Its weights must not change afterwards."""
    has_onednn, has_extension = torch.backends.mkldnn.is_available(), not native.try_load_extension()
    for module in network.modules():
        if type(module) in (nn.Linear, ZeroInitLinear) and has_onednn:
            module.__class__ = _OneDnnLinear
        elif type(module) is nn.Conv2d:
            if has_extension and winograd.supports_convolution(module):
                module.__class__ = _WinogradConv2d
                module.register_buffer("filters", winograd.transform_filters(module.weight), persistent=False)
            elif has_onednn and module.kernel_size == (1, 1) and module.padding == (0, 0):
                module.__class__ = _OneDnnConv2d


class _WinogradConv2d(nn.Conv2d):
    filters: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return winograd.convolve_winograd(input, self.filters, self.bias)


class _OneDnnConv2d(nn.Conv2d):
    """A 1 x 1 convolution, which PyTorch gives to MKL if it has one thread. MKL is slower on AMD CPUs."""

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() < _MIN_ONEDNN_INPUT_SIZE:
            return super().forward(input)
        return torch.mkldnn_convolution(
            input, self.weight, self.bias, (0, 0), self.stride, (1, 1), self.groups
        )


class _OneDnnLinear(nn.Linear):
    """Runs as a 1 x 1 convolution, for the reason given in `_OneDnnConv2d`."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 3 or input.numel() < _MIN_ONEDNN_INPUT_SIZE:
            return super().forward(input)
        image, weight = input[:, :, None].permute(0, 3, 1, 2), self.weight[..., None, None]
        output = torch.mkldnn_convolution(image, weight, self.bias, (0, 0), (1, 1), (1, 1), 1)
        return output.permute(0, 2, 3, 1)[:, :, 0]
