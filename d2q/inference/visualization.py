"""Drawing detections on their image."""

import cv2
import numpy as np

from d2q.data.raster.channels import Image, convert_to_rgb
from d2q.data.raster.reader import ImageLike, open_raster
from d2q.data.structures import Detections
from d2q.serialization.metadata import ModelMetadata
from d2q.visualization import draw_boxes

VISUALIZATION_DIRECTORY_NAME = "pictures"
MAX_VISUALIZATION_SIZE = 8192  # px; a larger image is downsampled
_MIN_VISUALIZATION_SIZE = 800  # px; a smaller image is upsampled, so that lines do not hide its objects


def draw_detections(
    image: ImageLike,
    detections: Detections,
    card: ModelMetadata,
    points: bool = False,
    max_size: int = MAX_VISUALIZATION_SIZE,
) -> Image:
    """Return RGB `[H, W, 3]`: `image` in the model's bands, with boxes and, if `points`, point sets."""
    with open_raster(image, card.bands, card.radiometry) as raster:
        size = np.array([raster.width, raster.height])
        scale = np.clip(size.max(), _MIN_VISUALIZATION_SIZE, max_size) / size.max()
        width, height = np.maximum((size * scale).round(), 1).astype(int).tolist()
        output_size = (width, height) if scale < 1 else None
        pixels = convert_to_rgb(raster.read(0, 0, raster.width, raster.height, output_size))
    if scale > 1:
        pixels = np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC))
    scale_xy = (width, height) / size
    corners, scores = detections.corners * scale_xy, detections.scores
    point_sets = detections.points * scale_xy if points and detections.points is not None else None
    labels, class_names, heading_classes = (
        detections.labels,
        detections.class_names,
        detections.heading_classes,
    )
    return draw_boxes(
        pixels, corners, labels, class_names, scores, point_sets, heading_classes=heading_classes
    )
