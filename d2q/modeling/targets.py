"""A batch's ground truth, padded to a few bucket sizes to limit recompilation and graph captures."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def compute_bucket_size(count: int) -> int:
    """The smallest of 8, 32, 128, 512, 2,048, ... that is at least `count`."""
    size = 8
    while size < count:
        size *= 4
    return size


class Targets(NamedTuple):
    corners: Tensor  # [B, M, 4, 2], px, clockwise in image coordinates
    labels: Tensor  # [B, M]
    counts: Tensor  # [B]: the number of valid targets, which precede the padding
    has_heading: Tensor | None = None  # [B, M]: whether a box's first edge is the object's front

    def get_valid_mask(self) -> Tensor:
        """`[B, M]`: false for padding."""
        return torch.arange(self.labels.shape[1], device=self.counts.device) < self.counts[:, None]

    @classmethod
    def from_sequences(
        cls, corners: Sequence[Tensor], labels: Sequence[Tensor], pad_to_bucket: bool = True
    ) -> "Targets":
        """Pad each image's `corners` `[N, 4, 2]` px and `labels` `[N]` into CPU tensors."""
        counts = [len(image_labels) for image_labels in labels]
        shape = len(counts), compute_bucket_size(max(counts)) if pad_to_bucket else max(8, *counts)
        targets = cls(torch.zeros(*shape, 4, 2), torch.zeros(shape, dtype=torch.long), torch.tensor(counts))
        for index, count in enumerate(counts):
            targets.corners[index, :count], targets.labels[index, :count] = corners[index], labels[index]
        return targets
