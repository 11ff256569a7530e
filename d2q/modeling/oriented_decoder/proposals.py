"""Dense box proposals from the encoder's tokens, trained by one-to-many assignment."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2q.modeling.decoder_base import InitialQueries, select_topk_queries
from d2q.modeling.heads import build_class_head
from d2q.modeling.layers import ZeroInitLinear
from d2q.modeling.oriented_decoder.boxes import OrientedBoxes, double_angle
from d2q.modeling.oriented_decoder.heads import MIN_LOSS_HALF_SIDE
from d2q.modeling.targets import Targets
from d2q.modeling.tokens import TokenGrid, gather_batched
from d2q.ops import convex_iou

SQUARE_ANGLE_WEIGHT = 0.25  # of the 4θ vector in the decoded angle; the 2θ vector has log(aspect ratio)²
TOPK_TOKENS_PER_OBJECT = 6
MIN_TARGET_SCORE = 0.2  # of an object's best token, regardless of its IoU
CLASS_LOSS_WEIGHT, BOX_LOSS_WEIGHT, SQUARE_ANGLE_LOSS_WEIGHT = 0.5, 1.5, 0.25


class Proposals(NamedTuple):
    logits: Tensor  # [B, S, num_classes]: trained one-to-many
    ranking_logits: Tensor  # [B, S, num_classes]: trained one-to-one, for query selection
    box_deltas: Tensor  # [B, S, 7]: see `encode_boxes`
    grid: TokenGrid


class OrientedQueries(NamedTuple):
    """Sorted by descending score."""

    features: Tensor  # [B, N, embed_dim]
    logits: Tensor  # [B, N, num_classes]
    boxes: OrientedBoxes  # [B, N]

    def gather_queries(self, indices: Tensor) -> "OrientedQueries":
        features, logits = gather_batched(self.features, indices), gather_batched(self.logits, indices)
        return OrientedQueries(features, logits, self.boxes.gather_boxes(indices))


class TokenTargets(NamedTuple):
    """Each field is `[B, S]`, and 0 for negative tokens."""

    target_indices: Tensor
    scores: Tensor
    ranking_scores: Tensor  # nonzero only for an object's best token
    box_weights: Tensor  # an object's sum grows with its best IoU, since low-IoU objects are mostly noise


def encode_boxes(boxes: OrientedBoxes, anchor_centers: Tensor, anchor_sizes: Tensor) -> Tensor:
    """Deltas `[..., 7]`, continuous in the angle θ, for `anchor_centers` `[..., 2]` and `anchor_sizes` in px.

    They are (dx, dy), the log size, log(aspect ratio) * (cos 2θ, sin 2θ), and (cos 4θ, sin 4θ). The 4θ vector
    determines the angle of a square, whose 2θ vector is zero.
    """
    anchor_half_sizes, log_aspect = anchor_sizes / 2, (boxes.half_width / boxes.half_height).log()
    cos2, sin2 = double_angle(boxes.cos, boxes.sin)
    dx, dy = (
        (boxes.x - anchor_centers[..., 0]) / anchor_half_sizes,
        (boxes.y - anchor_centers[..., 1]) / anchor_half_sizes,
    )
    log_size = ((boxes.half_width * boxes.half_height).sqrt() / anchor_half_sizes).log()
    cos4, sin4 = double_angle(cos2, sin2)
    return torch.stack([dx, dy, log_size, log_aspect * cos2, log_aspect * sin2, cos4, sin4], dim=-1)


def decode_boxes(deltas: Tensor, anchor_centers: Tensor, anchor_sizes: Tensor) -> OrientedBoxes:
    """The inverse of `encode_boxes`, with `half_width >= half_height`."""
    dx, dy, log_size, cos2, sin2, cos4, sin4 = deltas.unbind(-1)
    aspect_cos4, aspect_sin4 = double_angle(cos2, sin2)
    sin4, cos4 = aspect_sin4 + SQUARE_ANGLE_WEIGHT * sin4, aspect_cos4 + SQUARE_ANGLE_WEIGHT * cos4
    angle = torch.atan2(sin4, cos4 + 1e-9) / 4
    log_aspect = cos2 * (2 * angle).cos() + sin2 * (2 * angle).sin()
    angle = torch.where(log_aspect < 0, angle + torch.pi / 2, angle)
    anchor_half_sizes, sqrt_aspect = anchor_sizes / 2, (log_aspect.abs().clamp(max=4) / 2).exp()
    half_size = anchor_half_sizes * log_size.clamp(-4, 4).exp()
    x, y = anchor_centers[..., 0] + dx * anchor_half_sizes, anchor_centers[..., 1] + dy * anchor_half_sizes
    return OrientedBoxes(x, y, angle.cos(), angle.sin(), half_size * sqrt_aspect, half_size / sqrt_aspect)


class ProposalHead(nn.Module):
    """The oriented decoder's query generator."""

    def __init__(self, embed_dim: int, num_classes: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.Linear(embed_dim, embed_dim), nn.ReLU(inplace=True))
        self.class_head = build_class_head(embed_dim, num_classes)
        self.ranking_class_head = build_class_head(embed_dim, num_classes)
        self.box_head, self.norm = ZeroInitLinear(embed_dim, 7), nn.LayerNorm(embed_dim)

    def forward(self, tokens: Tensor, grid: TokenGrid, query_count: int) -> InitialQueries:
        """The top `query_count` of `tokens` `[B, S, C]` become queries. Training also gets every proposal."""
        features, heads = self.projection(tokens), (self.class_head, self.ranking_class_head, self.box_head)
        if self.training:
            logits, ranking_logits, deltas = (head(features).float() for head in heads)
            proposals = Proposals(logits, ranking_logits, deltas, grid)
            indices = select_topk_queries(ranking_logits, query_count)
            logits, deltas = (gather_batched(dense.detach(), indices) for dense in (logits, deltas))
        else:
            indices = select_topk_queries(self.ranking_class_head(features).float(), query_count)
            proposals, features = None, gather_batched(features, indices)
            logits, deltas = self.class_head(features).float(), self.box_head(features).float()
        order = select_topk_queries(logits, query_count)
        indices, logits, deltas = (gather_batched(tensor, order) for tensor in (indices, logits, deltas))
        boxes = decode_boxes(deltas, grid.centers[indices], grid.anchor_sizes[indices])
        queries = OrientedQueries(self.norm(gather_batched(tokens, indices)), logits, boxes)
        return InitialQueries(queries, [], proposals)


