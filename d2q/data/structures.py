"""Scenes and datasets, which every label format is read into, and detections."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.diagnostics import Diagnostic
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray, compute_axis_aligned_bounds
from d2q.geometry.headings import compute_headings

_MAX_LISTED_CLASSES = 5
_MAX_LINEAR_SCAN_OBJECTS = 2000  # up to this count, a linear scan is as fast as an index


def compute_class_mask(class_names: Sequence[str], selected_names: Collection[str]) -> NDArray[np.bool_]:
    """`[num_classes]`: which of `class_names` are among `selected_names`."""
    return np.array([name in selected_names for name in class_names], bool)


@dataclass(frozen=True, eq=False)
class Scene:
    """One image and its objects, in image pixels."""

    name: str
    image: Path | None  # None if only the labels are available
    corners: FloatArray = field(default_factory=lambda: np.zeros((0, 4, 2)))  # [N, 4, 2], clockwise on screen
    labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # [N], class indices
    difficult: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    is_labeled: bool = True  # False in a test split whose labels are private
    region: shapely.Geometry | None = None  # the part to train or evaluate on; None is the whole image
    gsd: float | None = None  # ground sample distance in meters per pixel, if known

    @property
    def image_path(self) -> Path:
        """`image`; raises a `UserError` if there is none."""
        if self.image is None:
            raise UserError(f"the image of {self.name} is required, but was not found")
        return self.image

    def find_intersecting_objects(self, low: FloatArray, high: FloatArray) -> NDArray[np.int64]:
        """Return the ascending indices of objects whose bounds intersect the box `low` to `high` (x, y)."""
        if len(self.labels) <= _MAX_LINEAR_SCAN_OBJECTS:
            indices = np.arange(len(self.labels))
        else:
            order, left_edges, max_width = self._left_edge_index
            start, end = np.searchsorted(left_edges, [low[0] - max_width, high[0]])
            indices = np.sort(order[start:end])
        left, top, right, bottom = compute_axis_aligned_bounds(self.corners[indices]).T
        return indices[(right > low[0]) & (bottom > low[1]) & (left < high[0]) & (top < high[1])]

    @cached_property
    def _left_edge_index(self) -> tuple[NDArray[np.int64], FloatArray, float]:
        """The object indices sorted by left edge, the sorted left edges, and the maximum width."""
        left, _, right, _ = compute_axis_aligned_bounds(self.corners).T
        order = np.argsort(left)
        return order, left[order], float((right - left).max())

    def select_objects(self, selection: Any) -> "Scene":
        """Return a copy with the objects in `selection`, a boolean mask or indices."""
        corners, labels, difficult = (
            self.corners[selection],
            self.labels[selection],
            self.difficult[selection],
        )
        return replace(self, corners=corners, labels=labels, difficult=difficult)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Scenes by split, with the class names that their labels index."""

    class_names: tuple[str, ...]
    splits: dict[str, list[Scene]]
    protocol: str = "custom"  # a key of `protocols.PROTOCOLS`
    version: str | None = None  # the DOTA version whose class list this is, whatever the protocol
    subsets: dict[str, list[Scene]] = field(default_factory=dict)  # of the splits, such as test_inshore
    formats: tuple[str, ...] = ()
    problems: tuple[Diagnostic, ...] = ()
    label_files: tuple[Path, ...] = ()
    bands: tuple[int, ...] | None = None  # the bands to train on, if the dataset declares them
    heading_classes: tuple[str, ...] = ()  # those whose labels are known to have the front edge first

    def __repr__(self) -> str:
        splits = ", ".join(f"{len(scenes)} {name}" for name, scenes in self.splits.items())
        return f"<Dataset: {splits} scenes, {len(self.class_names)} classes>"

    def get_split(self, name: str) -> list[Scene]:
        """Return the scenes of a split or of a subset."""
        splits = self.splits | self.subsets
        if name not in splits:
            raise UserError(f"the dataset has no split {name!r}; it has {', '.join(splits)}")
        return splits[name]


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's boxes, in image pixels. Index it with a boolean mask or indices to select some."""

    corners: FloatArray  # [N, 4, 2]
    scores: FloatArray  # [N]
    labels: NDArray[np.int64]  # [N], indices into class_names
    class_names: tuple[str, ...]
    points: FloatArray | None = None  # [N, K, 2], the predicted point set that each box was fitted to
    heading_classes: tuple[str, ...] = ()  # those whose boxes have the front edge first

    @property
    def has_heading(self) -> NDArray[np.bool_]:
        """`[N]`: whether a box's edge from its first corner to its second is the object's front."""
        return compute_class_mask(self.class_names, self.heading_classes)[self.labels]

    @property
    def headings(self) -> FloatArray:
        """`[N]`, in degrees clockwise from the image's up, from 0 to 360; NaN for a class without heading."""
        return np.where(self.has_heading, compute_headings(self.corners), np.nan)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        counts = Counter(self.class_names[label] for label in self.labels.tolist())
        listing = [f"{count} {name}" for name, count in counts.most_common(_MAX_LISTED_CLASSES)]
        suffix = ", ..." * (len(counts) > _MAX_LISTED_CLASSES)
        return f"<{type(self).__name__}: {', '.join(listing) or 'none'}{suffix}>"

    def __getitem__(self, selection: Any) -> Self:
        selection = [selection] if isinstance(selection, int | np.integer) else selection
        points = None if self.points is None else self.points[selection]
        corners, scores, labels = self.corners[selection], self.scores[selection], self.labels[selection]
        return replace(self, corners=corners, scores=scores, labels=labels, points=points)
