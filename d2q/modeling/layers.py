"""Layers that the encoder, the decoders and the heads share."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from d2q.ops import deformable_attention
from d2q.ops.attention import SpatialShapes


class AttentionSpec(NamedTuple):
    embed_dim: int
    feedforward_dim: int
    num_heads: int
    num_levels: int
    num_points: int  # sampling points per head and level


def build_mlp(*dims: int) -> nn.Sequential:
    """Linear layers between consecutive `dims`, separated by ReLUs."""
    layers: list[nn.Module] = []
    for in_features, out_features in itertools.pairwise(dims):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class ZeroInitLinear(nn.Linear):
    """A zero-initialized output layer. The optimizer excludes this type from Muon's orthogonalized update."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


def build_zero_init_mlp(*dims: int) -> nn.Sequential:
    """`build_mlp` with a zero-initialized last layer."""
    return nn.Sequential(*build_mlp(*dims[:-1]), nn.ReLU(), ZeroInitLinear(dims[-2], dims[-1]))


class DeformableAttentionBlock(nn.Module):
    """Deformable attention over the image tokens, then a feed-forward network, both residual and post-norm.

    Each head's offsets are initialized along one direction, up to `offset_radius` in sampling frame units.
    """

    def __init__(self, spec: AttentionSpec, offset_radius: float) -> None:
        super().__init__()
        embed_dim, feedforward_dim, num_heads, num_levels, num_points = spec
        self.sample_shape = (num_heads, num_levels, num_points, 3)
        self.values, self.output = nn.Linear(embed_dim, embed_dim), nn.Linear(embed_dim, embed_dim)
        self.samples = ZeroInitLinear(embed_dim, math.prod(self.sample_shape))  # offsets and logits
        self.feed_forward = build_mlp(embed_dim, feedforward_dim, embed_dim)
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(embed_dim), nn.LayerNorm(embed_dim)

        angles = torch.arange(num_heads) * (2 * math.pi / num_heads)
        directions = torch.stack([angles.cos(), angles.sin(), torch.zeros(num_heads)], dim=-1)
        directions = directions / directions.abs().amax(-1, keepdim=True)
        distances = torch.arange(1, num_points + 1) * (offset_radius / num_points)
        with torch.no_grad():
            self.samples.bias.view(self.sample_shape).copy_(directions[:, None, None] * distances[:, None])
        for projection in (self.values, self.output):
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)

    def forward(
        self, queries: Tensor, query_pos: Tensor, frames: Tensor, tokens: Tensor, shapes: SpatialShapes
    ) -> Tensor:
        """`queries` and `query_pos` are `[B, Q, C]`, `tokens` `[B, S, C]`; see `deformable_attention`."""
        values = self.values(tokens).unflatten(-1, (self.sample_shape[0], -1))
        samples = self.samples(queries + query_pos).unflatten(-1, self.sample_shape)
        return self.apply_residual_ffn(queries, deformable_attention(values, samples, frames, shapes))

    def apply_residual_ffn(self, queries: Tensor, attended: Tensor) -> Tensor:
        queries = self.attention_norm(queries + self.output(attended))
        return self.feed_forward_norm(queries + self.feed_forward(queries))
