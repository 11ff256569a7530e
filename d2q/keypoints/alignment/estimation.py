"""Robust homography fitting, and reliability checks: RANSAC returns a model even for unrelated images."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.homographies import project_points

REPROJECTION_THRESHOLD = 3.0  # px

MIN_INLIER_COUNT, MIN_INLIER_RATIO = 20, 0.1
MIN_COVERAGE = 0.1  # fraction of the overlap; a shared caption, logo or frame covers less
MAX_TRIANGLE_EDGE_RATIO = 0.25  # longest edge of a covering triangle, relative to sqrt(overlap area)
MAX_SCALE_RATIO = 8  # between the local scales at the vertices of the overlap
MIN_OVERLAP_AREA = 32**2  # px²


def fit_homography(
    source_points: FloatArray,
    target_points: FloatArray,
    threshold: float = REPROJECTION_THRESHOLD,
    max_iterations: int = 10_000,
) -> FloatArray | None:
    """Fit a homography to matches `[M, 2]` px, sorted best first, with deterministic PROSAC.

    `threshold` is the maximum reprojection error of an inlier, in px. Return None if the fit fails.
    """
    if len(source_points) < 4:
        return None
    parameters = cv2.UsacParams()
    parameters.sampler, parameters.score = cv2.SAMPLING_PROSAC, cv2.SCORE_METHOD_MSAC
    parameters.loMethod = cv2.LOCAL_OPTIM_INNER_AND_ITER_LO
    parameters.threshold, parameters.confidence, parameters.maxIterations = threshold, 0.9999, max_iterations
    homography = cv2.findHomography(source_points, target_points, parameters)[0]
    if homography is None:
        return None
    return refine_homography(np.asarray(homography, np.float64), source_points, target_points, threshold)


def refine_homography(
    homography: FloatArray, source_points: FloatArray, target_points: FloatArray, threshold: float
) -> FloatArray:
    """Refine `homography` on matches `[M, 2]` px by iteratively reweighted least squares."""
    extent = np.abs(source_points).max() + 1
    homogeneous = np.column_stack([source_points / extent, np.ones(len(source_points))])
    scaling = np.array([extent, extent, 1])
    for _ in range(10):
        projected = project_points(homography, source_points)
        errors = np.linalg.norm(target_points - projected, axis=1)
        mask = errors < 2 * threshold
        if mask.sum() < 8:
            break
        weights = 1 / np.hypot(1, errors[mask] / (np.median(errors[mask]) + 1e-6))
        point_terms = homogeneous[mask] / (homogeneous[mask] @ (homography[2] * scaling))[:, None]
        identity = np.broadcast_to(np.eye(2), (len(point_terms), 2, 2))
        projection_terms = np.concatenate([identity, -projected[mask, :, None]], 2)
        jacobian = projection_terms[..., None] * (point_terms * weights[:, None])[:, None, None]
        residuals = (target_points - projected)[mask] * weights[:, None]
        step = np.linalg.lstsq(jacobian.reshape(-1, 9)[:, :8], residuals.ravel())[0]
        homography = homography + np.append(step, 0).reshape(3, 3) / scaling
    return homography


def compute_inlier_mask(
    homography: FloatArray,
    source_points: FloatArray,
    target_points: FloatArray,
    threshold: float = REPROJECTION_THRESHOLD,
) -> NDArray[np.bool_]:
    return np.linalg.norm(project_points(homography, source_points) - target_points, axis=1) <= threshold


@dataclass(frozen=True, eq=False)
class HomographyEstimate:
    """A homography from the source raster to the target raster, with its matches in raster pixels."""

    homography: FloatArray
    source_points: FloatArray  # [M, 2]
    target_points: FloatArray  # [M, 2]
    inliers: NDArray[np.bool_]
    scale: float  # of the source raster during matching
    overlap_area: float  # source px² that were matched and are valid in both rasters


def compute_valid_overlap(
    homography: FloatArray, source_size: hg.Size, target_size: hg.Size
) -> FloatArray | None:
    """Return the overlap polygon `[K, 2]` px, or None if it is tiny or the distortion is implausible."""
    polygon = hg.compute_overlap_polygon(homography, source_size, target_size)
    if len(polygon) < 3 or shapely.Polygon(polygon).area < MIN_OVERLAP_AREA:
        return None
    scales = [hg.compute_local_scale(homography, corner) for corner in polygon]
    return polygon if 0 < max(scales) < MAX_SCALE_RATIO * min(scales) else None


def is_reliable(estimate: HomographyEstimate) -> bool:
    """Return whether the inliers are numerous enough and cover enough of the overlap."""
    return _has_sufficient_inliers(estimate) and compute_coverage(estimate) >= MIN_COVERAGE


def has_sufficient_inlier_extent(finer: HomographyEstimate, coarser: HomographyEstimate) -> bool:
    """Return whether `finer` may replace `coarser`. A fit on a few adjacent tiles extrapolates badly."""
    inlier_points = [estimate.source_points[estimate.inliers] for estimate in (finer, coarser)]
    hull_areas = [shapely.multipoints(points).convex_hull.area for points in inlier_points]
    return _has_sufficient_inliers(finer) and hull_areas[0] > hull_areas[1] / 2


def compute_coverage(estimate: HomographyEstimate) -> float:
    """Return the fraction of the overlap that small Delaunay triangles of the inliers cover."""
    inlier_points = shapely.multipoints(estimate.source_points[estimate.inliers])
    triangles = shapely.get_parts(shapely.delaunay_triangles(inlier_points))
    edges = np.diff(shapely.get_coordinates(triangles).reshape(-1, 4, 2), axis=1)
    is_small = (edges**2).sum(-1).max(-1) < MAX_TRIANGLE_EDGE_RATIO**2 * estimate.overlap_area
    return float(shapely.area(triangles[is_small]).sum() / estimate.overlap_area)


def _has_sufficient_inliers(estimate: HomographyEstimate) -> bool:
    min_count = max(MIN_INLIER_COUNT, MIN_INLIER_RATIO * len(estimate.inliers))
    return estimate.overlap_area > 0 and bool(estimate.inliers.sum() >= min_count)
