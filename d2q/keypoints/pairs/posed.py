"""Image pairs with known intrinsics, relative pose and, for training, depth maps."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from torch import Tensor

from d2q.data.parsers import read_text
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.pairs.training import PointMapping, apply_photometric_distortion, build_training_pair

PAIR_LINE_FORMAT = "image_A image_B turns_A turns_B K_A(9) K_B(9) T_AB(16) [depth_A depth_B]"
RELATIVE_DEPTH_TOLERANCE = 0.05  # a larger relative depth difference between the views means occlusion


@dataclass(frozen=True, eq=False)
class PosedPair:
    image_paths: tuple[Path, ...]
    rot90_counts: tuple[int, ...]  # counterclockwise 90° rotations that correct each image's orientation
    intrinsics: FloatArray  # [2, 3, 3]
    pose: FloatArray  # [4, 4], from the first camera's coordinates to the second's
    depth_paths: tuple[Path, ...] = ()


def read_posed_pairs(path: Path) -> list[PosedPair]:
    """Read a SuperGlue pair list with two optional depth files per line. Paths are relative to the list."""
    pairs = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                pairs.append(_parse_pair(line.split(), path.parent))
            except ValueError as error:
                raise UserError(
                    f"{path}, line {line_number}: {error}. Expected: {PAIR_LINE_FORMAT}"
                ) from None
    if not pairs:
        raise UserError(f"{path} lists no pairs. Expected: {PAIR_LINE_FORMAT}")
    return pairs


def _parse_pair(fields: list[str], directory: Path) -> PosedPair:
    if len(fields) not in (38, 40):
        raise ValueError(f"got {len(fields)} fields instead of 38 or 40")
    values = np.array(fields[2:38], np.float64)
    rot90_counts, intrinsics, pose = values[:2], values[2:20].reshape(2, 3, 3), values[20:].reshape(4, 4)
    if not np.isfinite(values).all():
        raise ValueError(f"values must be finite, got {values[~np.isfinite(values)][0]}")
    if not np.isin(rot90_counts, range(4)).all():
        raise ValueError(f"turns_A and turns_B must be 0, 1, 2 or 3, got {fields[2]} and {fields[3]}")
    if (intrinsics[:, 2] != (0, 0, 1)).any() or (intrinsics[:, (0, 1), (0, 1)] <= 0).any():
        raise ValueError(f"K is not a row-major camera matrix: {intrinsics.tolist()}")
    is_rotation = np.allclose(pose[:3, :3] @ pose[:3, :3].T, np.eye(3), atol=0.01)
    if not is_rotation or not np.allclose(pose[3], (0, 0, 0, 1), atol=1e-4):
        raise ValueError(f"T_AB is not a row-major rigid transform: {pose.tolist()}")
    files = tuple(directory / name.replace("\\", "/") for name in fields[:2] + fields[38:])
    if missing := [file for file in files if not file.is_file()]:
        raise ValueError(f"file not found: {missing[0]}")
    return PosedPair(files[:2], tuple(rot90_counts.astype(int).tolist()), intrinsics, pose, files[2:])


def read_depth(path: Path, size: hg.Size) -> FloatArray:
    """Read a z-depth map and resize it to `size` (width, height). Unknown depths become NaN.

    A `.npy` file is in the unit of the poses. A 16-bit PNG is in thousandths of that unit, as in ScanNet.
    """
    try:
        if path.suffix.lower() == ".npy":
            depth = np.load(path).astype(np.float64)
        else:
            stored = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
            depth = stored / 1000 if stored is not None and stored.dtype == np.uint16 else None
    except (ValueError, EOFError, cv2.error):
        depth = None
    if depth is None or depth.ndim != 2:
        raise UserError(f"{path} is not a depth map: expected a 2-D .npy file or a 16-bit PNG in millimeters")
    depth = cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return np.where(depth > 0, depth, np.nan)


def reproject_points(
    points: FloatArray, depths: list[FloatArray], intrinsics: FloatArray, pose: FloatArray
) -> FloatArray:
    """Reproject `points` `[..., 2]` px from the first view to the second; NaN if not visible there."""
    rays = np.concatenate([points, np.ones_like(points[..., :1])], -1) @ np.linalg.inv(intrinsics[0]).T
    camera_points = (rays * _sample_depth(depths[0], points)[..., None]) @ pose[:3, :3].T + pose[:3, 3]
    z = camera_points[..., 2]
    with np.errstate(divide="ignore", invalid="ignore"):
        projected = (camera_points @ intrinsics[1].T)[..., :2] / z[..., None]
    is_visible = np.abs(_sample_depth(depths[1], projected) - z) < RELATIVE_DEPTH_TOLERANCE * z
    return np.where(is_visible[..., None], projected, np.nan)


def _sample_depth(depth: FloatArray, points: FloatArray) -> FloatArray:
    inside = hg.is_inside_image(points, hg.get_image_size(depth))
    x, y = np.moveaxis(np.where(inside[..., None], points, 0).round().astype(int), -1, 0)
    return np.where(inside, depth[y, x], np.nan)


def crop_posed_pair(
    pair: PosedPair, images: list[hg.Image], rng: Generator, size: int, strength: float
) -> dict[str, Tensor]:
    """Crop a training pair of `size` px around a covisible point of the two RGB `images` `[H, W, 3]`."""
    sizes = [hg.get_image_size(image) for image in images]
    depths = [read_depth(path, image_size) for path, image_size in zip(pair.depth_paths, sizes, strict=True)]
    forward = partial(reproject_points, depths=depths, intrinsics=pair.intrinsics, pose=pair.pose)
    backward = partial(
        reproject_points, depths=depths[::-1], intrinsics=pair.intrinsics[::-1], pose=np.linalg.inv(pair.pose)
    )
    points_a = rng.uniform(0.1, 0.9, (256, 2)) * sizes[0]
    points_b = forward(points_a)
    index = np.isfinite(points_b[:, 0]).argmax()  # without overlap, no cell of the pair is visible
    downscale = max(1, min(sizes[0]) / size) ** rng.random()
    crop_a, crop_b = (
        hg.build_translation(size * rng.uniform(0.4, 0.6, 2))
        @ hg.build_rotation(-90 * count)
        @ np.diag([1 / downscale, 1 / downscale, 1])
        @ hg.build_translation(-np.nan_to_num(center))
        for center, count in zip((points_a[index], points_b[index]), pair.rot90_counts, strict=True)
    )
    views = [
        hg.warp_image(image, crop, (size, size)) for image, crop in zip(images, (crop_a, crop_b), strict=True)
    ]
    mappings: list[PointMapping] = [
        lambda points: hg.project_points(crop_b, forward(hg.project_points(np.linalg.inv(crop_a), points))),
        lambda points: hg.project_points(crop_a, backward(hg.project_points(np.linalg.inv(crop_b), points))),
    ]
    views = [apply_photometric_distortion(view, rng, strength) for view in views]
    return build_training_pair(views, mappings)
