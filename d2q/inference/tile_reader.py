"""A multithreaded, prefetching reader that turns images into one stream of tiles."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

import cv2
import numpy as np

from d2q.data.raster.reader import Raster, open_raster
from d2q.data.tiling.grid import compute_window_region_mask, make_tile, pad_image
from d2q.errors import UserError
from d2q.inference.image_task import ImageTask, Tile
from d2q.inference.object_sizes import compute_resample_scale, select_scales
from d2q.inference.tile_sizes import plan_windows
from d2q.threads import get_thread_count

_MAX_FULL_READ_SIZE = 4096  # px; a larger window is downsampled while it is read
_MAX_STRIP_PIXELS = 6 << 20  # adjacent tiles are read as one strip, so that shared blocks are decoded once

WindowStrip = list[list[int]]  # adjacent windows of one row: x, y, size and tile size


def read_tiles(
    tasks: Iterable[ImageTask], scales: Sequence[float], gsd: float | None
) -> Generator[Tile | ImageTask, None, None]:
    """Yield each task's non-empty tiles, and then the task, with its `error` set if reading failed."""
    thread_count = get_thread_count()
    pool = ThreadPoolExecutor(thread_count, "d2q-reader")
    queue: deque[Future[list[Tile]] | ImageTask] = deque()
    rasters: dict[ImageTask, Raster] = {}  # keyed by the last task that reads the raster
    previous: ImageTask | None = None

    def drain_queue(max_length: int) -> Iterator[Tile | ImageTask]:
        while len(queue) > max_length:
            item = queue.popleft()
            if isinstance(item, Future):
                yield from item.result()
                continue
            if item in rasters:
                rasters.pop(item).close()
            yield item

    try:
        for task in tasks:
            strips: list[WindowStrip] = []
            with _capture_read_errors(task):
                if previous and previous in rasters and previous.image is task.image:  # decode only once
                    rasters[task] = rasters.pop(previous)
                else:
                    rasters[task] = open_raster(task.image, task.card.bands, task.card.radiometry)
                strips = _plan_strips(task, rasters[task], scales, gsd)
                resampled = rasters[task].resample(task.grid) if task.grid else rasters[task]
            for strip in strips:
                queue.append(pool.submit(_read_strip, task, resampled, strip))
                yield from drain_queue(max_length=2 * thread_count)
            queue.append(previous := task)
        yield from drain_queue(max_length=0)
    finally:
        pool.shutdown(cancel_futures=True)
        for raster in rasters.values():
            raster.close()


@contextmanager
def _capture_read_errors(task: ImageTask) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        task.error = error


def _plan_strips(
    task: ImageTask, raster: Raster, scales: Sequence[float], gsd: float | None
) -> list[WindowStrip]:
    """Set the image properties and the windows of `task`, and group the windows into strips."""
    task.size, task.georeference, tiling = raster.size, raster.georeference, task.card.tiling
    if task.card.uses_gsd:
        task.gsd = gsd or raster.gsd
        task.resample_scale = compute_resample_scale(task.card, task.gsd, task.name)
    if task.windows is None:
        task.grid = grid = raster.square_grid
        region = grid.transform_region(task.region)
        task.scales = tuple(scales or select_scales(task.card, task.gsd, task.classes, task.name))
        scaled_tiling = replace(tiling, scales=task.scales).multiply_scales(task.resample_scale)
        max_tile_size = task.max_tile_size if region is None else None  # small tiles follow a region closely
        windows = plan_windows(
            scaled_tiling, grid.size, max_tile_size, lambda fitted: fitted.compute_windows(*grid.size)
        )
        task.windows = windows[compute_window_region_mask(windows[:, :3], region)]
    strips: list[WindowStrip] = []
    for (_, window_size, tile_size), row_windows in groupby(
        task.windows.tolist(), key=lambda window: window[1:]
    ):
        max_window_count = max(1, _MAX_STRIP_PIXELS // max(window_size, tile_size) ** 2)
        for index, window in enumerate(row_windows):
            if (
                not index
                or len(strips[-1]) == max_window_count
                or window[0] > strips[-1][-1][0] + window_size
            ):
                strips.append([])
            strips[-1].append(window)
    return strips


def _read_strip(task: ImageTask, raster: Raster, strip: WindowStrip) -> list[Tile]:
    if not task.error:
        with _capture_read_errors(task):
            return list(_iterate_strip_tiles(task, raster, strip))
    return []


def _iterate_strip_tiles(task: ImageTask, raster: Raster, strip: WindowStrip) -> Iterator[Tile]:
    left, y, window_size, size = strip[0]
    scale, window = size / window_size, (left, y, strip[-1][0] + window_size - left, window_size)
    # Only an image smaller than the window needs padding, so all tiles of a strip have this content size.
    width, height = (min(size, math.ceil(length * scale)) for length in raster.size)
    output_size = (width, height) if window_size > _MAX_FULL_READ_SIZE else None  # one-window strip

    valid_mask = raster.read_valid_mask(*window, output_size)
    if valid_mask is not None and not valid_mask.any():
        return
    pixels = raster.read(*window, output_size)
    for x, *_ in strip:
        crop = np.s_[:, x - left : x - left + window_size]
        mask = None
        if valid_mask is not None and not valid_mask[crop].all():
            if not valid_mask[crop].any():
                continue
            crop_mask = valid_mask[crop].view(np.uint8)
            mask = cv2.resize(crop_mask, (width, height), interpolation=cv2.INTER_NEAREST) > 0
        tile = pad_image(pixels, size, size) if output_size else make_tile(pixels[crop], window_size, size)
        yield Tile(task, tile, x, y, scale, size, (width, height), mask)
