"""Object templates: lists of 2-D primitives with colors and heights, and their rasterization."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import cv2
import numpy as np

from d2q.geometry.boxes import FloatArray
from projects.Pretraining.scenes.colors import Color
from projects.Pretraining.scenes.scene_random import SceneRandom

Points = Sequence[tuple[float, float]]

SUPERSAMPLING_FACTOR = 2  # canvas pixels per scene pixel, for antialiasing
HEIGHT_LEVELS_PER_PIXEL = 4  # quantization of the height channel
_FRACTION_BITS = 4


class Primitive(NamedTuple):
    points: Points
    color: Color
    height: float  # relative to the object's width
    is_line: bool


class ObjectTemplate:
    """Primitives in drawing order, in box-local coordinates (u, v) in [-1, 1], with the front at u = 1.

    `aspect_ratio` is the object's length divided by its width.
    """

    def __init__(self, aspect_ratio: float) -> None:
        self.aspect_ratio = aspect_ratio
        self.primitives: list[Primitive] = []
        self.background: ObjectTemplate | None = None  # drawn below all objects; may exceed the box

    def add_polygon(self, points: Points, color: Color, height: float = 0) -> None:
        self.primitives.append(Primitive(points, color, height, False))

    def add_line(self, points: Points, color: Color, height: float = 0) -> None:
        self.primitives.append(Primitive(points, color, height, True))

    def add_rectangle(
        self,
        start: float,
        end: float,
        half_width: float,
        color: Color,
        height: float = 0,
        v_center: float = 0,
    ) -> None:
        self.add_polygon(build_rectangle(start, end, half_width, v_center), color, height)

    def create_background(self) -> "ObjectTemplate":
        self.background = ObjectTemplate(self.aspect_ratio)
        return self.background

    def add_random_details(
        self, rng: SceneRandom, count: int, extent: tuple[float, float], color: Color, height: float
    ) -> None:
        """Add `count` small rectangles in random shades of `color`, within ±`extent` in (u, v)."""
        for _ in range(count):
            u = rng.uniform(-1, 1) * extent[0]
            v = rng.uniform(-1, 1) * extent[1]
            half_width = rng.sample_log_uniform(0.05, 0.22)
            half_length = half_width * rng.sample_log_uniform(0.5, 2.5) / self.aspect_ratio
            gain = rng.sample_log_uniform(0.4, 1.7)
            shade = tuple(channel * gain for channel in color)
            self.add_rectangle(
                u - half_length, u + half_length, half_width, shade, height * rng.uniform(1, 1.4), v
            )

    @cached_property
    def _points(self) -> FloatArray:
        return np.array([point for primitive in self.primitives for point in primitive.points])

    def draw_on_canvas(self, canvas: np.ndarray, box: Sequence[float]) -> None:
        """Draw on a supersampled RGB and height `canvas`. `box` is (x, y, length, width) px and radians."""
        x, y, length, width, angle = box
        fixed_point_scale = 1 << _FRACTION_BITS
        # OpenCV also fills the boundary pixels, and its origin is at a pixel center.
        half_length, half_width = (
            fixed_point_scale * (side * SUPERSAMPLING_FACTOR - 0.8) / 2 for side in (length, width)
        )
        cos = math.cos(angle)
        sin = math.sin(angle)
        center = [fixed_point_scale * (SUPERSAMPLING_FACTOR * c - 0.5) for c in (x, y)]
        axes = [[half_length * cos, half_length * sin], [-half_width * sin, half_width * cos]]
        points, start = (self._points @ axes + center).astype(np.int32), 0
        thickness = 1 + int(width / 40)
        for primitive in self.primitives:
            vertices, start = (
                points[None, start : start + len(primitive.points)],
                start + len(primitive.points),
            )
            value = (*primitive.color, primitive.height * width * HEIGHT_LEVELS_PER_PIXEL)
            if primitive.is_line:
                cv2.polylines(canvas, list(vertices), False, value, thickness, cv2.LINE_8, _FRACTION_BITS)
            else:
                cv2.fillPoly(canvas, list(vertices), value, cv2.LINE_8, _FRACTION_BITS)


class CategorySpec(NamedTuple):
    generate_template: Callable[[SceneRandom], ObjectTemplate]
    length_range: tuple[float, float]  # px
    surface_type: Literal["land", "water", "any"] = "land"
    max_group_size: int = 1
    spacing: float = 1.0  # below 1, the boxes of a group overlap, as those of parked planes do


def build_rectangle(start: float, end: float, half_width: float, v: float = 0) -> Points:
    """Return a closed ring, which can also be drawn as a polyline."""
    return [
        (start, v - half_width),
        (end, v - half_width),
        (end, v + half_width),
        (start, v + half_width),
        (start, v - half_width),
    ]


def build_symmetric_polygon(points: Points) -> Points:
    return [*points, *((u, -v) for u, v in reversed(points))]


def build_ellipse(
    u: float, v: float, u_radius: float, v_radius: float, start: float = 0, end: float = 1
) -> Points:
    """Return an ellipse centered at (u, v), or its arc from `start` to `end` in fractions of 360°."""
    steps = max(4, round((20 if v_radius > 0.3 else 8) * (end - start)))
    angles = (math.tau * (start + (end - start) * step / steps) for step in range(steps + 1))
    return [(u + u_radius * math.cos(angle), v + v_radius * math.sin(angle)) for angle in angles]


def scale_points(points: Points, u_scale: float, v_scale: float, shift: float = 0) -> Points:
    return [(u * u_scale + shift, v * v_scale) for u, v in points]


def split_interval(start: float, end: float, count: int) -> list[tuple[float, float]]:
    """Split [start, end] into `count` equal subintervals."""
    step = (end - start) / count
    return [(start + step * index, start + step * (index + 1)) for index in range(count)]


def sample_blob_polygon(rng: SceneRandom, roughness: float, vertex_count: int = 14) -> Points:
    """Sample an irregular round polygon that touches all four sides of its box."""
    radii = [1 - roughness * rng.random() for _ in range(vertex_count)]
    angles = (math.tau * index / vertex_count for index in range(vertex_count))
    return normalize_points(
        [(r * math.cos(angle), r * math.sin(angle)) for r, angle in zip(radii, angles, strict=True)]
    )


def normalize_points(points: Points) -> Points:
    """Rescale `points` to span [-1, 1] on both axes."""
    (u0, u1), (v0, v1) = ((min(values), max(values)) for values in zip(*points, strict=True))
    return [(2 * (u - u0) / (u1 - u0) - 1, 2 * (v - v0) / (v1 - v0) - 1) for u, v in points]
