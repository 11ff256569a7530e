"""Sliding-window inference on images of any size."""

import logging
import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from affine import Affine

from d2q.data.raster.channels import get_channel_count, validate_bands
from d2q.data.raster.in_memory import GeoreferencedArray
from d2q.data.raster.radiometry import Radiometry
from d2q.data.raster.reader import ImageLike
from d2q.data.raster.urls import RasterUrl, is_url
from d2q.data.structures import Dataset, Detections, Scene
from d2q.data.tiling.resolution import MAX_UPSAMPLING_FACTOR
from d2q.errors import UserError
from d2q.inference.backends.interface import TileNetwork, TileOutputs, compute_max_tile_size
from d2q.inference.backends.loader import NetworkBuilder
from d2q.inference.image_detections import ImageDetections
from d2q.inference.image_task import ImageTask, Tile
from d2q.inference.postprocessing import PRE_MERGE_SCORE_RATIO
from d2q.inference.tile_reader import read_tiles
from d2q.inference.tta import FlipTTA
from d2q.serialization.metadata import EVALUATION_MIN_SCORE
from d2q.weights import resolve_model_path

if TYPE_CHECKING:
    from d2q.evaluation.metrics import DetectionMetrics

logger = logging.getLogger(__name__)

# A tile is subdivided if this fraction of its queries is confident, since it may have run out of queries.
_QUERY_USAGE_THRESHOLD = 0.6
_CONFIDENT_SCORE = 0.3
_MAX_SUBDIVISION_DEPTH = 3
_MIN_SCALE = 0.001
_MAX_PENDING_BATCHES = 8
_MAX_LISTED_CLASSES = 8
# An undertrained model gives every query a low score, which would exhaust the memory on a large dataset.
_LOW_CONFIDENCE_SCORE, _MAX_LOW_CONFIDENCE_COUNT = 0.05, 300


