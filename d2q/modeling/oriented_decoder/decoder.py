"""The default decoder: decoupled and dynamic queries that attend in their box-local frames.

It is translation-invariant, so it can train on crops and predict on larger tiles.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2q.modeling.decoder_base import Decoder, DecoderOutputs, Predictions, select_topk_queries
from d2q.modeling.heading import HeadingHead
from d2q.modeling.layers import AttentionSpec, DeformableAttentionBlock, build_mlp
from d2q.modeling.oriented_decoder.boxes import OrientedBoxes, double_angle
from d2q.modeling.oriented_decoder.heads import GridHead
from d2q.modeling.oriented_decoder.proposals import OrientedQueries
from d2q.modeling.targets import Targets
from d2q.modeling.tokens import TokenGrid
from d2q.ops import deformable_attention
from d2q.ops.distance_bias import compute_distance_bias

MIN_SAMPLING_HALF_SIDE = 4.0  # px
GEOMETRY_FEATURE_DIM = 9

ChannelRotation = tuple[Tensor, Tensor]


class RotatedAttentionBlock(DeformableAttentionBlock):
    """Samples values that all layers share, and rotates half of their channels into the box-local frame."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec, offset_radius=1.2)
        del self.values

    def forward(  # type: ignore[override]
        self, queries: Tensor, values: Tensor, frames: Tensor, grid: TokenGrid, rotation: ChannelRotation
    ) -> Tensor:
        samples = self.samples(queries).unflatten(-1, self.sample_shape)
        attended = deformable_attention(values, samples, frames, grid.shapes).unflatten(-1, (-1, 8))
        (cos, sin), swapped = rotation, torch.cat([attended[..., 4:], attended[..., :4]], dim=-1)
        return self.apply_residual_ffn(queries, (attended * cos + swapped * sin).flatten(2))


def compute_channel_rotation(boxes: OrientedBoxes) -> ChannelRotation:
    """Cosine and sine factors `[B, N, 1, 8]` that rotate the channel pairs (i, i + 4) in each group of eight.

    Two pairs are invariant, one rotates by the box's angle (a vector), and one by twice that (an axis).
    """
    cos, sin, ones, zeros = boxes.cos, boxes.sin, torch.ones_like(boxes.cos), torch.zeros_like(boxes.cos)
    cos2, sin2 = double_angle(cos, sin)
    cosines = torch.stack([ones, ones, cos, cos2], -1)[:, :, None]
    sines = torch.stack([zeros, zeros, sin, sin2], -1)[:, :, None]
    return torch.cat([cosines, cosines], -1), torch.cat([sines, -sines], -1)


def _stack_distance_fields(boxes: OrientedBoxes) -> Tensor:
    """The input `[B, 7, N]` of `compute_distance_bias`."""
    x, y, cos, sin, half_width, half_height = boxes
    to_local_frame = cos / half_width, sin / half_width, -sin / half_height, cos / half_height
    return torch.stack([x, y, (half_width * half_height).log(), *to_local_frame], dim=1)


def _compute_geometry_features(
    logits: Tensor, boxes: OrientedBoxes, min_distances: Tensor, rotation: ChannelRotation
) -> Tensor:
    """`[B, N, GEOMETRY_FEATURE_DIM]`: proximity to a higher-scoring query, score, size and orientation.

    The proximity lets duplicate suppression converge quickly. Queries must be sorted by descending score.
    """
    log_sizes = (boxes.half_width / 12).log(), (boxes.half_height / 12).log()
    proximities = 2 * (-min_distances).exp(), 2 * (-min_distances / 4).exp()
    scalars = torch.stack([*proximities, logits.amax(-1) / 3 + 0.5, *log_sizes], dim=-1)
    return torch.cat([scalars, *(factors[:, :, 0, 2:4] for factors in rotation)], dim=-1)


