"""Benchmark loaders: HPatches and Oxford sequences, and lists of posed pairs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from d2q.data.filesystem import walk_directory
from d2q.data.parsers import read_text
from d2q.data.raster.files import IMAGE_SUFFIXES
from d2q.data.raster.reader import read_image
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.pairs.posed import PosedPair, read_posed_pairs

_HOMOGRAPHY_FILE = re.compile(r"H_(\d+)_(\d+)|H(\d+)to(\d+)p")


@dataclass(frozen=True, eq=False)
class ImagePair:
    """Two grayscale images with a ground-truth homography, or with intrinsics and a relative pose."""

    group: str  # metrics are aggregated per group
    image_a: hg.Image
    image_b: hg.Image
    homography: FloatArray | None = None
    intrinsics: FloatArray | None = None  # [2, 3, 3]
    pose: FloatArray | None = None  # [4, 4]

    def limit_short_side(self, short_side: int) -> "ImagePair":
        """Downscale each image to a short side of at most `short_side` px, and adjust the ground truth."""
        (resized_a, to_a), (resized_b, to_b) = (
            hg.downscale_image(image, short_side / min(image.shape)) for image in (self.image_a, self.image_b)
        )
        homography = None if self.homography is None else to_b @ self.homography @ np.linalg.inv(to_a)
        intrinsics = None if self.intrinsics is None else np.stack([to_a, to_b]) @ self.intrinsics
        return replace(
            self, image_a=resized_a, image_b=resized_b, homography=homography, intrinsics=intrinsics
        )


PairLoader = Callable[[], ImagePair]


def find_sequence_pairs(root: Path) -> list[PairLoader]:
    """Find pairs in directories with `1.ppm`, `2.ppm`, `H_1_2` or with `img1.ppm`, `img2.ppm`, `H1to2p`.

    HPatches sequences are grouped by their prefix, `i` or `v`, and other sequences by their name.
    """
    pairs: list[PairLoader] = []
    for directory, names in walk_directory(root):
        group = directory.name[0] if directory.name.startswith(("i_", "v_")) else directory.resolve().name
        for name in names:
            if match := _HOMOGRAPHY_FILE.fullmatch(name.removesuffix(".txt")):
                paths = [_find_sequence_image(directory, names, index) for index in match.groups() if index]
                pairs.append(partial(_load_sequence_pair, group, paths, read_homography(directory / name)))
    return pairs


def read_homography(path: Path) -> FloatArray:
    """Read a 3 x 3 matrix from a text file with one row per line."""
    rows = [line.split() for line in read_text(path).splitlines() if line.strip()]
    try:
        homography = np.array(rows, np.float64)
    except ValueError as error:
        raise UserError(f"{path} is not a homography (3 lines of 3 numbers): {error}") from None
    if homography.shape != (3, 3) or not np.isfinite(homography).all() or not np.linalg.det(homography):
        raise UserError(f"{path} is not a homography: expected a finite, invertible 3 x 3 matrix, got {rows}")
    return homography


def _find_sequence_image(directory: Path, names: list[str], index: str) -> Path:
    for path in (directory / name for name in names):
        if path.stem in (index, f"img{index}") and path.suffix.lower() in IMAGE_SUFFIXES:
            return path
    raise UserError(f"{directory} has a homography for image {index}, but no {index}.ppm or img{index}.ppm")


def _load_sequence_pair(group: str, paths: list[Path], homography: FloatArray) -> ImagePair:
    image_a, image_b = (hg.convert_to_gray(read_image(path)) for path in paths)
    return ImagePair(group, image_a, image_b, homography)


def build_posed_pair_loaders(path: Path) -> list[PairLoader]:
    return [partial(_load_posed_pair, path.stem, pair) for pair in read_posed_pairs(path)]


def _load_posed_pair(group: str, pair: PosedPair) -> ImagePair:
    """Rotate the images by `rot90_counts`. The intrinsics absorb the rotation, so the pose is unchanged."""
    images, intrinsics = [], []
    for path, rot90_count, camera_matrix in zip(
        pair.image_paths, pair.rot90_counts, pair.intrinsics, strict=True
    ):
        gray, rotation = hg.rotate_image_90(hg.convert_to_gray(read_image(path)), rot90_count)
        images.append(gray)
        intrinsics.append(rotation @ camera_matrix)
    return ImagePair(group, images[0], images[1], intrinsics=np.stack(intrinsics), pose=pair.pose)
