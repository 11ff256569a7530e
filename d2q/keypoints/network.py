"""D²Former: dense descriptors and a keypoint score map from grayscale images.

A convolutional backbone computes the local features F̂. Two agent-based modules follow: contextual
descriptors (CFDL) and hierarchical detectors (HKDL). Features are row vectors, `[B, h * w, C]`, so each
matrix product is the transpose of the authors'.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STRIDE = 4  # of the descriptor and score maps, in px
FINE_STRIDE, FINE_CHANNELS = 2, 16  # of the fine feature map, which is used for match refinement
SIZE_DIVISIBILITY = 32  # of the input size: the stride of the coarsest detector level


def normalize_contrast(gray: Tensor) -> Tensor:
    """Apply local contrast normalization to `[B, 1, H, W]`, with a window of about 12 px."""

    def compute_local_mean(values: Tensor) -> Tensor:
        coarse = F.avg_pool2d(F.avg_pool2d(values, 4), 3, stride=1, padding=1, count_include_pad=False)
        return F.interpolate(coarse, scale_factor=4, mode="bilinear")

    residual = gray - compute_local_mean(gray)
    magnitude = residual.abs()
    # The floor prevents noise amplification in flat regions.
    floor = 0.1 * magnitude.mean((2, 3), keepdim=True) + 0.1
    return torch.tanh(residual / (2 * (compute_local_mean(magnitude) + floor)))


class ConvBlock(nn.Sequential):
    """Convolution, BatchNorm and ReLU. Downsampling uses an even kernel, to keep the output centered."""

    def __init__(self, in_channels: int, out_channels: int, downsample: bool = False) -> None:
        kernel, stride = (4, 2) if downsample else (3, 1)
        convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=1, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class Backbone(nn.Module):
    """Stages at strides 2, 4, 8 and so on. Those from stride 4 are fused top-down into F̂, as in an FPN."""

    def __init__(self, widths: Sequence[int], depths: Sequence[int], descriptor_size: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(
                ConvBlock(in_channels, width, downsample=True),
                *(ConvBlock(width, width) for _ in range(depth)),
            )
            for (in_channels, width), depth in zip(pairwise([1, *widths]), depths, strict=True)
        )
        self.projections = nn.ModuleList(nn.Conv2d(width, descriptor_size, 1) for width in widths[1:])
        self.detail = nn.Conv2d(widths[0], FINE_CHANNELS, 3, padding=1)
        self.detail_context = nn.Conv2d(widths[1], FINE_CHANNELS, 1)

    def forward(self, gray: Tensor) -> tuple[Tensor, Tensor]:
        """Map `[B, 1, H, W]` in [0, 255] to F̂ `[B, C, H / 4, W / 4]` and the fine feature map."""
        hidden, feature_maps = normalize_contrast(gray.float()).to(memory_format=torch.channels_last), []
        for stage in self.stages:
            hidden = stage(hidden)
            feature_maps.append(hidden)
        *finer, features = (project(x) for project, x in zip(self.projections, feature_maps[1:], strict=True))
        for projected in reversed(finer):
            features = _upsample_2x(features).add_(projected)
        return features, _upsample_2x(self.detail_context(feature_maps[1])).add_(self.detail(feature_maps[0]))


def _upsample_2x(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2, mode="bilinear")


def flatten_feature_map(features: Tensor) -> Tensor:
    """Reshape `[B, C, h, w]` to `[B, h * w, C]`, without a copy for channels-last input."""
    return features.movedim(1, -1).flatten(1, 2)


class ContextualDescriptors(nn.Module):
    """A = V Softmax(KᵀQ), then F = F̂ + AS with S = AᵀF̂."""

    def __init__(self, embed_dim: int, num_agents: int) -> None:
        super().__init__()
        self.initial_agents = nn.Parameter(torch.randn(num_agents, embed_dim))
        self.query, self.key, self.value = (nn.Linear(embed_dim, embed_dim, bias=False) for _ in range(3))
        self.scale = embed_dim**-0.5

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Map F̂ `[B, C, h, w]` to F of the same shape and the agents A `[B, M, C]`."""
        tokens = flatten_feature_map(features)
        # Projecting the agents instead of every token is equivalent and much cheaper.
        queries = self.query(self.initial_agents) @ self.key.weight * self.scale
        attention = (queries.expand(len(tokens), -1, -1) @ tokens.mT).softmax(-1)
        agents = self.value(attention @ tokens) * self.scale
        contextual = torch.baddbmm(tokens, tokens @ agents.mT, agents)
        return contextual.unflatten(1, features.shape[2:]).movedim(-1, 1), agents


