"""Terrain of a demo scene: fields, pavement, roads and water."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from d2q.demo.sprites import sample_color
from d2q.geometry.boxes import convert_boxes_to_corners

SOIL_COLORS = np.array([(92, 112, 68), (128, 124, 84), (146, 126, 96), (74, 98, 62), (160, 150, 116)])
PAVEMENT_COLORS = np.array([(84, 85, 88), (112, 112, 110), (138, 136, 130)])
WATER_COLORS = np.array([(38, 66, 84), (46, 82, 88), (58, 78, 72)])


class Terrain(NamedTuple):
    image: NDArray[np.uint8]  # [H, W, 3]
    is_water: NDArray[np.bool_]  # [H, W]


def sample_smooth_noise(rng: Generator, width: int, height: int, cell_size: int) -> NDArray[np.float32]:
    """Sample noise `[height, width]` of about unit variance, with a correlation length of `cell_size` px."""
    coarse = rng.standard_normal((height // cell_size + 2, width // cell_size + 2), np.float32)
    return np.asarray(cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC), np.float32)


def generate_terrain(rng: Generator, width: int, height: int) -> Terrain:
    image = np.full((height, width, 3), sample_color(rng, SOIL_COLORS), np.uint8)
    for palette, area_per_parcel in ((SOIL_COLORS, 25_000), (PAVEMENT_COLORS, 120_000)):
        for _ in range(1 + width * height // area_per_parcel):
            _draw_parcel(image, rng, sample_color(rng, palette))
    for _ in range(1 + (width + height) // 500):
        _draw_road(image, rng)

    coarse, fine = (sample_smooth_noise(rng, width, height, cell_size) for cell_size in (330, 30))
    depth = coarse + 0.05 * fine
    shore_level = np.quantile(depth[::8, ::8], rng.uniform(0.7, 0.85))
    image[depth > shore_level - 0.05] = sample_color(rng, SOIL_COLORS[-1:])
    image[depth > shore_level] = sample_color(rng, WATER_COLORS)

    texture = sum(sample_smooth_noise(rng, width, height, cell_size) for cell_size in (3, 11, 60))
    gain = 1 + texture * np.where(depth > shore_level, np.float32(0.025), np.float32(0.04))
    return Terrain(cv2.convertScaleAbs(image * gain[..., None]).astype(np.uint8), depth > shore_level)


def _draw_parcel(image: NDArray[np.uint8], rng: Generator, color: NDArray[np.float64]) -> None:
    """Draw a rotated rectangle of `color` with parallel stripes."""
    center = rng.uniform(0, image.shape[1::-1])
    corners = convert_boxes_to_corners([*center, *rng.uniform(90, 300, 2), rng.uniform(0, np.pi)])[0]
    cv2.fillPoly(image, [corners.astype(np.int32)], color.tolist(), cv2.LINE_AA)
    stripes = np.linspace(corners[[0, 1]], corners[[3, 2]], rng.integers(2, 30)).astype(np.int32)
    cv2.polylines(image, list(stripes), False, (color * 0.86).tolist(), 1, cv2.LINE_AA)


def _draw_road(image: NDArray[np.uint8], rng: Generator) -> None:
    """Draw a parabolic road with shoulders and a dashed center line."""
    angle, extent = rng.uniform(0, np.pi), sum(image.shape[:2])
    u = np.arange(-extent, extent, 9.0)
    v = u**2 * rng.normal(0, 3e-4)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    path = (np.column_stack([u, v]) @ rotation + rng.uniform(0, image.shape[1::-1])).astype(np.int32)
    width = int(rng.integers(14, 34))
    asphalt = sample_color(rng, PAVEMENT_COLORS[:2]).tolist()
    for color, thickness in (((165, 160, 148), width + 4), (asphalt, width)):
        cv2.polylines(image, [path[::4].copy()], False, color, thickness, cv2.LINE_AA)
    dashes = path[: len(path) // 2 * 2].reshape(-1, 2, 2)
    cv2.polylines(image, list(dashes), False, (205, 205, 195), 1, cv2.LINE_AA)
