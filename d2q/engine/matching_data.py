"""D²Former's training and evaluation datasets and mappers, from `data.root` and `data.test_root`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from d2q.data.cache import SceneCache
from d2q.data.filesystem import find_images
from d2q.data.raster.reader import read_image
from d2q.errors import UserError
from d2q.keypoints.network import SIZE_DIVISIBILITY
from d2q.keypoints.pairs.benchmarks import PairLoader, build_posed_pair_loaders, find_sequence_pairs
from d2q.keypoints.pairs.corruptions import build_corruption_pairs
from d2q.keypoints.pairs.posed import PAIR_LINE_FORMAT, PosedPair, crop_posed_pair, read_posed_pairs
from d2q.keypoints.pairs.training import sample_homography_pair

MAX_HOLDOUT_IMAGES = 6


def training_items(
    root: str | None, test_root: str | None, cache: SceneCache
) -> Sequence[Path] | Sequence[PosedPair]:
    """Return the images of a directory or the pairs of a posed pair list, excluding evaluation images."""
    source = _require_path(root, "data.root")
    excluded = _list_evaluation_images(source, test_root)
    if source.is_file():
        pairs = read_posed_pairs(source)
        pairs = [pair for pair in pairs if excluded.isdisjoint(map(Path.resolve, pair.image_paths))]
        if not all(pair.depth_paths for pair in pairs):
            raise UserError(f"training needs depth files on every line of {source}: {PAIR_LINE_FORMAT}")
        items: Sequence[Path] | Sequence[PosedPair] = pairs
    else:
        items = images = [path for path in _list_images(source) if path.resolve() not in excluded]
        cache.populate(images)
    if not items:
        raise UserError(
            f"every image in {source} is reserved for evaluation; add more, or set another data.test_root"
        )
    return items


def evaluation_pairs(root: str | None, test_root: str | None) -> list[PairLoader]:
    """Return loaders of posed pairs, of homography sequences, or else of synthetic corruption pairs."""
    if test_root is None:
        source = _require_path(root, "data.test_root or data.root")
        return build_corruption_pairs(_select_holdout_images(source))
    source = _require_path(test_root, "data.test_root")
    if source.is_file():
        return build_posed_pair_loaders(source)
    return find_sequence_pairs(source) or build_corruption_pairs(_list_images(source))


def _require_path(location: str | None, key: str) -> Path:
    if location is None:
        raise UserError(f"set {key} to a directory of images, or to a list of posed pairs")
    if not (path := Path(location).expanduser()).exists():
        raise UserError(f"{key} is {path}, which does not exist")
    return path


def _list_images(source: Path) -> list[Path]:
    if source.is_file():
        return sorted({image for pair in read_posed_pairs(source) for image in pair.image_paths})
    if not (images := find_images(source)):
        raise UserError(f"there are no images in {source}")
    return images


def _select_holdout_images(source: Path) -> list[Path]:
    images = _list_images(source)
    return images[:: max(10, -(-len(images) // MAX_HOLDOUT_IMAGES))]


def _list_evaluation_images(source: Path, test_root: str | None) -> set[Path]:
    if test_root is None:
        return {path.resolve() for path in _select_holdout_images(source)}
    test_path = _require_path(test_root, "data.test_root")
    return set(map(Path.resolve, _list_images(test_path) if test_path.is_file() else find_images(test_path)))


class NamedImage(Protocol):
    """An in-memory RGB image `[H, W, 3]`, such as a generated scene."""

    name: str
    image: np.ndarray


class PairMapper:
    """Maps an image or a posed pair to a training pair of `size` px crops.

    Args:
        degrees, zoom, tilt: maximum rotation, scale and tilt of `sample_homography`.
        strength: of the photometric distortion.
        mild_share: probability of the reduced limits `degrees / 3`, `zoom ** (1 / 3)` and `tilt ** (1 / 3)`.
        motion_share: probability of motion blur.
    """

    def __init__(
        self,
        cache: SceneCache,
        size: int,
        degrees: float,
        zoom: float,
        tilt: float,
        strength: float,
        mild_share: float = 0.0,
        motion_share: float = 0.0,
    ) -> None:
        if size < 2 * SIZE_DIVISIBILITY or size % SIZE_DIVISIBILITY:
            raise UserError(f"the crop size must be a multiple of {SIZE_DIVISIBILITY} and >= 64, not {size}")
        self.cache = cache
        self.size = size
        self.homography_limits = (degrees, zoom, tilt)
        self.strength = strength
        self.mild_probability, self.motion_blur_probability = mild_share, motion_share

    def __call__(self, item: Path | PosedPair | NamedImage) -> dict[str, Any]:
        rng = np.random.default_rng(np.random.randint(2**31))
        if isinstance(item, PosedPair):  # posed datasets are too large to cache
            images = [read_image(path) for path in item.image_paths]
            pair = crop_posed_pair(item, images, rng, self.size, self.strength)
            return {"file_name": item.image_paths[0], **pair}
        image: Any  # an array, or a `CachedImage`, which supports the same slicing
        name, image = (item, self.cache.open(item)) if isinstance(item, Path) else (item.name, item.image)
        degrees, zoom, tilt = self.homography_limits
        magnitude = 1 / 3 if np.random.rand() < self.mild_probability else 1
        limits = degrees * magnitude, zoom**magnitude, tilt**magnitude
        pair = sample_homography_pair(
            image, rng, self.size, *limits, self.strength, self.motion_blur_probability
        )
        return {"file_name": name, **pair}


class PairReader:
    """Loads an evaluation pair, downscaled to at most `short_side` px. Errors are measured at that size."""

    def __init__(self, short_side: int | None = None) -> None:
        self.short_side = short_side

    def __call__(self, load: PairLoader) -> dict[str, Any]:
        return {"pair": load().limit_short_side(self.short_side) if self.short_side else load()}
