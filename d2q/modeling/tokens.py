"""The image coordinates of the tokens of flattened feature maps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

ANCHOR_SCALE = 3.0  # the side of a token's square anchor, in strides


class TokenGrid:
    """L feature levels of `shapes` (height, width) and `strides`, flattened row-major into S tokens.

    All tensors are created on `device`, since a CUDA graph cannot capture a copy from the host.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int]], strides: Sequence[int], device: torch.device
    ) -> None:
        self.shapes, self.strides = list(shapes), list(strides)
        centers, anchor_sizes = [], []
        for (height, width), stride in zip(shapes, strides, strict=True):
            columns, rows = torch.arange(width, device=device), torch.arange(height, device=device)
            x, y = torch.meshgrid(columns, rows, indexing="xy")
            centers.append((torch.stack([x, y], dim=-1).flatten(0, 1) + 0.5) * stride)
            anchor_sizes.append(torch.full((height * width,), ANCHOR_SCALE * stride, device=device))
        self.centers = torch.cat(centers)  # [S, 2], px
        self.anchor_sizes = torch.cat(anchor_sizes)  # [S], px

    def build_token_frames(self) -> Tensor:
        """Sampling frames `[1, S, L, 2, 3]` at the token centers, with offsets in each level's pixels."""
        identity = torch.eye(2, device=self.centers.device).expand(self.centers.shape[0], 2, 2)
        frames = [torch.cat([identity, self.centers[..., None] / stride], -1) for stride in self.strides]
        return torch.stack(frames, 1)[None]

    def scale_frames_to_levels(self, frames: Tensor) -> Tensor:
        """Convert sampling `frames` `[B, Q, 2, 3]` in image pixels to `[B, Q, L, 2, 3]` in level pixels."""
        return torch.stack([frames / stride for stride in self.strides], dim=2)

    def find_neighbor_tokens(self, x: Tensor, y: Tensor) -> Tensor:
        """Indices `[..., 9 L]` of each level's 3 x 3 tokens at `x`, `y` `[...]` px, clamped at borders."""
        offsets, indices, level_start = torch.arange(-1, 2, device=x.device), [], 0
        for (height, width), stride in zip(self.shapes, self.strides, strict=True):
            columns = ((x / stride).long()[..., None, None] + offsets).clamp(0, width - 1)
            rows = ((y / stride).long()[..., None, None] + offsets[:, None]).clamp(0, height - 1)
            indices.append((level_start + rows * width + columns).flatten(-2))
            level_start += height * width
        return torch.cat(indices, dim=-1)

    def find_nearest_tokens(self, centers: Tensor, sizes: Tensor) -> Tensor:
        """Indices `[...]` of the tokens at `centers` `[..., 2]` whose anchors best match `sizes`, in px."""
        indices, level_start = torch.zeros_like(sizes, dtype=torch.long), 0
        for (height, width), stride in zip(self.shapes, self.strides, strict=True):
            x, y = (centers / stride).long().unbind(-1)
            level_indices = level_start + y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
            min_size = ANCHOR_SCALE * stride / math.sqrt(2)
            indices = torch.where(sizes > min_size, level_indices, indices) if level_start else level_indices
            level_start += height * width
        return indices


def compute_sine_embedding(positions: Tensor, embed_dim: int) -> Tensor:
    """Embed `positions` `[..., 2]` px as `[..., embed_dim]`, with fixed wavelengths of 16 to 4,096 px."""
    frequencies = 2 * math.pi / 16 * 256 ** -torch.linspace(0, 1, embed_dim // 4, device=positions.device)
    phases = (positions[..., None] * frequencies).flatten(-2)
    return torch.cat([phases.sin(), phases.cos()], dim=-1)


def gather_batched(values: Tensor, indices: Tensor) -> Tensor:
    """`values[b, indices[b]]`: `[B, N, ...]` and `[B, M]` give `[B, M, ...]`."""
    trailing = values.shape[2:]
    return values.gather(1, indices.reshape(*indices.shape, *[1] * len(trailing)).expand(-1, -1, *trailing))
