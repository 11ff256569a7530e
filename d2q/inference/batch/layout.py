"""Which input images touch or overlap on the ground, and which of those share a pixel grid."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.geometry.boxes import FloatArray
from d2q.geometry.components import IndexPair
from d2q.geometry.crs import WGS84, is_same_crs, project_conformally
from d2q.inference.batch.inputs import InputImage

MAX_STACK_SIZE = 100  # images of one date and position; comparing them takes quadratic time
_MIN_OVERLAP = 9.5  # px; a narrower overlap has too few pixels to compare
_MAX_GAP = 2.0  # px, between images that count as touching
_GRID_TOLERANCE = 0.1  # px
UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
_UNIT_SQUARE_RING = shapely.get_coordinates(shapely.box(0, 0, 1, 1).segmentize(1 / 8))

type Offset = NDArray[np.int64]  # [2], px


class SpatialLayout:
    """The spatial relations of `images`. One without georeferencing has none."""

    def __init__(self, images: Sequence[InputImage]) -> None:
        self.images = images
        self.touching_pairs: list[IndexPair] = []  # includes the overlapping pairs
        self.overlapping_pairs: list[IndexPair] = []
        self.stacked_indices: set[int] = set()  # in stacks above `MAX_STACK_SIZE`, and so in no pair
        self._offsets: dict[IndexPair, Offset | None] = {}
        indices = np.flatnonzero([image.georeference is not None for image in images])
        if len(indices) > 1:
            self._find_pairs(indices)

    def get_grid_offset(self, origin: int, index: int) -> Offset | None:
        """The position of image `index` in the pixels of image `origin`, if they share a pixel grid."""
        pair = min(origin, index), max(origin, index)
        if pair not in self._offsets:
            self._offsets[pair] = _compute_grid_offset(self.images[pair[0]], self.images[pair[1]])
        offset = self._offsets[pair]
        return offset if offset is None or origin < index else -offset

    def _find_pairs(self, indices: NDArray[np.intp]) -> None:
        images = [self.images[index] for index in indices]
        lon_lat = np.array([compute_lon_lat(image, _UNIT_SQUARE_RING * image.size) for image in images])
        is_finite = np.isfinite(lon_lat).all(axis=(1, 2))
        if not is_finite.any():
            return
        indices = indices[is_finite]
        # Unlike longitude and latitude, this plane is continuous at the antimeridian and at the poles.
        points = project_conformally(lon_lat[is_finite], WGS84)
        footprints = shapely.convex_hull(shapely.linestrings(points))
        pixel_counts = np.prod([self.images[index].size for index in indices], axis=1)
        pixel_sizes = np.sqrt(shapely.area(footprints) / pixel_counts)

        is_stacked = self._find_stacks(indices, points)
        self.stacked_indices = set(indices[is_stacked].tolist())
        indices, footprints, pixel_sizes = (
            values[~is_stacked] for values in (indices, footprints, pixel_sizes)
        )
        pairs = shapely.STRtree(footprints).query(footprints, "dwithin", _MAX_GAP * pixel_sizes)
        pairs = np.unique(np.sort(pairs[:, pairs[0] != pairs[1]], axis=0), axis=1)
        interiors = shapely.buffer(footprints, -_MIN_OVERLAP / 2 * pixel_sizes, join_style="mitre")
        is_overlapping = shapely.intersects(*interiors[pairs])
        self.touching_pairs = list(map(tuple, indices[pairs].T.tolist()))
        self.overlapping_pairs = list(map(tuple, indices[pairs[:, is_overlapping]].T.tolist()))

    def _find_stacks(self, indices: NDArray[np.intp], boundary_points: FloatArray) -> NDArray[np.bool_]:
        """`[N]`: whether too many images of the same date and extent have their centers in its grid cell."""
        extents = np.ptp(boundary_points, axis=1).max(axis=1, keepdims=True)
        cell_sizes = np.exp2(np.log2(extents + 1e-9).round()) / 8
        cells = np.hstack([cell_sizes, boundary_points.mean(axis=1) // cell_sizes]).tolist()
        keys = [(self.images[index].date, *cell) for index, cell in zip(indices, cells, strict=True)]
        counts = Counter(keys)
        is_stacked = np.array([counts[key] > MAX_STACK_SIZE for key in keys])
        return is_stacked & [not self.images[index].one_survey for index in indices]


def compute_lon_lat(image: InputImage, pixels: FloatArray) -> FloatArray:
    """The longitudes and latitudes `[..., 2]` of `pixels`. A grid in degrees can end beyond a pole."""
    assert image.georeference
    lon_lat = image.georeference.transform_to_map(pixels, WGS84)
    return np.stack([lon_lat[..., 0], lon_lat[..., 1].clip(-90, 90)], axis=-1)


def transform_pixels(pixels: FloatArray, source: InputImage, target: InputImage) -> FloatArray:
    """`[..., 2]`, from the pixels of `source` to those of `target`."""
    assert source.georeference and target.georeference
    map_points = source.georeference.transform_to_map(pixels)
    return target.georeference.transform_to_pixels(map_points, source.georeference.crs)


def _compute_grid_offset(origin: InputImage, image: InputImage) -> Offset | None:
    assert origin.georeference and image.georeference
    is_affine = origin.georeference.is_affine and image.georeference.is_affine
    if not is_affine or not is_same_crs(origin.georeference.crs, image.georeference.crs):
        return None
    corners = UNIT_SQUARE * image.size
    shifts = transform_pixels(corners, image, origin) - corners
    offset = shifts[0].round()
    return offset.astype(np.int64) if np.abs(shifts - offset).max() <= _GRID_TOLERANCE else None
