"""Fetches more of a remote raster where an object in an area of interest extends past the fetched blocks."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import shapely

from d2q.data.raster.urls import RasterUrl
from d2q.errors import UserError
from d2q.inference.batch.planning import PredictionJob
from d2q.inference.image_task import ImageTask
from d2q.inference.postprocessing import merge_tile_detections

_MIN_SCORE_RATIO = 0.6  # of the class's threshold, since a truncated object scores lower
_EDGE_MARGIN, _EDGE_MARGIN_FRACTION = 4.0, 0.05  # px, and of the box's length: the localization error
_CONTEXT_FRACTION = 0.5  # of a truncated box's length; the box at least doubles in two rounds


def complete_truncated_objects(
    job: PredictionJob, task: ImageTask, run_task: Callable[[ImageTask], ImageTask]
) -> ImageTask:
    """Return the finished `task`, or a repetition of it that read each object in `job.region` whole."""
    if job.region is None or not any(isinstance(member.path, RasterUrl) for member in job.members):
        return task
    # The reader prefetches, so `task` may not have seen the blocks that an earlier task added.
    added_area = shapely.Polygon()
    while task.tile_results and not task.error:
        try:
            context = _select_missing_context(job, task, added_area)
        except UserError as error:
            return replace(task, error=error)
        if context.is_empty:
            break
        added_area |= context
        task = run_task(replace(task, tile_results=[]))
    return task


def _select_missing_context(
    job: PredictionJob, task: ImageTask, added_area: shapely.Geometry
) -> shapely.Geometry:
    """Select the blocks around the truncated boxes, and return that area in the job's px."""
    windows, detections_per_tile, _ = task.tile_detections
    boxes = merge_tile_detections(detections_per_tile, windows, task.card.tiling.size, job.grid.size)
    boxes = boxes[boxes.scores >= _MIN_SCORE_RATIO * task.min_scores[boxes.labels]]
    corners = job.grid.restore_boxes(boxes.corners)
    polygons = shapely.polygons(corners)
    is_in_region = shapely.intersects(job.region, polygons)
    corners, polygons = corners[is_in_region], polygons[is_in_region]
    lengths = np.linalg.norm(np.diff(corners[:, :3], axis=1), axis=2).max(axis=1)
    outlines = shapely.buffer(polygons, _EDGE_MARGIN + _EDGE_MARGIN_FRACTION * lengths, quad_segs=1)

    is_truncated, selections = np.zeros(len(corners), bool), []
    for member, bounds in zip(job.members, job.bounds, strict=True):
        if isinstance(member.path, RasterUrl) and shapely.intersects(shapely.box(*bounds), outlines).any():
            selections.append((selection := member.path.backend.get_block_selection(), bounds[:2]))
            is_truncated |= selection.exceeds_initial_blocks(_translate_shapes(outlines, -bounds[:2]))
    is_truncated &= ~shapely.covers(added_area, outlines)
    context = shapely.union_all(
        shapely.buffer(outlines[is_truncated], _CONTEXT_FRACTION * lengths[is_truncated], quad_segs=1)
    )
    for selection, origin in selections:
        selection.add_area(_translate_shapes(context, -origin))
    return context


def _translate_shapes[T](shapes: T, offset: np.ndarray) -> T:
    return shapely.transform(shapes, lambda points: points + offset)
