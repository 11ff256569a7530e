"""Tileable grayscale textures, from spectral noise and the dead leaves model."""

import functools
import math

import cv2
import numpy as np

from d2q.data.tiling.grid import Image
from projects.Pretraining.scenes.scene_random import SceneRandom

PATTERN_SIZE, PATTERN_COUNT, DEAD_LEAVES_PATTERN_COUNT = 256, 400, 60
PATTERN_STD = 36  # gray levels; the mean is 128


def sample_texture(
    rng: SceneRandom, width: int, height: int, scale: float = 1.0, use_dead_leaves: bool = False
) -> Image:
    """Sample a uint8 crop `[height, width]` of a random pattern, at a random offset, angle and scale."""
    index = rng.randrange(DEAD_LEAVES_PATTERN_COUNT if use_dead_leaves else PATTERN_COUNT)
    scale *= rng.sample_log_uniform(0.8, 2)
    padding = math.ceil(math.hypot(width, height) / 2 / scale) + 1
    pattern = cv2.copyMakeBorder(
        _generate_pattern(index), padding, padding, padding, padding, cv2.BORDER_WRAP
    )
    center = padding + rng.uniform(0, PATTERN_SIZE), padding + rng.uniform(0, PATTERN_SIZE)
    matrix = np.asarray(cv2.getRotationMatrix2D(center, rng.uniform(0, 360), scale), np.float64)
    matrix[:, 2] += width / 2 - center[0], height / 2 - center[1]
    return np.asarray(cv2.warpAffine(pattern, matrix, (width, height)), np.uint8)


def sample_smooth_noise(rng: SceneRandom, size: int, grid_size: int) -> np.ndarray:
    """Sample noise `[size, size]` of about unit variance, upsampled from a `grid_size` square grid."""
    coarse = rng.numpy_rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)


@functools.cache
def _generate_pattern(index: int) -> Image:
    rng = SceneRandom(index)
    field = _generate_dead_leaves(rng) if index < DEAD_LEAVES_PATTERN_COUNT else _generate_spectral_noise(rng)
    if index >= DEAD_LEAVES_PATTERN_COUNT and rng.sample_bernoulli(
        0.4
    ):  # nonlinearity that forms ridges, blobs or spots
        level = rng.uniform(0, 1.5)
        shaped = rng.choice([np.abs(field), np.tanh(4 * (field - level)), np.maximum(field - level, 0)])
        field = _standardize_field(shaped) * rng.choice([1, -1])
        field = field + rng.uniform(0.2, 0.8) * _generate_spectral_noise(rng)
    return (128 + PATTERN_STD * _standardize_field(field)).clip(0, 255).astype(np.uint8)


def _generate_spectral_noise(rng: SceneRandom) -> np.ndarray:
    """Generate noise with a power-law spectrum, optionally anisotropic or with a spectral peak."""
    x, y = np.meshgrid(np.fft.rfftfreq(PATTERN_SIZE), np.fft.fftfreq(PATTERN_SIZE))
    anisotropy = rng.sample_log_uniform(1, 8) if rng.sample_bernoulli(0.3) else 1
    frequency = np.hypot(x * anisotropy, y) + 1 / PATTERN_SIZE
    spectrum = _normalize_spectrum(frequency ** -rng.uniform(0.6, 1.5))
    if rng.sample_bernoulli(0.45):
        peak, q_factor = rng.sample_log_uniform(0.04, 0.3), rng.sample_log_uniform(3, 40)
        distance = np.hypot(x, y - peak) if rng.sample_bernoulli(0.5) else frequency - peak
        band = _normalize_spectrum(np.exp(-((distance * q_factor / peak) ** 2)) + 1e-9)
        spectrum += rng.sample_log_uniform(0.3, 1.5) * band
    white_noise = rng.numpy_rng.standard_normal((PATTERN_SIZE, PATTERN_SIZE))
    return _standardize_field(np.fft.irfft2(spectrum * np.fft.rfft2(white_noise)))


def _generate_dead_leaves(rng: SceneRandom) -> np.ndarray:
    """Generate a dead leaves image: occluding rectangles or disks with power-law sizes."""
    field, is_square = np.zeros((PATTERN_SIZE, PATTERN_SIZE), np.float32), rng.sample_bernoulli(0.6)
    for _ in range(3000):
        x = rng.randrange(PATTERN_SIZE)
        y = rng.randrange(PATTERN_SIZE)
        size = min(12, 1.2 / (rng.random() + 1e-3) ** 0.5)
        if is_square:
            field[y : y + round(size * rng.sample_log_uniform(1, 3)), x : x + round(2 * size)] = rng.gauss()
        else:
            cv2.circle(field, (x, y), round(size), (rng.gauss(),), -1)
    return _standardize_field(field)


def _normalize_spectrum(spectrum: np.ndarray) -> np.ndarray:
    return spectrum / np.linalg.norm(spectrum)


def _standardize_field(field: np.ndarray) -> np.ndarray:
    return (field - field.mean()) / (field.std() + 1e-9)
