"""Terrain generation: land parcels, roads and water, as color and height maps."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from d2q.data.tiling.grid import Image
from d2q.geometry.boxes import convert_boxes_to_corners
from projects.Pretraining.scenes import colors
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import HEIGHT_LEVELS_PER_PIXEL
from projects.Pretraining.scenes.textures import PATTERN_STD, sample_smooth_noise, sample_texture

_STANDARDIZED_LEVELS = (np.arange(256)[:, None] - 128) / PATTERN_STD


class Terrain(NamedTuple):
    surface: Image  # [size, size, 4]: RGB and height
    is_water: np.ndarray  # [size, size]
    dominant_angle: float  # orientation of most roads and parcels, in radians


def generate_terrain(rng: SceneRandom, size: int, water_fraction: float, ground: Image | None) -> Terrain:
    """`ground` is a real RGB image `[size, size, 3]`, which replaces the generated land."""
    orientation, generates_land = rng.uniform(0, math.pi), ground is None and water_fraction < 1
    if ground is None:
        surface = _generate_land_cover(rng, size, size)
    else:
        surface = np.pad(ground, [(0, 0), (0, 0), (0, 1)])
    for _ in range(rng.randint(2, 12) if generates_land else 0):
        parcel_size = [size * rng.sample_log_uniform(0.08, 0.7) for _ in range(2)]
        angle = orientation if rng.sample_bernoulli(0.7) else rng.uniform(0, math.pi)
        polygon = convert_boxes_to_corners([rng.uniform(0, size), rng.uniform(0, size), *parcel_size, angle])[
            0
        ]
        jitter = rng.numpy_rng.normal(0, rng.choice([0, 0.15]) * min(parcel_size), (4, 2))
        _draw_parcel(rng, surface, polygon + jitter)
    for _ in range(rng.randint(0, 4) if generates_land else 0):
        _draw_road(rng, surface, orientation + rng.choice([0, math.pi / 2, rng.uniform(0, math.pi)]))
    is_water = _generate_water_mask(rng, size, water_fraction, orientation)
    if water_fraction:
        shore_mask = cv2.dilate(is_water, np.ones((rng.randint(2, 7),) * 2, np.uint8))
        cv2.copyTo(
            _generate_surface(rng, size, size, colors.sample_land_color(rng), 0.1), shore_mask, surface
        )
        color, contrast = colors.sample_water_color(rng), rng.sample_log_uniform(0.01, 0.14)
        cv2.copyTo(_generate_surface(rng, size, size, color, contrast), is_water, surface)
    return Terrain(surface, is_water > 0, orientation)


def _generate_surface(
    rng: SceneRandom, width: int, height: int, color: colors.Color, contrast: float, relief: float = 0
) -> Image:
    """Generate a texture with mean `color`, relative std `contrast` and a height std of `relief` px."""
    slope = np.multiply(color, contrast) * [rng.jitter_value(1, 0.3) for _ in color]
    table = np.column_stack(
        [color + _STANDARDIZED_LEVELS * slope, (_STANDARDIZED_LEVELS + 1) * relief * HEIGHT_LEVELS_PER_PIXEL]
    )
    return _apply_lookup_table(sample_texture(rng, width, height), table)


def _generate_urban_surface(rng: SceneRandom, width: int, height: int) -> Image:
    """Generate a texture that imitates dense roofs, yards and trees."""
    samplers = colors.sample_roof_color, colors.sample_land_color, colors.sample_foliage_color
    palette = [(*colors.sample_mixture(rng, *samplers), 0) for _ in range(16)]
    table = np.array(palette) + np.outer(
        rng.numpy_rng.integers(0, 2, 16), [0, 0, 0, rng.uniform(1, 4) * HEIGHT_LEVELS_PER_PIXEL]
    )
    table = cv2.resize(table, (4, 256))
    return _apply_lookup_table(sample_texture(rng, width, height, use_dead_leaves=True), table)


def _apply_lookup_table(pattern: Image, table: np.ndarray) -> Image:
    """Map a grayscale `pattern` through `table` `[256, 4]`."""
    return np.asarray(cv2.LUT(cv2.merge([pattern] * 4), table.clip(0, 255).astype(np.uint8)[None]), np.uint8)


def _generate_land_cover(rng: SceneRandom, width: int, height: int) -> Image:
    if rng.sample_bernoulli(0.14):
        return _generate_urban_surface(rng, width, height)
    if rng.sample_bernoulli(0.17):  # forest or scrub
        color, contrast = colors.sample_foliage_color(rng), rng.uniform(0.1, 0.3)
        return _generate_surface(rng, width, height, color, contrast, rng.sample_log_uniform(0.5, 3))
    return _generate_surface(
        rng, width, height, colors.sample_land_color(rng), rng.sample_log_uniform(0.03, 0.22)
    )


def _draw_parcel(rng: SceneRandom, surface: Image, polygon: np.ndarray) -> None:
    (left, top), (right, bottom) = polygon.min(0).astype(int).clip(0), polygon.max(0).astype(int).clip(1)
    window = surface[top:bottom, left:right]
    if not window.size:
        return
    height, width = window.shape[:2]
    corners, mask = [(polygon - (left, top)).astype(np.int32)], np.zeros((height, width), np.uint8)
    cv2.fillPoly(mask, corners, (255,))
    if rng.sample_bernoulli(0.3):  # irregular boundary
        mask *= sample_texture(rng, width, height, scale=3) > rng.uniform(90, 140)
    elif rng.sample_bernoulli(0.4):  # curb, wall or hedge
        cv2.polylines(
            window, corners, True, (*colors.sample_land_color(rng), rng.choice([0, 8])), rng.randint(2, 5)
        )
    cv2.copyTo(_generate_land_cover(rng, width, height), mask, window)


def _draw_road(rng: SceneRandom, surface: Image, angle: float) -> None:
    size, width, asphalt = len(surface), rng.sample_log_uniform(4, 44), colors.sample_pavement_color(rng)
    u = np.arange(-size, size, rng.uniform(4, 14))
    v = u**2 * rng.choice([0, rng.gauss(0, 0.6 / size)])
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    center = rng.numpy_rng.uniform(0, size, 2)

    def compute_offset_curve(offset: float) -> np.ndarray:
        return (16 * (np.column_stack([u, v + offset]) @ rotation + center)).astype(np.int32)

    for color, half_width in (
        (colors.sample_land_color(rng), width / 2 + rng.uniform(0, 4)),
        (asphalt, width / 2),
    ):
        polygon = np.concatenate(
            [compute_offset_curve(half_width)[::4], compute_offset_curve(-half_width)[::4][::-1]]
        )
        cv2.fillPoly(surface, [polygon], (*color, 0), cv2.LINE_AA, 4)
    marking = (*colors.blend_colors(asphalt, colors.sample_white(rng), rng.uniform(0.1, 0.7)), 0)
    for offset in np.linspace(-width / 2, width / 2, 2 + int(width / rng.uniform(7, 20)))[1:-1]:
        dashes = compute_offset_curve(offset)[: len(u) // 2 * 2].reshape(-1, 2, 2)
        cv2.polylines(surface, list(dashes), False, marking, 1, cv2.LINE_AA, 4)


def _generate_water_mask(rng: SceneRandom, size: int, fraction: float, orientation: float) -> Image:
    """Return a mask `[size, size]` that is 1 on water, with a natural shoreline or a quay with piers."""
    if fraction in (0, 1):
        return np.full((size, size), fraction, np.uint8)
    elevation = sample_smooth_noise(rng, size, 3)
    if is_quay := rng.sample_bernoulli(0.5):
        steps = np.arange(size, dtype=np.float32)
        elevation = steps * math.cos(orientation) + steps[:, None] * math.sin(orientation)
    else:
        elevation += rng.sample_log_uniform(0.02, 0.2) * sample_smooth_noise(rng, size, size // 16)
    is_water = (elevation < np.quantile(elevation[::16, ::16], fraction)).astype(np.uint8)
    for _ in range(rng.randint(0, 5) * is_quay):
        pier = [
            *rng.numpy_rng.uniform(0, size, 2),
            size * rng.sample_log_uniform(0.15, 1),
            rng.sample_log_uniform(3, 50),
            orientation,
        ]
        cv2.fillPoly(is_water, [convert_boxes_to_corners(pier)[0].astype(np.int32)], (0,))
    if rng.sample_bernoulli(0.4):  # rocks and islets
        high_frequency_noise = sample_smooth_noise(rng, size, size // rng.randint(8, 30))
        islet_noise = high_frequency_noise + sample_smooth_noise(rng, size, 4)
        is_water[islet_noise > rng.uniform(2.4, 3.4)] = 0
    return is_water
