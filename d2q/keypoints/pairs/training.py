"""Training pairs with dense correspondences, from random homographies and photometric augmentation."""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.homographies import Image, Size, get_image_size
from d2q.keypoints.network import STRIDE

MAX_MOTION_BLUR_LENGTH = 21  # px

PointMapping = Callable[[FloatArray], FloatArray]  # points [..., 2] to the other view, NaN if occluded
MAX_UPSCALE = 1.4  # a real close-up has new detail, which upsampling cannot simulate


def sample_smooth_field(rng: Generator, size: Size, grid_size: int) -> NDArray[np.float32]:
    """Sample noise `[height, width]` of about unit variance, upsampled from a `grid_size` square grid."""
    coarse = rng.standard_normal((grid_size, grid_size), np.float32)
    return np.asarray(cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC), np.float32)


def apply_photometric_distortion(
    image: Image, rng: Generator, strength: float = 1.0, motion_probability: float = 0.0
) -> Image:
    """Convert RGB `[H, W, 3]` to grayscale with random channel weights, gamma, shading, blur and noise.

    `strength` scales the distortions, and `motion_probability` is the probability of motion blur.
    """
    weights = rng.dirichlet([2, 3, 1.5]).astype(np.float32)
    gray = (image.astype(np.float32) @ (weights / 255)) ** np.float32(2.2 ** (strength * rng.uniform(-1, 1)))
    shading = sample_smooth_field(rng, get_image_size(image), int(rng.integers(2, 7)))
    gray *= np.exp(shading * np.float32(strength * rng.uniform(0, 0.4)))
    gray *= np.float32(rng.uniform(0.25, 0.6) / (gray.mean() + 1e-3))
    gray = np.minimum(gray, 1)
    if (blur := rng.random()) > 1 - motion_probability:
        gray[:] = cv2.filter2D(gray, -1, _sample_motion_blur_kernel(rng))
    elif blur < 0.5:
        gray[:] = cv2.GaussianBlur(gray, (0, 0), 0.3 + 3 * strength * rng.random() ** 1.5)
    noise_std = strength * rng.random() ** 3 * (0.06 + gray.std() * 0.8)
    gray += rng.standard_normal(gray.shape, np.float32) * np.float32(noise_std)
    exposure = 255 * 4 ** -(strength * rng.random() ** 2)
    return np.clip(gray * np.float32(exposure) + 0.5, 0, 255).astype(np.uint8)


def _sample_motion_blur_kernel(rng: Generator) -> NDArray[np.float32]:
    """Sample a centered line kernel of random direction and length."""
    angle, half_length = rng.uniform(0, np.pi), rng.uniform(2, MAX_MOTION_BLUR_LENGTH / 2)
    y, x = np.indices((MAX_MOTION_BLUR_LENGTH, MAX_MOTION_BLUR_LENGTH)) - MAX_MOTION_BLUR_LENGTH // 2
    u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    kernel = (half_length + 0.5 - np.abs(u)).clip(0, 1) * (1 - np.abs(v)).clip(0)
    return (kernel / kernel.sum()).astype(np.float32)


def build_training_pair(views: Sequence[hg.Image], mappings: Sequence[PointMapping]) -> dict[str, Tensor]:
    """Return `images` `[2, 1, H, W]`, per-cell `targets` `[2, 2, h, w]` px and `visible` `[2, 1, h, w]`."""
    height, width = views[0].shape
    cells = np.stack(np.meshgrid(np.arange(width // STRIDE), np.arange(height // STRIDE)), axis=-1)
    targets = np.stack([mapping((cells + 0.5) * STRIDE - 0.5) for mapping in mappings])
    visible = hg.is_inside_image(targets, (width, height))[..., None]
    return dict(
        images=torch.from_numpy(np.stack(views)[:, None]),
        targets=torch.from_numpy(np.where(visible, targets, 0)).float().movedim(-1, 1),
        visible=torch.from_numpy(visible).float().movedim(-1, 1),
    )


def sample_homography_pair(
    image: hg.Image,
    rng: Generator,
    size: int,
    max_degrees: float,
    max_scale: float,
    max_tilt: float,
    strength: float,
    motion_probability: float = 0.0,
) -> dict[str, Tensor]:
    """Sample a training pair of `size` px from an RGB `image` `[H, W, 3]`, which may be memory-mapped."""
    downscale = min(2.5 ** rng.random(), max(1, min(image.shape[:2]) / size))
    patch = _sample_textured_patch(image, rng, round(2 * size * downscale))
    patch = hg.downscale_image(patch, 1 / downscale)[0]
    if rng.random() < 0.5:
        patch = np.asarray(cv2.flip(patch, 1), np.uint8)

    canvas = (size, size)
    to_origin = hg.build_translation(-hg.compute_image_corners(hg.get_image_size(patch)).mean(0))
    to_canvas = hg.build_translation(hg.compute_image_corners(canvas).mean(0))
    crop = to_canvas @ hg.build_rotation(rng.uniform(0, 360)) @ to_origin
    homography = hg.sample_homography(rng, canvas, max_degrees, max_scale, max_tilt)
    if hg.compute_local_scale(homography, (size / 2, size / 2)) > MAX_UPSCALE:
        homography = np.linalg.inv(homography)  # equivalent, since the losses are symmetric
    # Both views reflect the same patch at its border, so the correspondence holds there too.
    crops = crop, homography @ crop
    views = [hg.warp_image(patch, matrix, canvas, cv2.BORDER_REFLECT_101) for matrix in crops]
    views = [apply_photometric_distortion(view, rng, strength, motion_probability) for view in views]
    mappings = [partial(hg.project_points, matrix) for matrix in (homography, np.linalg.inv(homography))]
    return build_training_pair(views, mappings)


def _sample_textured_patch(image: hg.Image, rng: Generator, size: int) -> hg.Image:
    """Return the higher-variance one of two random patches, to avoid textureless water and sky."""
    origins = rng.integers(0, np.maximum(np.array(image.shape[:2]) - size, 0) + 1, (2, 2))
    patches = [image[top : top + size, left : left + size] for top, left in origins]
    center = slice(size // 4, 3 * size // 4, 8) if min(image.shape[:2]) >= size else slice(None, None, 8)
    return np.ascontiguousarray(max(patches, key=lambda patch: patch[center, center, 1].std()))
