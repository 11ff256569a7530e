"""The paper's decoder, with decoupled queries (§2.2) and dynamic queries (§2.3)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2q.modeling import point_sets
from d2q.modeling.decoder_base import Decoder, DecoderOutputs, Predictions, select_topk_queries
from d2q.modeling.heads import BoxHead, build_class_head
from d2q.modeling.layers import AttentionSpec, DeformableAttentionBlock, build_mlp
from d2q.modeling.point_decoder.denoising import build_denoising_queries
from d2q.modeling.point_decoder.queries import PointQueries
from d2q.modeling.targets import Targets
from d2q.modeling.tokens import TokenGrid, compute_sine_embedding, gather_batched


class SelfAttention(nn.Module):
    def __init__(self, embed_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.queries_and_keys = nn.Linear(embed_dim, 2 * embed_dim)
        self.values, self.output = nn.Linear(embed_dim, embed_dim), nn.Linear(embed_dim, embed_dim)
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, features: Tensor, query_pos: Tensor, mask: Tensor | None) -> Tensor:
        """`mask` `[B, 1, D, D]` is for the last D (denoising) queries, which attend only to each other."""
        projections = *self.queries_and_keys(features + query_pos).chunk(2, dim=-1), self.values(features)
        q, k, v = (tensor.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for tensor in projections)
        split = features.shape[1] - (0 if mask is None else mask.shape[-1])
        # Two calls, so that the larger one needs no mask and can use the fastest kernel.
        attended = F.scaled_dot_product_attention(q[:, :, :split], k[:, :, :split], v[:, :, :split])
        if mask is not None:
            masked = F.scaled_dot_product_attention(q[:, :, split:], k[:, :, split:], v[:, :, split:], mask)
            attended = torch.cat([attended, masked], dim=2)
        return self.norm(features + self.output(attended.transpose(1, 2).flatten(2)))


class PointDecoderLayer(nn.Module):
    """Self-attention, then cross-attention: separate class and box branches if `decoupled`, else one."""

    def __init__(
        self, spec: AttentionSpec, num_classes: int, decoupled: bool, head_type: type[BoxHead]
    ) -> None:
        super().__init__()
        self.self_attention = SelfAttention(spec.embed_dim, spec.num_heads)
        self.branches = nn.ModuleList(
            DeformableAttentionBlock(spec, offset_radius=1.5) for _ in range(2 if decoupled else 1)
        )
        self.class_head = build_class_head(spec.embed_dim, num_classes)
        self.box_head = head_type(spec.embed_dim)

    def forward(
        self, queries: PointQueries, query_pos: Tensor, tokens: Tensor, grid: TokenGrid, mask: Tensor | None
    ) -> tuple[Tensor, Predictions]:
        """Return the sum of the branches' features `[B, N, C]`, and this layer's predictions."""
        features = self.self_attention(queries.features, query_pos, mask)
        frames = grid.scale_frames_to_levels(point_sets.compute_covariance_frames(queries.points.detach()))
        outputs = [branch(features, query_pos, frames, tokens, grid.shapes) for branch in self.branches]
        logits, points = self.class_head(outputs[0]).float(), self.box_head(outputs[-1], queries.points)
        return sum(outputs[1:], outputs[0]), Predictions(logits, points)


class PointDecoder(Decoder):
    """Iterative point set refinement. Layer i keeps the previous layer's top `query_counts[i]` queries."""

    def __init__(
        self,
        spec: AttentionSpec,
        query_counts: list[int],
        num_classes: int,
        decoupled: bool,
        head_type: type[BoxHead],
        denoising_pairs: int,
        denoising_noise: float,
    ) -> None:
        super().__init__()
        self.query_counts, self.box_head_type, self.embed_dim = query_counts, head_type, spec.embed_dim
        self.denoising_pairs, self.denoising_noise = denoising_pairs, denoising_noise
        self.layers = nn.ModuleList(
            PointDecoderLayer(spec, num_classes, decoupled, head_type) for _ in query_counts
        )
        input_dim = spec.embed_dim + 2 * head_type.point_count + 1
        self.position_code = build_mlp(input_dim, spec.embed_dim, spec.embed_dim)  # position embedding MLP

    def forward(
        self, queries: PointQueries, tokens: Tensor, grid: TokenGrid, targets: Targets | None
    ) -> DecoderOutputs:
        """Refine `queries` over `tokens` `[B, S, C]`, with denoising queries if `targets` are given."""
        denoising = None
        if targets is not None and self.denoising_pairs:
            denoising = build_denoising_queries(
                targets, self.denoising_pairs, self.denoising_noise, tokens, grid, self.box_head_type
            )
        noised, mask = (denoising.queries, denoising.attention_mask) if denoising else (None, None)
        decoded: list[Predictions] = []
        denoising_outputs: list[Predictions] = []
        for layer, query_count in zip(self.layers, self.query_counts, strict=True):
            if decoded and query_count < queries.points.shape[1]:
                indices = select_topk_queries(decoded[-1].logits, query_count)
                queries = PointQueries(*(gather_batched(tensor, indices) for tensor in queries))
            split = queries.points.shape[1]
            if noised:
                pairs = zip(queries, noised, strict=True)
                queries = PointQueries(*(torch.cat(pair, dim=1) for pair in pairs))
            query_pos = self._embed_positions(queries.points)
            features, (logits, points) = layer(queries, query_pos, tokens, grid, mask)
            decoded.append(Predictions(logits[:, :split], points[:, :split]))
            queries = PointQueries(features[:, :split], points[:, :split].detach())
            if noised:
                denoising_outputs.append(Predictions(logits[:, split:], points[:, split:]))
                noised = PointQueries(features[:, split:], points[:, split:].detach())
        return DecoderOutputs(decoded, denoising_outputs, denoising)

    def _embed_positions(self, points: Tensor) -> Tensor:
        """An embedding `[B, N, C]` of each point set's center, normalized shape and log size."""
        points = points.detach()
        centers, radii = points.mean(-2, keepdim=True), point_sets.compute_rms_radii(points)
        normalized_points, log_sizes = ((points - centers) / radii).flatten(-2), (radii[..., 0] / 16).log()
        center_embeddings = compute_sine_embedding(centers[..., 0, :], self.embed_dim)
        return self.position_code(torch.cat([center_embeddings, normalized_points, log_sizes], dim=-1))
