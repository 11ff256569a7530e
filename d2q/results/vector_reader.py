"""The reader of GeoJSON and GeoPackage results."""

from pathlib import Path

import numpy as np

from d2q.data.filesystem import parse_scene_stem
from d2q.data.formats.errors import wrap_parse_errors
from d2q.data.formats.vector import read_layers
from d2q.data.formats.vector_projection import GeoreferencedExtent, VectorLayer
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.geometry.boxes import orient_clockwise
from d2q.results.parsing import build_detections


class VectorResultReader:
    """Projects the boxes in the first layer of `path` into the pixels of georeferenced images."""

    def __init__(self, path: Path) -> None:
        self.features = features = read_layers(path)[0]
        if len(features) and not {"class", "score"} <= set(features.fields):
            raise UserError(f"{features} holds no results: it needs the fields class and score")
        self.layer, self.has_acquisitions = VectorLayer(features), "survey" in features.fields
        self.class_names = np.array(features.get_column("class"), object)
        self.scores = np.array(features.get_column("score"), object)
        has_heading = np.isfinite(self.layer.headings)
        heading_classes = set(self.class_names[has_heading]) - set(self.class_names[~has_heading])
        self.heading_classes = sorted(map(str, heading_classes))
        source_images = features.get_column("source_image")
        stems = {image: parse_scene_stem(image or "") for image in set(source_images)}
        self.source_stems = np.array([stems[image] for image in source_images], object)
        self.source_scene_names = set(filter(None, stems.values()))

    def read_scene(self, name: str | None, image_path: Path | None) -> Detections:
        """Return the boxes of the scene `name`, or all boxes on the image if `name` is None."""
        if image_path is None:
            raise UserError(f"{self.features}: vector results need their image, which was not found")
        extent = GeoreferencedExtent.from_image_or_raise(image_path, self.features)
        rows, corners = self.layer.project_boxes(extent)
        if name is not None:
            centers = corners.mean(axis=1)
            keep = ((centers >= 0) & (centers < extent.size)).all(axis=1) | (self.source_stems[rows] == name)
            if self.has_acquisitions:
                acquisitions = np.array(self.features.get_column("survey"), object)
                keep &= np.isin(acquisitions[rows], acquisitions[self.source_stems == name][:1])
            rows, corners = rows[keep], corners[keep]
        with wrap_parse_errors(self.features.__str__):
            names = list(map(str, self.class_names[rows]))
            return build_detections(
                orient_clockwise(corners), self.scores[rows].tolist(), names, self.heading_classes
            )
