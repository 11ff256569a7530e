"""The training loss (Eq. 3) with label re-assignment (Eq. 2), computed for all stages in one pass."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2q.modeling.detector import DetectorOutputs
from d2q.modeling.heading import compute_heading_loss
from d2q.modeling.matcher import (
    compute_focal_losses,
    compute_pairwise_gious,
    concatenate_stages,
    match_targets,
)
from d2q.modeling.oriented_decoder.proposals import compute_proposal_losses
from d2q.modeling.point_decoder.denoising import DenoisingQueries
from d2q.modeling.targets import Targets
from d2q.modeling.tokens import gather_batched
from d2q.ops import convex_giou, convex_iou

CLASS_COUNT_THRESHOLD = 3  # `crowd_damping` applies above this many objects of one class in an image
ONE_TO_MANY_MIN_GIOU = 0.3
HEADING_LOSS_WEIGHT = 0.5


class AssignResult(NamedTuple):
    """Each field is `[B, N]`, over the concatenated queries of all stages."""

    target_indices: Tensor
    label_weights: Tensor
    is_matched: Tensor
    box_weights: Tensor
    is_decoder_query: Tensor


class SetCriterion(nn.Module):
    """Focal, L1 and convex hull GIoU losses. The matching cost uses the same weights.

    With `reassign`, a matched decoder query with a hull IoU of at most `reassign_iou` is a negative for
    classification, and keeps its box target. The other options are not in the paper:
    - `point_weight` is the weight of `BoxHead.compute_point_loss`.
    - `iou_aware` sets a positive's target score to IoU^1.5, as in DEIM, so that accurate boxes rank first.
    - `shared_boxes` is the weight of a one-to-many box loss on unmatched queries that overlap a target.
    - `crowd_damping` divides an object's losses by this power of its class's count in the image, so that one
      dense image does not dominate a batch.
    """

    def __init__(
        self,
        class_weight: float = 2.0,
        l1_weight: float = 5.0,
        giou_weight: float = 2.0,
        point_weight: float = 0.0,
        reassign: bool = True,
        reassign_iou: float = 0.5,
        iou_aware: bool = False,
        shared_boxes: float = 0.0,
        crowd_damping: float = 0.0,
    ) -> None:
        super().__init__()
        self.class_weight, self.l1_weight, self.giou_weight = class_weight, l1_weight, giou_weight
        self.point_weight, self.reassign, self.reassign_iou = point_weight, reassign, reassign_iou
        self.iou_aware, self.shared_boxes, self.crowd_damping = iou_aware, shared_boxes, crowd_damping

    def forward(self, outputs: DetectorOutputs, targets: Targets) -> dict[str, Tensor]:
        """Weighted scalar losses, summed over images and stages. Eq. 3 divides them by `count_positives`."""
        stages = [*outputs.encoder_outputs, *outputs.decoded, *outputs.denoising_outputs]
        logits, points = concatenate_stages(stages)
        centers, targets = targets.corners.mean(-2), targets._replace(corners=targets.corners.detach())
        assignment = self._assign_targets(outputs, targets)
        target_indices, label_weights, is_positive, box_weights, is_decoder_query = assignment
        object_weights = self._compute_object_weights(outputs, targets)
        corners = gather_batched(targets.corners, target_indices)
        # `LabelOffset` needs the targets' gradient, which the ops lack. It is the negative of the points'.
        points = points - gather_batched(centers - centers.detach(), target_indices)[:, :, None]

        ious = convex_iou(points.detach(), corners, aligned=True)
        if self.reassign:
            is_positive = is_positive & ~((ious <= self.reassign_iou) & is_decoder_query)
        # Sum the negative loss of every logit, then replace that term for the positives.
        target_logits = logits.gather(2, targets.labels.gather(1, target_indices)[..., None])[..., 0]
        positive, negative = compute_focal_losses(target_logits)
        if self.iou_aware:
            positive = F.binary_cross_entropy_with_logits(target_logits, ious**1.5, reduction="none") / 2
        class_losses = compute_focal_losses(logits)[1].sum(-1) + (positive - negative) * is_positive
        weights = object_weights.gather(1, target_indices).where(box_weights > 0, 1)
        losses = {"loss_class": self.class_weight * (class_losses * label_weights * weights).sum()}

        head, image_size = outputs.box_head, outputs.image_size
        box_losses = {"loss_giou": self.giou_weight * (1 - convex_giou(points, corners, aligned=True))}
        if self.l1_weight:
            errors = head.encode_predictions(points, image_size) - head.encode_targets(corners, image_size)
            box_losses["loss_l1"] = self.l1_weight * errors.abs().sum(-1)
        if self.point_weight:
            box_losses["loss_points"] = self.point_weight * head.compute_point_loss(points, corners)
        losses |= {name: (loss * box_weights * weights).sum() for name, loss in box_losses.items()}
        if outputs.heading_vectors is not None and targets.has_heading is not None:
            last_layer = slice(-outputs.heading_vectors.shape[1], None)
            heading_weights = box_weights * weights * targets.has_heading.gather(1, target_indices)
            heading_losses = compute_heading_loss(outputs.heading_vectors, corners[:, last_layer])
            losses["loss_heading"] = (
                HEADING_LOSS_WEIGHT * (heading_losses * heading_weights[:, last_layer]).sum()
            )
        if outputs.proposals:
            losses |= compute_proposal_losses(outputs.proposals, targets, object_weights)
        return losses

    def count_positives(self, outputs: DetectorOutputs, targets: Targets) -> Tensor:
        """N_pos of Eq. 3: the number of matched queries in the last layer, weighted by `crowd_damping`."""
        query_count = outputs.decoded[-1].logits.shape[1]
        return self._compute_object_weights(outputs, targets).sum(1).clamp(max=query_count).sum()

    def _compute_object_weights(self, outputs: DetectorOutputs, targets: Targets) -> Tensor:
        """Per-class count normalization `[B, M]`; 0 for padding."""
        weights = targets.get_valid_mask().float()
        if not self.crowd_damping:
            return weights
        zeros = weights.new_zeros(len(weights), outputs.decoded[-1].logits.shape[2])
        class_counts = zeros.scatter_add(1, targets.labels, weights).gather(1, targets.labels)
        return weights * (class_counts / CLASS_COUNT_THRESHOLD).clamp(min=1) ** -self.crowd_damping

    def _assign_targets(self, outputs: DetectorOutputs, targets: Targets) -> AssignResult:
        gious = compute_pairwise_gious(outputs, targets).nan_to_num_(-1)
        matches = match_targets(outputs, targets, self.class_weight, self.l1_weight, self.giou_weight, gious)
        (batch_size, target_count, query_count), device = gious.shape, gious.device
        # Invert the matching. Unmatched targets scatter into an extra column, which is dropped.
        columns = matches.where(matches >= 0, query_count).flatten(1)
        rows = torch.arange(target_count, device=device).expand_as(matches).flatten(1)
        indices = columns.new_full((batch_size, query_count + 1), -1).scatter(1, columns, rows)[:, :-1]
        is_matched, indices = indices >= 0, indices.clamp(min=0)
        if outputs.proposals:  # the proposal loss covers missed objects; a distant match would only add noise
            is_matched = is_matched & (gious.gather(1, indices[:, None])[:, 0] > 0)
        box_weights = is_matched.float()
        if self.shared_boxes:
            best_gious, best_indices = gious.max(1)
            is_one_to_many, stage_count = ~is_matched & (best_gious > ONE_TO_MANY_MIN_GIOU), matches.shape[1]
            indices = indices.where(is_matched, best_indices)
            one_to_many_counts = gious.new_zeros(batch_size, target_count).scatter_add(
                1, indices, is_one_to_many.float()
            )
            normalizers = (one_to_many_counts.gather(1, indices) / stage_count).clamp(min=2)
            box_weights = box_weights + self.shared_boxes * is_one_to_many / normalizers
        decoder_start = sum(stage.logits.shape[1] for stage in outputs.encoder_outputs)
        is_decoder_query = (torch.arange(query_count, device=device) >= decoder_start).expand(batch_size, -1)
        label_weights = torch.ones_like(box_weights)
        result = AssignResult(indices, label_weights, is_matched, box_weights, is_decoder_query)
        if outputs.denoising is None:
            return result
        results = [result, *[_assign_denoising_targets(outputs.denoising)] * len(outputs.denoising_outputs)]
        return AssignResult(*(torch.cat(fields, dim=1) for fields in zip(*results, strict=True)))


def _assign_denoising_targets(denoising: DenoisingQueries) -> AssignResult:
    """The fixed assignment of one layer's denoising queries."""
    batch_size, pair_count = denoising.target_indices.shape
    weights = denoising.loss_weights[:, None].expand(-1, 2 * pair_count)
    is_positive = (torch.arange(2 * pair_count, device=weights.device) < pair_count).expand(batch_size, -1)
    indices = denoising.target_indices.repeat(1, 2)
    return AssignResult(indices, weights, is_positive, weights * is_positive, torch.zeros_like(is_positive))
