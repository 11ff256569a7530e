"""Problems found while reading a dataset, by kind."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from d2q.errors import UserError

logger = logging.getLogger(__name__)

# What each kind counts, and how it is handled.
DIAGNOSTIC_DESCRIPTIONS = {
    "orphan-image": "images without a label file, skipped",
    "background-image": "images without a YOLO label file, treated as background",
    "orphan-label": "labels without an image, skipped",
    "unpaired-labels": "label directories and files in which no label has an image",
    "no-labels": "datasets without any labels that d2q reads",
    "empty-validation": "validation splits without objects, on which no model can be chosen",
    "missing-split": "splits that the YAML names and that do not exist; d2q will create a holdout split",
    "own-result": "unmodified outputs of d2q, which are not labels, skipped",
    "unused-file": "files that the YAML does not reference, skipped",
    "other-layer": "vector layers without a class field that seem not to be labels, skipped",
    "repeated-feature": "features on an object that another layer also contains, counted once",
    "missing-image": "scenes without an image, which can be scored on but not trained on",
    "duplicate-stem": "duplicate stems",
    "unlisted": "scenes in no split list, skipped",
    "missing-scene": "listed scenes that are missing",
    "shared-scene": "scenes that are in the training split and in another",
    "shared-ground": "scenes that overlap the training split on the ground, which inflates their scores",
    "unknown-file": "files that are neither images nor labels in a format that d2q reads, skipped",
    "zero-area": "zero-area boxes, skipped",
    "zero-area-scored": "zero-area boxes, which count as false negatives",
    "duplicate-object": "objects that repeat another exactly, kept",
    "all-upright": "boxes of a split in which none is rotated, as in an export that lost the angles, kept",
    "tile-scrap": "truncated objects in devkit tiles (flag 2), skipped",
    "other-shape": "shapes that are not boxes or polygons, skipped",
    "outside-image": "features that lie outside their image, skipped",
    "outside-region": "objects outside the labeled region, neither trained on nor scored",
    "size-mismatch": "label files that state another size than their image has",
    "unnamed-classes": "classes named by their indices, because there is no YAML or classes.txt",
    "similar-classes": "class names that differ only in case or separators, kept separate",
    "not-retained": "objects too large to be assigned to any tile",
    "ambiguous-label": "labels or listed scenes with two candidates that differ",
    "malformed-label": "malformed label files",
    "unreadable-image": "unreadable images",
}
FATAL_DIAGNOSTIC_KINDS = (
    "malformed-label",
    "ambiguous-label",
    "unreadable-image",
    "unpaired-labels",
    "no-labels",
    "empty-validation",
)


class Diagnostic(NamedTuple):
    kind: str  # a key of DIAGNOSTIC_DESCRIPTIONS
    location: str  # the file or scene, with any detail
    occurrence_count: int = 1


class DiagnosticCollector(list[Diagnostic]):
    """With `continue_on_error`, fatal errors are collected too, so that one pass reports all of them."""

    def __init__(self, continue_on_error: bool = False) -> None:
        self.continue_on_error = continue_on_error

    @contextmanager
    def capture_errors(self, kind: str) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            if not self.continue_on_error:
                raise
            self.append(Diagnostic(kind, str(error)))


def log_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    """Log one warning per kind, with the total count and the first location."""
    by_kind = defaultdict(list)
    for diagnostic in diagnostics:
        by_kind[diagnostic.kind].append(diagnostic)
    for kind, group in by_kind.items():
        count = sum(diagnostic.occurrence_count for diagnostic in group)
        hint = "; `d2q check` lists the rest" if len(group) > 1 else ""
        logger.warning("%s: %s (%s%s)", DIAGNOSTIC_DESCRIPTIONS[kind], f"{count:,}", group[0].location, hint)
