"""Contrastive denoising queries (DINO): noised ground-truth boxes, which need no bipartite matching."""

from typing import NamedTuple

import torch
from torch import Tensor

from d2q.modeling import point_sets
from d2q.modeling.heads import BoxHead
from d2q.modeling.point_decoder.queries import PointQueries
from d2q.modeling.targets import Targets
from d2q.modeling.tokens import TokenGrid, gather_batched
from d2q.ops import min_area_rect


class DenoisingQueries(NamedTuple):
    """P pairs per image: P positive queries with low noise, then P negative queries with high noise."""

    queries: PointQueries  # [B, 2P]
    target_indices: Tensor  # [B, P]
    attention_mask: Tensor  # [B, 1, 2P, 2P]: true where attention is allowed
    loss_weights: Tensor  # [B]: the image's object count divided by P


def build_denoising_queries(
    targets: Targets, pair_count: int, noise: float, tokens: Tensor, grid: TokenGrid, head_type: type[BoxHead]
) -> DenoisingQueries:
    """Cycle through the targets to fill `pair_count` pairs. Each cycle is a group with isolated attention."""
    counts = targets.counts[:, None].clamp(min=1)
    pair_indices = torch.arange(pair_count, device=tokens.device)
    target_indices, groups = pair_indices % counts, (pair_indices // counts).repeat(1, 2)
    boxes = _jitter_boxes(min_area_rect(gather_batched(targets.corners, target_indices)), noise)
    # Use the features that a two-stage query at the same position would have.
    token_indices = grid.find_nearest_tokens(boxes.mean(-2), point_sets.compute_areas(boxes).sqrt())
    queries = PointQueries(gather_batched(tokens, token_indices), head_type.corners_to_points(boxes))
    attention_mask = groups[:, None, :, None] == groups[:, None, None, :]
    return DenoisingQueries(queries, target_indices, attention_mask, targets.counts / pair_count)


def _jitter_boxes(corners: Tensor, noise: float) -> Tensor:
    """Positive, then negative copies `[B, 2P, 4, 2]` of `corners` `[B, P, 4, 2]`, with box-local noise."""
    positive, negative = torch.rand(2, *corners.shape[:2], 5, device=corners.device) * 2 - 1
    deltas = noise * torch.cat([positive, negative + negative.sign()], dim=1)
    corners = corners.repeat(1, 2, 1, 1)
    width_edges, height_edges = corners[:, :, 1] - corners[:, :, 0], corners[:, :, 2] - corners[:, :, 1]
    centers, widths, heights, angles = point_sets.compute_rectangle_parameters(corners)
    centers = centers + (deltas[..., :1] * width_edges + deltas[..., 1:2] * height_edges) / 2
    widths, heights = widths * deltas[..., 2].exp(), heights * deltas[..., 3].exp()
    angles = angles + deltas[..., 4]
    # Proposals are regressed from axis-aligned anchors, so their angles are within ±45°. Match that range.
    quadrants = (angles / (torch.pi / 2)).round()
    is_swapped = quadrants % 2 != 0
    widths, heights = torch.where(is_swapped, heights, widths), torch.where(is_swapped, widths, heights)
    return point_sets.build_rectangles(centers, widths, heights, angles - quadrants * (torch.pi / 2))
