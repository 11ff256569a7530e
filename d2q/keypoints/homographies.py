"""Construct `[3, 3]` homographies and apply them to points, boxes and images."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from d2q.data.raster.channels import Image
from d2q.geometry.boxes import FloatArray, orient_clockwise

Size = tuple[int, int]  # width, height


def get_image_size(image: NDArray[np.generic]) -> Size:
    return image.shape[1], image.shape[0]


def convert_to_gray(image: Image) -> Image:
    return image if image.ndim == 2 else np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), np.uint8)


def project_points(homography: FloatArray, points: ArrayLike) -> FloatArray:
    """Apply `homography` `[3, 3]` to `points` `[..., 2]` px."""
    homogeneous = np.asarray(points, np.float64) @ homography[:, :2].T + homography[:, 2]
    with np.errstate(divide="ignore", invalid="ignore"):
        return homogeneous[..., :2] / homogeneous[..., 2:]


def project_boxes(homography: FloatArray, corners: FloatArray) -> FloatArray:
    """Apply `homography` to `corners` `[N, 4, 2]` px (origin at the image corner), keeping them clockwise."""
    return orient_clockwise(project_points(homography, corners - 0.5) + 0.5)


def is_inside_image(points: FloatArray, size: Size) -> NDArray[np.bool_]:
    x, y = points[..., 0], points[..., 1]
    return (x >= 0) & (x <= size[0] - 1) & (y >= 0) & (y <= size[1] - 1)


def compute_image_corners(size: Size) -> FloatArray:
    """Return the centers `[4, 2]` of the corner pixels, clockwise from the top left."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (np.array(size) - 1.0)


def build_translation(offset: ArrayLike) -> FloatArray:
    matrix = np.eye(3)
    matrix[:2, 2] = offset
    return matrix


def build_rotation(degrees: float) -> FloatArray:
    """Return a rotation about the origin, clockwise in image coordinates."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def build_resize_transform(size: ArrayLike, new_size: ArrayLike) -> FloatArray:
    """Return the transform of `cv2.resize` between two (width, height) sizes (`align_corners=False`)."""
    factors = np.asarray(new_size, float) / np.asarray(size, float)
    return build_translation((factors - 1) / 2) @ np.diag([*factors, 1])


def compute_local_scale(homography: FloatArray, point: ArrayLike) -> float:
    """Return the linear scale factor of `homography` at `point` (x, y), negative for a reflection."""
    area = np.linalg.det(homography) / (homography[2, :2] @ np.asarray(point) + homography[2, 2]) ** 3
    return float(np.sign(area) * np.sqrt(abs(area)))


def compute_overlap_polygon(homography: FloatArray, source_size: Size, target_size: Size) -> FloatArray:
    """Return the polygon `[K, 2]` px of the source image that is visible in the target image. K may be 0.

    If the horizon line divides the overlap, return the side that is not reflected.
    """
    # With a positive determinant, the points in front of the horizon are not reflected.
    oriented = homography * np.sign(np.linalg.det(homography))
    for x, y, w in (oriented, -oriented):
        polygon = compute_image_corners(source_size)
        for line in (x + w / 2, y + w / 2, (target_size[0] - 0.5) * w - x, (target_size[1] - 0.5) * w - y):
            polygon = _clip_polygon(polygon, line)
        if len(polygon):
            break
    return polygon


def _clip_polygon(polygon: FloatArray, line: FloatArray) -> FloatArray:
    """Clip a convex polygon to the half-plane `line · (x, y, 1) >= 0`."""
    distances, vertices = polygon @ line[:2] + line[2], []
    for index in range(len(polygon)):
        if distances[index - 1] * distances[index] < 0:
            fraction = distances[index] / (distances[index] - distances[index - 1])
            vertices.append(polygon[index] + fraction * (polygon[index - 1] - polygon[index]))
        if distances[index] >= 0:
            vertices.append(polygon[index])
    return np.reshape(vertices, (-1, 2))


def rotate_image_90(image: Image, rot90_count: int) -> tuple[Image, FloatArray]:
    """Rotate `image` counterclockwise by `rot90_count` * 90°. Return it and the applied homography."""
    rotation = build_rotation(-90 * rot90_count).round()
    shift = build_translation(-project_points(rotation, compute_image_corners(get_image_size(image))).min(0))
    return np.ascontiguousarray(np.rot90(image, rot90_count)), shift @ rotation


def downscale_image(image: Image, factor: float) -> tuple[Image, FloatArray]:
    """Resize `image` by `factor` if that is below 1. Return it and the applied homography."""
    if factor >= 1:
        return image, np.eye(3)
    width, height = (max(1, round(side * factor)) for side in get_image_size(image))
    resized = np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), np.uint8)
    return resized, build_resize_transform(get_image_size(image), (width, height))


def warp_image(image: Image, homography: FloatArray, size: Size, border: int = cv2.BORDER_CONSTANT) -> Image:
    """Warp `image` `[H, W]` or `[H, W, C]` to an output of `size`, with antialiasing when downscaling."""
    center = project_points(np.linalg.inv(homography), compute_image_corners(size).mean(0))
    scale = abs(compute_local_scale(homography, center))
    image, to_resized = downscale_image(image, scale * 1.25 if scale < 0.7 else 1)
    warped = cv2.warpPerspective(image, homography @ np.linalg.inv(to_resized), size, borderMode=border)
    return np.asarray(warped, np.uint8)


def sample_homography(
    rng: Generator, size: Size, max_degrees: float, max_scale: float, max_tilt: float
) -> FloatArray:
    """Sample a random viewpoint change about the center of an image of `size` px.

    It combines a rotation of up to `max_degrees`, a scale in [1 / `max_scale`, `max_scale`], an anisotropic
    scale of up to `max_tilt` along a random direction, and a perspective term that grows with `max_tilt`.
    """
    center, direction = compute_image_corners(size).mean(0), build_rotation(rng.uniform(0, 180))
    scale, anisotropy = max_scale ** rng.uniform(-1, 1), np.sqrt(max_tilt ** rng.uniform(0, 1))
    distortion = direction @ np.diag([scale * anisotropy, scale / anisotropy, 1]) @ direction.T
    distortion[2, :2] = rng.uniform(-0.5, 0.5, 2) * np.log(max_tilt) / max(size)
    shifted_center = center + rng.uniform(-0.08, 0.08, 2) * size
    return (
        build_translation(shifted_center)
        @ build_rotation(rng.uniform(-max_degrees, max_degrees))
        @ distortion
        @ build_translation(-center)
    )
