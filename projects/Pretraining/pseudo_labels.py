"""Turns a model's detections on unlabeled images into training labels, by what each image may contain."""

import math
import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import shapely

from d2q.data.structures import Detections
from d2q.data.tiling.grid import Image
from d2q.geometry import apply_polygon_nms
from projects.Pretraining.aerial_classes import SIZE_RANGES

# Score thresholds by class. A class without one is taken to be absent.
_VEHICLES = {"car": 0.42, "truck": 0.48}
_URBAN = _VEHICLES | {"swimming-pool": 0.3, "tennis-court": 0.6, "basketball-court": 0.5}
# By source, or by UC Merced's scene class, which says what is certainly in an image.
MIN_SCORES = {
    "naip": _URBAN
    | {"baseball-diamond": 0.5, "running-track": 0.5, "soccer-field": 0.5, "storage-tank": 0.7},
    "kit": _VEHICLES,
    "airplane": _VEHICLES | {"plane": 0.35},
    "runway": {},
    "harbor": {"ship": 0.25, "car": 0.55},
    "storagetanks": _VEHICLES | {"storage-tank": 0.3},
    "tenniscourt": _URBAN | {"tennis-court": 0.25},
    "baseballdiamond": _URBAN | {"baseball-diamond": 0.2},
    "parkinglot": {"car": 0.28, "truck": 0.6},
    "freeway": {"car": 0.3, "truck": 0.35},
    "overpass": {"car": 0.3, "truck": 0.35},
    "mobilehomepark": {"car": 0.42},
    **dict.fromkeys(["buildings", "intersection"], _URBAN),
    **dict.fromkeys(["denseresidential", "mediumresidential", "sparseresidential"], _URBAN | {"truck": 0.6}),
    **{name: {} for name in ("agricultural", "beach", "chaparral", "forest", "golfcourse", "river")},
}
# Each round of self-training raises the scores of its own false labels. From the third, these are subtracted.
SCORE_DRIFTS = {
    "car": 0.08,
    "truck": 0.05,
    "ship": 0.25,
    "plane": 0.25,
    "storage-tank": 0.2,
    "tennis-court": 0.15,
    "swimming-pool": 0.25,
    "baseball-diamond": 0.45,
}
UNCERTAIN_SCORE_MARGIN = 0.1  # this far below its threshold, a detection may well be an object
_MAX_OVERLAP_IOU = 0.25


def get_scene_class(path: str) -> str:
    """Return the key of `MIN_SCORES` for an image's `path`, which starts with its source's directory."""
    source_name = path.partition("/")[0]
    return re.sub(r"\d+$", "", Path(path).stem) if source_name == "ucmerced" else source_name


def _compute_score_margins(detections: Detections, scene_class: str) -> np.ndarray:
    """Return `[N]`: each score minus its class's threshold."""
    min_scores = np.array([MIN_SCORES[scene_class].get(name, math.inf) for name in detections.class_names])
    return detections.scores - min_scores[detections.labels]


def subtract_score_drift[T: Detections](detections: T) -> T:
    drifts = np.array([SCORE_DRIFTS.get(name, 0) for name in detections.class_names])
    return replace(detections, scores=detections.scores - drifts[detections.labels])


def select_candidates(detections: Detections, scene_class: str, gsd: float) -> Detections:
    """Keep the detections that are plausible in `scene_class`, and in size at `gsd` meters per pixel."""
    size_ranges = np.array([SIZE_RANGES.get(name, (0, 0)) for name in detections.class_names])
    min_lengths, max_lengths = size_ranges[detections.labels].T
    lengths = gsd * np.linalg.norm(np.diff(detections.corners[:, :3], axis=1), axis=2).max(axis=1)
    margins = _compute_score_margins(detections, scene_class)
    candidates = detections[
        (margins >= -UNCERTAIN_SCORE_MARGIN) & (min_lengths < lengths) & (lengths < max_lengths)
    ]
    return candidates[apply_polygon_nms(candidates.corners, candidates.scores, _MAX_OVERLAP_IOU)]


def _find_object_parts(candidates: Detections) -> np.ndarray:
    """Return `[N]`: whether a box's center is inside a higher-scoring box of its class, as a wing's is."""
    polygons, centers = shapely.polygons(candidates.corners), shapely.points(candidates.corners.mean(axis=1))
    outer, inner = shapely.STRtree(centers).query(polygons, "contains")
    is_part = (candidates.scores[outer] > candidates.scores[inner]) & (
        candidates.labels[outer] == candidates.labels[inner]
    )
    return np.isin(np.arange(len(candidates)), inner[is_part])


def erase_uncertain_objects(
    image: Image, candidates: Detections, scene_class: str
) -> tuple[Image, Detections]:
    """Return the confident `candidates`, and `image` with the others inpainted.

    Left in as background, the objects that a model nearly found would teach the next one to miss them.
    """
    candidates = candidates[_compute_score_margins(candidates, scene_class) >= -UNCERTAIN_SCORE_MARGIN]
    candidates = candidates[~_find_object_parts(candidates)]
    is_confident = _compute_score_margins(candidates, scene_class) >= 0
    if not is_confident.all():
        mask = np.zeros(image.shape[:2], np.uint8)
        for selection, value in ((~is_confident, 1), (is_confident, 0)):
            for polygon in candidates.corners[selection].astype(np.int32):
                cv2.fillConvexPoly(mask, polygon, (value,))
        image = np.asarray(cv2.inpaint(np.ascontiguousarray(image), mask, 2, cv2.INPAINT_TELEA), np.uint8)
    return image, candidates[is_confident]
