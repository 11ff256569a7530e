"""A GeoPackage of an evaluation's errors, for correcting labels in a GIS."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from d2q.data.filesystem import normalize_scene_name
from d2q.data.formats.vector_projection import GeoreferencedExtent
from d2q.data.raster.georeference import Georeference
from d2q.data.structures import Scene
from d2q.errors import UserError
from d2q.evaluation.matching import DetectionMatches
from d2q.evaluation.report.error_analysis import compute_errors, select_kept_detections
from d2q.filesystem.atomic import stage_files
from d2q.filesystem.output_directory import replace_file
from d2q.geometry.crs import WGS84, is_same_crs, unwrap_boxes
from d2q.results.geo_boxes import GeoBoxes, require_georeference
from d2q.results.geopackage import write_geopackage

logger = logging.getLogger(__name__)

ERROR_LAYER_FILE_NAME = "errors.gpkg"


def write_error_layer(path: Path, matches: DetectionMatches, model_min_scores: Mapping[str, float]) -> None:
    """Write the errors in georeferenced scenes at `model_min_scores`, keyed by class name.

    The layer is in the scenes' CRS, or in WGS 84 if they have several. Without such scenes there is no file.
    """
    georeferences = {
        index: georeference
        for index, scene in enumerate(matches.scenes)
        if (georeference := _read_georeference(scene))
    }
    if not georeferences:
        path.unlink(missing_ok=True)
        return
    first_crs, *other_crs = (str(georeference.crs) for georeference in georeferences.values())
    crs = first_crs if all(is_same_crs(first_crs, other) for other in other_crs) else WGS84
    boxes, scene_indices = _build_error_boxes(matches, model_min_scores)
    parts = []
    for index, georeference in georeferences.items():
        part, image_name = boxes[scene_indices == index], matches.scenes[index].image_path.name
        corners = unwrap_boxes(georeference.transform_to_map(part.corners, crs), crs)
        part = GeoBoxes(corners, crs, part.columns)
        parts.append(part.assign_columns(source_image=normalize_scene_name(image_name)))
    with stage_files(path.parent, lambda files: replace_file(files[path.name], path)) as directory:
        write_geopackage(directory / path.name, GeoBoxes.concatenate_boxes(parts), path.stem)


def _read_georeference(scene: Scene) -> Georeference | None:
    try:
        extent = GeoreferencedExtent.from_image(scene.image_path)
        return require_georeference(extent.georeference) if extent else None
    except UserError as error:
        logger.debug("%s omits %s: %s", ERROR_LAYER_FILE_NAME, scene.name, error)
        return None


def _build_error_boxes(
    matches: DetectionMatches, model_min_scores: Mapping[str, float]
) -> tuple[GeoBoxes, np.ndarray]:
    """Return the errors in px, and their scene indices `[N]`. A wrong class has the label's box."""
    is_kept = select_kept_detections(matches, model_min_scores)[1]
    errors = compute_errors(matches, matches.compute_outcomes(), is_kept)
    wrong_objects, wrong_detections = errors.misclassifications
    misses = np.setdiff1d(errors.false_negatives, wrong_objects)
    false_positives = np.setdiff1d(errors.false_positives, wrong_detections)
    objects = matches.ground_truth[np.append(misses, wrong_objects)]
    detections = matches.detections[false_positives]
    detection_indices = np.append(wrong_detections, false_positives)
    class_names, counts = np.array(matches.class_names, object), (misses, wrong_objects, false_positives)
    predicted_names = class_names[matches.detections.labels[detection_indices]]
    # No field is named `class`, so that the layer is never read as labels.
    columns = {
        "error": np.repeat(
            np.array(["miss", "wrong-class", "false-positive"], object), list(map(len, counts))
        ),
        "label_class": np.append(class_names[objects.labels], np.full(len(false_positives), None)),
        "predicted_class": np.append(np.full(len(misses), None), predicted_names),
        "score": np.append(np.full(len(misses), np.nan), matches.scores[detection_indices].round(6)),
    }
    boxes = GeoBoxes(np.concatenate([objects.corners, detections.corners]), None, columns)
    return boxes, np.append(objects.scene_indices, detections.scene_indices)