def compute_proposal_losses(proposals: Proposals, targets: Targets, weights: Tensor) -> dict[str, Tensor]:
    """Classification and box losses, summed over the batch with per-object `weights` `[B, M]`."""
    grid, boxes = proposals.grid, OrientedBoxes.from_points(targets.corners)
    target_indices, scores, ranking_scores, box_weights = assign_tokens(proposals, targets, boxes)
    labels, boxes = targets.labels.gather(1, target_indices)[..., None], boxes.gather_boxes(target_indices)
    weights = weights.gather(1, target_indices).where(scores > 0, 1)
    class_loss = sum(  # binary cross-entropy with soft targets
        F.softplus(logits).sum(-1) - logits.gather(2, labels)[..., 0] * target_scores
        for logits, target_scores in ((proposals.logits, scores), (proposals.ranking_logits, ranking_scores))
    )
    errors = proposals.box_deltas - encode_boxes(boxes, grid.centers, grid.anchor_sizes)
    dx, dy, log_size, cos2, sin2, cos4, sin4 = errors.unbind(-1)
    anchor_half_sizes = grid.anchor_sizes / 2
    u, v = boxes.clamp_half_sides(MIN_LOSS_HALF_SIDE).to_local_frame(
        boxes.x + dx * anchor_half_sizes, boxes.y + dy * anchor_half_sizes
    )
    box_loss = u.abs() + v.abs() + 2 * log_size.abs() + _compute_smooth_norm(cos2, sin2)
    box_loss = box_loss + SQUARE_ANGLE_LOSS_WEIGHT * _compute_smooth_norm(cos4, sin4)
    return {
        "loss_token_class": CLASS_LOSS_WEIGHT * (class_loss * weights).sum(),
        "loss_token_box": BOX_LOSS_WEIGHT * (box_loss * box_weights * weights).sum(),
    }


