"""The encoder of Deformable DETR: multi-scale deformable self-attention."""

import torch
from torch import Tensor, nn

from d2q.modeling.layers import AttentionSpec, DeformableAttentionBlock
from d2q.modeling.tokens import TokenGrid, compute_sine_embedding


class DeformableEncoder(nn.Module):
    def __init__(self, spec: AttentionSpec, num_layers: int, absolute_positions: bool) -> None:
        super().__init__()
        self.absolute_positions = absolute_positions
        self.level_codes = nn.Parameter(torch.randn(spec.num_levels, spec.embed_dim))  # level embeddings
        self.layers = nn.ModuleList(
            DeformableAttentionBlock(spec, spec.num_points) for _ in range(num_layers)
        )

    def forward(self, feature_maps: list[Tensor], grid: TokenGrid) -> Tensor:
        """Encode `feature_maps`, one `[B, C, H, W]` per level, as tokens `[B, S, C]`."""
        tokens = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in feature_maps], dim=1)
        if not self.layers:
            return tokens
        levels = zip(self.level_codes, grid.shapes, strict=True)
        query_pos = torch.cat([embedding.expand(height * width, -1) for embedding, (height, width) in levels])
        if self.absolute_positions:
            query_pos = compute_sine_embedding(grid.centers, tokens.shape[-1]) + query_pos
        query_pos = query_pos.to(tokens.dtype)
        frames = grid.build_token_frames()
        for layer in self.layers:
            tokens = layer(tokens, query_pos, frames, tokens, grid.shapes)
        return tokens
