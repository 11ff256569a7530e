"""Align two rasters of any size: search on overviews, verify a hypothesis, then refine it on tiles.

The descriptors tolerate about 25° of rotation and a 30% scale change. Larger differences are covered by an
exhaustive search over rotation, scale and tilt.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from d2q.data.raster.reader import Raster
from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.alignment.estimation import (
    REPROJECTION_THRESHOLD,
    HomographyEstimate,
    compute_inlier_mask,
    compute_valid_overlap,
    fit_homography,
    has_sufficient_inlier_extent,
    is_reliable,
)
from d2q.keypoints.alignment.views import View, ViewFeatures
from d2q.keypoints.features import Extractor

SEARCH_SIZE = 640  # px
MIN_HYPOTHESIS_INLIERS = 8
HYPOTHESES_PER_STAGE = 2

_SEARCH_ANGLES = range(0, 360, 45)
_SEARCH_SCALE_PAIRS = ((0.55, 0.55), (0.55, 1), (1, 0.55), (0.3, 1), (1, 0.3))

FLOW_WINDOW_SIZE = 41  # px; larger than typical motion blur
_MAX_FLOW_DISPLACEMENT = 5.0  # px
_FLOW_BLUR_SIGMA = 2.0  # px; reduces the difference between a sharp and a blurred view

OVERVIEW_SIZE, TILE_SIZE, MAX_TILES = 1024, 512, 12
PYRAMID_SCALE_FACTOR = 4  # between successive refinement levels

Window = tuple[FloatArray, FloatArray]  # top left corner and size, in source raster pixels


class ViewTransform(NamedTuple):
    """An affine transform that is applied to a view before matching."""

    scale: float = 1.0
    degrees: float = 0.0
    tilt_direction: float | None = None  # direction of the foreshortening, in degrees

    def build_matrix(self) -> FloatArray:
        direction = hg.build_rotation(self.tilt_direction or 0)
        tilt = direction @ np.diag([1 if self.tilt_direction is None else 0.55, 1, 1]) @ direction.T
        return hg.build_rotation(self.degrees) @ tilt @ np.diag([self.scale, self.scale, 1])


# Ordered by decreasing probability and increasing cost.
SEARCH_STAGES = (
    [(ViewTransform(), ViewTransform())],
    [(ViewTransform(), ViewTransform(1, angle)) for angle in _SEARCH_ANGLES[1:]],
    [
        (ViewTransform(a), ViewTransform(b, angle))
        for (a, b), angle in product(_SEARCH_SCALE_PAIRS, _SEARCH_ANGLES)
    ],
    [
        (ViewTransform(tilt_direction=direction), ViewTransform(1, angle))
        for direction, angle in product(_SEARCH_ANGLES[:4], _SEARCH_ANGLES)
    ],
)


def generate_hypotheses(extractor: Extractor, source: View, target: View) -> Iterator[FloatArray]:
    """Lazily yield candidate homographies `[3, 3]` from the source raster to the target raster."""
    search_scale = min(1, SEARCH_SIZE / max(*source.size, *target.size))

    @cache
    def extract_features(view: View, transform: ViewTransform) -> ViewFeatures:
        matrix = transform._replace(scale=transform.scale * search_scale).build_matrix()
        return view.apply_affine(matrix).extract_features(extractor)

    stages, sizes = list(SEARCH_STAGES), np.array([max(source.size), max(target.size)])
    if sizes.max() > 3 * sizes.min():  # possibly the same footprint at a much coarser resolution
        a, b = sizes.min() / sizes / search_scale
        stages.append([(ViewTransform(a), ViewTransform(b, angle)) for angle in _SEARCH_ANGLES])
    for stage in stages:
        hypotheses = [
            _fit_hypothesis(extract_features(source, a), extract_features(target, b)) for a, b in stage
        ]
        ranked = sorted((item for item in hypotheses if item), key=lambda item: -item[0])
        yield from (homography for _, homography in ranked[:HYPOTHESES_PER_STAGE])


def _fit_hypothesis(source: ViewFeatures, target: ViewFeatures) -> tuple[int, FloatArray] | None:
    source_points, target_points = source.match_features(target)
    threshold = REPROJECTION_THRESHOLD * hg.compute_local_scale(target.view_to_raster, (0, 0))
    homography = fit_homography(source_points, target_points, threshold, max_iterations=2000)
    if homography is None:
        return None
    inliers = source_points[compute_inlier_mask(homography, source_points, target_points, threshold)]
    if len(inliers) < MIN_HYPOTHESIS_INLIERS:
        return None
    view_homography = np.linalg.inv(target.view_to_raster) @ homography @ source.view_to_raster
    center = hg.project_points(np.linalg.inv(source.view_to_raster), inliers.mean(0))
    return (len(inliers), homography) if 0.4 < hg.compute_local_scale(view_homography, center) < 2.5 else None


def refine_with_optical_flow(
    source: View, target: View, source_points: FloatArray, target_points: FloatArray
) -> FloatArray:
    """Refine `target_points` `[M, 2]` with Lucas-Kanade optical flow between two views on one canvas.

    Points are in the pixels of their rasters. A flow window covers far more pixels than a keypoint's peak, so
    it is more robust to blur and noise.
    """
    points = hg.project_points(source.raster_to_view, source_points)
    initial = hg.project_points(target.raster_to_view, target_points)
    kernel = np.ones((FLOW_WINDOW_SIZE, FLOW_WINDOW_SIZE), np.uint8)
    interior = cv2.erode(
        source.valid_mask & target.valid_mask, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)
    )
    x, y = points.astype(int).T
    indices = np.flatnonzero(
        (interior[y, x] > 0) & (np.abs(initial - points).max(axis=1) < FLOW_WINDOW_SIZE / 4)
    )
    if not len(indices):
        return target_points
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        _normalize_illumination(source.gray),
        _normalize_illumination(target.gray),
        points[indices].astype(np.float32),
        initial[indices].astype(np.float32),
        winSize=(FLOW_WINDOW_SIZE, FLOW_WINDOW_SIZE),
        maxLevel=0,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 0.01),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_valid = status.ravel().astype(bool) & (
        np.linalg.norm(tracked - initial[indices], axis=1) < _MAX_FLOW_DISPLACEMENT
    )
    target_points = target_points.copy()
    target_points[indices[is_valid]] = hg.project_points(
        np.linalg.inv(target.raster_to_view), tracked[is_valid]
    )
    return target_points


def _normalize_illumination(gray: hg.Image) -> hg.Image:
    """Remove the local mean and contrast, which differ between acquisitions."""
    smooth = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), _FLOW_BLUR_SIGMA)
    residual = smooth - cv2.blur(smooth, (FLOW_WINDOW_SIZE // 2,) * 2)
    magnitude = cv2.blur(np.abs(residual), (FLOW_WINDOW_SIZE, FLOW_WINDOW_SIZE))
    return (128 + 32 * residual / (magnitude + 0.5)).clip(0, 255).astype(np.uint8)


def align_rasters(
    extractor: Extractor, source: Raster, target: Raster, prior: FloatArray | None = None
) -> HomographyEstimate | None:
    """Estimate the homography from `source` to `target`, or return None if no estimate is reliable.

    `prior` `[3, 3]` is a fallback hypothesis, tried if the search on the overviews fails.
    """
    aligner = _Aligner(extractor, source, target)
    overviews = [View.read(raster, OVERVIEW_SIZE / max(raster.size)) for raster in (source, target)]
    for homography in generate_hypotheses(extractor, *overviews):
        if estimate := aligner.verify_hypothesis(homography, overviews):
            return aligner.refine_coarse_to_fine(estimate)
    estimate = None if prior is None else aligner.verify_hypothesis(prior)
    return estimate and aligner.refine_coarse_to_fine(estimate)


class _Aligner:
    """Verifies and refines a homography by warping the target onto the source and matching again."""

    def __init__(self, extractor: Extractor, source: Raster, target: Raster) -> None:
        self.extractor, self.rasters = extractor, (source, target)
        self.sizes = [raster.size for raster in self.rasters]

    def verify_hypothesis(
        self, homography: FloatArray, overviews: Sequence[View] = ()
    ) -> HomographyEstimate | None:
        """Refit on the whole overlap until convergence, at most 3 times. Return None if unreliable."""
        overview_scales = [hg.compute_local_scale(view.raster_to_view, (0, 0)) for view in overviews] or [
            1,
            1,
        ]
        estimate, overlap = None, compute_valid_overlap(homography, *self.sizes)
        for _ in range(3):
            if overlap is None:
                return None
            extent = np.ptp(overlap, axis=0) + 1
            scale = min(
                OVERVIEW_SIZE / extent.max(), _compute_finest_scale(homography, overlap, overview_scales)
            )
            estimate = self._fit_windows(homography, [(overlap.min(0), extent)], scale, overviews)
            if not estimate:
                return None
            projected = hg.project_points(np.linalg.inv(homography) @ estimate.homography, overlap)
            displacement = np.abs(projected - overlap).max()
            homography, overlap = estimate.homography, compute_valid_overlap(estimate.homography, *self.sizes)
            if displacement * scale < 2:
                break
        return estimate if estimate and overlap is not None and is_reliable(estimate) else None

    def refine_coarse_to_fine(self, estimate: HomographyEstimate) -> HomographyEstimate:
        """Refit on a few tiles at increasing scales, until a level has too few inliers."""
        inlier_points = estimate.source_points[estimate.inliers]
        max_scale = _compute_finest_scale(estimate.homography, inlier_points)
        while max_scale > 1.2 * estimate.scale:
            scale = min(estimate.scale * PYRAMID_SCALE_FACTOR, max_scale)
            tile_size = TILE_SIZE / scale
            centers = _sample_farthest_points(inlier_points, tile_size * 0.75)
            windows = [(center - tile_size / 2, np.full(2, tile_size)) for center in centers]
            refined = self._fit_windows(estimate.homography, windows, scale)
            if not refined or not has_sufficient_inlier_extent(refined, estimate):
                break
            estimate = refined
        return estimate

    def _fit_windows(
        self, homography: FloatArray, windows: list[Window], scale: float, overviews: Sequence[View] = ()
    ) -> HomographyEstimate | None:
        matches, area = [], 0.0
        for window in windows:
            source, target = self._warp_to_common_canvas(homography, window, scale, overviews)
            features = [view.extract_features(self.extractor) for view in (source, target)]
            points_a, points_b = features[0].match_features(features[1])
            matches.append((points_a, points_b, refine_with_optical_flow(source, target, points_a, points_b)))
            area += int(np.count_nonzero(source.valid_mask & target.valid_mask)) / scale**2
        order = np.argsort(np.concatenate([np.arange(len(points)) for points, *_ in matches]), kind="stable")
        points_a, points_b, refined = (np.concatenate(points)[order] for points in zip(*matches, strict=True))
        # Fit in the source frame, where the threshold is uniform.
        inverse, threshold = np.linalg.inv(homography), REPROJECTION_THRESHOLD / scale
        correction = fit_homography(points_a, hg.project_points(inverse, refined), threshold)
        if correction is None:
            return None
        # Use the unrefined points, since optical flow also pulls false matches towards the hypothesis.
        inliers = compute_inlier_mask(correction, points_a, hg.project_points(inverse, points_b), threshold)
        return HomographyEstimate(homography @ correction, points_a, points_b, inliers, scale, area)

    def _warp_to_common_canvas(
        self, homography: FloatArray, window: Window, scale: float, overviews: Sequence[View]
    ) -> list[View]:
        """Warp both images to one canvas, from `overviews` if given and otherwise from the rasters."""
        corner, extent = window
        width, height = np.maximum(extent * scale, 1).round().astype(int).tolist()
        from_source = np.diag([scale, scale, 1]) @ hg.build_translation(-corner.round())
        canvases = [
            (from_source, (width, height)),
            (from_source @ np.linalg.inv(homography), (width, height)),
        ]
        views = overviews or [
            _read_canvas_view(raster, *canvas) for raster, canvas in zip(self.rasters, canvases, strict=True)
        ]
        return [view.warp_to_canvas(*canvas) for view, canvas in zip(views, canvases, strict=True)]


def _compute_finest_scale(
    homography: FloatArray, points: FloatArray, overview_scales: Sequence[float] = (1, 1)
) -> float:
    """Return the source scale at which the coarser of the two downscaled images has native resolution."""
    return min(overview_scales[0], overview_scales[1] * hg.compute_local_scale(homography, points.mean(0)))


def _read_canvas_view(raster: Raster, raster_to_view: FloatArray, size: hg.Size) -> View:
    """Read the region of `raster` that a canvas covers, at the resolution that the canvas needs."""
    polygon = hg.project_points(np.linalg.inv(raster_to_view), hg.compute_image_corners(size))
    scale = 1.25 * abs(hg.compute_local_scale(raster_to_view, polygon.mean(0)))
    return View.read(raster, min(scale, 4 * max(size) / np.ptp(polygon, axis=0).max()), polygon)


def _sample_farthest_points(points: FloatArray, min_distance: float) -> list[FloatArray]:
    """Select up to `MAX_TILES` of `points` `[N, 2]` by farthest point sampling."""
    selected = [points[np.linalg.norm(points - points.mean(0), axis=1).argmax()]]
    distances = np.full(len(points), np.inf)
    while len(selected) < MAX_TILES:
        distances = np.minimum(distances, np.linalg.norm(points - selected[-1], axis=1))
        if distances.max() < min_distance:
            break
        selected.append(points[distances.argmax()])
    return selected