class Detector:
    """An oriented object detector: `Detector.load("aerial")("scene.tif")`."""

    def __init__(
        self,
        network: TileNetwork,
        bands: Sequence[int] | None = None,
        value_range: tuple[float, float] | None = None,
        classes: Iterable[str] | None = None,
        fit_tiles: bool = True,
        large_tiles: bool = False,
    ) -> None:
        card = network.card
        radiometry = Radiometry(value_range) if value_range else card.radiometry
        self.network = network
        self.card = replace(card, bands=validate_bands(bands or card.bands), radiometry=radiometry)
        channel_count, expected_count = get_channel_count(self.card.bands), get_channel_count(card.bands)
        if channel_count != expected_count:
            raise UserError(f"the model takes {expected_count} bands, but bands={bands} has {channel_count}")
        self.classes = _validate_classes(classes, card.class_names)
        # If this is set, each image and scale gets the fastest tile size up to it.
        can_fit_tiles = fit_tiles and getattr(network, "is_translation_invariant", False)
        self.max_tile_size = card.tiling.size if can_fit_tiles and card.shrinks_tiles else None
        if can_fit_tiles and large_tiles:
            self.max_tile_size = compute_max_tile_size(network)
        self._logged_scales: set[str] = set()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | None = None,
        mixed_precision: bool | None = None,
        bands: Sequence[int] | None = None,
        compiled: bool = False,
        cuda_graphs: bool = False,
        value_range: tuple[float, float] | None = None,
        flips: bool = False,
        trusted_config: NetworkBuilder | None = None,
        classes: Iterable[str] | None = None,
        large_tiles: bool = False,
    ) -> "Detector":
        """Load the built-in model "aerial", a `model.safetensors`, a checkpoint or an `.onnx`.

        `device` defaults to a GPU, if any.
        `classes` names the classes to keep. `class_names`, and so each label's meaning, stay the model's.
        `mixed_precision` defaults to on for a GPU and off for a CPU. An ONNX file keeps its precision.
        `bands` are 1-based band indices that override the model's, for images with another band order.
        `compiled` and `cuda_graphs` speed up long jobs on a GPU, and are verified against eager execution.
        `value_range` is the (low, high) pixel values that map to 0 and 255, in images that are not 8-bit.
        `flips` enables test-time augmentation with the four flips of each tile.
        `large_tiles` lets a translation-invariant model use larger tiles: faster, and slightly less accurate.
        A model with custom modules needs `trusted_config`, a `TrustedConfig` of its run's `config.yaml`.
        """
        from d2q.inference.backends.loader import load_network

        options = {"trusted_config": trusted_config} if trusted_config else {}
        network = load_network(
            resolve_model_path(path), device, mixed_precision, compiled, cuda_graphs, **options
        )
        fit_tiles = not (compiled or cuda_graphs)  # they need one static input shape
        return cls(
            FlipTTA(network) if flips else network, bands, value_range, classes, fit_tiles, large_tiles
        )

    def __repr__(self) -> str:
        names, gsd = self.classes or self.class_names, self.card.gsd
        listing = ", ".join(names[:_MAX_LISTED_CLASSES])
        listing += f" and {len(names) - _MAX_LISTED_CLASSES} more" if len(names) > _MAX_LISTED_CLASSES else ""
        return f"<Detector of {listing}{f', at {gsd:.3g} m/px' if gsd else ''}>"

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.card.class_names

    def __call__(
        self,
        image: ImageLike,
        min_score: float | None = None,
        scales: Sequence[float] | None = None,
        gsd: float | None = None,
        *,
        transform: Affine | None = None,
        crs: object = None,
    ) -> ImageDetections:
        """Detect objects in an image. Boxes are in image px, by descending score.

        `image` is a file, the URL of a cloud-optimized GeoTIFF, an open rasterio dataset, or an array
        `[H, W, C]`. `transform` and `crs` georeference an array, as they do in rasterio.
        `min_score` and the resize factors `scales` default to the model's. `gsd`, in meters per pixel,
        overrides the image's georeferencing. The image is resampled to the model's GSD, if it has one.
        For a model with `size_ranges`, the GSD instead selects the default scales and the possible sizes.
        """
        if transform is not None or crs is not None:
            if not isinstance(image, np.ndarray):
                raise UserError(f"transform and crs apply only to an array, got a {type(image).__name__}")
            image = GeoreferencedArray.from_transform(image, transform, crs)
        (task,) = self.scan([image], min_score, scales, gsd)
        return task.detections()

    def evaluate(
        self,
        data: str | os.PathLike[str] | Dataset,
        split: str | None = None,
        *,
        rename: Mapping[str, str] | None = None,
        min_score: float = EVALUATION_MIN_SCORE,
        scales: Sequence[float] | None = None,
        gsd: float | None = None,
        protocol: str | None = None,
        heading: bool | Sequence[str] | None = None,
        **dataset_options: Any,
    ) -> "DetectionMetrics":
        """Return the metrics that `d2q eval` prints, without writing a report.

        `data` is a `Dataset`, or a path for `load_dataset`, which gets the `dataset_options`. `split`
        defaults to val, else test, else everything, without the areas that the model was trained on.
        `rename` maps class names of the model or the data to new ones. `protocol` and `heading` are
        those of `d2q eval`.
        """
        from d2q.data import load_dataset
        from d2q.inference.evaluation import evaluate_detector  # it imports this module

        if isinstance(data, Dataset) and dataset_options:
            raise UserError(f"{', '.join(dataset_options)} cannot apply to a Dataset that is already loaded")
        dataset = data if isinstance(data, Dataset) else load_dataset(data, **dataset_options)
        if dataset_options.get("single_class"):
            rename = {**dict.fromkeys(self.class_names, dataset.class_names[0]), **(rename or {})}
        metrics = evaluate_detector(
            self, dataset, split, rename, min_score, scales, gsd, protocol, heading
        ).metrics
        assert metrics
        return metrics

    def scan(
        self,
        images: Iterable[ImageLike | Scene],
        min_score: float | None = None,
        scales: Sequence[float] | None = None,
        gsd: float | None = None,
    ) -> Generator[ImageTask, None, None]:
        """Run inference with batches that span `images`, and yield an `ImageTask` per image, in order.

        The error of an unreadable image is deferred to its task's `detections()`.
        For a `Scene` with a region, only the tiles that intersect the region are processed.
        """
        scales = self.resolve_scales(min_score, scales, gsd)
        min_scores = self.card.resolve_min_scores(min_score)
        build_task = partial(
            ImageTask,
            card=self.card,
            min_scores=min_scores,
            classes=self.classes,
            max_tile_size=self.max_tile_size,
        )
        tasks = (
            build_task(image.image_path, region=image.region)
            if isinstance(image, Scene)
            else build_task(_parse_url(image))
            for image in images
        )
        return self.run_inference(tasks, scales, gsd)

    def run_inference(
        self, tasks: Iterable[ImageTask], scales: Sequence[float], gsd: float | None
    ) -> Generator[ImageTask, None, None]:
        """Yield each task once all of its tiles are processed. `scales` come from `resolve_scales`."""
        pending_tasks: deque[ImageTask] = deque()
        batcher = _TileBatcher(self.network, _get_inference_executor(os.getpid()))
        with closing(read_tiles(tasks, scales, gsd)) as stream:
            for item in stream:
                if isinstance(item, Tile):
                    batcher.add_tile(item)
                else:
                    self._log_resampling(item)
                    pending_tasks.append(item)
                    if item.ends_batch:
                        batcher.flush_batches()
                while pending_tasks and not pending_tasks[0].pending_tile_count:
                    yield pending_tasks.popleft()
            batcher.flush_batches()
        yield from pending_tasks

    def _log_resampling(self, task: ImageTask) -> None:
        """Log once per scale, so that a directory of chips does not flood the log."""
        scale_text = f"{task.resample_scale:.2g}"
        if task.resample_scale != 1 and self.card.gsd and scale_text not in self._logged_scales:
            self._logged_scales.add(scale_text)
            message = "Resampling %s, and any image like it, from %.3g m pixels to the model's %.3g m"
            logger.info(message, task.name, task.resample_scale * self.card.gsd, self.card.gsd)

    def resolve_scales(
        self, min_score: float | None, scales: Sequence[float] | None, gsd: float | None
    ) -> tuple[float, ...]:
        """Validate the arguments, and return the distinct `scales`, by default the model's.

        The result is empty if each image's resolution selects its scales.
        """
        if min_score is not None and not 0 <= min_score <= 1:
            raise UserError(f"min_score must be between 0 and 1, got {min_score}")
        if gsd is not None and not 0 < gsd < math.inf:
            raise UserError(f"gsd must be a positive number of meters per pixel, got {gsd}")
        if gsd is not None and not self.card.uses_gsd:
            logger.warning("gsd=%g has no effect, because the model records no GSD; use scales", gsd)
        if scales is None and self.card.size_ranges:
            return ()
        tiling = self.card.tiling if scales is None else replace(self.card.tiling, scales=tuple(scales))
        if not all(_MIN_SCALE <= scale <= MAX_UPSAMPLING_FACTOR for scale in tiling.scales):
            raise UserError(
                f"scales must be between {_MIN_SCALE} and {MAX_UPSAMPLING_FACTOR}, got {list(tiling.scales)}"
            )
        return tuple(dict.fromkeys(tiling.scales))


