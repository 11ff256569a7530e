"""Projection of vector features into the pixel coordinates of georeferenced images."""

from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.formats.vector import PackedRings, VectorFeatures
from d2q.data.formats.vector_attributes import parse_feature_headings
from d2q.data.raster.georeference import Georeference
from d2q.errors import UserError, prefix_errors
from d2q.geometry.boxes import FloatArray, compute_enclosing_boxes, repair_geometry
from d2q.geometry.crs import WGS84, get_x_period, is_georeferenced_crs, unwrap_x
from d2q.geometry.headings import roll_to_true_headings

# Padded, because reprojection curves the edges of an image.
_PADDED_UNIT_SQUARE = np.array([[-0.1, -0.1], [1.1, -0.1], [1.1, 1.1], [-0.1, 1.1]])
# Near a pole, the corners do not bound an image.
_MAX_LONGITUDE_SPAN_FRACTION = 10 / 360
_MIN_MULTIPART_FILL_RATIO = 0.5  # parts whose boxes fill less of the enclosing box are separate objects
_MAX_LINEAR_SCAN_COUNT = 50  # building an STRtree costs about this many linear scans


class GeoreferencedExtent(NamedTuple):
    """An image's georeference and its (width, height) in pixels."""

    georeference: Georeference
    size: tuple[int, int]

    @classmethod
    def from_image(cls, image: Path) -> "GeoreferencedExtent | None":
        from d2q.data.raster.reader import open_raster  # lazy: imports OpenCV

        with open_raster(image) as raster:
            return cls(raster.georeference, raster.size) if raster.georeference else None

    @classmethod
    def from_image_or_raise(cls, image: Path, label_source: object) -> "GeoreferencedExtent":
        if (extent := cls.from_image(image)) is None:
            raise UserError(f"{label_source}: its image, {image}, is not georeferenced")
        return extent

    def compute_padded_bounds(self, crs: str | None) -> FloatArray:
        """Return `[2, 2]`: the minimum and maximum (x, y) of the padded image, in the units of `crs`."""
        corners = self.georeference.transform_to_map(_PADDED_UNIT_SQUARE * self.size, crs)
        bounds = np.array([corners.min(axis=0), corners.max(axis=0)])
        if (period := get_x_period(crs)) and np.isfinite(corners).all():
            x = unwrap_x(corners[:, 0], corners[0, 0], period)
            if np.ptp(x) > _MAX_LONGITUDE_SPAN_FRACTION * period:
                bounds[:] = [[-period], [period]]
            elif np.abs(x).max() > period / 2:  # across the antimeridian
                bounds[:, 0] = -period, period
        return bounds

    def fit_boxes(self, points: FloatArray, point_counts: NDArray[np.int64]) -> FloatArray:
        """Return `[N, 4, 2]` boxes in pixels for rings of `points` `[P, 2]` with `point_counts` `[N]`.

        Rectangles are fitted in ground coordinates, which matters when pixels are not square.
        """
        if (point_counts == 4).all():
            return points.reshape(-1, 4, 2)
        from d2q.data.raster.resampling import compute_square_grid

        grid = compute_square_grid(self.georeference, self.size)
        return grid.inverse_transform_points(
            compute_enclosing_boxes(grid.transform_points(points), point_counts)
        )


