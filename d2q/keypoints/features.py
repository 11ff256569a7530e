"""Keypoint extraction with D²Former, SIFT or ORB, and mutual nearest neighbor matching."""

import copy
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Protocol

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.homographies import Image, get_image_size, is_inside_image
from d2q.keypoints.network import FINE_STRIDE, SIZE_DIVISIBILITY, STRIDE, ConvBlock, D2Former
from d2q.runtime.devices import autocast, get_amp_dtype

REFINEMENT_RADIUS = 2  # search radius of match refinement, in cells of the fine feature map
INVERSE_TEMPERATURE = 10.0  # of the softmax over cosine similarities in match refinement

MAX_KEYPOINTS = 2048

PYRAMID_SCALES = (1, 0.63, 0.4)
KEYPOINT_FRACTIONS = (0.54, 0.27, 0.19)  # of MAX_KEYPOINTS, per pyramid level
_MIN_MUTUAL_MATCH_FRACTION = 0.4  # of the keypoints; unrelated images reach about 0.25
_SIMILARITY_TOP_K = 50
_ZERO_ROTATION_BIAS = 1.03  # about the noise level of the similarity score


class Peaks(NamedTuple):
    points: Tensor  # [B, K, 2] px, differentiable in the score map
    scores: Tensor  # [B, K], descending; 0 where the map has fewer than K peaks


def select_topk_peaks(score_maps: Tensor, count: int) -> Peaks:
    """Select the `count` highest interior local maxima of `[B, 1, h, w]`, with a parabolic subpixel fit."""
    height, width = score_maps.shape[2:]
    interior = score_maps[..., 1:-1, 1:-1]
    maxima = interior * (interior == F.max_pool2d(score_maps.detach(), 3, stride=1))
    scores, indices = maxima.flatten(1).topk(min(count, (height - 2) * (width - 2)))
    x, y = indices % (width - 2) + 1, indices // (width - 2) + 1

    def compute_offset(step: int) -> Tensor:
        before, peak, after = (score_maps.flatten(1).gather(1, y * width + x + s) for s in (-step, 0, step))
        return ((after - before) / (2 * (2 * peak - before - after)).clamp(min=1e-3)).clamp(-0.5, 0.5)

    cells = torch.stack([x + compute_offset(1), y + compute_offset(width)], dim=-1)
    return Peaks((cells + 0.5) * STRIDE - 0.5, scores)


def sample_feature_maps(feature_maps: Tensor, points: Tensor, stride: int = STRIDE) -> Tensor:
    """Bilinearly sample `[B, C, h, w]` at `points` `[B, K, 2]` px. Return fp32 `[B, K, C]`, 0 outside."""
    height, width = feature_maps.shape[2:]
    x, y = ((points + 0.5) * (2 / stride)).unbind(-1)
    grid = torch.stack([x / width - 1, y / height - 1], dim=-1)[:, None]
    return F.grid_sample(feature_maps.float(), grid, align_corners=False)[:, :, 0].mT


def sample_descriptors(descriptor_maps: Tensor, points: Tensor, stride: int = STRIDE) -> Tensor:
    """Sample L2-normalized descriptors `[B, K, C]` from `[B, C, h, w]` at `points` `[B, K, 2]` px."""
    return F.normalize(sample_feature_maps(descriptor_maps, points, stride), dim=-1)


def refine_points(descriptors: Tensor, fine_features: Tensor, initial_points: Tensor) -> Tensor:
    """Refine `initial_points` `[B, K, 2]` px by a soft-argmax over a local window.

    The logits are the similarities between `descriptors` `[B, K, C]` and `fine_features` `[B, C, h, w]`.
    """
    offsets = torch.arange(-REFINEMENT_RADIUS, REFINEMENT_RADIUS + 1, device=initial_points.device)
    cells = ((initial_points + 0.5) / FINE_STRIDE).floor()[:, :, None] + torch.cartesian_prod(
        offsets, offsets
    )
    window_points = (cells + 0.5) * FINE_STRIDE - 0.5
    candidates = sample_descriptors(fine_features, window_points.flatten(1, 2), FINE_STRIDE)
    candidates = candidates.unflatten(1, window_points.shape[1:3])
    weights = ((candidates * descriptors[:, :, None]).sum(-1, keepdim=True) * INVERSE_TEMPERATURE).softmax(2)
    return (weights * window_points).sum(2)


@dataclass(frozen=True, eq=False)
class Features:
    points: FloatArray  # [N, 2] px
    descriptors: Tensor  # [N, C], L2-normalized
    fine_features: Tensor | None = None  # [1, C, H / 2, W / 2], only from D²Former

    def __getitem__(self, keep: NDArray[np.bool_]) -> "Features":
        return Features(self.points[keep], self.descriptors[torch.from_numpy(keep)], self.fine_features)


