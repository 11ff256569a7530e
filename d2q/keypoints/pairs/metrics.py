"""Homography, pose and repeatability metrics, computed identically for D²Former, SIFT and ORB."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from d2q.data.raster.reader import open_raster
from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.alignment.aligner import align_rasters
from d2q.keypoints.alignment.estimation import compute_inlier_mask, fit_homography
from d2q.keypoints.features import Extractor, match_across_scales
from d2q.keypoints.pairs.benchmarks import ImagePair

CORRECTNESS_THRESHOLD = 3.0  # maximum error in px of a repeated keypoint or a correct match
EPIPOLAR_THRESHOLD = 1.0  # px
PIXEL_THRESHOLDS, DEGREE_THRESHOLDS = (3, 5, 10), (5, 10, 20)

# Errors that are aggregated by AUC: (metric name template, thresholds).
_AUC_METRICS = {
    "corner_error": ("AUC@{}px", PIXEL_THRESHOLDS),
    "aligned_corner_error": ("aligned AUC@{}px", PIXEL_THRESHOLDS),
    "pose_error": ("AUC@{}deg", DEGREE_THRESHOLDS),
}


class PairMetrics(NamedTuple):
    group: str
    values: dict[str, float]  # errors (infinite if estimation failed) and fractions


def evaluate_pair(extractor: Extractor, pair: ImagePair, with_alignment: bool = False) -> PairMetrics:
    """Evaluate single-pass matching and, if `with_alignment`, also the full pipeline of `d2q match`."""
    source_points, target_points, (keypoints_a, keypoints_b) = match_across_scales(
        extractor, pair.image_a, pair.image_b
    )
    if pair.intrinsics is not None and pair.pose is not None:
        pose_error = compute_pose_error(source_points, target_points, pair.intrinsics, pair.pose)
        return PairMetrics(pair.group, {"pose_error": pose_error})
    assert pair.homography is not None
    ground_truth, sizes = pair.homography, (hg.get_image_size(pair.image_a), hg.get_image_size(pair.image_b))
    projected = hg.project_points(ground_truth, keypoints_a)
    is_visible = hg.is_inside_image(hg.project_points(np.linalg.inv(ground_truth), keypoints_b), sizes[0])
    covisible = projected[hg.is_inside_image(projected, sizes[1])], keypoints_b[is_visible]
    correct_count = compute_inlier_mask(
        ground_truth, source_points, target_points, CORRECTNESS_THRESHOLD
    ).sum()
    values = {
        "corner_error": compute_corner_error(
            fit_homography(source_points, target_points), ground_truth, sizes[0]
        ),
        "repeatability": compute_repeatability(*covisible),
        "matching score": 2 * correct_count / max(sum(map(len, covisible)), 1),
    }
    if with_alignment:
        estimate = align_rasters(extractor, open_raster(pair.image_a), open_raster(pair.image_b))
        homography = estimate.homography if estimate else None
        values["aligned_corner_error"] = compute_corner_error(homography, ground_truth, sizes[0])
    return PairMetrics(pair.group, values)


def summarize_metrics(pair_metrics: Sequence[PairMetrics]) -> dict[str, dict[str, float]]:
    """Aggregate metrics in percent, under "all" and, if there are several groups, per group."""
    groups = defaultdict(list)
    for group, values in pair_metrics:
        groups[group].append(values)
    summary = {"all": _aggregate_metrics([values for _, values in pair_metrics])}
    return summary | {name: _aggregate_metrics(rows) for name, rows in groups.items() if len(groups) > 1}


def _aggregate_metrics(rows: list[dict[str, float]]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for key in rows[0]:
        values = [row[key] for row in rows]
        if key in _AUC_METRICS:
            name, thresholds = _AUC_METRICS[key]
            for threshold in thresholds:
                metrics[name.format(threshold)] = 100 * compute_auc(values, threshold)
        else:
            metrics[key] = 100 * float(np.mean(values))
    return metrics


def compute_auc(errors: ArrayLike, threshold: float) -> float:
    """Return the exact area under the cumulative curve of `errors` up to `threshold`, in [0, 1]."""
    return float(np.clip(1 - np.asarray(errors) / threshold, 0, 1).mean())


def compute_corner_error(estimate: FloatArray | None, ground_truth: FloatArray, size: hg.Size) -> float:
    """Return the mean distance in px between the corners of an image of `size` under both homographies."""
    if estimate is None:
        return np.inf
    corners = hg.compute_image_corners(size)
    offsets = hg.project_points(estimate, corners) - hg.project_points(ground_truth, corners)
    error = np.linalg.norm(offsets, axis=1).mean()
    return float(error) if np.isfinite(error) else np.inf


def compute_repeatability(keypoints_a: FloatArray, keypoints_b: FloatArray) -> float:
    """Return the fraction of keypoints (`[N, 2]` px, in one frame) with a neighbor in the other set."""
    if not len(keypoints_a) or not len(keypoints_b):
        return 0.0
    distances = KDTree(keypoints_b).query(keypoints_a)[0], KDTree(keypoints_a).query(keypoints_b)[0]
    return float(np.mean(np.concatenate(distances) <= CORRECTNESS_THRESHOLD))


def compute_pose_error(
    source_points: FloatArray, target_points: FloatArray, intrinsics: FloatArray, pose: FloatArray
) -> float:
    """Return the larger of the rotation and translation angular errors, in degrees.

    The pose is estimated from matches `[M, 2]` px and `intrinsics` `[2, 3, 3]`, and compared with `pose` `[4,
    4]`.
    """
    if len(source_points) < 6:
        return np.inf
    rays = [
        hg.project_points(np.linalg.inv(k), points)
        for k, points in zip(intrinsics, (source_points, target_points), strict=True)
    ]
    focal_length = np.sqrt(np.abs(np.linalg.det(intrinsics))).mean()
    essential, inliers = cv2.findEssentialMat(
        rays[0], rays[1], np.eye(3), cv2.USAC_ACCURATE, 0.99999, EPIPOLAR_THRESHOLD / focal_length
    )
    if essential is None:
        return np.inf
    _, rotation, translation, *_ = cv2.recoverPose(
        essential[:3], rays[0], rays[1], np.eye(3), distanceThresh=1e9, mask=inliers
    )
    cosines = [(np.trace(rotation.T @ pose[:3, :3]) - 1) / 2]
    if baseline := np.linalg.norm(pose[:3, 3]):  # a pure rotation has no translation direction
        cosines.append(abs(translation[:, 0] @ pose[:3, 3]) / baseline)
    return float(np.degrees(np.arccos(np.clip(min(cosines), -1, 1))))
