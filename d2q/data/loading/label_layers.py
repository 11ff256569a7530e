"""Vector layers as label sources, and the merging of several layers' features on one image."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from d2q.data.diagnostics import Diagnostic
from d2q.data.filesystem import parse_scene_stem
from d2q.data.formats.annotations import ImageAnnotations, is_flag_set, is_region_class
from d2q.data.formats.errors import wrap_parse_errors
from d2q.data.formats.vector import VectorFeatures
from d2q.data.formats.vector_attributes import (
    CLASS_FIELDS,
    LAYER_NAME_FIELD,
    SPLIT_FIELDS,
    find_image_fields,
    resolve_feature_classes,
)
from d2q.data.formats.vector_projection import GeoreferencedExtent, VectorLayer
from d2q.data.loading.image_index import ImageIndex, ImageReference
from d2q.data.loading.pairing import are_boxes_equal
from d2q.data.loading.records import DatasetRecord
from d2q.data.split_names import parse_declared_split
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray
from d2q.geometry.overlap import BoxIndex, IndexArray

_DUPLICATE_IOU_THRESHOLD = 0.5  # as in evaluation
_REPROJECTION_TOLERANCE = 0.1  # px; bounds the error from saving a layer in another CRS


@dataclass(eq=False)
class LabelLayer:
    features: VectorFeatures
    directory_parts: tuple[str, ...]  # its directory, relative to the dataset root
    split: str | None
    class_field: str | None
    single_class: str | None = None
    is_per_image: bool = False  # it has the name of an image that it intersects
    is_class_layer: bool = False  # its name is the class of all its features

    def __post_init__(self) -> None:
        self.normalized_name = unicodedata.normalize("NFC", self.features.name).casefold()
        self.vector_layer, self.is_assigned = VectorLayer(self.features), np.zeros(len(self.features), bool)
        # Per feature, an index into the distinct image paths that the features declare; 0 for none.
        self._path_indices: NDArray[np.int64] | None = None
        self._path_indices_by_image: dict[Path, list[int]] = defaultdict(list)

    @property
    def has_class_field(self) -> bool:
        """Whether the layer has an explicit class source, which identifies it as labels."""
        fields = (self.class_field.lower(),) if self.class_field else CLASS_FIELDS
        uses_layer_name = self.class_field == LAYER_NAME_FIELD or is_region_class(self.normalized_name)
        return uses_layer_name or bool(self.features.find_field(fields))

    @property
    def has_image_references(self) -> bool:
        return self._path_indices is not None

    def bind_to_images(self, records_by_stem: Mapping[str, list[DatasetRecord]]) -> None:
        """Restrict each feature to the image that its attributes name, if any, as in xView."""
        for field in find_image_fields(self.features):
            values = ["" if value is None else str(value) for value in self.features.get_column(field)]
            path_indices = {path: index for index, path in enumerate(dict.fromkeys(["", *values]))}
            references = [
                ImageReference(
                    self.features.path, self.directory_parts, (parse_scene_stem(path),), path, self.split
                )
                for path in path_indices
            ]
            stems = dict.fromkeys(reference.stems[0] for reference in references)
            if records := [record for stem in stems for record in records_by_stem.get(stem, ())]:
                image_index = ImageIndex(records, references)
                for index, reference in enumerate(references):
                    for record in image_index.find_match(reference).records:
                        self._path_indices_by_image[record.image_path].append(index)
                self._path_indices = np.array([path_indices[value] for value in values])
                return

    def project_features(self, image: Path, extent: GeoreferencedExtent) -> "ProjectedFeatures":
        indices, corners = self.vector_layer.project_boxes(extent)
        if self._path_indices is not None:
            path_indices = [0, *self._path_indices_by_image.get(image, ())]
            is_on_image = np.isin(self._path_indices[indices], path_indices)
            indices, corners = indices[is_on_image], corners[is_on_image]
        self.is_assigned[indices] = True
        return ProjectedFeatures(self, indices, corners)

    @cached_property
    def class_names(self) -> NDArray[np.object_]:
        return resolve_feature_classes(
            self.features, self.class_field, self.is_class_layer, self.single_class
        )

    @property
    def is_named_for_class(self) -> bool:
        return {name.casefold() for name in set(self.class_names)} == {self.normalized_name}

    @cached_property
    def is_region_feature(self) -> NDArray[np.bool_]:
        region_names = set(filter(is_region_class, set(self.class_names.tolist())))
        if not region_names:
            return np.zeros(len(self.class_names), bool)
        return np.isin(self.class_names, list(region_names))

    @property
    def is_region_layer(self) -> bool:
        try:
            return bool(len(self.features) and self.is_region_feature.all())
        except UserError:  # reported when the annotations are read
            return False

    @cached_property
    def difficult(self) -> NDArray[np.bool_]:
        field = self.features.find_field(("difficult",))
        if field is None:
            return np.zeros(len(self.features), bool)
        return np.array(list(map(is_flag_set, self.features.get_column(field))), bool)

    @cached_property
    def declared_splits(self) -> NDArray[np.object_] | None:
        if not (field := self.features.find_field(SPLIT_FIELDS)):
            return None
        return np.array([parse_declared_split({"split": value}) for value in self.features.get_column(field)])


class ProjectedFeatures(NamedTuple):
    """A layer's features on one image."""

    layer: LabelLayer
    feature_indices: NDArray[np.int64]  # [N]
    corners: FloatArray  # [N, 4, 2], in pixels

    @property
    def class_names(self) -> NDArray[np.object_]:
        return self.layer.class_names[self.feature_indices]

    def get_splits(self) -> set[str]:
        splits = self.layer.declared_splits
        declared = () if splits is None else splits[self.feature_indices].tolist()
        return set(filter(None, {self.layer.split, *declared}))


