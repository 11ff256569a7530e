"""Image crops around individual errors, for embedding in the report."""

import base64
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from d2q.data.raster.channels import convert_to_rgb
from d2q.data.raster.reader import Raster
from d2q.data.raster.writers import encode_jpeg
from d2q.data.tiling.grid import make_tile
from d2q.errors import UserError
from d2q.evaluation.matching import DetectionMatches
from d2q.geometry.boxes import FloatArray, compute_axis_aligned_bounds

logger = logging.getLogger(__name__)

CROP_SIZE = 224
_CONTEXT_RATIO = 2.0  # of a crop's size to its box's
_MIN_WINDOW_SIZE = 64  # scene px


class ErrorExample(NamedTuple):
    scene_index: int
    corners: FloatArray  # [4, 2]
    title: str
    caption: str


class ErrorCrop(NamedTuple):
    """Polygons are SVG `points` attributes, in crop pixels."""

    example: ErrorExample
    location: str
    jpeg_base64: str  # empty if the image cannot be read
    polygon: str
    ground_truth_polygons: list[str]
    detection_polygons: list[str]


def extract_error_crops(
    examples: Sequence[ErrorExample],
    matches: DetectionMatches,
    is_kept: NDArray[np.bool_],
    open_image: Callable[[Path], Raster],
) -> list[ErrorCrop]:
    """Crop around each example, with the ground truth and the detections selected by `is_kept` `[D]`."""
    windows = [_compute_crop_window(example.corners) for example in examples]
    jpegs = [""] * len(examples)
    for scene_index in {example.scene_index for example in examples}:
        if (image := matches.scenes[scene_index].image) is None:
            continue
        indices = [index for index, example in enumerate(examples) if example.scene_index == scene_index]
        try:
            with open_image(image) as raster:
                for index in indices:
                    x, y, size = windows[index]
                    x, y = max(0, min(x, raster.width - size)), max(0, min(y, raster.height - size))
                    windows[index] = (x, y, size)
                    pixels = make_tile(convert_to_rgb(raster.read(x, y, size, size)), size, CROP_SIZE)
                    jpegs[index] = base64.b64encode(encode_jpeg(pixels, quality=80)).decode()
        except (UserError, OSError) as error:
            logger.warning("the report has no crops from %s: %s", image, error)

    crops, detections = [], matches.detections[is_kept]
    for example, window, jpeg in zip(examples, windows, jpegs, strict=True):
        x, y = example.corners.mean(axis=0)
        location = f"{matches.scenes[example.scene_index].name} at {x:.0f}, {y:.0f}"
        polygon = "".join(_format_svg_polygons(example.corners[None], window))
        object_polygons, detection_polygons = (
            _format_svg_polygons(boxes.corners[boxes.scene_indices == example.scene_index], window)
            for boxes in (matches.ground_truth, detections)
        )
        crops.append(ErrorCrop(example, location, jpeg, polygon, object_polygons, detection_polygons))
    return crops


def _compute_crop_window(corners: FloatArray) -> tuple[int, int, int]:
    size = int(np.clip(_CONTEXT_RATIO * np.ptp(corners, axis=0).max(), _MIN_WINDOW_SIZE, 4096))
    x, y = corners.mean(axis=0) - size / 2
    return round(x), round(y), size


def _format_svg_polygons(corners: FloatArray, window: tuple[int, int, int]) -> list[str]:
    crop_corners = (corners - window[:2]) * CROP_SIZE / window[2]
    bounds = compute_axis_aligned_bounds(crop_corners)
    is_visible = (bounds[:, :2] < CROP_SIZE).all(axis=1) & (bounds[:, 2:] > 0).all(axis=1)
    return [" ".join(f"{x:.1f},{y:.1f}" for x, y in box) for box in crop_corners[is_visible].tolist()]
