"""Object-level change detection: align two acquisitions, detect objects in both, and match the boxes."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from d2q.data.raster.channels import Image
from d2q.data.raster.reader import Raster, open_raster
from d2q.data.raster.writers import write_jpeg
from d2q.data.structures import Detections
from d2q.data.tiling.resolution import is_same_resolution
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray
from d2q.geometry.overlap import BoxIndex, IndexArray
from d2q.inference.detector import Detector
from d2q.inference.image_detections import ImageDetections
from d2q.inference.object_sizes import compute_resample_scale
from d2q.inference.postprocessing import select_indices_by_score
from d2q.keypoints import homographies as hg
from d2q.keypoints.alignment.result import NO_ALIGNMENT_MESSAGE
from d2q.keypoints.alignment.views import View, read_region
from d2q.keypoints.matcher import Matcher, compute_georeference_homography
from d2q.results.csv_table import write_csv_table
from d2q.results.geo_boxes import GeoBoxes
from d2q.results.geojson import write_geojson
from d2q.visualization import draw_boxes, paste_image, render_text_label

MIN_SCORE_RATIO = 0.5  # of the score threshold; such a box still confirms that an object is present
_SAME_CLASS_IOU, _OTHER_CLASS_IOU = 0.3, 0.6  # a car that is reclassified as a van is not a change
UNMATCHED = -1

_CONTEXT_MARGIN = 24  # px around a box, enough to distinguish a black nodata border from a shadow
_PATCH_SIZE, _PATCH_MARGIN = 24, 3  # px; the margin is context around the box
_CORRELATION_THRESHOLD = 0.85  # patches with a higher normalized cross-correlation are unchanged

logger = logging.getLogger(__name__)

CHANGE_TYPES = ("appeared", "gone", "kept")

OUTPUT_FILES = LAYER_FILE, COUNTS_FILE, VISUALIZATION_FILE = "changes.geojson", "counts.csv", "changes.jpg"
_MIN_PANEL_SIZE, _MAX_PANEL_SIZE, _PANEL_GAP = 800, 4096, 12  # px
_CHANGE_COLORS = ((60, 230, 90), (255, 90, 80), (110, 170, 255))  # in the order of CHANGE_TYPES


class MatchedIndices(NamedTuple):
    """Per object, the index of its box in each acquisition, or `UNMATCHED`."""

    before: IndexArray
    after: IndexArray


def match_objects(
    before: Detections, after: Detections, is_confident: tuple[NDArray[np.bool_], NDArray[np.bool_]]
) -> MatchedIndices:
    """Greedily match boxes in a common pixel frame by IoU, with one row for every confident box.

    `is_confident` holds a mask `[N]` per acquisition. Pairs of two confident boxes take priority over pairs
    with one low-confidence box.
    """
    before_ids, after_ids, ious = _find_overlapping_pairs(before, after)
    priorities = is_confident[0][before_ids].astype(int) + is_confident[1][after_ids]
    matches, is_matched = np.full(len(before), UNMATCHED), np.zeros(len(after), bool)
    for pair in np.lexsort((-ious, -priorities)).tolist():
        i, j = before_ids[pair], after_ids[pair]
        if priorities[pair] and matches[i] == UNMATCHED and not is_matched[j]:
            matches[i], is_matched[j] = j, True
    existing = np.flatnonzero(is_confident[0] | (matches != UNMATCHED))
    new = np.flatnonzero(is_confident[1] & ~is_matched)
    return MatchedIndices(
        np.append(existing, np.full(len(new), UNMATCHED)), np.append(matches[existing], new)
    )


def _find_overlapping_pairs(
    before: Detections, after: Detections
) -> tuple[IndexArray, IndexArray, FloatArray]:
    before_index, after_index = (
        BoxIndex(boxes.corners, np.zeros(len(boxes), np.int64)) for boxes in (before, after)
    )
    empty = np.zeros(0, np.int64)
    chunks = before_index.query_candidate_pairs(after_index, np.arange(len(before)))
    before_ids, after_ids = map(np.concatenate, zip((empty, empty), *chunks, strict=True))
    ious = before_index.compute_ious(after_index, before_ids, after_ids, _SAME_CLASS_IOU)
    is_same_class = before.labels[before_ids] == after.labels[after_ids]
    keep = ious > np.where(is_same_class, _SAME_CLASS_IOU, _OTHER_CLASS_IOU)
    return before_ids[keep], after_ids[keep], ious[keep]


class Patch(NamedTuple):
    pixels: hg.Image  # RGB, with the box warped to a square

    @classmethod
    def from_box(cls, raster: Raster, corners: FloatArray) -> "Patch | None":
        """Crop the box `corners` `[4, 2]` px, or return None if a corner or the center has no data."""
        if not ((corners >= 0) & (corners < raster.size)).all():
            return None
        scale = min(1, 2 * _PATCH_SIZE / np.ptp(corners, axis=0).max())
        pad = _CONTEXT_MARGIN / scale
        pixels, valid, raster_to_view = read_region(raster, scale, np.vstack([corners - pad, corners + pad]))
        points = hg.project_points(raster_to_view, corners - 0.5)
        sample_points = np.vstack([points, points.mean(axis=0)]).round()
        x, y = sample_points.clip(0, np.subtract(hg.get_image_size(valid), 1)).astype(int).T
        if not View.from_pixels(pixels, valid, raster_to_view).valid_mask[y, x].all():
            return None
        square = _PATCH_MARGIN + (_PATCH_SIZE - 2 * _PATCH_MARGIN) * np.array([[0, 0], [1, 0], [1, 1]])
        to_square = cv2.getAffineTransform(points[:3].astype(np.float32), square.astype(np.float32))
        smooth = cv2.GaussianBlur(pixels, (0, 0), 1)
        size = _PATCH_SIZE, _PATCH_SIZE
        return cls(np.asarray(cv2.warpAffine(smooth, to_square, size, borderMode=cv2.BORDER_REPLICATE)))

    def is_similar_to(self, other: "Patch") -> bool:
        """Compare by normalized cross-correlation, which is invariant to brightness and contrast."""
        a, b = ((pixels - pixels.mean(axis=(0, 1))).ravel() for pixels in (self.pixels, other.pixels))
        return bool(a @ b > _CORRELATION_THRESHOLD * np.linalg.norm(a) * np.linalg.norm(b))


@dataclass(frozen=True, eq=False)
class Changes:
    detections: ImageDetections  # in the earlier image's pixels, with each object's higher-scoring box
    change_types: NDArray[np.object_]  # [N], from CHANGE_TYPES
    scores: FloatArray  # [N, 2]: before and after, 0 where not detected
    homography: FloatArray  # from the earlier image to the later, with the origin at a pixel center
    after_detections: ImageDetections

    def __repr__(self) -> str:
        counts = (f"{np.sum(self.change_types == name)} {name}" for name in CHANGE_TYPES)
        return f"<Changes: {', '.join(counts)}>"

    def build_count_table(self) -> list[list[object]]:
        """Return a header row and one row of counts per class."""
        labels, names = self.detections.labels, self.detections.class_names
        columns = (
            np.bincount(labels[self.change_types == change_type], minlength=len(names)).tolist()
            for change_type in CHANGE_TYPES
        )
        return [["class", *CHANGE_TYPES], *map(list, zip(names, *columns, strict=True))]


def find_changes(
    detector: Detector, matcher: Matcher, before: Path, after: Path, min_score: float | None
) -> Changes:
    """Label every detected object as appeared, gone or kept. `min_score` overrides the model's thresholds."""
    bands = detector.card.bands
    homography = _estimate_homography(matcher, before, after, bands)
    thresholds = detector.card.resolve_min_scores(min_score)
    low_score_threshold = MIN_SCORE_RATIO * thresholds.min()
    (scan,) = detector.scan([before], low_score_threshold)
    earlier = scan.merge_candidates()
    # Rescale the later image so that its objects have the same size in pixels as the earlier image's.
    with open_raster(after) as raster:
        gsd_scale = compute_resample_scale(detector.card, raster.gsd, after)
    relative_scale = abs(hg.compute_local_scale(homography, np.divide(earlier.size, 2)))
    scale = scan.resample_scale / gsd_scale / relative_scale
    scales = np.array(scan.scales) * (1 if is_same_resolution(scale, 1) else scale)
    (scan,) = detector.scan([after], low_score_threshold, scales.tolist())
    later = scan.merge_candidates()
    # Box coordinates have their origin at a pixel corner.
    to_later = hg.build_translation(0.5) @ homography @ hg.build_translation(-0.5)
    warped = replace(later, corners=hg.project_boxes(np.linalg.inv(homography), later.corners))
    before_boxes, before_confident = _select_candidates(earlier, thresholds)
    after_boxes, after_confident = _select_candidates(warped, thresholds)
    pairs = match_objects(before_boxes, after_boxes, (before_confident, after_confident))

    before_scores, after_scores = np.append(before_boxes.scores, 0), np.append(after_boxes.scores, 0)
    scores = np.column_stack([before_scores[pairs.before], after_scores[pairs.after]])
    best_indices = np.where(scores[:, 0] >= scores[:, 1], pairs.before, len(before_boxes) + pairs.after)
    corners = np.concatenate([before_boxes.corners, after_boxes.corners])[best_indices]
    labels = np.concatenate([before_boxes.labels, after_boxes.labels])[best_indices]
    detections = replace(earlier, corners=corners, scores=scores.max(axis=1), labels=labels, points=None)
    type_indices = np.select([pairs.before == UNMATCHED, pairs.after == UNMATCHED], [0, 1], 2)
    change_types = np.array(CHANGE_TYPES, object)[type_indices]

    is_valid = change_types == "kept"
    with open_raster(before, bands) as before_raster, open_raster(after, bands) as after_raster:
        for row in np.flatnonzero(~is_valid):
            before_patch = Patch.from_box(before_raster, corners[row])
            after_patch = Patch.from_box(after_raster, hg.project_points(to_later, corners[row]))
            is_valid[row] = bool(before_patch and after_patch)
            if before_patch and after_patch and before_patch.is_similar_to(after_patch):  # a missed detection
                change_types[row] = "kept"
    return Changes(detections[is_valid], change_types[is_valid], scores[is_valid], homography, later)


