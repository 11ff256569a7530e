"""Validation shared by the result readers."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from d2q.data.formats.errors import ParseError
from d2q.data.structures import Detections


def build_detections(
    corners: ArrayLike, scores: ArrayLike, names: list[str], heading_classes: Collection[str] = ()
) -> Detections:
    """Build detections from parsed `corners` `[N, 4, 2]` in px, `scores` `[N]` and N class `names`."""
    class_names, labels = np.unique(np.array(names, object), return_inverse=True)
    corners, scores = np.array(corners, float).reshape(-1, 4, 2), np.array(scores, float)
    if not np.isfinite(corners).all() or not np.isfinite(scores).all():
        raise ParseError("a score or a corner is missing, or is not a finite number")
    return Detections(
        corners, scores, labels.astype(np.int64), tuple(class_names), None, tuple(heading_classes)
    )
