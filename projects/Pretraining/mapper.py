"""Pretraining's mapper and photometric augmentation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.data import transforms as T

from d2q.data.tiling.grid import Image
from d2q.data.tiling.sampling import Tile
from d2q.engine import TrainingMapper
from d2q.geometry.boxes import convert_boxes_to_corners, convert_corners_to_boxes
from projects.Pretraining.scenes.scene import CLASS_NAMES, NO_HEADING_OFFSET

_ROUND_CLASS_LABELS = [CLASS_NAMES.index(name) for name in ("storage-tank", "roundabout")]


class PretrainingMapper(TrainingMapper):
    """Decodes `NO_HEADING_OFFSET`, and gives round objects axis-aligned boxes, since they have no angle."""

    def __call__(self, tiles: Sequence[Tile]) -> dict[str, Any]:
        sample = super().__call__(tiles)
        instances = sample["instances"]
        instances.gt_has_heading = instances.gt_classes < NO_HEADING_OFFSET
        instances.gt_classes %= NO_HEADING_OFFSET
        is_round = np.isin(instances.gt_classes.numpy(), _ROUND_CLASS_LABELS)
        if is_round.any():
            boxes = convert_corners_to_boxes(instances.gt_corners[is_round].double().numpy())
            boxes[:, 2:4], boxes[:, 4] = boxes[:, 2:4].mean(axis=1, keepdims=True), 0
            instances.gt_corners[is_round] = torch.from_numpy(convert_boxes_to_corners(boxes)).float()
        return sample


class RandomSensor(T.Augmentation):
    """Varies saturation, contrast and sharpness, because the real images come from only a few cameras."""

    def get_transform(self, image: Image) -> T.Transform:
        saturation = 0 if np.random.rand() < 0.08 else np.random.uniform(0.6, 1.3)
        contrast, mean = np.random.uniform(0.65, 1.2), image[::8, ::8].mean()
        mixing = contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
        matrix = np.column_stack([mixing, np.full(3, mean * (np.random.uniform(0.7, 1) - contrast))])
        sharpening = np.random.choice([0, np.random.uniform(-1, 1.5)])  # negative values blur
        return T.ColorTransform(partial(_apply_sensor, matrix=matrix, sharpening=sharpening))


def _apply_sensor(image: Any, matrix: np.ndarray, sharpening: float) -> Image:
    if sharpening:
        image = cv2.addWeighted(image, 1 + sharpening, cv2.GaussianBlur(image, (3, 3), 0), -sharpening, 0)
    return np.asarray(cv2.transform(image, matrix), np.uint8)
