"""The point decoder's query generators."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from d2q.modeling import point_sets
from d2q.modeling.decoder_base import InitialQueries, Predictions, select_topk_queries
from d2q.modeling.heads import BoxHead, build_class_head
from d2q.modeling.tokens import TokenGrid, gather_batched


class PointQueries(NamedTuple):
    features: Tensor  # [B, N, embed_dim]
    points: Tensor  # [B, N, K, 2], px


class TwoStageQueries(nn.Module):
    """As in two-stage Deformable DETR: every token predicts an object, and the top-k become queries."""

    def __init__(self, embed_dim: int, num_classes: int, head_type: type[BoxHead]) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.Linear(embed_dim, embed_dim), nn.LayerNorm(embed_dim))
        self.class_head, self.box_head = build_class_head(embed_dim, num_classes), head_type(embed_dim)

    def forward(self, tokens: Tensor, grid: TokenGrid, query_count: int) -> InitialQueries:
        """Select queries from `tokens` `[B, S, C]`. In training, also return every token's prediction."""
        features = self.projection(tokens)
        logits = self.class_head(features).float()
        anchors = self.box_head.corners_to_points(point_sets.build_squares(grid.centers, grid.anchor_sizes))
        indices = select_topk_queries(logits, query_count)
        if not self.training:
            points = self.box_head(gather_batched(features, indices), anchors[indices])
            return InitialQueries(PointQueries(gather_batched(tokens, indices), points), [])
        points = self.box_head(features, anchors)
        queries = PointQueries(gather_batched(tokens, indices), gather_batched(points, indices).detach())
        return InitialQueries(queries, [Predictions(logits, points)])


class LearnedQueries(nn.Module):
    """Image-independent queries with learned reference points. Their count is fixed at construction."""

    def __init__(self, embed_dim: int, query_count: int, head_type: type[BoxHead]) -> None:
        super().__init__()
        self.corners_to_points = head_type.corners_to_points
        self.features = nn.Parameter(torch.randn(query_count, embed_dim))
        self.places = nn.Parameter(torch.rand(query_count, 2))  # reference points, normalized by image size

    def forward(self, tokens: Tensor, grid: TokenGrid, _query_count: int) -> InitialQueries:
        (height, width), stride, batch_size = grid.shapes[0], grid.strides[0], tokens.shape[0]
        centers = torch.stack([self.places[:, 0] * width, self.places[:, 1] * height], dim=-1) * stride
        squares = point_sets.build_squares(centers, torch.full_like(centers[:, 0], 6.0 * stride))
        points = self.corners_to_points(squares).expand(batch_size, -1, -1, -1)
        return InitialQueries(PointQueries(self.features.expand(batch_size, -1, -1), points), [])
