"""The detections of one image, with methods to draw, georeference and save them."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d2q.data.filesystem import normalize_scene_name
from d2q.data.raster.channels import Image
from d2q.data.raster.georeference import Georeference
from d2q.data.raster.reader import ImageLike
from d2q.data.raster.writers import encode_jpeg, encode_png
from d2q.data.structures import Detections
from d2q.errors import UserError, prefix_errors
from d2q.filesystem.atomic import stage_files
from d2q.filesystem.output_directory import replace_file
from d2q.geometry.boxes import FloatArray
from d2q.geometry.crs import WGS84
from d2q.inference.visualization import MAX_VISUALIZATION_SIZE, draw_detections
from d2q.results.coco import COCO_DATASET_FILE_NAME
from d2q.results.geo_boxes import GeoBoxes, require_georeference
from d2q.results.geojson import format_geojson
from d2q.results.geopackage import write_geopackage
from d2q.results.writers import (
    FORMATS,
    PER_IMAGE_RESULT_SUFFIXES,
    ImageResult,
    write_aggregate_files,
    write_per_image_results,
)
from d2q.serialization.metadata import ModelMetadata

_FORMAT_BY_SUFFIX = {
    ".geojson": "geojson",
    ".gpkg": "gpkg",
    ".json": "coco",
    ".txt": "yolo",
    ".jpg": "jpg",
    ".png": "png",
}
_NOTEBOOK_IMAGE_SIZE = 1200  # px


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ImageDetections(Detections):
    image: ImageLike
    size: tuple[int, int]  # the image's width and height
    georeference: Georeference | None
    card: ModelMetadata

    @property
    def crs(self) -> str | None:
        """The image's CRS as WKT, if it has one."""
        return self.georeference.crs if self.georeference else None

    @property
    def map_corners(self) -> FloatArray:
        """`[N, 4, 2]`, in the image's CRS."""
        if self.georeference is None:
            raise UserError(f"{self._file_name} has no georeferencing; `corners` are in pixels")
        return self.georeference.transform_to_map(self.corners)

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        """A GeoJSON feature collection in longitude and latitude or, without a CRS, in pixels."""
        boxes = self._to_geo_boxes() if self.crs else GeoBoxes.from_pixel_detections(self)
        return json.loads("".join(format_geojson(boxes)))

    def draw(self, points: bool = False, max_size: int = MAX_VISUALIZATION_SIZE) -> Image:
        """Return RGB `[H, W, 3]`: the image with the boxes, with a longer side of at most `max_size` px."""
        return draw_detections(self.image, self, self.card, points, max_size)

    def save(self, path: str | os.PathLike[str], format: str | None = None, overwrite: bool = False) -> None:
        """Write a .geojson, .gpkg, .json (COCO), .txt (YOLO), .jpg or .png, or a directory in `format`."""
        path = Path(path).expanduser()
        suffix_format = _FORMAT_BY_SUFFIX.get(path.suffix.lower())
        is_file, format = suffix_format is not None and not path.is_dir(), format or suffix_format
        if format not in (*FORMATS, "jpg", "png") or (is_file and format != suffix_format):
            raise UserError(
                f"cannot save {path} with format={format!r}; use a {', '.join(_FORMAT_BY_SUFFIX)} file, "
                f"or a directory with one of the formats {', '.join(FORMATS)}"
            )
        stem = normalize_scene_name(Path(self._file_name).stem)
        file_name = stem + PER_IMAGE_RESULT_SUFFIXES.get(format, f".{format}")

        def commit_files(files: dict[str, Path]) -> None:
            sources = {path / name: source for name, source in files.items()}
            if is_file:
                sources = {path: files[COCO_DATASET_FILE_NAME if format == "coco" else file_name]}
            if not overwrite and (existing := next(filter(Path.exists, sources), None)):
                raise UserError(f"{existing} exists; choose another path, or pass overwrite=True")
            for target, source in sources.items():
                replace_file(source, target)

        with stage_files(path.parent if is_file else path, commit_files) as directory:
            staged_path = directory / file_name
            if format in PER_IMAGE_RESULT_SUFFIXES:
                with prefix_errors(self._file_name):
                    write_per_image_results(staged_path, format, self, self.size, self.georeference)
            elif format == "gpkg":
                boxes = self._to_geo_boxes(self.crs)
                write_geopackage(staged_path, boxes.assign_columns(source_image=self._file_name))
            elif format not in FORMATS:
                staged_path.write_bytes((encode_png if format == "png" else encode_jpeg)(self.draw()))
            result = ImageResult(stem, self._file_name, self.size, self)
            write_aggregate_files(directory, format, [result], self.class_names)

    def _to_geo_boxes(self, crs: str | None = None) -> GeoBoxes:
        with prefix_errors(self._file_name):
            return GeoBoxes.from_detections(self, require_georeference(self.georeference), crs or WGS84)

    @property
    def _file_name(self) -> str:
        image = self.image
        return normalize_scene_name(Path(image).name) if isinstance(image, str | os.PathLike) else "image"

    def _repr_png_(self) -> bytes:
        return encode_png(self.draw(max_size=_NOTEBOOK_IMAGE_SIZE))
