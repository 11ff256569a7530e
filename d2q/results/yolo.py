"""YOLO OBB results: one text file per image, with a score after each box."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from d2q.data.formats.errors import ParseError, parse_items, wrap_parse_errors
from d2q.data.formats.yolo import find_class_names, format_yolo_labels
from d2q.data.parsers import read_text
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.results.parsing import build_detections

YOLO_CLASSES_FILE_NAME = "classes.yaml"


def read_yolo(path: Path, image_path: Path | None) -> Detections:
    """Read the boxes in `path`, and scale them to the pixels of `image_path`."""
    from d2q.data.raster.reader import read_image_size  # imports OpenCV, which other formats do not need

    if image_path is None or (names := find_class_names(path.parent)) is None:
        raise UserError(f"{path}: YOLO results need their image, and a {YOLO_CLASSES_FILE_NAME} beside them")
    rows: list[list[float]] = []

    def parse_line(line: str) -> None:
        if values := list(map(float, line.split())):
            if len(values) != 10 or not 0 <= values[0] < len(names):
                raise ParseError("expected a valid class index, 8 normalized coordinates and a score")
            rows.append(values)

    parse_items(path, "line", read_text(path).splitlines(), parse_line)
    with wrap_parse_errors(path.__str__):
        corners = np.reshape([row[1:9] for row in rows], (-1, 4, 2)) * read_image_size(image_path)
        return build_detections(corners, [row[9] for row in rows], [str(names[int(row[0])]) for row in rows])


def write_yolo(path: Path, detections: Detections, size: tuple[int, int]) -> None:
    """Write `detections`, normalized by the image's `size` (width, height)."""
    labels, scores = detections.labels.tolist(), detections.scores.tolist()
    path.write_text(format_yolo_labels(detections.corners, labels, size, scores), encoding="utf-8")


def write_yolo_class_names(directory: Path, class_names: Sequence[str]) -> None:
    text = yaml.safe_dump({"names": dict(enumerate(class_names))}, allow_unicode=True)
    (directory / YOLO_CLASSES_FILE_NAME).write_text(text, encoding="utf-8")
