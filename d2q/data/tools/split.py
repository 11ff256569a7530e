"""Export of tiles as image files, for tools that cannot read whole scenes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from d2q.data.diagnostics import log_diagnostics
from d2q.data.filesystem import stage_directory
from d2q.data.formats.dota import format_dota_labels
from d2q.data.formats.regions import rasterize_region
from d2q.data.raster.backends import check_pixel_count
from d2q.data.raster.channels import get_channel_count
from d2q.data.raster.reader import Raster, open_raster, read_image_size
from d2q.data.raster.writers import encode_png
from d2q.data.structures import Dataset, Scene
from d2q.data.tiling.grid import (
    PAD_COLOR,
    TileAssignment,
    Tiling,
    assign_objects_to_tiles,
    compute_visible_fractions,
    diagnose_unassigned_objects,
    pad_image,
)
from d2q.data.tiling.names import MIN_WINDOW_SIZE, format_tile_name
from d2q.data.tools.convert import escape_class_names, log_heading_option
from d2q.errors import UserError
from d2q.threads import get_thread_count, map_in_threads


class _SplitJob(NamedTuple):
    scene: Scene
    output_directory: Path
    assignment: TileAssignment


def write_tiles(dataset: Dataset, root: Path, tiling: Tiling, bands: Sequence[int] | None = None) -> int:
    """Write `root/<split>/images` and `labelTxt` as mmrotate's splitter does, and return the tile count.

    Boxes are not clipped, and flag 2 marks truncated ones. A scale sets the window size; nothing is resized.
    """
    window_sizes = [round(tiling.size / scale) for scale in tiling.scales]
    if min(window_sizes) < MIN_WINDOW_SIZE or len(set(window_sizes)) < len(window_sizes):
        raise UserError(f"size / scales must be distinct and at least {MIN_WINDOW_SIZE}, got {window_sizes}")
    if get_channel_count(bands) != 3:
        raise UserError(f"PNG tiles require one or three bands, got bands={bands}")
    max_size = max(window_sizes)
    check_pixel_count("a tile", max_size, max_size, hint="choose a smaller size or a larger scale")
    with stage_directory(root) as staging_directory, ThreadPoolExecutor(get_thread_count()) as executor:
        jobs, class_names = [], escape_class_names(dataset.class_names, staging_directory)
        for split, scenes in dataset.splits.items():
            (staging_directory / split / "images").mkdir(parents=True)
            if any(scene.is_labeled for scene in scenes):
                (staging_directory / split / "labelTxt").mkdir()
            for scene in scenes:
                assignment = assign_objects_to_tiles(scene, read_image_size(scene.image_path), tiling)
                jobs.append(_SplitJob(scene, staging_directory / split, assignment))
        assignments = [job.assignment for job in jobs]
        log_heading_option(dataset)
        log_diagnostics(diagnose_unassigned_objects([job.scene for job in jobs], assignments))

        def split_scene(job: _SplitJob) -> int:
            # The tiles go to a second pool, so that one huge scene still uses every core.
            with open_raster(job.scene.image_path, bands) as raster:
                write = partial(_write_tile, job, raster, class_names)
                return sum(executor.map(write, range(len(job.assignment.windows))))

        return sum(map_in_threads(split_scene, jobs, "Splitting scenes"))


def _write_tile(job: _SplitJob, raster: Raster, class_names: Sequence[str], index: int) -> bool:
    scene, (x, y, size) = job.scene, job.assignment.windows[index].tolist()
    bounds = x, y, x + size, y + size
    if scene.region is not None and not scene.region.intersection(shapely.box(*bounds)).area:
        return False
    name = format_tile_name(scene.name, x, y, size)
    pixels = pad_image(raster.read(x, y, size, size), size, size)
    if scene.region is not None:
        mask = rasterize_region(scene.region, x, y, size, size)
        pixels = np.where(mask[..., None], pixels, np.array(PAD_COLOR, np.uint8))
    (job.output_directory / "images" / f"{name}.png").write_bytes(encode_png(pixels))
    if scene.is_labeled:
        objects = scene.select_objects(job.assignment.object_indices[index])
        is_truncated = compute_visible_fractions(objects.corners, bounds) < 1
        flags = np.where(objects.difficult, 1, 2 * is_truncated).tolist()
        names = [class_names[label] for label in objects.labels]
        text = format_dota_labels(objects.corners - (x, y), names, flags)
        (job.output_directory / "labelTxt" / f"{name}.txt").write_text(text, encoding="utf-8")
    return True
