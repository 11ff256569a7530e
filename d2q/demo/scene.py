"""Place objects and unlabeled clutter on the terrain, and simulate a camera."""

from collections.abc import Collection

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from d2q.demo.sprites import CATEGORY_SPECS, ROOF_SPEC, CategorySpec, Sprite
from d2q.demo.terrain import generate_terrain
from d2q.geometry.boxes import FloatArray, convert_boxes_to_corners, convert_to_corner_array

CLASS_NAMES = tuple(CATEGORY_SPECS)

# (class, groups per megapixel, maximum objects per row). Large classes come first, while there is space.
OBJECT_GROUPS = (("court", 7, 3), ("aircraft", 11, 3), ("boat", 14, 6), ("truck", 12, 6), ("car", 22, 9))
ROOFS_PER_MEGAPIXEL, TREE_CLUSTERS_PER_MEGAPIXEL = 30, 40


def generate_scene(
    rng: Generator,
    width: int,
    height: int,
    hidden_indices: Collection[int] = (),
    camera_rng: Generator | None = None,
) -> tuple[NDArray[np.uint8], FloatArray, list[str]]:
    """Return an RGB image `[height, width, 3]`, its objects' corners `[N, 4, 2]` px and their class names.

    To simulate a second acquisition, objects in `hidden_indices` are labeled but not drawn, and `camera_rng`
    samples the camera effects.
    """
    builder = _SceneBuilder(rng, width, height, hidden_indices)
    megapixels = width * height / 1e6
    corners, names = [], []
    for name, density, max_row_size in OBJECT_GROUPS:
        for _ in range(max(1, round(density * megapixels))):
            count = 1 if rng.random() < 0.5 else int(rng.integers(2, max_row_size + 1))
            row = builder.place_row(CATEGORY_SPECS[name], count, on_water=name == "boat")
            corners += row
            names += [name] * len(row)
    for _ in range(round(ROOFS_PER_MEGAPIXEL * megapixels)):
        builder.place_row(ROOF_SPEC, int(rng.integers(1, 3)), on_water=False)
    for _ in range(round(TREE_CLUSTERS_PER_MEGAPIXEL * megapixels)):
        builder.draw_tree_cluster()
    return _simulate_camera(builder.image, camera_rng or rng), convert_to_corner_array(corners), names


class _SceneBuilder:
    """Draws objects onto the terrain, and tracks the occupied pixels."""

    def __init__(self, rng: Generator, width: int, height: int, hidden_indices: Collection[int] = ()) -> None:
        self.rng, self.size = rng, np.array([width, height])
        self.hidden_indices, self.object_count = hidden_indices, 0
        self.image, self.is_water = generate_terrain(rng, width, height)
        self.is_occupied = np.zeros((height, width), bool)
        sun_angle = rng.uniform(0, 2 * np.pi)
        self.shadow_offset = rng.uniform(0.5, 1.2) * np.array([np.cos(sun_angle), np.sin(sun_angle)])

    def place_row(self, spec: CategorySpec, count: int, on_water: bool) -> list[FloatArray]:
        """Draw up to `count` objects side by side, and return their corners `[4, 2]`."""
        rng, boxes = self.rng, []
        base_length = rng.uniform(*spec.length_range)
        for _ in range(30):
            center, angle = rng.uniform(0, self.size), rng.uniform(0, 2 * np.pi)
            normal = np.array([-np.sin(angle), np.cos(angle)])
            for _ in range(count):
                length = np.clip(base_length * rng.uniform(0.92, 1.08), *spec.length_range)
                width = length * spec.width_ratio * rng.uniform(0.92, 1.08)
                heading = angle + rng.normal(0, 0.02) + np.pi * rng.integers(2)
                box = [*(center + normal * width / 2), length, width, heading]
                corners = convert_boxes_to_corners(box)[0]
                if not self._reserve_region(corners, on_water):
                    break
                sprite = Sprite(length, width)
                spec.draw_sprite(sprite, rng)
                if self.object_count not in self.hidden_indices:
                    self._composite_sprite(sprite.downsample_pixels(), corners, spec.height)
                self.object_count += 1
                boxes.append(corners)
                center = center + normal * (width + rng.uniform(2.5, 5))
            if boxes:
                break
        return boxes

    def draw_tree_cluster(self) -> None:
        rng = self.rng
        for center in rng.uniform(0, self.size) + rng.normal(0, 18, (rng.integers(1, 12), 2)):
            radius = rng.uniform(4, 11)
            corners = convert_boxes_to_corners([*center, 1.6 * radius, 1.6 * radius, 0])[0]
            if not self._reserve_region(corners, on_water=False):
                continue
            foliage = np.array([48, 78, 44]) * rng.uniform(0.8, 1.3)
            disks = [(center + self.shadow_offset * 3, radius, foliage * 0.55), (center, radius, foliage)]
            disks += [
                (center + rng.normal(0, radius / 3, 2), radius / 3, foliage * rng.uniform(0.8, 1.4))
                for _ in range(4)
            ]
            for point, size, color in disks:
                cv2.circle(self.image, point.astype(int).tolist(), int(size), color.tolist(), -1, cv2.LINE_AA)

    def _reserve_region(self, corners: FloatArray, on_water: bool) -> bool:
        """Mark the box as occupied if it is inside the scene, free and on the required surface type."""
        if (corners < 0).any() or (corners >= self.size).any():
            return False
        low, high = corners.min(0).astype(int), corners.max(0).astype(int) + 1
        window = np.s_[low[1] : high[1], low[0] : high[0]]
        mask = np.zeros((high - low)[::-1], np.uint8)
        cv2.fillConvexPoly(mask, (corners - low).astype(np.int32), (1,))
        if (self.is_occupied[window] | (self.is_water[window] != on_water))[mask > 0].any():
            return False
        self.is_occupied[window] |= mask > 0
        return True

    def _composite_sprite(self, sprite: NDArray[np.uint8], corners: FloatArray, height: float) -> None:
        low = np.maximum(corners.min(0).astype(int) - 8, 0)
        patch = self.image[low[1] : int(corners[:, 1].max()) + 9, low[0] : int(corners[:, 0].max()) + 9]
        axes = np.column_stack([corners[1] - corners[0], corners[3] - corners[0]]) / sprite.shape[1::-1]
        # OpenCV's origin is at a pixel center, and the labels' is at a pixel corner.
        origin = corners[0] - low + axes.sum(1) / 2 - 0.5
        shadow, body = (
            cv2.warpAffine(sprite, np.column_stack([axes, origin + shift]), patch.shape[1::-1])
            / np.float32(255)
            for shift in (self.shadow_offset * height, 0)
        )
        patch[:] = np.minimum(
            patch * (1 - 0.5 * shadow[..., 3:]) * (1 - body[..., 3:]) + 255 * body[..., :3], 255
        )


def _simulate_camera(image: NDArray[np.uint8], rng: Generator) -> NDArray[np.uint8]:
    """Apply lens blur, a color cast, haze and sensor noise."""
    blurred = cv2.GaussianBlur(image, (3, 3), rng.uniform(0.35, 0.7))
    gains = np.diag(rng.uniform(0.8, 1.1) * rng.uniform(0.95, 1.05, 3))
    adjusted = cv2.transform(blurred, np.column_stack([gains, np.full(3, rng.uniform(0, 20))]))
    noise = rng.standard_normal((*image.shape[:2], 1), np.float32) * np.float32(rng.uniform(1.5, 5))
    return np.clip(adjusted + noise, 0, 255).astype(np.uint8)
