"""Georeferenced detections, with geodesic measurements on the WGS 84 ellipsoid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d2q.data.formats.vector_attributes import HEADING_FIELD
from d2q.data.raster.georeference import Georeference
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray
from d2q.geometry.crs import (
    WGS84,
    are_valid_coordinates,
    compute_geodesic_inverse,
    is_same_crs,
    unwrap_boxes,
)
from d2q.geometry.headings import compute_true_headings


@dataclass(frozen=True, eq=False)
class GeoBoxes:
    corners: FloatArray  # [N, 4, 2], in `crs`; a box across the antimeridian has continuous longitudes
    crs: str | None  # None for pixel coordinates
    columns: dict[str, NDArray[Any]]  # [N] each: the properties of the features

    @classmethod
    def from_detections(
        cls, detections: Detections, georeference: Georeference, crs: str = WGS84
    ) -> "GeoBoxes":
        """Transform `detections` from pixels to `crs`. `georeference` must pass `require_georeference`."""
        lon_lat = georeference.transform_to_map(detections.corners, WGS84)
        if not are_valid_coordinates(lon_lat).all():
            raise UserError(
                "its coordinates lie outside the valid longitude and latitude range; "
                "check its coordinate system"
            )
        corners = (
            lon_lat if is_same_crs(crs, WGS84) else georeference.transform_to_map(detections.corners, crs)
        )
        columns = cls.from_pixel_detections(detections).columns | _compute_geodesic_measurements(lon_lat)
        if detections.heading_classes:
            columns[HEADING_FIELD] = _compute_heading_column(detections, georeference)
        return cls(unwrap_boxes(corners, crs), crs, columns)

    @classmethod
    def from_pixel_detections(cls, detections: Detections) -> "GeoBoxes":
        names, scores = np.array(detections.class_names, object), detections.scores.astype(float).round(6)
        return cls(detections.corners, None, {"class": names[detections.labels], "score": scores})

    @classmethod
    def concatenate_boxes(cls, parts: Sequence["GeoBoxes"]) -> "GeoBoxes":
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        return cls(np.concatenate([part.corners for part in parts]), parts[0].crs, columns)

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, keep: Any) -> "GeoBoxes":
        columns = {name: column[keep] for name, column in self.columns.items()}
        return GeoBoxes(self.corners[keep], self.crs, columns)

    def assign_columns(self, **columns: Any) -> "GeoBoxes":
        """Return a copy with `columns` added. Each is an array `[N]`, or a string to broadcast."""
        filled = {
            name: np.full(len(self), column, object) if isinstance(column, str) else column
            for name, column in columns.items()
        }
        return replace(self, columns=self.columns | filled)


def require_georeference(georeference: Georeference | None) -> Georeference:
    if georeference is None:
        raise UserError("it has no georeferencing, which vector output needs; use --format dota for pixels")
    georeference.check_georeferenced()
    return georeference


def _compute_heading_column(detections: Detections, georeference: Georeference) -> FloatArray:
    """Return `[N]` degrees clockwise from true north, in [0, 360); NaN for a class without heading."""
    headings, has_heading = np.full(len(detections), np.nan), detections.has_heading
    transform = partial(georeference.transform_to_map, crs=WGS84)
    headings[has_heading] = compute_true_headings(detections.corners[has_heading], transform)
    return (headings.round(1) % 360).round(1)


def _compute_geodesic_measurements(lon_lat: FloatArray) -> dict[str, FloatArray]:
    """Measure rectangles `[N, 4, 2]`. `axis_deg` is the long side's azimuth, in [0, 180)."""
    edges = [compute_geodesic_inverse(lon_lat[:, 0], lon_lat[:, corner]) for corner in (1, 3)]
    lengths, azimuths = np.stack(edges, axis=1)
    axis = np.where(lengths[0] >= lengths[1], *azimuths)
    return dict(
        length_m=lengths.max(axis=0).round(3),
        width_m=lengths.min(axis=0).round(3),
        axis_deg=(axis.round(1) % 180).round(1),
    )