class OrientedDecoderLayer(nn.Module):
    """Distance-biased self-attention, then cross-attention, in class and box branches if `decoupled`."""

    def __init__(self, spec: AttentionSpec, num_classes: int, decoupled: bool) -> None:
        super().__init__()
        embed_dim = spec.embed_dim
        self.num_heads = math.gcd(spec.num_heads, max(1, embed_dim // 32))  # heads under 32 channels are slow
        self.facts = build_mlp(GEOMETRY_FEATURE_DIM, embed_dim, embed_dim)  # the query geometry embedding
        self.projections, self.output = nn.Linear(embed_dim, 3 * embed_dim), nn.Linear(embed_dim, embed_dim)
        self.norm = nn.LayerNorm(embed_dim)
        self.branches = nn.ModuleList(RotatedAttentionBlock(spec) for _ in range(2 if decoupled else 1))
        self.class_head, self.box_head = nn.Linear(embed_dim, num_classes), GridHead(embed_dim)
        for parameter in self.class_head.parameters():  # it predicts a residual to the input logits
            nn.init.zeros_(parameter)

    def forward(
        self, queries: OrientedQueries, values: Tensor, grid: TokenGrid
    ) -> tuple[Tensor, Predictions]:
        """Return the sum of the branches' features `[B, N, C]`, and this layer's predictions."""
        boxes = queries.boxes.clamp_half_sides(MIN_SAMPLING_HALF_SIDE)
        attention_bias, min_distances = compute_distance_bias(_stack_distance_fields(boxes))
        rotation = compute_channel_rotation(boxes)
        geometry_features = _compute_geometry_features(queries.logits, boxes, min_distances, rotation)
        features = queries.features + self.facts(geometry_features)
        qkv = self.projections(features).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], attention_bias[:, None])
        features = self.norm(features + self.output(attended.transpose(1, 2).flatten(2)))
        frames = grid.scale_frames_to_levels(boxes.compute_affine_matrices())
        outputs = [branch(features, values, frames, grid, rotation) for branch in self.branches]
        logits = queries.logits + self.class_head(outputs[0]).float()
        features = sum(outputs[1:], outputs[0])
        return features, Predictions(logits, self.box_head(outputs[-1], queries.boxes, boxes))


class OrientedDecoder(Decoder):
    """Iterative box refinement. Layer i keeps the previous layer's top `query_counts[i]` queries."""

    box_head_type = GridHead

    def __init__(
        self,
        spec: AttentionSpec,
        query_counts: list[int],
        num_classes: int,
        decoupled: bool,
        has_heading: bool,
    ) -> None:
        super().__init__()
        self.query_counts, self.num_heads = query_counts, spec.num_heads
        self.layers = nn.ModuleList(OrientedDecoderLayer(spec, num_classes, decoupled) for _ in query_counts)
        self.values = nn.Linear(spec.embed_dim, spec.embed_dim)
        self.heading_head = HeadingHead(spec.embed_dim) if has_heading else None

    def forward(
        self, queries: OrientedQueries, tokens: Tensor, grid: TokenGrid, _targets: Targets | None
    ) -> DecoderOutputs:
        """Refine `queries` over `tokens` `[B, S, C]`. All `query_counts` scale with the number of queries."""
        values = self.values(tokens).unflatten(-1, (self.num_heads, -1))
        features, input_count = queries.features, queries.logits.shape[1]
        decoded: list[Predictions] = []
        for layer, query_count in zip(self.layers, self.query_counts, strict=True):
            if decoded:
                logits, points = (tensor.detach() for tensor in decoded[-1])
                scaled_count = query_count * input_count // self.query_counts[0]
                scaled_count = scaled_count + (scaled_count == 0)  # unlike `max`, a trace records this
                indices = select_topk_queries(logits, scaled_count)
                queries = OrientedQueries(features, logits, OrientedBoxes.from_points(points))
                queries = queries.gather_queries(indices)
            features, predictions = layer(queries, values, grid)
            decoded.append(predictions)
        heading_vectors = self.heading_head(features, queries.boxes) if self.heading_head else None
        return DecoderOutputs(decoded, [], heading_vectors=heading_vectors)
