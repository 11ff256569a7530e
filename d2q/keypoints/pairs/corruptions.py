"""A matching benchmark generated from any images: known homographies under strong image corruptions.

The corruptions share no code with the training augmentations, so that the benchmark stays independent.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from d2q.data.raster.reader import open_raster
from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.pairs.benchmarks import ImagePair, PairLoader

Corruption = Callable[[FloatArray, Generator], FloatArray]  # on an RGB image [H, W, 3] in [0, 1]
_CONTEXT_MARGIN = 640  # px around the first crop that the second view may include


def _sample_smooth_field(image: FloatArray, rng: Generator, grid_size: int) -> FloatArray:
    """Sample low-frequency noise `[H, W, 1]` in about [0, 1]."""
    coarse = rng.random((grid_size, grid_size))
    field = cv2.resize(coarse, hg.get_image_size(image), interpolation=cv2.INTER_CUBIC)
    return np.asarray(field, np.float64)[..., None]


def apply_illumination_change(image: FloatArray, rng: Generator) -> FloatArray:
    gamma = rng.uniform(1.8, 2.6) ** rng.choice([-1, 1])
    return image**gamma * rng.uniform(0.5, 1, 3) * (0.25 + _sample_smooth_field(image, rng, 4))


def apply_gaussian_blur(image: FloatArray, rng: Generator) -> FloatArray:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), rng.uniform(2.5, 4)), np.float64)


def add_gaussian_noise(image: FloatArray, rng: Generator) -> FloatArray:
    return image + rng.normal(0, rng.uniform(0.12, 0.2), image.shape)


def apply_combined_corruption(image: FloatArray, rng: Generator) -> FloatArray:
    blurred = cv2.GaussianBlur(apply_illumination_change(image, rng), (0, 0), rng.uniform(1.5, 2.5))
    return np.asarray(blurred, float) + rng.normal(0, rng.uniform(0.03, 0.06), image.shape)


def add_shadows(image: FloatArray, rng: Generator) -> FloatArray:
    return image * np.where(_sample_smooth_field(image, rng, 16) > 0.5, rng.uniform(0.2, 0.35), 1)


def add_clouds(image: FloatArray, rng: Generator) -> FloatArray:
    coarse, fine = _sample_smooth_field(image, rng, 6), _sample_smooth_field(image, rng, 30)
    opacity = np.clip(0.1 + coarse * 0.8 + fine * 0.25, 0, 1)
    return image * (1 - opacity) + 0.95 * opacity


def apply_motion_blur(image: FloatArray, rng: Generator) -> FloatArray:
    line = np.zeros((21, 21), np.uint8)
    half_length = int(rng.integers(6, 11))
    line[10, 10 - half_length : 11 + half_length] = 255
    kernel = cv2.warpAffine(line, cv2.getRotationMatrix2D((10, 10), rng.uniform(0, 180), 1), (21, 21))
    return np.asarray(cv2.filter2D(image, -1, kernel / kernel.sum()), np.float64)


def apply_jpeg_compression(image: FloatArray, rng: Generator) -> FloatArray:
    quality = int(rng.integers(3, 7))
    encoded = cv2.imencode(".jpg", _convert_to_uint8(image), [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR)) / 255


def add_impulse_noise(image: FloatArray, rng: Generator) -> FloatArray:
    samples, fraction = rng.random((*image.shape[:2], 1)), rng.uniform(0.08, 0.16)
    return np.where(samples < fraction, samples < fraction / 2, image)


# Keys are the group names in scores.json. An entry's index seeds its generator, so keep the order.
CORRUPTIONS: dict[str, Corruption] = {
    "light": apply_illumination_change,
    "blur": apply_gaussian_blur,
    "noise": add_gaussian_noise,
    "combined": apply_combined_corruption,
    "shadows": add_shadows,
    "clouds": add_clouds,
    "motion": apply_motion_blur,
    "jpeg": apply_jpeg_compression,
    "impulses": add_impulse_noise,
}


def build_corruption_pairs(
    images: Sequence[Path], pairs_per_image: int = 2, seed: int = 0
) -> list[PairLoader]:
    """Return loaders of `pairs_per_image` pairs of up to 640 x 480 px per image and corruption."""
    return [
        partial(_load_corruption_pair, path, name, [seed, image_index, corruption_index], pair_index)
        for corruption_index, name in enumerate(CORRUPTIONS)
        for image_index, path in enumerate(images)
        for pair_index in range(pairs_per_image)
    ]


def _load_corruption_pair(path: Path, name: str, seed: list[int], pair_index: int) -> ImagePair:
    rng = np.random.default_rng(seed)
    with open_raster(path) as raster:
        size = (min(640, raster.width), min(480, raster.height))
        corner = rng.integers(0, np.subtract((raster.width, raster.height), size) + 1)
        x, y = np.maximum(corner - _CONTEXT_MARGIN, 0).tolist()
        scene = np.ascontiguousarray(
            raster.read(x, y, size[0] + 2 * _CONTEXT_MARGIN, size[1] + 2 * _CONTEXT_MARGIN)
        )
    crop = hg.build_translation((x, y) - corner)
    for _ in range(pair_index + 1):  # pairs of one crop share a generator, so replay the earlier ones
        homography = hg.sample_homography(rng, size, max_degrees=25, max_scale=1.3, max_tilt=1.25)
        warped = hg.warp_image(scene, homography @ crop, size) / 255
        corrupted = _convert_to_uint8(CORRUPTIONS[name](warped, rng))
    reference = hg.warp_image(scene, crop, size)
    return ImagePair(name, hg.convert_to_gray(reference), hg.convert_to_gray(corrupted), homography)


def _convert_to_uint8(image: FloatArray) -> hg.Image:
    return np.clip(image * 255 + 0.5, 0, 255).astype(np.uint8)