def merge_layers(
    extent: GeoreferencedExtent,
    projections: Sequence[ProjectedFeatures],
    is_partially_labeled: bool,
    image: Path | None,
) -> ImageAnnotations:
    """Merge `projections` without duplicates. Layers with a `score` field have the lowest priority."""
    regions, diagnostics = [], []
    merged: list[ProjectedFeatures] = []
    projections_by_name: dict[str, ProjectedFeatures] = {}
    by_priority = sorted(projections, key=lambda projection: "score" in projection.layer.features.fields)
    for layer, indices, corners in by_priority:
        is_region = layer.is_region_feature[indices]
        regions += [layer.vector_layer.project_geometry(extent, i) for i in indices[is_region].tolist()]
        is_partially_labeled |= bool(layer.is_region_feature.any())
        current = ProjectedFeatures(layer, indices[~is_region], corners[~is_region])
        if (earlier := projections_by_name.setdefault(layer.normalized_name, current)).layer is not layer:
            _require_same_objects(earlier, current)
        is_duplicate = np.zeros(len(current.feature_indices), bool)
        for earlier in merged:
            if (duplicates := _find_duplicate_features(earlier, current) & ~is_duplicate).any():
                location = f"{layer.features}, beside {earlier.layer.features}"
                diagnostics.append(Diagnostic("repeated-feature", location, int(duplicates.sum())))
                is_duplicate |= duplicates
        keep = ~is_duplicate
        merged.append(ProjectedFeatures(layer, current.feature_indices[keep], current.corners[keep]))
    with wrap_parse_errors(projections[0].layer.features.__str__):
        annotations = ImageAnnotations.from_arrays(
            np.concatenate([projection.corners for projection in merged]),
            np.concatenate([projection.class_names for projection in merged]),
            np.concatenate([projection.layer.difficult[projection.feature_indices] for projection in merged]),
        )
    # An empty region means that the annotated region lies entirely in other images.
    annotations.regions = regions or [shapely.Polygon()] * is_partially_labeled
    annotations.diagnostics, annotations.gsd = diagnostics, extent.georeference.compute_gsd(extent.size)
    return annotations


def _find_duplicate_features(earlier: ProjectedFeatures, later: ProjectedFeatures) -> NDArray[np.bool_]:
    """Return an `[N]` mask of the boxes of `later` that are also in `earlier`. Raise on class conflicts."""
    is_duplicate = np.zeros(len(later.feature_indices), bool)
    if not len(earlier.feature_indices) or not len(later.feature_indices):
        return is_duplicate
    earlier_indices, later_indices = _find_overlaps(earlier, later)
    is_same_class = earlier.class_names[earlier_indices] == later.class_names[later_indices]
    is_same_class |= later.layer.single_class is not None
    is_duplicate[later_indices[is_same_class]] = True
    # Nested objects of two classes, such as a field inside a running track, are allowed if each layer has
    # both objects or each layer is a single class.
    is_conflict = ~is_duplicate[later_indices] & ~np.isin(earlier_indices, earlier_indices[is_same_class])
    if is_conflict.any() and not (earlier.layer.is_named_for_class and later.layer.is_named_for_class):
        first, second = (
            f"{projection.class_names[index]!r} in {projection.layer.features} "
            f"(polygon {projection.feature_indices[index] + 1})"
            for projection, indices in ((earlier, earlier_indices), (later, later_indices))
            for index in indices[is_conflict][:1]
        )
        raise UserError(
            f"one object is {first} and {second}. Conflicting pairs with an IoU above "
            f"{_DUPLICATE_IOU_THRESHOLD}: {is_conflict.sum()}; correct or delete one of each, or put both "
            "in one layer to keep them"
        )
    return is_duplicate


def _find_overlaps(first: ProjectedFeatures, second: ProjectedFeatures) -> tuple[IndexArray, IndexArray]:
    """Return the index pairs into `first` and `second` with an IoU above `_DUPLICATE_IOU_THRESHOLD`."""
    first_boxes = BoxIndex(first.corners, np.zeros_like(first.feature_indices))
    second_boxes = BoxIndex(second.corners, np.zeros_like(second.feature_indices))
    pairs = []
    for batch in first_boxes.query_candidate_pairs(second_boxes, np.arange(len(first.feature_indices))):
        ious = first_boxes.compute_ious(second_boxes, *batch, _DUPLICATE_IOU_THRESHOLD)
        pairs.append(np.stack(batch)[:, ious > _DUPLICATE_IOU_THRESHOLD])
    first_indices, second_indices = np.concatenate(pairs, axis=1)
    return first_indices, second_indices


def _require_same_objects(first: ProjectedFeatures, second: ProjectedFeatures) -> None:
    """Layers with the same name are versions, and merging them would restore deleted features."""
    if not are_boxes_equal(
        first.corners, first.class_names, second.corners, second.class_names, _REPROJECTION_TOLERANCE
    ):
        raise UserError(
            f"{first.layer.features} and {second.layer.features} are two versions of one layer; keep one, or "
            "pass it instead of the directory"
        )