def _parse_url(image: ImageLike) -> ImageLike:
    return RasterUrl(image) if isinstance(image, str) and is_url(image) else image


def _validate_classes(classes: Iterable[str] | None, class_names: Sequence[str]) -> tuple[str, ...] | None:
    """Return `classes` in the order of the model's `class_names`, or None if they are all of those."""
    if classes is None:
        return None
    names = [classes] if isinstance(classes, str) else list(classes)
    if (unknown_names := [name for name in names if name not in class_names]) or not names:
        cause = f"the model has no class {unknown_names[0]!r}" if names else "classes is empty"
        raise UserError(f"{cause}; the model's classes are {', '.join(class_names)}")
    return None if set(names) == set(class_names) else tuple(name for name in class_names if name in names)


@cache
def _get_inference_executor(process_id: int) -> Executor:
    """One per process, reused across calls because PyTorch's thread pools and caches are thread-local."""
    return ThreadPoolExecutor(1, "d2q-network")


class _TileBatcher:
    """Batches tiles and runs `network` on `executor`, with one batch queued behind the running one."""

    def __init__(self, network: TileNetwork, executor: Executor) -> None:
        self.network, self.executor = network, executor
        self.batch_pixels = network.batch_size * network.card.tiling.size**2
        self.pending_tiles: list[Tile] = []
        self.running_batches: deque[tuple[list[Tile], Future[TileOutputs]]] = deque()

    def add_tile(self, tile: Tile) -> None:
        self._enqueue_tiles([tile])
        while self._has_enough_tiles():
            self._submit_batch()

    def flush_batches(self) -> None:
        while self.pending_tiles or self.running_batches:
            if self.pending_tiles:
                self._submit_batch()
            else:
                self._collect_batch()

    def _enqueue_tiles(self, tiles: list[Tile]) -> None:
        self.pending_tiles.extend(tiles)
        tiles[0].task.pending_tile_count += len(tiles)

    def _has_enough_tiles(self) -> bool:
        """A batch has one tile size, so several sizes need more pending tiles to fill their batches."""
        areas = [len(tile.pixels) ** 2 for tile in self.pending_tiles]
        return bool(areas) and sum(areas) >= min(len(set(areas)), _MAX_PENDING_BATCHES) * self.batch_pixels

    def _submit_batch(self) -> None:
        """Submit the oldest tile, with the next ones of its size."""
        tile_size = len(self.pending_tiles[0].pixels)
        tiles = [tile for tile in self.pending_tiles if len(tile.pixels) == tile_size]
        del tiles[max(1, self.batch_pixels // tile_size**2) :]
        self.pending_tiles = [tile for tile in self.pending_tiles if tile not in tiles]
        future = self.executor.submit(self.network, np.stack([tile.pixels for tile in tiles]))
        self.running_batches.append((tiles, future))
        if len(self.running_batches) > 1:
            self._collect_batch()

    def _collect_batch(self) -> None:
        tiles, future = self.running_batches.popleft()
        for tile, corners, scores, labels, points in zip(tiles, *future.result(), strict=True):
            task = tile.task
            keep = scores >= PRE_MERGE_SCORE_RATIO * task.min_scores[labels]
            limit = round(_MAX_LOW_CONFIDENCE_COUNT * (len(tile.pixels) / task.card.tiling.size) ** 2)
            keep[limit:] &= scores[limit:] >= _LOW_CONFIDENCE_SCORE
            tile.record_detections(Detections(corners, scores, labels, task.card.class_names, points)[keep])
            if np.mean(scores >= _CONFIDENT_SCORE) >= _QUERY_USAGE_THRESHOLD:
                if tile.subdivision_depth < _MAX_SUBDIVISION_DEPTH:
                    self._enqueue_tiles(tile.subdivide_tile())
                else:
                    task.exceeds_query_limit = True
            task.pending_tile_count -= 1
