"""Self-supervised D²Former losses on image pairs with dense correspondences."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2q.keypoints.features import refine_points, sample_descriptors, sample_feature_maps, select_topk_peaks
from d2q.keypoints.network import FINE_STRIDE, STRIDE, DenseOutputs

PATCH_SIZE = 4  # in feature cells; each patch should contain one peak
MAX_JITTER = 3  # px of uniform noise added to a match before refinement


class KeypointLosses(nn.Module):
    """Losses for P pairs, batched as 2P views: all first views, then all second views."""

    def __init__(
        self,
        keypoints: int = 128,
        temperature: float = 0.07,
        descriptor: float = 1.0,
        repeatability: float = 2.0,
        peakiness: float = 1.0,
        localisation: float = 1.0,
        refinement: float = 4.0,
        reliability: float = 1.0,
        diversity: float = 0.5,
    ) -> None:
        super().__init__()
        self.keypoints, self.temperature = keypoints, temperature
        self.weights = dict(
            descriptor=descriptor,
            repeatability=repeatability,
            peakiness=peakiness,
            localisation=localisation,
            refinement=refinement,
            reliability=reliability,
            diversity=diversity,
        )

    def forward(self, outputs: DenseOutputs, targets: Tensor, visible: Tensor) -> dict[str, Tensor]:
        """Return the weighted losses, summed over the pairs.

        `targets` `[2P, 2, h, w]` holds the position of each cell center in the other view, in px. `visible`
        `[2P, 1, h, w]` is 1 where that position is visible.
        """
        with torch.autocast(targets.device.type, enabled=False):
            losses = self._compute_keypoint_losses(outputs, targets, visible)
            losses["repeatability"] = compute_repeatability_loss(outputs.scores, targets, visible)
            losses["peakiness"] = compute_peakiness_loss(outputs.scores)
            if outputs.agents:
                diversity = [compute_diversity_loss(agents) for agents in outputs.agents]
                losses["diversity"] = torch.stack(diversity).sum(0)
        return {f"loss_{name}": self.weights[name] * loss.sum() / 2 for name, loss in losses.items()}

    def _compute_keypoint_losses(
        self, outputs: DenseOutputs, targets: Tensor, visible: Tensor
    ) -> dict[str, Tensor]:
        points, scores = select_topk_peaks(outputs.scores, self.keypoints)
        projected = sample_feature_maps(targets, points)
        is_visible = (sample_feature_maps(visible, points.detach())[..., 0] > 0.999) & (scores > 0)

        all_points = torch.cat([points, swap_views(projected)], 1).detach()
        anchors, positives = sample_descriptors(outputs.descriptors, all_points).chunk(2, 1)
        descriptor_nll = compute_descriptor_loss(anchors, swap_views(positives), is_visible, self.temperature)

        distances = (projected[:, :, None] - swap_views(points)[:, None]).square().sum(-1)
        distances = distances.masked_fill(swap_views(scores)[:, None] == 0, 1e4)
        distances = distances.amin(-1).add(0.01).sqrt() / STRIDE
        # Without jitter, refinement would learn the identity.
        jittered = projected.detach() + MAX_JITTER * (2 * torch.rand_like(projected) - 1)
        fine = sample_descriptors(outputs.fine_features, points.detach(), FINE_STRIDE)
        refined = swap_views(refine_points(swap_views(fine), outputs.fine_features, swap_views(jittered)))
        errors = (refined - projected.detach()).square().sum(-1).add(0.01).sqrt() / STRIDE
        # The score is trained to predict that the keypoint is repeated, localized and matched correctly.
        quality = (torch.exp(-descriptor_nll / 2) * torch.exp(-distances.square() / 2 - 2 * errors)).detach()
        return dict(
            descriptor=_compute_masked_mean(descriptor_nll, is_visible),
            localisation=_compute_masked_mean(distances, is_visible & (distances < 1)),
            refinement=_compute_masked_mean(errors, is_visible),
            reliability=_compute_masked_mean(_compute_binary_cross_entropy(scores, quality), is_visible),
        )


def swap_views(views: Tensor) -> Tensor:
    """Swap the two views of every pair along the batch dimension of `[2P, ...]`."""
    return views.roll(len(views) // 2, dims=0)


def compute_descriptor_loss(
    anchors: Tensor, positives: Tensor, is_visible: Tensor, temperature: float
) -> Tensor:
    """Return the InfoNCE loss `[2P, K]` of descriptors `[2P, K, C]`, with in-batch negatives."""
    anchors, positives = (
        anchors.reshape(2, -1, anchors.shape[-1]),
        positives.reshape(2, -1, anchors.shape[-1]),
    )
    logits = torch.baddbmm(~is_visible.reshape(2, 1, -1) * -1e3, anchors / temperature, positives.mT)
    return -logits.log_softmax(-1).diagonal(dim1=1, dim2=2).reshape(is_visible.shape)


def compute_repeatability_loss(scores: Tensor, targets: Tensor, visible: Tensor) -> Tensor:
    """Return `[2P]`: the patchwise cosine distance between `scores` and the other view's warped scores."""
    warped = sample_feature_maps(swap_views(scores), targets.flatten(2).mT).reshape(scores.shape)
    masked, warped = scores * visible, warped * visible
    products = torch.cat([masked * warped, masked.square(), warped.square(), visible], dim=1)
    dot, squared_norm, warped_squared_norm, visibility = F.avg_pool2d(
        products, PATCH_SIZE, PATCH_SIZE // 2
    ).unbind(1)
    return _compute_masked_mean(
        1 - dot * (squared_norm * warped_squared_norm + 1e-12).rsqrt(), visibility > 0.5
    )


def compute_peakiness_loss(scores: Tensor) -> Tensor:
    """Return `[2P]`: the mean-to-maximum ratio of patches of `scores`, which ignores the peak's height."""
    mean, peak = (pool(scores, PATCH_SIZE, PATCH_SIZE // 2) for pool in (F.avg_pool2d, F.max_pool2d))
    return ((mean + 1e-3) / (peak + 1e-3)).mean((1, 2, 3))


def compute_diversity_loss(agents: Tensor) -> Tensor:
    """Return `[B]`: the mean squared cosine similarity between distinct `agents` `[B, N, C]`."""
    directions, count = F.normalize(agents.float(), dim=-1), agents.shape[1]
    return (directions @ directions.mT).triu(1).square().sum((1, 2)) / max(count * (count - 1) / 2, 1)


def _compute_binary_cross_entropy(probability: Tensor, target: Tensor) -> Tensor:
    # F.binary_cross_entropy asserts on NaN before the trainer can report the divergence.
    return -target * (probability + 1e-5).log() - (1 - target) * (1 + 1e-5 - probability).log()


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).flatten(1).sum(1) / mask.flatten(1).sum(1).clamp(min=1)
