"""Top-down object sprites. Each fills its box, faces right, and is drawn in normalized box coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from d2q.geometry.boxes import FloatArray

PAINT_COLORS = np.array(
    [
        (235, 235, 232),
        (225, 225, 215),
        (180, 184, 190),
        (175, 40, 38),
        (45, 80, 160),
        (215, 180, 60),
        (38, 40, 46),
    ]
)
COURT_COLORS = np.array([(60, 120, 85), (55, 95, 150), (165, 85, 65), (95, 105, 110)])
ROOF_COLORS = np.array([(150, 80, 60), (120, 120, 125), (195, 190, 180), (80, 85, 95), (90, 120, 150)])
GLASS_COLOR, WHITE = (28, 36, 48), (240, 240, 240)


class Sprite:
    """An RGBA image that is supersampled 4 times for antialiasing."""

    def __init__(self, length: float, width: float) -> None:
        self.output_size = (max(round(length), 2), max(round(width), 2))
        self.size = np.multiply(self.output_size, 4)
        self.pixels = np.zeros((*self.size[::-1], 4), np.uint8)

    def fill_symmetric_polygon(self, half_polygon: ArrayLike, color: ArrayLike) -> None:
        """Fill a polygon that is symmetric about the long axis, from one side's (x, offset) points."""
        half = np.asarray(half_polygon, float)
        polygon = (np.concatenate([half, half[::-1] * (1, -1)]) + np.array([0, 0.5])) * (self.size - 1)
        cv2.fillPoly(self.pixels, [polygon.round().astype(np.int32)], (*np.asarray(color).tolist(), 255))

    def fill_rectangle(self, start: float, end: float, half_width: float, color: ArrayLike) -> None:
        self.fill_symmetric_polygon([(start, half_width), (end, half_width)], color)

    def downsample_pixels(self) -> NDArray[np.uint8]:
        """Return RGBA `[width, length, 4]` with premultiplied alpha."""
        return cv2.resize(self.pixels, self.output_size, interpolation=cv2.INTER_AREA).astype(np.uint8)


def sample_color(rng: Generator, palette: NDArray[np.int64]) -> FloatArray:
    return np.clip(rng.choice(palette) + rng.normal(0, 7, 3), 0, 255)


def draw_car(sprite: Sprite, rng: Generator) -> None:
    color = sample_color(rng, PAINT_COLORS)
    sprite.fill_symmetric_polygon([(0, 0.36), (0.07, 0.5), (0.88, 0.5), (1, 0.3)], color)
    sprite.fill_symmetric_polygon([(0.14, 0.32), (0.3, 0.42), (0.62, 0.42), (0.75, 0.34)], GLASS_COLOR)
    sprite.fill_rectangle(rng.uniform(0.22, 0.3), 0.58, 0.36, color * 0.8 + 45)


def draw_truck(sprite: Sprite, rng: Generator) -> None:
    cargo_color, cab = sample_color(rng, PAINT_COLORS[:-1]), rng.uniform(0.76, 0.82)
    sprite.fill_rectangle(0, 0.9, 0.3, GLASS_COLOR)
    sprite.fill_rectangle(0, cab - 0.05, 0.5, cargo_color)
    for rib in np.linspace(0, cab - 0.05, rng.integers(3, 8), endpoint=False)[1:]:
        sprite.fill_rectangle(rib, rib + 0.01, 0.44, cargo_color * 0.8)
    sprite.fill_symmetric_polygon([(cab, 0.46), (0.97, 0.46), (1, 0.34)], sample_color(rng, PAINT_COLORS))
    sprite.fill_rectangle(0.92, 0.96, 0.38, GLASS_COLOR)


def draw_boat(sprite: Sprite, rng: Generator) -> None:
    hull = np.array([(0, 0.4), (0.25, 0.5), (0.6, 0.5), (0.83, 0.32), (1, 0)])
    sprite.fill_symmetric_polygon(hull, sample_color(rng, PAINT_COLORS[:-1]))
    sprite.fill_symmetric_polygon(hull * (0.86, 0.7) + (0.04, 0), sample_color(rng, ROOF_COLORS))
    cabin = rng.uniform(0.2, 0.4)
    sprite.fill_rectangle(cabin, cabin + 0.3, 0.28, GLASS_COLOR)
    sprite.fill_rectangle(cabin, cabin + 0.23, 0.28, WHITE)


def draw_aircraft(sprite: Sprite, rng: Generator) -> None:
    color, tip = sample_color(rng, PAINT_COLORS[:3]), rng.uniform(0.3, 0.5)
    sprite.fill_symmetric_polygon([(0.46, 0), (tip, 0.5), (tip + 0.07, 0.5), (0.72, 0)], color * 0.9)
    sprite.fill_symmetric_polygon(
        [(0.05, 0), (0, 0.2), (0.06, 0.2), (0.22, 0)], sample_color(rng, PAINT_COLORS[:-1])
    )
    sprite.fill_symmetric_polygon([(0.02, 0.02), (0.25, 0.065), (0.9, 0.065), (1, 0.01)], color)
    sprite.fill_rectangle(0.9, 0.93, 0.04, GLASS_COLOR)


def draw_court(sprite: Sprite, rng: Generator) -> None:
    surface = sample_color(rng, COURT_COLORS)
    sprite.fill_rectangle(0, 1, 0.5, WHITE)
    sprite.fill_rectangle(0.02, 0.98, 0.465, surface)
    sprite.fill_rectangle(0.22, 0.78, 0.37, WHITE)
    sprite.fill_rectangle(0.235, 0.765, 0.345, surface * rng.uniform(0.8, 1.1))
    sprite.fill_rectangle(0.22, 0.78, 0.01, WHITE)
    sprite.fill_rectangle(0.492, 0.508, 0.5, WHITE)


def draw_roof(sprite: Sprite, rng: Generator) -> None:
    color, hip = sample_color(rng, ROOF_COLORS), rng.uniform(0, 0.3)
    sprite.fill_rectangle(0, 1, 0.5, color)
    sprite.fill_symmetric_polygon([(0, 0.5), (hip, 0)], color * 0.75)
    sprite.fill_symmetric_polygon([(1, 0.5), (1 - hip, 0)], color * 1.15)
    sprite.fill_rectangle(hip, 1 - hip, 0.015, color * 0.6)
    shaded = sprite.pixels[: sprite.size[1] // 2, :, :3]
    shaded[:] = shaded * rng.uniform(0.7, 0.95)


class CategorySpec(NamedTuple):
    draw_sprite: Callable[[Sprite, Generator], None]
    length_range: tuple[float, float]  # px
    width_ratio: float  # width / length
    height: float  # px; determines the shadow length


CATEGORY_SPECS = {
    "car": CategorySpec(draw_car, (12, 30), 0.46, 1.5),
    "truck": CategorySpec(draw_truck, (34, 72), 0.26, 3),
    "boat": CategorySpec(draw_boat, (24, 90), 0.32, 1.5),
    "aircraft": CategorySpec(draw_aircraft, (40, 110), 0.9, 4),
    "court": CategorySpec(draw_court, (56, 120), 0.5, 0),
}
ROOF_SPEC = CategorySpec(draw_roof, (22, 80), 0.65, 5)