class Extractor(Protocol):
    def __call__(self, gray: Image) -> Features: ...


class LearnedExtractor:
    """Extract the local maxima of D²Former's score map above `min_score`, with a fused copy of `network`."""

    def __init__(
        self, network: D2Former, max_keypoints: int = MAX_KEYPOINTS, min_score: float = 0.02
    ) -> None:
        self.max_keypoints, self.min_score = max_keypoints, min_score
        self.network = copy.deepcopy(network).eval()
        for block in self.network.modules():
            if isinstance(block, ConvBlock):
                block[0], block[1] = fuse_conv_bn_eval(block[0], block[1]), torch.nn.Identity()  # type: ignore[type-var,arg-type]
        self.device = next(network.parameters()).device

    @torch.inference_mode()
    def __call__(self, gray: Image) -> Features:
        bottom, right = (-side % SIZE_DIVISIBILITY for side in gray.shape)
        padded = torch.from_numpy(cv2.copyMakeBorder(gray, 0, bottom, 0, right, cv2.BORDER_REPLICATE))
        with autocast(self.device, get_amp_dtype(self.device)):
            outputs = self.network(padded.to(self.device)[None, None])
        peaks = select_topk_peaks(outputs.scores, self.max_keypoints)
        points = peaks.points[0].double().cpu().numpy()
        descriptors = sample_descriptors(outputs.descriptors, peaks.points)[0]
        is_confident = (peaks.scores[0] > self.min_score).cpu().numpy()
        keep = is_inside_image(points, get_image_size(gray)) & is_confident
        return Features(points, descriptors, outputs.fine_features)[keep]


class SiftExtractor:
    """OpenCV's SIFT with RootSIFT descriptors, which match better than the raw ones."""

    def __init__(self, max_keypoints: int = MAX_KEYPOINTS, contrast_threshold: float = 0.04) -> None:
        self.sift = cv2.SIFT.create(
            max_keypoints, contrastThreshold=contrast_threshold, enable_precise_upscale=True
        )

    def __call__(self, gray: Image) -> Features:
        points, descriptors = _detect_and_compute(self.sift, gray)
        return Features(points, F.normalize(torch.from_numpy(descriptors).float().sqrt(), dim=1))


class OrbExtractor:
    """OpenCV's ORB. Bits are mapped to ±1/16, so that the dot product ranks as Hamming distance does."""

    def __init__(self, max_keypoints: int = MAX_KEYPOINTS) -> None:
        self.orb = cv2.ORB.create(max_keypoints)

    def __call__(self, gray: Image) -> Features:
        points, descriptors = _detect_and_compute(self.orb, gray)
        return Features(points, torch.from_numpy(np.unpackbits(descriptors, axis=1)) / 8 - 1 / 16)


def _detect_and_compute(detector: cv2.Feature2D, gray: Image) -> tuple[FloatArray, NDArray[np.uint8]]:
    keypoints, descriptors = detector.detectAndCompute(gray, None)
    if not keypoints:
        return np.zeros((0, 2)), np.zeros((0, detector.descriptorSize()), np.uint8)
    return np.asarray(cv2.KeyPoint.convert(keypoints), np.float64), descriptors.astype(np.uint8)


def find_mutual_nearest_neighbors(source: Features, target: Features) -> NDArray[np.int64]:
    """Return the index pairs `[M, 2]` of mutual nearest neighbors, by descending similarity."""
    if not len(source.points) or not len(target.points):
        return np.zeros((0, 2), np.int64)
    similarity = source.descriptors @ target.descriptors.T
    best, nearest = similarity.max(dim=1)
    mutual = (best == similarity.amax(dim=0)[nearest]).nonzero()[:, 0]
    mutual = mutual[best[mutual].argsort(descending=True, stable=True)]
    pairs = torch.stack([mutual, nearest[mutual]], dim=1).cpu().numpy()
    # Identical descriptors tie for one neighbor; keep only the first match.
    return pairs[np.sort(np.unique(pairs[:, 1], return_index=True)[1])]


def match_features(source: Features, target: Features) -> tuple[FloatArray, FloatArray]:
    """Return the source and refined target points, both `[M, 2]` px, of the mutual nearest neighbors."""
    pairs = find_mutual_nearest_neighbors(source, target)
    source_points, target_points = source.points[pairs[:, 0]], target.points[pairs[:, 1]]
    return source_points, refine_target_points(source, target, source_points, target_points)


def refine_target_points(
    source: Features, target: Features, source_points: FloatArray, target_points: FloatArray
) -> FloatArray:
    """Refine `target_points` `[M, 2]` px on the fine feature maps, if both images have them."""
    if source.fine_features is None or target.fine_features is None or not len(source_points):
        return target_points
    query_points, initial_points = torch.from_numpy(np.stack([source_points, target_points])[:, None]).to(
        source.descriptors
    )
    descriptors = sample_descriptors(source.fine_features, query_points, FINE_STRIDE)
    refined = refine_points(descriptors, target.fine_features, initial_points)
    return refined[0].double().cpu().numpy()


