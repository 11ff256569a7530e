"""Batched exact linear assignment (Hungarian matching) on the CPU or the GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from d2q.ops import native


def assign(cost: Tensor, counts: Tensor, group_sizes: Sequence[int]) -> Tensor:
    """Match each image's targets one-to-one with each group of its queries, at minimum total cost.

    `cost` is `[B, M, N]`, and `counts` `[B]` gives the number of valid targets, which precede the padding.
    The N queries form consecutive groups of `group_sizes`, which are solved independently. Returns
    `[B, groups, M]`: each target's query index in `range(N)`, or -1 for padding and unmatched targets.
    Costs are clamped to ±1e9, and NaN is treated as 1e9.
    """
    native.require_extension()
    return torch.ops.d2q.assign(cost.detach().float(), counts, list(group_sizes))


torch.library.define("d2q::assign", "(Tensor cost, Tensor counts, int[] group_sizes) -> Tensor")


@torch.library.register_fake("d2q::assign")
def _fake_assign(cost: Tensor, counts: Tensor, group_sizes: list[int]) -> Tensor:
    return counts.new_empty(cost.shape[0], len(group_sizes), cost.shape[1])
