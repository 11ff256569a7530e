"""The sliding-window tile grid of training, evaluation and prediction, and object-to-tile assignment."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.diagnostics import Diagnostic
from d2q.data.raster.channels import Image, apply_per_channel_group
from d2q.data.structures import Scene
from d2q.errors import UserError
from d2q.geometry.boxes import (
    FloatArray,
    compute_axis_aligned_bounds,
    compute_signed_areas,
    convert_corners_to_polygons,
)

PAD_COLOR = (124, 116, 104)  # ImageNet's mean, which normalizes to zero
MIN_VISIBLE_FRACTION = 0.7  # of an object's area, for it to be assigned to a tile


@dataclass(frozen=True)
class Tiling:
    """Square tiles of `size` px that overlap by `overlap` px, from the scene resized by each of `scales`."""

    size: int = 1024
    overlap: int = 200
    scales: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scales", tuple(float(scale) for scale in self.scales))
        if not 0 <= self.overlap < self.size:
            raise UserError(
                f"the overlap ({self.overlap}) must be from 0 to below the tile size ({self.size})"
            )
        if not self.scales or not all(0 < scale < math.inf for scale in self.scales):
            raise UserError(f"scales must be positive numbers, not {list(self.scales)}")

    def multiply_scales(self, factor: float) -> "Tiling":
        """Return the equivalent tiling of a scene that is first resized by `factor`."""
        if factor == 1:
            return self
        return Tiling(self.size, self.overlap, tuple(factor * scale for scale in self.scales))

    def compute_windows(self, width: int, height: int) -> NDArray[np.int64]:
        """Return `[T, 3]`: each window's x, y and side in scene pixels, ordered by scale, then by row.

        The last window of a row or column is shifted to end at the border. A window extends past the right or
        bottom border only if the scene is smaller than the window.
        """
        windows = []
        for scale in self.scales:
            side = max(1, round(self.size / scale))
            step = max(1, round((self.size - self.overlap) / scale))
            x, y = np.meshgrid(
                _compute_window_starts(width, side, step), _compute_window_starts(height, side, step)
            )
            windows.append(np.column_stack([x.ravel(), y.ravel(), np.full(x.size, side)]))
        return np.concatenate(windows)


def compute_window_region_mask(
    windows: NDArray[np.int64], region: shapely.Geometry | None
) -> NDArray[np.bool_]:
    """Return `[T]`: whether each of `windows` `[T, 3]` overlaps `region`. None means the whole scene."""
    if region is None:
        return np.ones(len(windows), bool)
    x, y, side = windows.T
    shapely.prepare(region)
    window_boxes = shapely.box(x, y, x + side, y + side)
    return shapely.intersects(region, window_boxes) & ~shapely.touches(region, window_boxes)


def _compute_window_starts(length: int, side: int, step: int) -> NDArray[np.int64]:
    last = max(length - side, 0)
    return np.append(np.arange(0, last, step), last)


def make_tile(pixels: Image, side: int, size: int) -> Image:
    """Resize and pad the `pixels` `[H, W, C]` of a `side` px window to a `[size, size, C]` tile."""
    if side != size:
        # Pad to the source size of one tile pixel, so that a very narrow scene is not resized to nothing.
        height, width = (min(side, max(length, math.ceil(side / size))) for length in pixels.shape[:2])
        pixels = pad_image(pixels, height, width)
        scale = size / side
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        # Resize by factors: rounding a target size would distort a window that extends past the border.
        resize = partial(cv2.resize, dsize=None, fx=scale, fy=scale, interpolation=interpolation)
        pixels = apply_per_channel_group(resize, pixels)[:size, :size]
    return pad_image(pixels, size, size)


def pad_image(pixels: Image, height: int, width: int) -> Image:
    """Pad `pixels` `[H, W, C]` to `[height, width, C]` with `PAD_COLOR`, at the bottom and right."""
    bottom, right = height - pixels.shape[0], width - pixels.shape[1]
    if not bottom and not right:
        return pixels
    pad = partial(cv2.copyMakeBorder, top=0, bottom=bottom, left=0, right=right, value=PAD_COLOR)
    return apply_per_channel_group(partial(pad, borderType=cv2.BORDER_CONSTANT), pixels)


def get_pad_color(channel_count: int) -> Image:
    """Return `[channel_count]`: `PAD_COLOR`, repeated for each group of three channels."""
    return np.resize(np.array(PAD_COLOR, np.uint8), channel_count)


def compute_visible_fractions(corners: FloatArray, bounds: tuple[float, float, float, float]) -> FloatArray:
    """Return `[N]`: the area fraction of `corners` `[N, 4, 2]` inside `bounds` (x0, y0, x1, y1)."""
    (left, top, right, bottom), (x0, y0, x1, y1) = compute_axis_aligned_bounds(corners).T, bounds
    inside = (left >= x0) & (top >= y0) & (right <= x1) & (bottom <= y1)
    fractions = inside.astype(np.float64)
    if inside.all():
        return fractions
    is_truncated = (right > x0) & (bottom > y0) & (left < x1) & (top < y1) & ~inside
    if is_truncated.any():
        visible = shapely.area(shapely.clip_by_rect(shapely.polygons(corners[is_truncated]), *bounds))
        areas = np.abs(compute_signed_areas(corners[is_truncated]))
        fractions[is_truncated] = visible / np.maximum(areas, 1e-12)
    return fractions


class TileAssignment(NamedTuple):
    windows: NDArray[np.int64]  # [T, 3], from `Tiling.compute_windows`
    object_indices: list[NDArray[np.int64]]  # per window, the indices of its assigned objects
    is_unassigned: NDArray[np.bool_]  # [N], true for visible objects that are assigned to no window


def assign_objects_to_tiles(scene: Scene, size: tuple[int, int], tiling: Tiling) -> TileAssignment:
    """Assign each object to every tile that has `MIN_VISIBLE_FRACTION` of its area inside the image.

    `size` is the image's (width, height). An R-tree avoids testing every pair of object and tile.
    """
    windows = tiling.compute_windows(*size)
    scene_visibility = compute_visible_fractions(scene.corners, (0, 0, *size))
    scene_visibility[~compute_in_region_mask(scene, size)] = 0
    bounds = np.column_stack([windows[:, :2], np.minimum(windows[:, :2] + windows[:, 2:], size)])
    tree = shapely.STRtree(shapely.box(*compute_axis_aligned_bounds(scene.corners).T))
    object_indices, is_unassigned = [], scene_visibility > 0
    for window, window_box in zip(bounds.tolist(), shapely.box(*bounds.T), strict=True):
        indices = np.sort(tree.query(window_box))
        if len(indices):
            visible = compute_visible_fractions(scene.corners[indices], tuple(window))
            in_scene = scene_visibility[indices]
            indices = indices[(visible >= MIN_VISIBLE_FRACTION * in_scene) & (in_scene > 0)]
        object_indices.append(indices)
        is_unassigned[indices] = False
    return TileAssignment(windows, object_indices, is_unassigned)


def compute_in_region_mask(scene: Scene, size: tuple[int, int]) -> NDArray[np.bool_]:
    """Return `[N]`: whether `MIN_VISIBLE_FRACTION` of each object's in-image area is in `scene.region`."""
    if scene.region is None:
        return np.ones(len(scene.labels), bool)
    polygons = convert_corners_to_polygons(scene.corners)
    shapely.prepare(scene.region)
    inside = shapely.contains(scene.region, polygons)
    is_truncated = ~inside & shapely.intersects(scene.region, polygons)
    clipped = shapely.intersection(polygons[is_truncated], shapely.box(0, 0, *size))
    region_areas = shapely.area(shapely.intersection(clipped, scene.region))
    inside[is_truncated] = region_areas >= MIN_VISIBLE_FRACTION * shapely.area(clipped)
    return inside


def diagnose_unassigned_objects(
    scenes: Iterable[Scene], assignments: Iterable[TileAssignment]
) -> list[Diagnostic]:
    """Return a diagnostic for each scene that has objects assigned to no tile."""
    return [
        Diagnostic("not-retained", scene.name, count)
        for scene, assignment in zip(scenes, assignments, strict=True)
        if (count := int(assignment.is_unassigned.sum()))
    ]
