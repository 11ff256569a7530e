"""Bipartite matching of queries and targets (σ̂ of Eq. 3), for all stages at once."""

import torch
from torch import Tensor
from torch.nn import functional as F

from d2q.modeling.decoder_base import Predictions
from d2q.modeling.detector import DetectorOutputs
from d2q.modeling.targets import Targets
from d2q.modeling.tokens import gather_batched
from d2q.ops import assign, convex_giou

FOCAL_ALPHA = 0.25


def compute_focal_losses(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The elementwise focal loss (γ = 2) of `logits` for a positive target, and for a negative one."""
    probabilities = logits.sigmoid()
    positive = FOCAL_ALPHA * (1 - probabilities).square() * F.softplus(-logits)
    return positive, (1 - FOCAL_ALPHA) * probabilities.square() * F.softplus(logits)


def concatenate_stages(stages: list[Predictions]) -> Predictions:
    return Predictions(*(torch.cat(fields, dim=1) for fields in zip(*stages, strict=True)))


@torch.no_grad()
def compute_pairwise_gious(outputs: DetectorOutputs, targets: Targets) -> Tensor:
    """`[B, M, N]`, for M targets and the concatenated encoder and decoder predictions. NaN for padding."""
    corners = targets.corners.where(targets.get_valid_mask()[..., None, None], torch.nan)  # the op skips NaN
    return convex_giou(concatenate_stages([*outputs.encoder_outputs, *outputs.decoded]).points, corners).mT


@torch.no_grad()
def match_targets(
    outputs: DetectorOutputs,
    targets: Targets,
    class_weight: float,
    l1_weight: float,
    giou_weight: float,
    gious: Tensor | None = None,
) -> Tensor:
    """`[B, stages, M]`: each target's query index in `gious` (see `compute_pairwise_gious`), or -1."""
    stages = [*outputs.encoder_outputs, *outputs.decoded]
    logits, points = concatenate_stages(stages)
    positive, negative = compute_focal_losses(logits)
    cost = gather_batched(class_weight * (positive - negative).mT, targets.labels)  # [B, M, N]
    cost.sub_(compute_pairwise_gious(outputs, targets) if gious is None else gious, alpha=giou_weight)
    encoded_predictions = outputs.box_head.encode_predictions(points, outputs.image_size).mT.contiguous()
    encoded_targets = outputs.box_head.encode_targets(targets.corners, outputs.image_size)
    # One coordinate at a time: broadcasting all of them would multiply the peak memory.
    for i in range(encoded_targets.shape[-1] if l1_weight else 0):
        cost.add_((encoded_predictions[:, None, i] - encoded_targets[..., i, None]).abs_(), alpha=l1_weight)
    return assign(cost, targets.counts, [stage.logits.shape[1] for stage in stages])