class Matches(NamedTuple):
    source_points: FloatArray  # [M, 2] px, by descending similarity
    target_points: FloatArray
    keypoints: tuple[FloatArray, FloatArray]  # all keypoints of both images


class PyramidLevel(NamedTuple):
    features: Features
    to_image: FloatArray  # [3, 3], from the level's pixels to the original image's


def match_across_scales(extractor: Extractor, source: hg.Image, target: hg.Image) -> Matches:
    """Match two grayscale images `[H, W]` by mutual nearest neighbors, without geometric verification.

    If few keypoints match, add two downscaled pyramid levels and use the best 90° rotation of `target`. This
    applies only to D²Former, since SIFT and ORB are already invariant to scale and rotation.
    """
    source_level, target_level = (_extract_level(extractor, image) for image in (source, target))
    matches = _match_pyramids([source_level], [target_level])
    min_match_count = _MIN_MUTUAL_MATCH_FRACTION * max(map(len, matches.keypoints))
    if source_level.features.fine_features is None or len(matches.source_points) >= min_match_count:
        return matches
    downscaled = [_extract_level(extractor, source, scale) for scale in PYRAMID_SCALES[1:]]
    rotated = [
        [_extract_level(extractor, target, scale, k) for scale in PYRAMID_SCALES[1:]] for k in range(4)
    ]
    similarities = [_compute_similarity(downscaled, levels) for levels in rotated]
    if rot90_count := int(np.argmax([similarities[0] * _ZERO_ROTATION_BIAS, *similarities[1:]])):
        target_level = _extract_level(extractor, target, rot90_count=rot90_count)
    pyramids = [source_level, *downscaled], [target_level, *rotated[rot90_count]]
    return _match_pyramids(*map(_limit_keypoints, pyramids))


def _extract_level(
    extractor: Extractor, image: hg.Image, scale: float = 1, rot90_count: int = 0
) -> PyramidLevel:
    pixels, from_image = hg.downscale_image(image, scale)
    pixels, rotation = hg.rotate_image_90(pixels, rot90_count)
    return PyramidLevel(extractor(pixels), np.linalg.inv(rotation @ from_image))


def _limit_keypoints(levels: list[PyramidLevel]) -> list[PyramidLevel]:
    return [
        PyramidLevel(features[np.arange(len(features.points)) < fraction * MAX_KEYPOINTS], to_image)
        for (features, to_image), fraction in zip(levels, KEYPOINT_FRACTIONS, strict=True)
    ]


def _compute_similarity(source_levels: list[PyramidLevel], target_levels: list[PyramidLevel]) -> float:
    """Sum the descriptor similarities of the top `_SIMILARITY_TOP_K` matches."""
    source, target = _concatenate_levels(source_levels)[0], _concatenate_levels(target_levels)[0]
    source_indices, target_indices = find_mutual_nearest_neighbors(source, target)[:_SIMILARITY_TOP_K].T
    return float((source.descriptors[source_indices] * target.descriptors[target_indices]).sum())


def _match_pyramids(source_levels: list[PyramidLevel], target_levels: list[PyramidLevel]) -> Matches:
    (source, source_level_ids, source_keypoints) = _concatenate_levels(source_levels)
    (target, target_level_ids, target_keypoints) = _concatenate_levels(target_levels)
    source_indices, target_indices = find_mutual_nearest_neighbors(source, target).T
    target_points = target_keypoints[target_indices]
    level_pairs = product(enumerate(source_levels), enumerate(target_levels))
    for (i, (source_features, _)), (j, (target_features, to_image)) in level_pairs:
        mask = (source_level_ids[source_indices] == i) & (target_level_ids[target_indices] == j)
        level_points = source.points[source_indices[mask]], target.points[target_indices[mask]]
        refined = refine_target_points(source_features, target_features, *level_points)
        target_points[mask] = hg.project_points(to_image, refined)
    return Matches(source_keypoints[source_indices], target_points, (source_keypoints, target_keypoints))


def _concatenate_levels(levels: list[PyramidLevel]) -> tuple[Features, np.ndarray, FloatArray]:
    """Return the concatenated features, their level indices `[N]` and their image coordinates `[N, 2]`."""
    points, descriptors = zip(*((level.points, level.descriptors) for level, _ in levels), strict=True)
    image_points = np.concatenate([hg.project_points(to_image, level.points) for level, to_image in levels])
    level_ids = np.repeat(np.arange(len(levels)), list(map(len, points)))
    return Features(np.concatenate(points), torch.cat(descriptors)), level_ids, image_points
