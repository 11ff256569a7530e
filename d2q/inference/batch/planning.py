"""From acquisitions to prediction jobs, and from those to shards of equal size.

A large raster is a job of its own, so that no other input changes its tiles. Where it touches another, a seam
job finds the objects that their boundary truncates. Chips would be mostly seams, so they form a mosaic.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from d2q.data.raster.backends import Size
from d2q.data.raster.georeference import Georeference
from d2q.data.raster.mosaic import Mosaic
from d2q.data.raster.resampling import SquareGrid, compute_square_grid
from d2q.data.tiling.grid import Tiling, compute_window_region_mask
from d2q.errors import prefix_errors
from d2q.filesystem.atomic import compute_digest
from d2q.geometry.components import IndexPair, find_components
from d2q.inference.batch.acquisitions import are_times_compatible
from d2q.inference.batch.areas import AreasOfInterest
from d2q.inference.batch.inputs import InputImage, PredictionOptions
from d2q.inference.batch.layout import UNIT_SQUARE, Offset, SpatialLayout
from d2q.inference.object_sizes import compute_resample_scale, select_scales
from d2q.inference.tile_sizes import plan_windows
from d2q.serialization.metadata import ModelMetadata

BATCHES_PER_SHARD = 16
MAX_CHIP_SIZE = 2048  # px, of the longer side
_MAX_SEAM_FRACTION = 1 / 8  # of the smaller raster's area; a larger overlap is cheaper as a mosaic

type Bounds = NDArray[np.int64]  # [..., 4]: left, top, right and bottom, in px
type Neighbors = Mapping[int, Mapping[int, Offset]]  # for each image, the offsets of those that touch it


@dataclass(eq=False)
class PredictionJob:
    """A raster, a mosaic or a seam, which the network sees as one scene."""

    members: list[InputImage]
    bounds: Bounds  # of each member
    size: Size
    seam_bounds: Bounds | None = None  # of the intersection of the two rasters of a seam
    region: shapely.Geometry | None = None  # px: the areas of interest
    windows: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 4), np.int64))  # on `grid`

    @cached_property
    def key(self) -> str:
        """A digest of everything that determines the job's detections."""
        revisions = [member.fingerprint for member in self.members]
        seam = None if self.seam_bounds is None else self.seam_bounds.tolist()
        return compute_digest(revisions, self.bounds.tolist(), self.size, seam)

    @cached_property
    def georeference(self) -> Georeference | None:
        georeference = self.members[0].georeference
        if georeference is None or len(self.members) == 1:
            return georeference
        translated = georeference.compose_transform(Affine.translation(*(-self.bounds[0, :2]).tolist()))
        return replace(translated, center=(self.size[0] / 2, self.size[1] / 2))

    @cached_property
    def image(self) -> Path | Mosaic:
        if len(self.members) == 1:
            return self.members[0].path
        assert self.georeference
        paths = tuple(member.path for member in self.members)
        return Mosaic(paths, self.bounds, self.size, self.georeference)

    @cached_property
    def grid(self) -> SquareGrid:
        with prefix_errors(self.image):
            return compute_square_grid(self.georeference, self.size)

    @property
    def needs_points(self) -> bool:
        return any(member.visualization == "points" for member in self.members)

    def get_gsd(self, card: ModelMetadata, options: PredictionOptions) -> float | None:
        """In m/px. None if it is unknown, or if the model does not use it."""
        if options.gsd or not self.georeference or not card.uses_gsd:
            return options.gsd
        return self.georeference.compute_gsd(self.size)

    def get_tiling(self, card: ModelMetadata, options: PredictionOptions) -> Tiling:
        """With the scales that bring the job to the model's resolution."""
        gsd = self.get_gsd(card, options)
        scales = tuple(options.scales or select_scales(card, gsd, options.classes, self.image))
        return replace(card.tiling, scales=scales).multiply_scales(
            compute_resample_scale(card, gsd, self.image)
        )

    def plan_windows(
        self, card: ModelMetadata, options: PredictionOptions, areas: AreasOfInterest | None
    ) -> None:
        """Set `region` and `windows`."""
        if areas and self.georeference:
            with prefix_errors(self.image):
                self.region = areas.compute_pixel_region(self.georeference, self.size)
        starts, ends = self.bounds[:, None, :2], self.bounds[:, None, 2:]
        member_corners = starts + UNIT_SQUARE * (ends - starts)
        corners = self.grid.transform_points(member_corners)
        grid_bounds = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        size, region = self.grid.size, self.grid.transform_region(self.region)
        max_tile_size = options.max_tile_size if region is None else None
        list_job_windows = partial(list_windows, size=size, bounds=grid_bounds)
        windows = plan_windows(self.get_tiling(card, options), size, max_tile_size, list_job_windows)
        self.windows = windows[compute_window_region_mask(windows[:, :3], region)]


