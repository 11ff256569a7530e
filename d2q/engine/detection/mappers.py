"""Dataset mappers: from tiles and scenes to Detectron2 model inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
import torch
from detectron2.data import transforms as T
from detectron2.structures import Instances
from numpy.typing import NDArray

from d2q.data.cache import SceneCache
from d2q.data.formats.regions import rasterize_region
from d2q.data.raster.channels import get_channel_count
from d2q.data.structures import Scene
from d2q.data.tiling.grid import MIN_VISIBLE_FRACTION, Image, compute_visible_fractions, get_pad_color
from d2q.data.tiling.sampling import Tile
from d2q.engine.augmentations import AffineCrop
from d2q.geometry.boxes import FloatArray, orient_clockwise
from d2q.serialization.metadata import EVALUATION_MIN_SCORE


class TrainingMapper:
    """Crops tiles with the affine transform that `placement` samples, then applies `augmentations`.

    The instances have `gt_corners` `[N, 4, 2]` in px, `gt_classes` `[N]` and, for `LabelOffset`,
    `gt_augmentation_matrix` `[N, 2, 2]`. An object is kept, unclipped, if its area in the crop is at least
    `MIN_VISIBLE_FRACTION` of its area in the scene.
    """

    def __init__(
        self,
        cache: SceneCache,
        placement: Callable[[Tile], AffineCrop],
        augmentations: Sequence[T.Augmentation] = (),
    ) -> None:
        self.cache = cache
        self.placement = placement
        self.augmentations = T.AugmentationList(list(augmentations))

    def __call__(self, tiles: Sequence[Tile]) -> dict[str, Any]:
        """Map one tile, or a mosaic of four, to a model input."""
        size, cell_annotations = tiles[0].size, []
        image = np.empty((size, size, get_channel_count(self.cache.bands) if self.cache else 3), np.uint8)
        # The largest object gets the first mosaic cell, which is sized to contain it.
        tiles = sorted(tiles, key=_compute_target_extent, reverse=True)
        cells = _sample_mosaic_layout(len(tiles), size, _compute_target_extent(tiles[0]))
        for tile, (x, y, width, height) in zip(tiles, cells, strict=False):
            crop = self.placement(tile)
            if tile.crop_target:
                crop = crop.fit_to_target(tile.crop_target, tile.scene_size, width, height)
            elif len(tiles) > 1:
                crop = crop.sample_subcrop(_crop_annotations(tile, crop).corners.mean(axis=1), width, height)
            image[y : y + height, x : x + width] = read_crop(tile, crop, self.cache, bool(tile.crop_target))
            annotations = _crop_annotations(tile, crop)
            cell_annotations.append(annotations._replace(corners=annotations.corners + np.array([x, y])))
        annotations = _CropAnnotations(*map(np.concatenate, zip(*cell_annotations, strict=True)))

        augmented = T.AugInput(image)
        transformed = annotations.transform_coords(self.augmentations(augmented).apply_coords)
        height, width = augmented.image.shape[:2]
        is_resized = augmented.image.shape != image.shape
        if is_resized or not np.array_equal(transformed.corners, annotations.corners):
            annotations = transformed.filter_visible(width, height)
        corners, labels, _, augmentation_matrix = annotations
        corners = orient_clockwise(corners)
        order = np.random.permutation(len(labels))  # query denoising uses only the first objects
        instances = Instances(
            (height, width),
            gt_corners=torch.from_numpy(corners[order]).float(),
            gt_classes=torch.from_numpy(labels[order]),
            gt_augmentation_matrix=torch.from_numpy(augmentation_matrix[order]).float(),
        )
        return _build_model_input(tiles[: len(cell_annotations)], augmented.image) | {"instances": instances}


def read_crop(tile: Tile, crop: AffineCrop, cache: SceneCache, allow_downsampling: bool) -> Image:
    """Return the pixels `[height, width, C]` of `crop`, with padding outside the scene's region.

    With `allow_downsampling`, a crop that downscales reads from a cached pyramid level, which is faster.
    """
    if tile.pixels is not None:
        return crop.apply_image(tile.pixels)
    downsample_factor = crop.compute_downsample_factor(tile.scene_size) if allow_downsampling else 1
    source = cache.open(tile.scene.image_path, downsample_factor)
    image = crop.adapt_to_downsampled_image(downsample_factor).apply_image(source)
    if tile.scene.region is not None:
        region = shapely.transform(tile.scene.region, crop.apply_coords)
        image[~rasterize_region(region, 0, 0, crop.width, crop.height)] = get_pad_color(image.shape[2])
    return image


class _CropAnnotations(NamedTuple):
    corners: FloatArray
    labels: NDArray[np.int64]
    scene_visibility: FloatArray  # [N]: the fraction of each box's area inside the scene
    augmentation_matrix: FloatArray  # [N, 2, 2]: the scene's x and y unit vectors, in crop coordinates

    def transform_coords(self, apply_coords: Callable[[FloatArray], FloatArray]) -> "_CropAnnotations":
        points = np.concatenate([self.corners, self.corners[:, :1] + self.augmentation_matrix], axis=1)
        points = apply_coords(points.reshape(-1, 2)).reshape(-1, 6, 2)
        return self._replace(corners=points[:, :4], augmentation_matrix=points[:, 4:] - points[:, :1])

    def filter_visible(self, width: int, height: int) -> "_CropAnnotations":
        crop_visibility = compute_visible_fractions(self.corners, (0, 0, width, height))
        visibility = np.minimum(crop_visibility, self.scene_visibility)
        keep = (visibility >= MIN_VISIBLE_FRACTION * self.scene_visibility) & (visibility > 0)
        return _CropAnnotations(
            self.corners[keep], self.labels[keep], self.scene_visibility[keep], self.augmentation_matrix[keep]
        )


def _crop_annotations(tile: Tile, crop: AffineCrop) -> _CropAnnotations:
    """Return the scene's objects that are visible in `crop`, in crop coordinates."""
    indices = tile.scene.find_intersecting_objects(*crop.source_bounds)
    corners = tile.scene.corners[indices]
    scene_visibility = compute_visible_fractions(corners, (0, 0, *tile.scene_size))
    augmentation_matrix = np.tile(np.eye(2), (len(corners), 1, 1))
    annotations = _CropAnnotations(corners, tile.scene.labels[indices], scene_visibility, augmentation_matrix)
    return annotations.transform_coords(crop.apply_coords).filter_visible(crop.width, crop.height)