class VectorLayer:
    """Features with a spatial index, for projection into many images."""

    def __init__(self, features: VectorFeatures) -> None:
        self.features, self._query_count = features, 0

    def project_boxes(self, extent: GeoreferencedExtent) -> tuple[NDArray[np.int64], FloatArray]:
        """Return the indices `[N]` of the features in `extent`, and their boxes `[N, 4, 2]` in pixels.

        A feature's heading selects its box's first edge, since GIS software may reverse or restart a ring.
        """
        with prefix_errors(self.features):
            indices = self._query_bounds(*extent.compute_padded_bounds(self.features.crs))
            points, point_counts = self.features.select_rings(indices)
            points = extent.georeference.transform_to_pixels(points, self.features.crs)
        if not len(indices):
            return indices, np.zeros((0, 4, 2))
        rings = PackedRings(points, point_counts)
        minimum, maximum = rings.compute_bounds()
        is_visible = ((maximum > 0) & (minimum < extent.size) & np.isfinite(maximum - minimum)).all(axis=1)
        rings = rings.gather_rings(rings.start_indices[is_visible], point_counts[is_visible])
        boxes = extent.fit_boxes(rings.points, rings.point_counts)
        indices = indices[is_visible]
        if len(self.features.multipart_indices):
            indices, boxes = self._explode_multipart_features(extent, indices, boxes)
        if np.isfinite(self.headings[indices]).any() and is_georeferenced_crs(extent.georeference.crs):
            transform = partial(extent.georeference.transform_to_map, crs=WGS84)
            boxes = roll_to_true_headings(boxes, self.headings[indices], transform)
        return indices, boxes

    @cached_property
    def headings(self) -> FloatArray:
        """`[N]`: each feature's heading in degrees clockwise from true north, or NaN."""
        return parse_feature_headings(self.features)

    def project_geometry(self, extent: GeoreferencedExtent, index: int) -> shapely.Geometry:
        """Return feature `index` in the pixels of `extent`, with its parts and holes."""
        geometry, crs = self.features.get_geometry(index), self.features.crs
        projected = shapely.transform(geometry, lambda xy: extent.georeference.transform_to_pixels(xy, crs))
        return repair_geometry(projected)

    def _explode_multipart_features(
        self, extent: GeoreferencedExtent, indices: NDArray[np.int64], boxes: FloatArray
    ) -> tuple[NDArray[np.int64], FloatArray]:
        """Split features whose parts are far apart, as after a GIS merge, into one box per part."""
        is_kept, part_indices, part_boxes = np.ones(len(indices), bool), [], []
        for box_index in np.flatnonzero(np.isin(indices, self.features.multipart_indices)):
            parts = shapely.get_parts(self.project_geometry(extent, indices[box_index]))
            parts_area = shapely.area(shapely.oriented_envelope(parts)).sum()
            if 0 < parts_area < _MIN_MULTIPART_FILL_RATIO * shapely.Polygon(boxes[box_index]).area:
                is_kept[box_index] = False
                visible_parts = parts[shapely.intersects(parts, shapely.box(0, 0, *extent.size))]
                rings = [shapely.get_coordinates(part.exterior)[:-1] for part in visible_parts]
                part_indices += [indices[box_index]] * len(visible_parts)
                part_boxes += [extent.fit_boxes(ring, np.array([len(ring)])) for ring in rings]
        indices = np.append(indices[is_kept], part_indices).astype(np.int64)
        return indices, np.concatenate([boxes[is_kept], *part_boxes])

    def _query_bounds(self, minimum: FloatArray, maximum: FloatArray) -> NDArray[np.int64]:
        if not len(self.features) or not np.isfinite(np.append(minimum, maximum)).all():
            return np.zeros(0, np.int64)
        if (self.features.extent[0] >= minimum).all() and (self.features.extent[1] <= maximum).all():
            return np.arange(len(self.features))
        self._query_count += 1
        if self._query_count > _MAX_LINEAR_SCAN_COUNT:
            return np.sort(self._tree.query(shapely.linestrings([minimum, maximum])))
        left, top, right, bottom = self._bounds
        overlaps_x = (left <= maximum[0]) & (right >= minimum[0])
        return np.flatnonzero(overlaps_x & (top <= maximum[1]) & (bottom >= minimum[1]))

    @cached_property
    def _bounds(self) -> FloatArray:
        """`[4, N]`: minimum x, minimum y, maximum x and maximum y."""
        return np.ascontiguousarray(np.hstack(self.features.rings.compute_bounds()).T)

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.linestrings(self._bounds.T.reshape(-1, 2, 2)))