class WindowRange(NamedTuple):
    job: PredictionJob
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.job.windows)


type Shard = list[WindowRange]


def build_mosaic_job(members: Sequence[InputImage], offsets: Sequence[Offset]) -> PredictionJob:
    """The job for one or more `members` at `offsets` on one pixel grid, whatever their order."""
    bounds = np.hstack([offsets, np.add(offsets, [member.size for member in members])])
    bounds -= np.tile(bounds[:, :2].min(axis=0), 2)
    order = np.lexsort(bounds.T[[2, 3, 0, 1]])
    size = tuple(bounds[:, 2:].max(axis=0).tolist())
    return PredictionJob([members[index] for index in order], bounds[order], size)


def build_single_job(image: InputImage) -> PredictionJob:
    return PredictionJob([image], np.array([[0, 0, *image.size]]), image.size)


def plan_jobs(
    layout: SpatialLayout,
    acquisitions: Sequence[int],
    indices: Collection[int],
    card: ModelMetadata,
    options: PredictionOptions,
) -> list[PredictionJob]:
    """The jobs for the images `indices` of `layout`: rasters and mosaics first, then seams."""
    images = layout.images
    neighbors: dict[int, dict[int, Offset]] = defaultdict(dict)
    mosaic_pairs, seam_pairs = list[IndexPair](), list[IndexPair]()
    for first, second in layout.touching_pairs:
        if (
            first in indices
            and second in indices
            and acquisitions[first] == acquisitions[second]
            and images[first].pixel_type == images[second].pixel_type
            and (offset := layout.get_grid_offset(first, second)) is not None
        ):
            neighbors[first][second], neighbors[second][first] = offset, -offset
            left, top, right, bottom = _intersect_image_bounds(images[first], images[second], offset)
            if min(right - left, bottom - top) >= 0 and (right > left or bottom > top):  # more than a corner
                overlap_area = (right - left) * (bottom - top)
                is_mosaic = _should_form_mosaic(images[first], images[second], overlap_area)
                (mosaic_pairs if is_mosaic else seam_pairs).append((first, second))

    jobs, job_indices = list[PredictionJob](), dict[int, int]()
    for component in find_components(len(images), mosaic_pairs):
        if component[0] in indices:
            offsets = _propagate_offsets(component, neighbors)
            job_indices.update(dict.fromkeys(component, len(jobs)))
            members = [images[index] for index in component]
            jobs.append(build_mosaic_job(members, [offsets[index] for index in component]))
    for first, second in seam_pairs:
        if job_indices[first] != job_indices[second]:
            jobs.append(_build_seam_job(images, first, second, neighbors, card, options))
    return jobs


def list_windows(tiling: Tiling, size: Size, bounds: NDArray[np.floating]) -> NDArray[np.int64]:
    """The windows of `tiling` that overlap any of `bounds` `[N, 4]`, without building the full grid."""
    windows = []
    for scale in tiling.scales:
        single_scale = replace(tiling, scales=(scale,))
        first_row, first_column = (
            single_scale.compute_windows(size[0], 1),
            single_scale.compute_windows(1, size[1]),
        )
        x, y, window_size = first_row[:, 0], first_column[:, 1], first_row[0, 2]
        ranges = zip(
            (x + window_size).searchsorted(bounds[:, 0], "right"),
            x.searchsorted(bounds[:, 2]),
            (y + window_size).searchsorted(bounds[:, 1], "right"),
            y.searchsorted(bounds[:, 3]),
            strict=True,
        )
        cells = [
            np.add.outer(np.arange(top, bottom) * len(x), np.arange(left, right)).ravel()
            for left, right, top, bottom in ranges
        ]
        rows, columns = np.divmod(np.unique(np.concatenate(cells)), len(x))
        windows.append(np.column_stack([x[columns], y[rows], np.full(len(rows), window_size)]))
    return np.concatenate(windows)