def _compute_target_extent(tile: Tile) -> float:
    """Return the crop target's extent in output pixels, or 0 without a target."""
    return tile.crop_target.extent * tile.scale if tile.crop_target else 0


def _sample_mosaic_layout(tile_count: int, size: int, extent: float) -> list[tuple[int, int, int, int]]:
    """Return (x, y, width, height) of four cells that meet at a random point. The first fits `extent` px.

    Returns a single cell if `tile_count` is 1 or the other cells would be too narrow.
    """
    min_split = max(size // 2, int(extent) + 8) if extent else size // 4
    if tile_count == 1 or min_split >= size * 5 // 6:
        return [(0, 0, size, size)]
    x, y = np.random.randint(min_split, max(min_split + 1, 3 * size // 4), 2).tolist()
    return [(0, 0, x, y), (x, 0, size - x, y), (0, y, x, size - y), (x, y, size - x, size - y)]


class EvaluationMapper:
    """Passes a scene to the model, which tiles it as `d2q predict` does and filters by `min_score`.

    `flips` enables test-time augmentation. `cache` is unused. Configs saved by release 0.1.0 pass it.
    """

    def __init__(
        self, min_score: float = EVALUATION_MIN_SCORE, cache: SceneCache | None = None, flips: bool = False
    ) -> None:
        self.min_score, self.flips = min_score, flips

    def __call__(self, scene: Scene) -> dict[str, Any]:
        return dict(
            file_name=str(scene.image),
            image_id=scene.name,
            scene=scene,
            min_score=self.min_score,
            flips=self.flips,
        )


def _build_model_input(tiles: Sequence[Tile], image: Image) -> dict[str, Any]:
    pixels = torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1)
    height, width = image.shape[:2]
    file_names = " + ".join(dict.fromkeys(str(tile.scene.image or tile.scene.name) for tile in tiles))
    return dict(image=pixels, height=height, width=width, file_name=file_names, image_id=tiles[0].scene.name)
