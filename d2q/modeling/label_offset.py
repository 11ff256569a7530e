"""A learned constant offset between a dataset's labels and its objects."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

MAX_LABEL_OFFSET = 2.0  # px. Pixel conventions differ by less; a larger offset is an annotation error.
LABEL_OFFSET_GAIN = 5.0  # so that the offset converges before the network memorizes the training images


class LabelOffset(nn.Module):
    """Annotation tools index from 0 or 1, from a pixel's center or corner, and many round down.

    That shifts all of a dataset's boxes by about a pixel. Flip and rotation augmentation randomize the
    shift's direction, so the network cannot learn it, and its boxes would have that error.
    """

    def __init__(self, offset: Sequence[float] = (0.0, 0.0)) -> None:
        super().__init__()
        normalized_offset = (torch.tensor(offset) / MAX_LABEL_OFFSET).clamp(-0.9999, 0.9999)
        self.weight = nn.Parameter(normalized_offset.atanh() / LABEL_OFFSET_GAIN)
        self.register_load_state_dict_pre_hook(_fill_missing_weight)

    def compute_offset(self) -> Tensor:
        """`[2]`: (x, y) from an object to its label, in source image pixels."""
        return MAX_LABEL_OFFSET * (LABEL_OFFSET_GAIN * self.weight).tanh()

    def forward(self, corners: Tensor, augmentation_matrix: Tensor) -> Tensor:
        """Subtract the offset from the labels' `corners` `[..., 4, 2]`, in the augmented sample's pixels.

        The rows of `augmentation_matrix` `[..., 2, 2]` are the source's unit x and y vectors in the sample.
        """
        return corners - (self.compute_offset()[:, None] * augmentation_matrix).sum(-2, keepdim=True)


def _fill_missing_weight(_module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Format 1 checkpoints have no label offset."""
    state_dict.setdefault(f"{prefix}weight", torch.zeros(2))
