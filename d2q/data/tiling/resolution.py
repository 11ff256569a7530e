"""Resampling to a common ground sample distance (GSD), in meters per pixel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from d2q.data.raster.resampling import SquareGrid
from d2q.data.structures import Scene
from d2q.errors import UserError
from d2q.geometry.boxes import compute_signed_areas, orient_clockwise

MAX_UPSAMPLING_FACTOR = 10  # 100x the tiles, with no added detail
GSD_RELATIVE_TOLERANCE = 0.05  # smaller differences do not justify the interpolation blur


def is_same_resolution(gsd: float, model_gsd: float) -> bool:
    return abs(gsd / model_gsd - 1) <= GSD_RELATIVE_TOLERANCE


def compute_gsd_scale(model_gsd: float | None, gsd: float | None, name: object) -> float:
    """Return the factor that resamples an image from `gsd` to `model_gsd`. `name` is for error messages."""
    if not gsd or not model_gsd or is_same_resolution(gsd, model_gsd):
        return 1.0
    if gsd > MAX_UPSAMPLING_FACTOR * model_gsd:
        raise UserError(
            f"{name} has {gsd:.3g} m pixels, and the model was trained at {model_gsd:.3g} m, over "
            f"{MAX_UPSAMPLING_FACTOR} times finer; to disable resampling, set gsd to {model_gsd:.3g}"
        )
    return gsd / model_gsd


def resample_scene(scene: Scene, grid: SquareGrid) -> Scene:
    """Return `scene` with its boxes and region transformed to `grid`."""
    if grid.is_identity:
        return scene
    corners = orient_clockwise(grid.transform_points(scene.corners))
    return replace(scene, corners=corners, region=grid.transform_region(scene.region))


def estimate_gsd(scenes: Sequence[Scene], image_gsds: Sequence[float | None]) -> float | None:
    """Return the median GSD if all scenes have it or resampling to it reduces per-class size variance.

    Otherwise return None. Only `image_gsds` trigger resampling, because prediction reads no label files.
    """
    scene_gsds = [gsd or scene.gsd for scene, gsd in zip(scenes, image_gsds, strict=True)]
    known_gsds = np.array([gsd for gsd in scene_gsds if gsd])
    if 2 * len(known_gsds) <= len(scenes):
        return None
    target_gsd = max(float(np.median(known_gsds)), 1.001 * float(known_gsds.max()) / MAX_UPSAMPLING_FACTOR)
    if all(is_same_resolution(gsd, target_gsd) for gsd in known_gsds):
        return target_gsd
    scales = [
        compute_gsd_scale(target_gsd, gsd, scene.name) for scene, gsd in zip(scenes, image_gsds, strict=True)
    ]
    original_dispersion = _compute_log_area_dispersion(scenes, [1.0] * len(scenes))
    return target_gsd if _compute_log_area_dispersion(scenes, scales) < original_dispersion else None


def _compute_log_area_dispersion(scenes: Sequence[Scene], scales: Sequence[float]) -> float:
    """Return the within-class sum of squared deviations of log(object area)."""
    labels = np.concatenate([scene.labels for scene in scenes])
    areas = [
        np.abs(compute_signed_areas(scene.corners)) * scale**2
        for scene, scale in zip(scenes, scales, strict=True)
    ]
    log_areas = np.log(np.concatenate(areas) + 1e-6)
    means = np.bincount(labels, log_areas) / np.bincount(labels).clip(min=1)
    return float(np.square(log_areas - means[labels]).sum())