def _estimate_homography(
    matcher: Matcher, before: Path, after: Path, bands: tuple[int, ...] | None
) -> FloatArray:
    if alignment := matcher(before, after, bands):
        logger.info("Aligned the images on %d matches", alignment.inlier_count)
        return alignment.require_homography()
    with open_raster(before) as before_raster, open_raster(after) as after_raster:
        if (homography := compute_georeference_homography(before_raster, after_raster)) is None:
            raise UserError(
                f"{NO_ALIGNMENT_MESSAGE} between {before} and {after}, which also lack georeferencing"
            )
        if not len(hg.compute_overlap_polygon(homography, before_raster.size, after_raster.size)):
            raise UserError(f"the footprints of {before} and {after} do not overlap")
    logger.warning(
        "the images do not align, so their georeferencing is used; its errors will be reported as changes"
    )
    return homography


def _select_candidates(
    detections: Detections, thresholds: FloatArray
) -> tuple[Detections, NDArray[np.bool_]]:
    """Return the boxes above the low score threshold, and a mask of those that `d2q predict` would keep."""
    detections = detections[detections.scores >= MIN_SCORE_RATIO * thresholds[detections.labels]]
    is_confident = np.zeros(len(detections), bool)
    is_confident[select_indices_by_score(detections, thresholds)] = True
    return detections, is_confident


