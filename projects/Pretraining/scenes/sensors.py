"""Render a surface as an optical, thermal or radar image.

Each simulator takes `surface` `[size, size, 4]` (RGB and height) and `is_water` `[size, size]`, and returns
uint8 RGB `[size, size, 3]`.
"""

import functools
import math
from typing import Any

import cv2
import numpy as np

from d2q.data.tiling.grid import Image
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import HEIGHT_LEVELS_PER_PIXEL
from projects.Pretraining.scenes.textures import sample_smooth_noise, sample_texture

_LUMA_WEIGHTS = np.array([0.3, 0.59, 0.11])


def simulate_optical(rng: SceneRandom, surface: Image, is_water: np.ndarray) -> Image:
    """Apply shading, shadows, thin cloud, a random color transform and camera artifacts."""
    size, (*bands, heights) = len(surface), cv2.split(surface)
    illumination = _compute_illumination(rng, heights)
    texture = sample_texture(rng, size, size) - np.float32(128)
    illumination *= 1 + texture * np.float32(rng.sample_log_uniform(0.0006, 0.004))
    illumination = cv2.convertScaleAbs(illumination, alpha=128)
    image: Any = cv2.merge([cv2.multiply(band, illumination, scale=1 / 128) for band in bands])
    if rng.sample_bernoulli(0.12):  # thin cloud
        density = np.maximum(sample_smooth_noise(rng, size, rng.randint(3, 8)), 0)
        cloud: Any = cv2.convertScaleAbs(density, alpha=rng.uniform(20, 70))
        image = ~cv2.multiply(~image, cv2.merge([~cloud] * 3), scale=1 / 255)
    is_gray = rng.sample_bernoulli(0.13)
    mean, std = image[::8, ::8].mean(), image[::8, ::8].std()
    contrast = min(1.7, rng.triangular(12, 70, 50) / (std + 1))  # low values simulate haze
    saturation = 0 if is_gray else rng.uniform(0.4, 1.1)
    channel_gains = np.ones((3, 1)) if is_gray else rng.numpy_rng.normal(1, 0.04, (3, 1))
    mixing = contrast * channel_gains * (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS)
    offset = channel_gains[::-1] * (mean * (1 - contrast) + rng.uniform(-10, 30))
    return _apply_camera_artifacts(rng, cv2.transform(image, np.column_stack([mixing, offset])))


def simulate_thermal(rng: SceneRandom, surface: Image, is_water: np.ndarray) -> Image:
    """Simulate temperature as a random projection of color, with an offset for raised objects."""
    mixing = np.array([[*rng.numpy_rng.normal(0.1, 0.4, 3), 0]])
    noise = sample_smooth_noise(rng, len(surface), 5)
    temperature = cv2.transform(surface.astype(np.float32), mixing) + 3 * noise
    temperature += np.minimum(surface[..., 3], 8) * np.float32(rng.choice([1, 1, -1]) * rng.uniform(2, 8))
    gain = rng.uniform(25, 50) / temperature.std()
    temperature = (temperature - temperature.mean()) * gain + rng.uniform(70, 140)
    gray = _apply_camera_artifacts(rng, cv2.convertScaleAbs(np.maximum(temperature, 0)))
    return np.asarray(cv2.merge([gray] * 3), np.uint8)