def build_shards(jobs: Sequence[PredictionJob], batch_size: int) -> Iterator[Shard]:
    """The units that one rank predicts, and that are saved. The same jobs always give the same shards.

    The last bits of a tile's outputs can depend on its batch, so no batch spans two shards.
    """
    capacity, shard, window_count = BATCHES_PER_SHARD * batch_size, list[WindowRange](), 0
    for job in jobs:
        count = len(job.windows)
        if shard and window_count + count > capacity:
            yield shard
            shard, window_count = [], 0
        if count > capacity:
            for start in range(0, count, capacity):
                yield [WindowRange(job, start, min(start + capacity, count))]
        else:
            shard.append(WindowRange(job, 0, count))
            window_count += count
    if shard:
        yield shard


def _intersect_image_bounds(
    origin: InputImage, image: InputImage, offset: Offset
) -> tuple[int, int, int, int]:
    """Bounds in the pixels of `origin`. Their width or height is negative if there is a gap."""
    x, y = offset.tolist()
    return (
        max(x, 0),
        max(y, 0),
        min(x + image.size[0], origin.size[0]),
        min(y + image.size[1], origin.size[1]),
    )


def _should_form_mosaic(first: InputImage, second: InputImage, overlap_area: int) -> bool:
    min_area = min(first.size[0] * first.size[1], second.size[0] * second.size[1])
    are_chips = max(*first.size, *second.size) <= MAX_CHIP_SIZE
    return are_times_compatible(first, second) and (are_chips or overlap_area > _MAX_SEAM_FRACTION * min_area)


def _propagate_offsets(component: Sequence[int], neighbors: Neighbors) -> dict[int, Offset]:
    """The offset of each image of a connected `component` from the first."""
    offsets, stack, members = {component[0]: np.zeros(2, np.int64)}, [component[0]], set(component)
    while stack:
        index = stack.pop()
        for neighbor, offset in neighbors[index].items():
            if neighbor in members and neighbor not in offsets:
                offsets[neighbor] = offsets[index] + offset
                stack.append(neighbor)
    return offsets


def _build_seam_job(
    images: Sequence[InputImage],
    first: int,
    second: int,
    neighbors: Neighbors,
    card: ModelMetadata,
    options: PredictionOptions,
) -> PredictionJob:
    """A strip along the boundary of two images, at least one tile wide, with every image that it crosses."""
    seam = np.array(_intersect_image_bounds(images[first], images[second], neighbors[first][second]))
    single_job = build_single_job(images[first])
    tiling, transform = single_job.get_tiling(card, options), single_job.grid.transform
    window_size = np.round(tiling.size / min(tiling.scales)) / np.abs([transform.a, transform.e])
    margin = np.maximum((window_size - (seam[2:] - seam[:2])) / 2, window_size * tiling.overlap / tiling.size)
    start = seam[:2] - margin.astype(int)
    end = np.maximum(seam[2:] + margin.astype(int), start + window_size.astype(int))

    offsets = {
        index: offset
        for index, offset in sorted({first: np.zeros(2, np.int64), **neighbors[first]}.items())
        if (offset < end).all() and (offset + images[index].size > start).all()
    }
    mosaic = build_mosaic_job([images[index] for index in offsets], list(offsets.values()))
    origin = np.min(list(offsets.values()), axis=0)
    start, end = np.maximum(start, origin), np.minimum(end, origin + mosaic.size)
    bounds = mosaic.bounds + np.tile(origin - start, 2)
    return PredictionJob(mosaic.members, bounds, tuple((end - start).tolist()), seam - np.tile(start, 2))