class DetectorLevel(nn.Module):
    """Mask-pooled agents that cross-attend to the detectors of the previous level."""

    def __init__(self, embed_dim: int, num_agents: int) -> None:
        super().__init__()
        hidden_dim = embed_dim // 4
        self.masks = nn.Sequential(
            nn.Conv2d(embed_dim, hidden_dim, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(hidden_dim, num_agents, 3, padding=1),
        )
        # Untrained masks all pool the same mean, so a learned embedding per agent breaks the symmetry.
        self.identities = nn.Parameter(torch.randn(num_agents, embed_dim))
        self.attention = nn.MultiheadAttention(embed_dim, num_heads=4, batch_first=True)
        self.feed_forward = nn.Sequential(
            nn.Linear(embed_dim, embed_dim), nn.ReLU(inplace=True), nn.Linear(embed_dim, embed_dim)
        )
        self.attention_norm, self.output_norm = nn.LayerNorm(embed_dim), nn.LayerNorm(embed_dim)

    def pool_features(self, features: Tensor) -> Tensor:
        """Return D̂ `[B, N, C]`: the mask-weighted means of `features` `[B, C, h, w]`."""
        return self.masks(features).flatten(2).softmax(-1) @ flatten_feature_map(features)

    def forward(self, features: Tensor, previous: Tensor | None) -> Tensor:
        agents = self.pool_features(features) + self.identities
        previous = agents if previous is None else previous
        agents = self.attention_norm(
            agents + self.attention(agents, previous, previous, need_weights=False)[0]
        )
        return self.output_norm(agents + self.feed_forward(agents))


class HierarchicalDetectors(nn.Module):
    """Dˡ = decoder(D̂ˡ, Dˡ⁻¹) on an average-pooled pyramid of F, then the score maps DᵀF."""

    def __init__(self, embed_dim: int, agent_counts: Sequence[int]) -> None:
        super().__init__()
        self.levels = nn.ModuleList(DetectorLevel(embed_dim, count) for count in agent_counts)
        self.scale = embed_dim**-0.5

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Map F `[B, C, h, w]` to logits `[B, N, h, w]` and detectors D `[B, N, C]`, finest level first."""
        pooled, levels = features, list[Tensor]()
        for level in self.levels:
            pooled = F.avg_pool2d(pooled, 2)
            levels.append(level(pooled, levels[-1] if levels else None))
        detectors = torch.cat(levels, dim=1)
        logits = (detectors * self.scale) @ flatten_feature_map(features).mT
        return logits.unflatten(2, features.shape[2:]), detectors


class DenseOutputs(NamedTuple):
    descriptors: Tensor  # [B, C, H / 4, W / 4], not normalized
    scores: Tensor  # [B, 1, H / 4, W / 4], fp32 in [0, 1]
    fine_features: Tensor  # [B, 16, H / 2, W / 2], for refining matches
    agents: list[Tensor]  # [B, N, C] from each module that is enabled


class D2Former(nn.Module):
    """The keypoint network. With both modules disabled it is a plain CNN, row A of the ablation."""

    def __init__(
        self,
        widths: Sequence[int] = (16, 48, 96),
        depths: Sequence[int] = (1, 2, 2),
        descriptor_size: int = 128,
        contextual_descriptors: bool = True,
        descriptor_agents: int = 16,
        hierarchical_detectors: bool = True,
        detector_agents: Sequence[int] = (8, 4, 4),
    ) -> None:
        super().__init__()
        self.init_kwargs: dict[str, Any] = dict(
            widths=list(widths),
            depths=list(depths),
            descriptor_size=descriptor_size,
            contextual_descriptors=contextual_descriptors,
            descriptor_agents=descriptor_agents,
            hierarchical_detectors=hierarchical_detectors,
            detector_agents=list(detector_agents),
        )
        self.backbone = Backbone(widths, depths, descriptor_size)
        self.context = (
            ContextualDescriptors(descriptor_size, descriptor_agents) if contextual_descriptors else None
        )
        self.detector = (
            HierarchicalDetectors(descriptor_size, detector_agents)
            if hierarchical_detectors
            else nn.Conv2d(descriptor_size, 1, 1)
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, gray: Tensor) -> DenseOutputs:
        """`gray` is `[B, 1, H, W]` in [0, 255], where H and W are multiples of `SIZE_DIVISIBILITY`."""
        features, fine_features = self.backbone(gray)
        agents = []
        if self.context is not None:
            features, descriptor_agents = self.context(features)
            agents.append(descriptor_agents)
        if isinstance(self.detector, HierarchicalDetectors):
            logits, detectors = self.detector(features)
            agents.append(detectors)
        else:
            logits = self.detector(features)
        # Apply the sigmoid first: the mean of the linear maps DᵀF would collapse to a single detector.
        return DenseOutputs(features, logits.float().sigmoid().mean(1, keepdim=True), fine_features, agents)
