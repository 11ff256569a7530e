"""Object placement: scattered, in parking grids, or along the shoreline."""

import math
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from d2q.geometry.boxes import FloatArray, convert_boxes_to_corners
from projects.Pretraining.scenes import colors
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import CategorySpec, ObjectTemplate
from projects.Pretraining.scenes.terrain import Terrain

MIN_OBJECT_WIDTH = 2.5  # px
_COLLISION_SAMPLE_POINTS = np.array([(u, v) for u in np.linspace(-0.5, 0.5, 7) for v in (-0.5, 0, 0.5)])


class SceneObject(NamedTuple):
    template: ObjectTemplate
    box: list[float]  # center x, center y, length and width in px, and angle in radians


class Layout:
    """Places objects without overlap. Collision tests use sample points, so place large objects first."""

    def __init__(self, rng: SceneRandom, terrain: Terrain) -> None:
        self.rng, self.terrain, self.scene_size = rng, terrain, len(terrain.surface)
        self.occupancy_mask = np.zeros((self.scene_size, self.scene_size), np.uint8)
        self.parking_areas: list[SceneObject] = []  # pavement and piers under grid layouts

    def place_group(
        self, spec: CategorySpec, length: float, allow_overlap: bool = False
    ) -> list[SceneObject]:
        """Place a group of objects about `length` px long. Return an empty list if there is no space."""
        rng = self.rng
        sample_count = rng.sample_log_uniform if rng.sample_bernoulli(0.6) else rng.uniform
        count = round(sample_count(1, spec.max_group_size))
        templates = [spec.generate_template(rng) for _ in range(min(count, 8))]
        length = max(length, MIN_OBJECT_WIDTH * templates[0].aspect_ratio)
        count = min(count, 1 + int((self.scene_size / length) ** 2 * templates[0].aspect_ratio / 10))
        instances = [templates[index % len(templates)] for index in rng.sample(range(count), count)]
        is_on_shoreline = (
            spec.surface_type == "water" and rng.sample_bernoulli(0.45) and len(self._shoreline) > 0
        )
        is_grid = count > 1 and not is_on_shoreline and rng.sample_bernoulli(0.6)
        lengths = length * rng.numpy_rng.uniform(*((0.9, 1.05) if is_grid else (0.7, 1.2)), count)
        sizes = np.column_stack([lengths, lengths / [template.aspect_ratio for template in instances]])
        sample_poses = self._sample_shoreline_poses if is_on_shoreline else self._sample_scattered_poses
        footprints = sizes * (spec.spacing if is_grid else 1)
        for _ in range(6):
            poses, areas = self._sample_grid_poses(spec, footprints) if is_grid else (sample_poses(sizes), [])
            boxes, reserved_boxes = (
                np.column_stack([poses[:, :2], s, poses[:, 2]]) for s in (sizes, footprints)
            )
            if keep := self._reserve_boxes(reserved_boxes, spec, allow_overlap, count // 3 if is_grid else 0):
                self.parking_areas += areas
                return [SceneObject(instances[index], boxes[index].tolist()) for index in keep]
        return []

    def _sample_scattered_poses(self, sizes: FloatArray) -> FloatArray:
        """Sample poses `[N, 3]` (x, y, angle) around a random center, for box `sizes` `[N, 2]` px."""
        rng, count = self.rng, len(sizes)
        std = sizes[0, 0] * math.sqrt(count) * rng.sample_log_uniform(0.5, 3)
        center = rng.numpy_rng.uniform(0, self.scene_size, 2)
        centers = center + rng.numpy_rng.normal(0, std, (count, 2)) * (count > 1)
        angles = rng.numpy_rng.uniform(0, math.tau, count)
        if rng.sample_bernoulli(0.5):
            angles = self.terrain.dominant_angle + np.round(angles / (math.pi / 2)) * math.pi / 2
        return np.column_stack([centers, angles])

    def _sample_shoreline_poses(self, sizes: FloatArray) -> FloatArray:
        """Sample poses `[N, 3]` parallel to the shoreline, in up to four rows."""
        rng = self.rng
        x, y, normal_angle = self._shoreline[rng.randrange(len(self._shoreline))]
        column, row = np.divmod(np.arange(len(sizes)), rng.randint(1, 4))
        (length, width), cos, sin = sizes.max(0), math.cos(normal_angle), math.sin(normal_angle)
        u = length * (column * rng.uniform(1.02, 1.4) + rng.numpy_rng.normal(0, 0.03, len(sizes)))
        v = (row * rng.uniform(0.95, 1.2) + 0.5) * width + rng.uniform(0.5, 2.5)
        angles = normal_angle + math.pi * (0.5 + rng.numpy_rng.integers(0, 2, len(sizes)))
        return np.column_stack([x + v * cos - u * sin, y + v * sin + u * cos, angles])

    @cached_property
    def _shoreline(self) -> FloatArray:
        """`[N, 3]`: x and y of the water's boundary pixels, and the angle of the normal towards the water."""
        water = self.terrain.is_water.astype(np.uint8)
        y, x = np.nonzero(water > cv2.erode(water, np.ones((3, 3), np.uint8)))
        smooth = cv2.GaussianBlur(water.astype(np.float32), (0, 0), 5)
        dx, dy = (cv2.Sobel(smooth, cv2.CV_32F, *order)[y, x] for order in ((1, 0), (0, 1)))
        return np.column_stack([x, y, np.arctan2(dy, dx)])

    def _sample_grid_poses(
        self, spec: CategorySpec, sizes: FloatArray
    ) -> tuple[FloatArray, list[SceneObject]]:
        """Sample poses `[N, 3]` on a partly filled grid, and optionally a parking area under them."""
        rng, count = self.rng, len(sizes)
        grid = _ParkingGrid.from_object_count(rng, count, *sizes.max(0))
        row, column = np.divmod(rng.sample(range(grid.slot_count), count), grid.column_count)
        is_aligned = rng.sample_bernoulli(0.7)
        if is_aligned:
            orientation = self.terrain.dominant_angle + math.pi / 2 * rng.randrange(4)
        else:
            orientation = rng.uniform(0, 7)
        cos, sin = math.cos(orientation), math.sin(orientation)
        center = rng.numpy_rng.uniform(0.1, 0.9, 2) * self.scene_size
        rotation = [[cos, sin], [-sin, cos]]
        offsets = np.column_stack([grid.column_offsets[column], grid.row_offsets[row]]) @ rotation
        angles = orientation + math.pi / 2 + grid.slot_angle + rng.numpy_rng.normal(0, 0.015, count)
        angles += math.pi * (rng.numpy_rng.random(count) < rng.choice([0, 0.5]))
        poses = np.column_stack([center + offsets, angles])
        if not rng.sample_bernoulli(0.7):
            return poses, []
        area = grid.generate_template(rng, spec.surface_type == "water")
        return poses, [SceneObject(area, [*center, *grid.area_size, orientation])]

    def _reserve_boxes(
        self, boxes: FloatArray, spec: CategorySpec, allow_overlap: bool, min_count: int
    ) -> list[int]:
        """Reserve the free `boxes` `[N, 5]` on the right surface type, and return their indices.

        Reserve none unless more than `min_count` are free.
        """
        cos, sin = np.cos(boxes[:, 4:]), np.sin(boxes[:, 4:])
        u, v = _COLLISION_SAMPLE_POINTS[:, 0] * boxes[:, 2:3], _COLLISION_SAMPLE_POINTS[:, 1] * boxes[:, 3:4]
        points = np.stack([boxes[:, 1:2] + u * sin + v * cos, boxes[:, :1] + u * cos - v * sin])
        y, x = points.astype(int).clip(0, self.scene_size - 1)
        is_valid = ((points >= 0) & (points < self.scene_size)).all(axis=(0, 2)) | allow_overlap
        if spec.surface_type != "any":
            is_valid &= (self.terrain.is_water[y, x] == (spec.surface_type == "water")).all(axis=1)
        if np.count_nonzero(is_valid & ~self.occupancy_mask[y, x].any(axis=1)) <= min_count:
            return []
        # Shrink the boxes by 2 px, so that neighbors may touch.
        keep, polygons = [], convert_boxes_to_corners(boxes - [0, 0, 2, 2, 0]).astype(np.int32)
        for index in np.flatnonzero(is_valid).tolist():
            if np.count_nonzero(self.occupancy_mask[y[index], x[index]]) <= 3 * allow_overlap:
                if not allow_overlap:
                    cv2.fillConvexPoly(self.occupancy_mask, polygons[index], (1,))
                keep.append(index)
        return keep


class _ParkingGrid(NamedTuple):
    """A grid of perpendicular, angled or parallel parking slots, with an aisle after every second row."""

    slot_count: int
    column_offsets: FloatArray  # px from the center
    row_offsets: FloatArray  # px from the center
    slot_pitch: float  # px along a row
    slot_depth: float  # px across a row
    slot_angle: float  # radians

    @classmethod
    def from_object_count(cls, rng: SceneRandom, count: int, length: float, width: float) -> "_ParkingGrid":
        slot_angle = rng.choice([0, 0, 0, rng.uniform(-0.8, 0.8), math.pi / 2])
        is_parallel, gap = slot_angle == math.pi / 2, rng.sample_log_uniform(0.03, 0.7) * width + 0.5
        pitch = length + 3 * gap if is_parallel else (width + gap) / math.cos(slot_angle)
        depth = (
            width + gap
            if is_parallel
            else length * math.cos(slot_angle) + width * abs(math.sin(slot_angle)) + 1
        )
        slot_count = round(count * rng.choice([1, rng.uniform(1, 2)]))
        rows = np.arange(rng.randint(1, max(1, round(math.sqrt(slot_count * pitch / depth)))))
        u = np.arange(math.ceil(slot_count / len(rows))) * pitch
        v = rows * depth + (rows + 1) // 2 * (depth * rng.uniform(0.1, 1.2))
        return cls(slot_count, u - u[-1] / 2, v - v[-1] / 2, pitch, depth, slot_angle)

    @property
    def column_count(self) -> int:
        return len(self.column_offsets)

    @property
    def area_size(self) -> tuple[float, float]:
        half_length = self.column_offsets[-1] + self.slot_pitch
        return 2 * half_length, 2 * (self.row_offsets[-1] + 0.75 * self.slot_depth)

    def generate_template(self, rng: SceneRandom, on_water: bool) -> ObjectTemplate:
        """Generate pavement with slot markings or, if `on_water`, piers with finger docks."""
        template, pavement_color = ObjectTemplate(1), colors.sample_pavement_color(rng)
        marking = colors.blend_colors(pavement_color, colors.sample_white(rng), rng.uniform(0.1, 0.8))
        if not on_water:  # dark asphalt resembles water, so it teaches to tell vehicles from boats by shape
            template.add_rectangle(-1, 1, 1, colors.scale_color(pavement_color, rng.choice([1, 0.7, 0.45])))
        half_depth = self.slot_depth / self.area_size[1]
        for row, v in enumerate(2 * self.row_offsets / self.area_size[1]):
            if on_water:
                v_center = v + half_depth * (1.05 if row % 2 else -1.05)
                template.add_rectangle(-1.5, 1, half_depth * 0.12, marking, v_center=v_center)
            for slot in range(0, 0 if self.slot_angle else self.column_count + 1, 1 + on_water):
                u = (2 * slot - self.column_count) / (self.column_count + 1)
                template.add_line([(u, v - half_depth), (u, v + half_depth)], marking)
        return template