def simulate_radar(rng: SceneRandom, surface: Image, is_water: np.ndarray) -> Image:
    """Simulate SAR amplitude: dark water, strong scatterers at edges, side lobes and speckle."""
    size, heights = len(surface), np.ascontiguousarray(surface[..., 3])
    intensity = cv2.cvtColor(surface, cv2.COLOR_RGBA2GRAY) * np.float32(1 / 128)
    power: np.ndarray = intensity**2 * np.where(
        is_water,
        np.float32(rng.sample_log_uniform(0.02, 0.6)),
        np.float32(rng.sample_log_uniform(0.04, 0.55)),
    )
    texture = sample_texture(rng, size, size) - np.float32(128)
    roughness = texture * np.float32(rng.sample_log_uniform(0.005, 0.03))
    power *= np.exp(roughness * np.where(is_water, np.float32(0.3), np.float32(1)))
    is_raised, edges = heights > 0, np.abs(cv2.Laplacian(intensity, cv2.CV_32F))
    noise = cv2.resize(_sample_gaussian_noise(rng, size // 2), (size, size))
    scatterers = np.exp(noise * np.float32(rng.uniform(0.8, 1.9)))
    strength = np.where(
        is_water, np.float32(rng.sample_log_uniform(0.25, 4)), np.float32(rng.sample_log_uniform(0.15, 2.5))
    )
    power += (is_raised * (0.3 + intensity / 2) + edges * (is_raised | ~is_water)) * scatterers * strength
    side_lobes = rng.sample_log_uniform(0.001, 0.03) / (1 + np.abs(np.arange(-24, 25)))
    side_lobes[24] = 1
    resolution = rng.sample_log_uniform(1, 3)  # px
    power = cv2.GaussianBlur(cv2.sepFilter2D(power, -1, side_lobes, side_lobes), (0, 0), 0.45 * resolution)
    speckle = cv2.resize(_sample_gaussian_noise(rng, round(size / resolution)), (size, size))
    amplitude = np.sqrt(power) * (1 + speckle * np.float32(rng.uniform(0.12, 0.5)))
    return np.asarray(cv2.merge([cv2.convertScaleAbs(amplitude, alpha=rng.uniform(130, 260))] * 3), np.uint8)


def _compute_illumination(rng: SceneRandom, heights: np.ndarray) -> np.ndarray:
    """Return a gain `[size, size]` that is 1 on flat, lit ground, with slope shading and cast shadows."""
    angle = rng.uniform(0, math.tau)
    ray_slope = HEIGHT_LEVELS_PER_PIXEL * rng.sample_log_uniform(0.6, 4)  # height levels per px
    cos, sin, size = math.cos(angle), math.sin(angle), len(heights)
    shadow_height = heights
    for distance in (1, 2, 4, 8, 16):  # each step doubles the maximum shadow length
        x, y = round(distance * cos), round(distance * sin)
        shifted = cv2.copyMakeBorder(shadow_height, 16, 16, 16, 16, cv2.BORDER_CONSTANT)
        shifted = shifted[16 - y : 16 - y + size, 16 - x : 16 - x + size]
        shadow_height = np.maximum(shadow_height, cv2.subtract(shifted, np.array([ray_slope * distance])))
    shadow = np.minimum(shadow_height - heights, 3) * np.float32(rng.uniform(0.2, 0.85) / 3)
    slope = cv2.filter2D(heights, cv2.CV_32F, np.array([[0, -sin, 0], [-cos, 0, cos], [0, sin, 0]]))
    return (1 - shadow) * (1 + slope.clip(-8, 8) * np.float32(rng.uniform(0.005, 0.03)))


def _apply_camera_artifacts(rng: SceneRandom, image: Any) -> Image:
    """Apply lens blur and, at random, sharpening, noise and JPEG compression."""
    image = cv2.GaussianBlur(image, (11, 11), 0.3 + 1.9 * rng.random() ** 3)
    if rng.sample_bernoulli(0.35):
        amount = rng.uniform(0.3, 1.5)
        image = cv2.addWeighted(image, 1 + amount, cv2.blur(image, (3, 3)), -amount, 0)
    if rng.sample_bernoulli(0.6):
        noise = cv2.convertScaleAbs(_sample_gaussian_noise(rng, len(image)), alpha=16, beta=128)
        amount = rng.sample_log_uniform(1, 8) / 16
        image = cv2.addWeighted(
            image, 1, cv2.merge([noise] * 3) if image.ndim == 3 else noise, amount, -128 * amount
        )
    if rng.sample_bernoulli(0.3):
        encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, rng.randint(35, 90)])[1]
        image = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)
    return image


def _sample_gaussian_noise(rng: SceneRandom, size: int) -> np.ndarray:
    """Return standard normal noise `[size, size]`, sliced from a cached buffer for speed."""
    start = rng.randrange(size * size)
    return _get_noise_buffer(size.bit_length())[start : start + size * size].reshape(size, size)


@functools.cache
def _get_noise_buffer(bits: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2 << 2 * bits, np.float32)