def _compute_smooth_norm(x: Tensor, y: Tensor) -> Tensor:
    return (x * x + y * y + 1e-4).sqrt()


@torch.no_grad()
def assign_tokens(proposals: Proposals, targets: Targets, boxes: OrientedBoxes) -> TokenTargets:
    """Task-aligned assignment (Feng et al., TOOD) of tokens to the target `boxes` `[B, M]`, in O(M + S) time.

    An object's positives are its top-k candidates by score^0.5 * IoU^4. The candidates are the tokens that
    are adjacent to its center and inside its box.
    """
    grid, (batch_size, token_count, num_classes) = proposals.grid, proposals.logits.shape
    candidates = grid.find_neighbor_tokens(boxes.x, boxes.y)  # [B, M, K]
    shape, target_count, token_indices = candidates.shape, candidates.shape[1], candidates.flatten(1)
    proposal_corners = decode_boxes(proposals.box_deltas, grid.centers, grid.anchor_sizes).compute_corners()
    candidate_corners = gather_batched(proposal_corners, token_indices)
    target_corners = targets.corners[:, :, None].expand(*shape, 4, 2).flatten(1, 2)
    ious = convex_iou(candidate_corners, target_corners, aligned=True).view(shape).nan_to_num()
    # Enlarge small boxes, so that each contains tokens of the finest level.
    enlarged_boxes = boxes.clamp_half_sides(grid.strides[0]).add_point_dim()
    u, v = enlarged_boxes.to_local_frame(*grid.centers[candidates].unbind(-1))
    is_inside = (u.abs() < 1) & (v.abs() < 1) & targets.get_valid_mask()[..., None]

    def compute_alignment_metric(logits: Tensor) -> Tensor:
        indices = (candidates * num_classes + targets.labels[..., None]).flatten(1)
        return (logits.flatten(1).gather(1, indices).view(shape).sigmoid() + 1e-6).sqrt() * (ious + 0.02) ** 4

    def scatter_max(values: Tensor) -> Tensor:
        zeros = values.new_zeros(batch_size, token_count)
        return zeros.scatter_reduce(1, token_indices, values.flatten(1), "amax")

    metric = compute_alignment_metric(proposals.logits) * is_inside
    is_topk = is_inside & (metric >= metric.topk(TOPK_TOKENS_PER_OBJECT).values[..., -1:])
    # A token that several objects select goes to the highest IoU, with ties broken by the highest index.
    target_indices = torch.arange(target_count, device=candidates.device)[:, None]
    priorities = ((ious * 4096 + 1).long() * target_count + target_indices) * is_topk
    max_priorities = scatter_max(priorities)
    is_positive = is_topk & (max_priorities.gather(1, token_indices).view(shape) == priorities)

    metric = metric * is_positive
    normalized_metric = metric / metric.amax(-1, keepdim=True).clamp(min=1e-20)
    ranking_metric = compute_alignment_metric(proposals.ranking_logits) * is_positive
    best_ious = (ious * is_positive).amax(-1, keepdim=True)
    best_scores, box_weights = best_ious.clamp(min=MIN_TARGET_SCORE), normalized_metric.sqrt()
    scores = normalized_metric * best_scores
    ranking_scores = best_scores * (ranking_metric == ranking_metric.amax(-1, keepdim=True))
    box_weights = box_weights / box_weights.sum(-1, keepdim=True).clamp(min=1e-9) * (best_ious + 0.1) / 0.6
    token_values = (scatter_max(values * is_positive) for values in (scores, ranking_scores, box_weights))
    return TokenTargets(max_priorities % target_count, *token_values)
