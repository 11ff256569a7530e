"""Infinite training datasets of synthetic scenes, generated on demand, and of real images."""

import functools
import math
import random
from pathlib import Path

import cv2
import numpy as np

from d2q.data.structures import Scene
from d2q.data.tiling.sampling import CropTarget, Tile, build_centered_crop
from d2q.geometry.boxes import compute_axis_aligned_extents
from projects.Pretraining.real_images import SOURCES, load_real_images
from projects.Pretraining.scenes.scene import CLASS_NAMES, LabeledImage, generate_scene

SCENE_CHUNK_SIZE = 32  # consecutive indices cycle through this many scenes, so a batch repeats none
STREAM_COUNT = 12  # a multiple of the usual numbers of loader workers
BACKGROUND_CROP_PROBABILITY = 0.12
REAL_GROUND_PROBABILITY = 0.4
MOSAIC_CELL_COUNT = 4


class RealImages:
    """The images under `root`, with the model's labels in the JSON file `labels`."""

    def __init__(self, root: str, labels: str) -> None:
        self.images: list[LabeledImage] = []
        self.scale_ranges: list[tuple[float, float]] = []
        self.ground_images: list[LabeledImage] = []
        probabilities = []
        for name, images in load_real_images(Path(root), Path(labels)).items():
            if not images:
                continue
            self.images += images
            self.scale_ranges += [SOURCES[name].scale_range] * len(images)
            self.ground_images += images if name in ("ucmerced", "naip") else []
            weights = _compute_image_weights(images)
            probabilities.append(SOURCES[name].sampling_weight * weights / weights.sum())
        self.cumulative_probabilities = np.cumsum(np.concatenate(probabilities))

    def sample_image(self) -> tuple[LabeledImage, float]:
        """Return an image and a resize factor for it. Uses NumPy's global RNG."""
        value = np.random.rand() * self.cumulative_probabilities[-1]
        index = np.searchsorted(self.cumulative_probabilities, value)
        return self.images[index], math.exp(np.random.uniform(*np.log(self.scale_ranges[index])))

    def build_ground(self, rng: random.Random, size: int) -> LabeledImage:
        """Tile four random images, to an even `size` in px."""
        side, cells = size // 2, rng.sample(self.ground_images, 4)
        pixels = np.array(
            [cv2.resize(cell.image, (side, side), interpolation=cv2.INTER_AREA) for cell in cells]
        )
        corners = [
            (cell.corners / cell.image.shape[1::-1] + (index % 2, index // 2)) * side
            for index, cell in enumerate(cells)
        ]
        image = pixels.reshape(2, 2, side, side, 3).swapaxes(1, 2).reshape(size, size, 3)
        return LabeledImage(
            "", image, np.concatenate(corners), np.concatenate([cell.labels for cell in cells])
        )


def _compute_image_weights(images: list[LabeledImage]) -> np.ndarray:
    """Repeat factors `[N]`: the inverse square root of the frequency of an image's rarest class, up to 4."""
    has_class = np.array([np.bincount(image.labels, minlength=2 * len(CLASS_NAMES)) > 0 for image in images])
    class_factors = (has_class.mean(axis=0) + 1e-9) ** -0.5
    return (has_class * class_factors).max(axis=1).clip(1, 4)


class SyntheticScenes:
    """Maps a sample index to a scene of `side` px. Generation is slow, so each serves `uses` indices.

    With `real_images`, some scenes are drawn on those. With `batch_size`, consecutive batches cycle through
    `STREAM_COUNT` disjoint sets of scenes, so that no two loader workers generate the same scene.
    """

    def __init__(
        self,
        side: int,
        uses: int,
        seed: int,
        real_images: RealImages | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.side, self.uses, self.seed, self.real_images = side, uses, seed, real_images
        self.batch_size, self.stream_count = batch_size or 1, STREAM_COUNT if batch_size else 1
        self._get_scene = functools.lru_cache(SCENE_CHUNK_SIZE * self.stream_count)(self._generate_scene)

    def __getitem__(self, index: int) -> LabeledImage:
        return self.get_scene(index, index)

    def get_scene(self, index: int, offset: int) -> LabeledImage:
        """Return the scene at `offset`, modulo the size of the chunk that serves `index`."""
        cycle_index, stream_index = divmod(index // self.batch_size, self.stream_count)
        chunk_index = cycle_index * self.batch_size // (SCENE_CHUNK_SIZE * self.uses)
        chunk_index = chunk_index * self.stream_count + stream_index
        return self._get_scene(f"{self.seed}-{chunk_index * SCENE_CHUNK_SIZE + offset % SCENE_CHUNK_SIZE}")

    def _generate_scene(self, seed: str) -> LabeledImage:
        rng = random.Random(f"ground-{seed}")
        if self.real_images and rng.random() < REAL_GROUND_PROBABILITY:
            return generate_scene(seed, self.side, self.real_images.build_ground(rng, self.side))
        return generate_scene(seed, self.side)


class SyntheticCrops:
    """Mosaics of `size` px around objects. `real_fraction` of the cells are from `scenes.real_images`."""

    def __init__(self, scenes: SyntheticScenes, size: int, real_fraction: float = 0.5) -> None:
        self.scenes, self.size = scenes, size
        self.real_fraction = real_fraction if scenes.real_images else 0

    def __getitem__(self, index: int) -> list[Tile]:
        return [self._sample_tile(index) for _ in range(MOSAIC_CELL_COUNT)]

    def _sample_tile(self, index: int) -> Tile:
        if self.scenes.real_images and np.random.rand() < self.real_fraction:
            (name, image, corners, labels), scale = self.scenes.real_images.sample_image()
        else:
            name, image, corners, labels = self.scenes.get_scene(index, np.random.randint(SCENE_CHUNK_SIZE))
            scale = 1
        scene_size = image.shape[1], image.shape[0]
        target = CropTarget(np.random.rand(2) * scene_size, 0.0)
        if len(labels) and np.random.rand() > BACKGROUND_CROP_PROBABILITY:
            weights = np.bincount(labels)[labels] ** -0.75  # samples rare classes nearly as often as others
            box = corners[np.random.choice(len(labels), 1, p=weights / weights.sum())]
            target = CropTarget(box[0].mean(0), compute_axis_aligned_extents(box)[0])
            scale = min(scale, 0.8 * self.size / target.extent)
        scene = Scene(name, None, corners, labels, np.zeros(len(labels), bool))
        return build_centered_crop(target, scene, scene_size, scale, self.size)._replace(pixels=image)
