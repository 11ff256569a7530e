"""The inference state of one image, and its tiles."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.raster.georeference import Georeference
from d2q.data.raster.in_memory import OpenDataset, get_dataset_name
from d2q.data.raster.mosaic import Mosaic
from d2q.data.raster.reader import ImageLike
from d2q.data.raster.resampling import SquareGrid
from d2q.data.structures import Detections, compute_class_mask
from d2q.data.tiling.grid import Image, Tiling, pad_image
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray
from d2q.inference.image_detections import ImageDetections
from d2q.inference.postprocessing import TileDetections, filter_by_score
from d2q.serialization.metadata import ModelMetadata


@dataclass(eq=False)
class ImageTask:
    """Accumulates the per-tile detections of an image, or of a subset of its windows."""

    image: ImageLike
    card: ModelMetadata
    min_scores: FloatArray  # [C]
    region: shapely.Geometry | None = None  # in image px; tiles outside it are skipped
    classes: Collection[str] | None = None  # those to keep; by default, all
    max_tile_size: int | None = None  # px; None for the model's tile size
    windows: NDArray[np.int64] | None = None  # [T, 4], on `grid`, as from `plan_windows`; by default, all
    grid: SquareGrid | None = None  # the pixel grid of `windows`; None for the image's
    ends_batch: bool = False  # whether to flush the batch after this task's last tile
    gsd: float | None = None  # m/px, if it is known and the model uses it
    scales: tuple[float, ...] = ()  # before `resample_scale`; empty if `windows` were given
    resample_scale: float = 1.0  # the resize factor from the image's GSD to the model's
    size: tuple[int, int] = (0, 0)  # width, height
    georeference: Georeference | None = None
    error: UserError | OSError | None = None
    pending_tile_count: int = 0  # includes subdivided tiles
    tile_results: list[tuple[tuple[float, ...], Detections]] = field(default_factory=list)  # (window, boxes)
    exceeds_query_limit: bool = False

    @property
    def tile_detections(self) -> TileDetections:
        windows = np.reshape([window for window, _ in self.tile_results], (-1, 4))
        return TileDetections(windows, [boxes for _, boxes in self.tile_results], self.exceeds_query_limit)

    def detections(self) -> ImageDetections:
        """Return the merged boxes by descending score. Raises `error` if the image was unreadable."""
        candidates = self.merge_candidates(self.min_scores.min())
        return filter_by_class(filter_by_score(candidates, self.min_scores), self.classes)

    def merge_candidates(self, min_score: float = 0.0) -> ImageDetections:
        """Like `detections`, but without the per-class thresholds, class-agnostic NMS and `classes`."""
        if self.error:
            raise self.error
        merged = self.tile_detections.merge_detections(
            self.name, self.size, self.card, min_score, self.grid, self.gsd
        )
        return ImageDetections(
            **vars(merged), image=self.image, size=self.size, georeference=self.georeference, card=self.card
        )

    @property
    def name(self) -> str:
        if isinstance(self.image, str | os.PathLike | Mosaic):
            return str(self.image)
        return get_dataset_name(self.image) if isinstance(self.image, OpenDataset) else "the array"


def filter_by_class[T: Detections](detections: T, classes: Collection[str] | None) -> T:
    """Apply it after class-agnostic NMS, or an object of another class would remain by its second label."""
    if classes is None:
        return detections
    return detections[compute_class_mask(detections.class_names, classes)[detections.labels]]


@dataclass(frozen=True, eq=False)
class Tile:
    task: ImageTask
    pixels: Image  # [size, size, channels]
    x: float  # of the top-left corner, in image px
    y: float
    scale: float  # tile px per image px
    window_size: int  # in tile px; less than the tile size after subdivision
    content_size: tuple[int, int]  # width and height in tile px, without the padding
    valid_mask: NDArray[np.bool_] | None = None  # [height, width] of the content; None without nodata
    subdivision_depth: int = 0

    def subdivide_tile(self) -> list["Tile"]:
        """Split into overlapping subtiles, which are padded and not resized, to preserve object sizes."""
        extent, depth = max(self.content_size), self.subdivision_depth + 1
        overlap = min(self.task.card.tiling.overlap, extent // 4)
        window_size, tile_size = (extent + overlap + 1) // 2, len(self.pixels)
        subtiles = []
        for x, y, _ in Tiling(window_size, overlap).compute_windows(*self.content_size).tolist():
            size = min(window_size, self.content_size[0] - x), min(window_size, self.content_size[1] - y)
            crop = np.s_[y : y + size[1], x : x + size[0]]
            pixels = pad_image(self.pixels[crop], tile_size, tile_size)
            mask = None if self.valid_mask is None else self.valid_mask[crop]
            origin = (self.x + x / self.scale, self.y + y / self.scale)
            subtiles.append(Tile(self.task, pixels, *origin, self.scale, window_size, size, mask, depth))
        return subtiles

    def record_detections(self, detections: Detections) -> None:
        """Add `detections`, in tile px, to the task. Boxes that lie entirely on nodata are dropped."""
        detections = detections[np.isfinite(detections.corners).all(axis=(1, 2))]
        if self.valid_mask is not None:
            centers = detections.corners.mean(axis=1, keepdims=True)
            samples = np.concatenate([detections.corners, centers], axis=1)
            x, y = samples.clip(0, np.subtract(self.content_size, 1)).astype(int).T
            detections = detections[self.valid_mask[y, x].any(axis=0)]
        # `merge_tile_detections` assumes that every window spans one tile of the model's size.
        if (factor := self.task.card.tiling.size / self.window_size) != 1:
            points = None if detections.points is None else detections.points * factor
            detections = replace(detections, corners=detections.corners * factor, points=points)
        window = (self.x, self.y, self.window_size / self.scale, self.scale)
        self.task.tile_results.append((window, detections))
