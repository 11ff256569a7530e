"""The files of each output format, and the dispatch to their writers."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2q.data.formats.coco import CocoImage
from d2q.data.raster.georeference import Georeference
from d2q.data.structures import Detections
from d2q.results.coco import COCO_DATASET_FILE_NAME, COCO_RESULTS_FILE_NAME, write_coco
from d2q.results.dota import DotaResults, write_results
from d2q.results.geo_boxes import GeoBoxes, require_georeference
from d2q.results.geojson import write_geojson
from d2q.results.geopackage import GEOPACKAGE_FILE_NAME
from d2q.results.yolo import YOLO_CLASSES_FILE_NAME, write_yolo, write_yolo_class_names

FORMATS = ("dota", "geojson", "gpkg", "coco", "yolo")
PER_IMAGE_RESULT_SUFFIXES = {"geojson": ".geojson", "yolo": ".txt"}  # of the formats with one file per image
AGGREGATE_FILE_PATTERNS = {
    "dota": ("Task1_*.txt",),
    "coco": (COCO_DATASET_FILE_NAME, COCO_RESULTS_FILE_NAME),
    "gpkg": (GEOPACKAGE_FILE_NAME,),
    "yolo": (YOLO_CLASSES_FILE_NAME,),
}


class ImageResult(NamedTuple):
    scene_name: str  # identifies the image in DOTA files
    file_name: str  # identifies the image in COCO files
    size: tuple[int, int]  # width, height
    detections: Detections  # in image px


def write_per_image_results(
    path: Path,
    format: str,
    detections: Detections,
    size: tuple[int, int],
    georeference: Georeference | None,
    duplicate_count: int = 0,
) -> None:
    """Write one image's file. GeoJSON marks the last `duplicate_count` boxes as `duplicate`."""
    if format == "yolo":
        return write_yolo(path, detections, size)
    boxes = GeoBoxes.from_detections(detections, require_georeference(georeference))
    if duplicate_count:
        is_duplicate = np.arange(len(boxes)) >= len(boxes) - duplicate_count
        boxes = boxes.assign_columns(duplicate=is_duplicate.astype(int))
    write_geojson(path, boxes)


def write_aggregate_files(
    directory: Path,
    format: str,
    results: Iterable[ImageResult],
    class_names: Sequence[str],
    image_path: Path | None = None,
) -> None:
    """Write the files that all images share, except for a GeoPackage, which needs a merged `GeoBoxes`.

    `image_path` is any one of the images. The COCO ids come from its dataset.
    """
    if format == "dota":
        scenes = {result.scene_name: result.detections for result in results}
        write_results(DotaResults.from_scene_detections(scenes, class_names), directory)
    elif format == "coco":
        results = list(results)
        heading_classes = {name for result in results for name in result.detections.heading_classes}
        images = [
            CocoImage(file_name, size, boxes.corners, boxes.labels, None, boxes.scores)
            for _, file_name, size, boxes in results
        ]
        write_coco(directory, images, class_names, image_path, heading_classes)
    elif format == "yolo":
        write_yolo_class_names(directory, class_names)
