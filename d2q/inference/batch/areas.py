"""Areas of interest: the pixel regions to predict, and the object counts per polygon."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from d2q.data.footprints import trace_valid_region
from d2q.data.formats.vector import VectorFeatures, read_layers
from d2q.data.raster.georeference import Georeference
from d2q.data.raster.reader import open_raster
from d2q.errors import UserError, prefix_errors
from d2q.geometry.boxes import FloatArray, compute_signed_areas
from d2q.geometry.crs import (
    WGS84,
    compute_east_north_offsets,
    compute_ellipsoidal_areas,
    compute_geodesic_centers,
    reproject_points,
    reproject_polygons,
    transform_to_pixels,
)
from d2q.results.csv_table import write_csv_table
from d2q.results.geo_boxes import GeoBoxes, require_georeference

logger = logging.getLogger(__name__)

COUNTS_FILE_NAME = "counts.csv"
_NAME_FIELDS = ("name", "title", "label", "site", "zone")
_MAX_WARNINGS = 10
_COUNTS_COLUMNS = (
    "polygon",
    "class",
    "count",
    "object_area_m2",
    "polygon_area_m2",
    "imaged_area_m2",
    "survey",
)


@dataclass(frozen=True, eq=False)
class AreasOfInterest:
    path: Path
    names: list[str]
    polygons: np.ndarray  # geographic polygons, as `geometry.crs` defines them
    spatial_index: shapely.STRtree
    classes: Sequence[str] | None = None  # if set, other classes get no rows with a count of 0

    @classmethod
    def from_file(cls, path: Path, image_crs: str, classes: Sequence[str] | None = None) -> "AreasOfInterest":
        """`image_crs` is the default for a layer without a CRS."""
        names, shapes = [], []
        for layer in (layers := read_layers(path)):
            prefix = f"{layer.name} " if len(layers) > 1 else ""
            names += [prefix + name for name in _get_polygon_names(layer)]
            layer_shapes = [layer.get_geometry(row) for row in range(len(layer))]
            with prefix_errors(layer):
                shapes += list(reproject_polygons(layer_shapes, layer.crs or image_crs))
            for diagnostic in layer.diagnostics[:_MAX_WARNINGS]:
                logger.warning(
                    "skipping %d feature(s) without a polygon (%s)",
                    diagnostic.occurrence_count,
                    diagnostic.location,
                )
        if not shapes:
            raise UserError(f"{path} holds no polygons")
        return cls(path, names, np.array(shapes), shapely.STRtree(shapes), classes)

    def compute_pixel_region(self, georeference: Georeference, size: tuple[int, int]) -> shapely.Geometry:
        """Return the union of the polygons, in the pixels of an image of `size` (width, height)."""
        image_box = shapely.box(0, 0, *size)
        footprint = georeference.compute_footprint(image_box)
        # Clipped first, since a far part of a polygon may have no coordinates in the image's projection.
        clipped = shapely.intersection(self.polygons[self.spatial_index.query(footprint)], footprint)
        return transform_to_pixels(clipped, partial(georeference.transform_to_pixels, crs=WGS84)) & image_box

    def compute_imaged_footprint(
        self, images: Iterable[Path], bands: Sequence[int] | None
    ) -> shapely.Geometry:
        """A geographic polygon of where the `images` hold data. It is complete only inside the areas."""
        footprints = []
        for image in images:
            with open_raster(image, bands) as raster:
                georeference = require_georeference(raster.georeference)
                region = self.compute_pixel_region(georeference, raster.size)
                footprints.append(georeference.compute_footprint(trace_valid_region(raster, region)))
        return shapely.union_all(footprints)

    def write_counts(
        self,
        path: Path,
        acquisitions: Mapping[str, tuple[GeoBoxes, shapely.Geometry]],
        class_names: Sequence[str],
    ) -> None:
        """`acquisitions` maps names to (boxes, footprint). An object is counted where its center lies."""
        rows, polygon_areas = [], compute_ellipsoidal_areas(self.polygons)
        for acquisition, (boxes, footprint) in acquisitions.items():
            counts, object_areas = self._count_objects(boxes, class_names)
            areas = np.column_stack([polygon_areas, self._compute_imaged_areas(footprint, polygon_areas)])
            rows += [
                [
                    name,
                    class_name,
                    counts[index][label],
                    object_areas[index][label],
                    *area_values,
                    acquisition,
                ]
                for index, (name, area_values) in enumerate(
                    zip(self.names, areas.round(1).tolist(), strict=True)
                )
                for label, class_name in enumerate(class_names)
                if counts[index][label] or class_name in (self.classes or class_names)
            ]
        column_count = len(_COUNTS_COLUMNS) - (len(acquisitions) == 1)
        write_csv_table(path, [row[:column_count] for row in [list(_COUNTS_COLUMNS), *rows]])

    def _count_objects(
        self, boxes: GeoBoxes, class_names: Sequence[str]
    ) -> tuple[list[list[int]], list[list[float]]]:
        """The object counts and box areas in square meters, by polygon and by class."""
        lon_lat = reproject_points(boxes.corners, boxes.crs, WGS84)
        centers = shapely.points(compute_geodesic_centers(lon_lat))
        polygons, objects = shapely.STRtree(centers).query(self.polygons, "intersects")
        labels = np.array([class_names.index(name) for name in boxes.columns["class"][objects]], np.int64)
        counts, areas = np.zeros((2, len(self.polygons), len(class_names)))
        np.add.at(counts, (polygons, labels), 1)
        np.add.at(
            areas,
            (polygons, labels),
            np.abs(compute_signed_areas(compute_east_north_offsets(lon_lat)))[objects],
        )
        return counts.astype(int).tolist(), areas.round(1).tolist()

    def _compute_imaged_areas(self, footprint: shapely.Geometry, polygon_areas: FloatArray) -> FloatArray:
        shapely.prepare(footprint)
        is_covered = shapely.covers(footprint, self.polygons)
        is_partial = ~is_covered & shapely.intersects(footprint, self.polygons)
        areas = polygon_areas * is_covered
        areas[is_partial] = compute_ellipsoidal_areas(
            shapely.intersection(self.polygons[is_partial], footprint)
        )
        return areas


def _get_polygon_names(layer: VectorFeatures) -> list[str]:
    """From one of `_NAME_FIELDS`, else the first text field, else `id`, else the 1-based row index."""
    text_fields = (
        field for field in layer.fields if any(isinstance(value, str) for value in layer.get_column(field))
    )
    field = layer.find_field(_NAME_FIELDS) or next(text_fields, None) or layer.find_field(("id",))
    values = layer.get_column(field) if field else [None] * len(layer)
    return [str(index if value in (None, "") else value) for index, value in enumerate(values, 1)]
