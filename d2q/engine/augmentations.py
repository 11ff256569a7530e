"""Augmentations. They transform box corners with `apply_coords`, so any affine transform is exact."""

import math
from functools import cached_property, partial

import cv2
import numpy as np
from detectron2.data import transforms as T
from fvcore.transforms import Transform

from d2q.data.cache import CachedImage
from d2q.data.raster.channels import apply_per_channel_group
from d2q.data.tiling.grid import PAD_COLOR, Image
from d2q.data.tiling.sampling import CropTarget, Tile
from d2q.geometry.boxes import FloatArray, are_axis_aligned

MIN_DOWNSAMPLED_SCENE_PIXELS = 768**2  # for smaller scenes, writing a pyramid costs more than it saves


class AffineCrop(Transform):
    """Warps an image to `width` x `height` px. `matrix` `[2, 3]` maps source to crop coordinates.

    Only the required source window is read, so the image can be a `CachedImage` of a whole scene.
    """

    def __init__(self, matrix: FloatArray, width: int, height: int) -> None:
        super().__init__()
        self.matrix, self.width, self.height = matrix, width, height

    def apply_coords(self, coords: FloatArray) -> FloatArray:
        return coords @ self.matrix[:, :2].T + self.matrix[:, 2]

    @cached_property
    def source_bounds(self) -> tuple[FloatArray, FloatArray]:
        """The crop's minimum (x, y) and maximum (x, y), in source pixels."""
        inverse, half_size = cv2.invertAffineTransform(self.matrix), np.array([self.width, self.height]) / 2
        center, half_extent = inverse[:, :2] @ half_size + inverse[:, 2], np.abs(inverse[:, :2]) @ half_size
        return center - half_extent, center + half_extent

    def sample_subcrop(self, points: FloatArray, width: int, height: int) -> "AffineCrop":
        """Return a random `width` x `height` px sub-crop that contains one of `points` `[N, 2]`, if any."""
        crop_size, subcrop_size = np.array([self.width, self.height]), np.array([width, height])
        point = points[np.random.randint(len(points))] if len(points) else crop_size * np.random.rand(2)
        origin = point - subcrop_size * np.random.uniform(0.1, 0.9, 2)
        origin = np.clip(origin, 0, crop_size - subcrop_size).round()
        return AffineCrop(np.column_stack([self.matrix[:, :2], self.matrix[:, 2] - origin]), width, height)

    def fit_to_target(
        self, target: CropTarget, scene_size: tuple[int, int], width: int, height: int
    ) -> "AffineCrop":
        """Return a `width` x `height` px crop with the same linear transform and a random translation.

        The crop contains `target` and, subject to that, minimizes padding.
        """
        linear, half_size = self.matrix[:, :2], np.array([width, height]) / 2
        scale = math.hypot(*linear[0])
        inverse, max_offset = linear.T / scale**2, np.maximum(half_size - target.extent * scale / 2, 0)
        center = target.center + inverse @ (max_offset * np.random.uniform(-1, 1, 2))
        min_center = np.abs(inverse) @ half_size
        max_center = scene_size - min_center
        center = center.clip(np.minimum(min_center, max_center), np.maximum(min_center, max_center))
        offset = (linear @ (target.center - center)).clip(-max_offset, max_offset)
        # An integer translation needs no interpolation.
        translation = np.round(half_size + offset - linear @ target.center)
        return AffineCrop(np.column_stack([linear, translation]), width, height)

    def compute_downsample_factor(self, scene_size: tuple[int, int]) -> int:
        """Return the largest power of two by which the scene can be downsampled with little loss."""
        if math.prod(scene_size) <= MIN_DOWNSAMPLED_SCENE_PIXELS:
            return 1
        max_factor = min(1.3 / math.hypot(*self.matrix[0, :2]), *scene_size)
        return 1 << max(0, math.floor(math.log2(max_factor)))

    def adapt_to_downsampled_image(self, factor: int) -> "AffineCrop":
        """Return the equivalent crop of the source image downsampled by `factor`."""
        if factor == 1:
            return self
        return AffineCrop(self.matrix * (factor, factor, 1), self.width, self.height)

    def apply_image(self, img: Image | CachedImage) -> Image:
        low, high = self.source_bounds
        origin = np.clip(np.floor(low) - 1, 0, np.array(img.shape[1::-1]) - 1).astype(int)
        end = np.maximum(np.ceil(high).astype(int) + 1, origin + 1)
        pixels, linear = img[origin[1] : end[1], origin[0] : end[0]], self.matrix[:, :2]
        # Bilinear sampling aliases when downscaling, so apply a box filter first.
        block_size = min(round(1 / math.hypot(*linear[0])), *pixels.shape[:2])
        if block_size > 1:
            scale = 1 / block_size
            downsample = partial(cv2.resize, dsize=None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            pixels = apply_per_channel_group(downsample, pixels)
            linear = linear * block_size
        # Pixel centers are at integers in OpenCV, and at half-integers in d2q.
        matrix = np.column_stack([linear, self.apply_coords(origin) + linear.sum(axis=1) / 2 - 0.5])
        size = self.width, self.height
        return apply_per_channel_group(
            lambda channels: cv2.warpAffine(channels, matrix, size, borderValue=PAD_COLOR), pixels
        )


class RandomPlacement:
    """Random affine crop: translation, scale jitter, flip and rotation, in a single resampling.

    Random flips and rotations by multiples of 90 degrees are always applied.

    Args:
        rotation: probability of an arbitrary rotation angle. It is multiplied by the fraction of the tile's
            boxes that are not axis-aligned, since those that are often only bound a round or oblique object.
        zoom: the scale factor is log-uniform in `[1 / zoom, zoom]`.
        shift: maximum translation, as a fraction of the tile size.
    """

    def __init__(self, rotation: float = 0.0, zoom: float = 1.0, shift: float = 0.0) -> None:
        self.rotation, self.zoom, self.shift = rotation, zoom, shift

    def __call__(self, tile: Tile) -> AffineCrop:
        x, y, side = tile.window
        center = np.array([x, y]) + side / 2 + np.round(side * np.random.uniform(-self.shift, self.shift, 2))
        if self.shift:  # keep the window inside the scene, or a smaller scene inside the window
            max_center = np.array(tile.scene_size) - side / 2
            center = np.clip(center, np.minimum(side / 2, max_center), np.maximum(side / 2, max_center))
        random_value = np.random.rand()
        is_rotated = random_value < self.rotation  # tested first, to skip the more expensive box query
        is_rotated = is_rotated and random_value < self.rotation * _compute_rotated_box_fraction(tile)
        rotation_count = np.random.uniform(0, 4) if is_rotated else np.random.randint(4)
        cos, sin = math.cos(rotation_count * math.pi / 2), math.sin(rotation_count * math.pi / 2)
        scale = tile.scale * self.zoom ** np.random.uniform(-1, 1)
        linear = scale * np.array([[cos, -sin], [sin, cos]]) * [2 * np.random.randint(2) - 1, 1]
        return AffineCrop(np.column_stack([linear, tile.size / 2 - linear @ center]), tile.size, tile.size)


def build_identity_crop(tile: Tile) -> AffineCrop:
    """Return the tile's window without augmentation, as at inference."""
    matrix = tile.scale * np.column_stack([np.eye(2), np.negative(tile.window[:2])])
    return AffineCrop(matrix, tile.size, tile.size)


def _compute_rotated_box_fraction(tile: Tile) -> float:
    """Return the fraction of the tile's boxes that are not axis-aligned, or 1 for an empty tile."""
    origin = np.array(tile.window[:2])
    indices = tile.scene.find_intersecting_objects(origin, origin + tile.window[2])
    return 1 - are_axis_aligned(tile.scene.corners[indices]).mean() if len(indices) else 1.0


class LookupTableTransform(Transform):
    """Maps each channel through its column of a `[256, channels]` table."""

    def __init__(self, table: Image) -> None:
        super().__init__()
        self.table = table

    def apply_image(self, img: Image) -> Image:
        return np.asarray(cv2.LUT(img, self.table[:, None]))

    def apply_coords(self, coords: FloatArray) -> FloatArray:
        return coords


class RandomLighting(T.Augmentation):
    """Photometric jitter: gain and gamma are `exp(U(-strength, strength))`.

    Each channel has a further gain of `exp(U(-strength, strength) / 4)`.
    """

    def __init__(self, strength: float = 0.25) -> None:
        super().__init__()
        self.strength = strength

    def get_transform(self, image: Image) -> Transform:
        weights = np.array([1, 1, *[0.25] * image.shape[2]])
        gain, gamma, *channel_gains = np.exp(self.strength * np.random.uniform(-1, 1, len(weights)) * weights)
        table = np.linspace(0, 1, 256)[:, None] ** gamma * gain * np.array(channel_gains)
        return LookupTableTransform((255 * table.clip(0, 1)).round().astype(np.uint8))