def write_changes(directory: Path, changes: Changes) -> None:
    before, after = changes.scores.round(6).T
    boxes = _georeference_changes(changes).assign_columns(
        change=changes.change_types, score_before=before, score_after=after
    )
    write_geojson(directory / LAYER_FILE, boxes)
    write_csv_table(directory / COUNTS_FILE, changes.build_count_table())
    write_jpeg(directory / VISUALIZATION_FILE, _draw_changes(changes))


def _georeference_changes(changes: Changes) -> GeoBoxes:
    """Georeference the boxes with the earlier image, or with the later one if only that is georeferenced."""
    detections, later = changes.detections, changes.after_detections
    if detections.georeference and detections.georeference.compute_gsd(detections.size):
        return GeoBoxes.from_detections(detections, detections.georeference)
    if later.georeference and later.georeference.compute_gsd(later.size):
        corners = hg.project_boxes(changes.homography, detections.corners)
        return GeoBoxes.from_detections(replace(detections, corners=corners), later.georeference)
    logger.info("Neither image is georeferenced; %s is in the earlier one's pixels, with y down", LAYER_FILE)
    return GeoBoxes.from_pixel_detections(detections)


def _draw_changes(changes: Changes) -> Image:
    """Draw both acquisitions side by side on the earlier image's grid, with the same boxes."""
    detections, labels = changes.detections, list(map(CHANGE_TYPES.index, changes.change_types))
    scale = float(np.clip(max(detections.size), _MIN_PANEL_SIZE, _MAX_PANEL_SIZE)) / max(detections.size)
    width, height = np.maximum(np.multiply(detections.size, scale).round(), 1).astype(int).tolist()
    from_panel = np.linalg.inv(hg.build_resize_transform(detections.size, (width, height)))
    canvas = np.full((height, 2 * width + _PANEL_GAP, 3), 255, np.uint8)
    acquisitions = (
        ("before", detections.image, from_panel),
        ("after", changes.after_detections.image, changes.homography @ from_panel),
    )
    for index, (title, image, to_image) in enumerate(acquisitions):
        with open_raster(image, detections.card.bands, detections.card.radiometry) as raster:
            read_scale = 1 / abs(hg.compute_local_scale(to_image, (width / 2, height / 2)))
            pixels, _, raster_to_view = read_region(raster, read_scale)
        panel = hg.warp_image(pixels, np.linalg.inv(raster_to_view @ to_image), (width, height))
        corners = detections.corners * (width, height) / detections.size
        panel = draw_boxes(panel, corners, labels, CHANGE_TYPES, text_labels=False, colors=_CHANGE_COLORS)
        text_label = render_text_label(title, max(14, width // 50), (255, 255, 255))
        paste_image(panel, text_label, width - text_label.shape[1], 0)
        paste_image(canvas, panel, index * (width + _PANEL_GAP), 0)
    return canvas
