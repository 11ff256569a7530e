"""Pairing of vector layers with images by footprint. Names and directories only resolve ambiguities."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import shapely

from d2q.data.diagnostics import Diagnostic, DiagnosticCollector
from d2q.data.filesystem import remove_redundant_rasters
from d2q.data.formats.annotations import AnnotationSource, is_region_class
from d2q.data.formats.vector_attributes import DEFAULT_CLASS_NAME, LAYER_NAME_FIELD
from d2q.data.formats.vector_projection import GeoreferencedExtent
from d2q.data.loading.image_index import compute_directory_key
from d2q.data.loading.label_layers import LabelLayer, ProjectedFeatures, merge_layers
from d2q.data.loading.pairing import are_images_equivalent
from d2q.data.loading.records import DatasetRecord
from d2q.data.split_names import is_split_compatible, parse_split_name
from d2q.errors import UserError
from d2q.geometry.crs import WGS84, get_crs_name

logger = logging.getLogger(__name__)

_MIN_FOOTPRINT_OVERLAP = 0.9  # intersection over the smaller footprint, for two acquisitions of one area
_AUXILIARY_LAYER_PATTERN = re.compile(
    r"(.*[-_ ])?(aois?|rois?|boundary|boundaries|extent|footprints?|index|grid)"
)
_GENERIC_LAYER_NAME_PATTERN = re.compile(r"(labels?|annotations?|boxes|objects)[-_ \d]*")


@dataclass(eq=False)
class _GeoreferencedImage:
    record: DatasetRecord
    extent: GeoreferencedExtent
    projected_features: list[ProjectedFeatures] = field(default_factory=list)
    has_per_image_layer: bool = False

    def is_compatible_with(self, layer: LabelLayer) -> bool:
        return is_split_compatible(self.record.split, layer.split)


def pair_by_footprint(
    records: list[DatasetRecord], layers: Sequence[LabelLayer], diagnostics: DiagnosticCollector
) -> tuple[list[DatasetRecord], list[DatasetRecord]]:
    """Return the pairs and the unpaired image `records`."""
    images = _read_georeferenced_images(records, diagnostics)
    images_by_name, records_by_stem = defaultdict(list), defaultdict(list)
    for image in images:
        records_by_stem[image.record.stem].append(image.record)
        for name in {image.record.stem.casefold(), image.record.image_path.name.casefold()}:
            images_by_name[name].append(image)
    for layer in layers:
        with diagnostics.capture_errors("malformed-label"):
            layer.bind_to_images(records_by_stem)
            candidates = images_by_name.get(layer.normalized_name, [])
            for image, projection in _find_intersecting_images(layer, candidates):
                image.projected_features.append(projection)
                image.has_per_image_layer = layer.is_per_image = True
    layers = _exclude_auxiliary_layers(layers, diagnostics)
    get_footprint_index = cache(partial(_build_footprint_index, images))
    for layer in [layer for layer in layers if not layer.is_assigned.all()]:
        with diagnostics.capture_errors("malformed-label"):
            tree = get_footprint_index(layer.features.crs)
            indices = tree.query(shapely.linestrings(layer.features.extent))
            candidates = [images[index] for index in np.sort(indices)]
            if layer.is_per_image:  # may extend to an adjacent image, but not to one with its own layer
                candidates = [image for image in candidates if not image.has_per_image_layer]
            is_unassigned = ~layer.is_assigned
            for image, projection in _find_intersecting_images(layer, candidates):
                if is_unassigned[projection.feature_indices].any():
                    image.projected_features.append(projection)
    labeled_images = [image for image in images if image.projected_features]
    _mark_class_layers(layers, labeled_images, images_by_name.keys())
    with diagnostics.capture_errors("ambiguous-label"):
        _reject_ambiguous_acquisitions(labeled_images)
        _reject_ambiguous_image_names(labeled_images)
    _report_unassigned_features(layers, records, images, diagnostics)
    pairs = []
    # A region layer bounds every layer that shares an image with it, on all of that layer's images.
    region_layers = {layer for layer in layers if not layer.is_per_image and layer.is_region_layer}
    layers_by_image = {image: {item.layer for item in image.projected_features} for image in labeled_images}
    layer_groups = layers_by_image.values()
    partially_labeled_layers = set().union(
        *(group for group in layer_groups if not group.isdisjoint(region_layers))
    )
    for image in labeled_images:
        with diagnostics.capture_errors("malformed-label"):
            is_partially_labeled = not partially_labeled_layers.isdisjoint(layers_by_image[image])
            pairs.append(_build_paired_record(image, is_partially_labeled))
    paired_ids = {id(image.record) for image in labeled_images}
    return pairs, [record for record in records if id(record) not in paired_ids]


def _read_georeferenced_images(
    records: list[DatasetRecord], diagnostics: DiagnosticCollector
) -> list[_GeoreferencedImage]:
    images, distinct_paths = [], set(remove_redundant_rasters([record.image_path for record in records]))
    for record in (record for record in records if record.image in distinct_paths):
        with diagnostics.capture_errors("unreadable-image"):
            if extent := GeoreferencedExtent.from_image(record.image_path):
                images.append(_GeoreferencedImage(record, extent))
    return images


def _exclude_auxiliary_layers(
    layers: Sequence[LabelLayer], diagnostics: DiagnosticCollector
) -> list[LabelLayer]:
    """Exclude layers that are not labels, such as an area boundary or a raster tile index."""
    has_explicit_labels = any(
        (layer.has_class_field or layer.is_per_image) and not is_region_class(layer.normalized_name)
        for layer in layers
    )

    def is_label_layer(layer: LabelLayer) -> bool:
        if layer.has_class_field or layer.is_per_image or not len(layer.features):
            return True
        return not (
            has_explicit_labels
            or _AUXILIARY_LAYER_PATTERN.fullmatch(layer.normalized_name)
            or layer.features.fields == ("location",)
            or {"error", "predicted_class"} <= set(layer.features.fields)  # an evaluation's errors
        )

    diagnostics += [
        Diagnostic("other-layer", str(layer.features)) for layer in layers if not is_label_layer(layer)
    ]
    return list(filter(is_label_layer, layers))


def _build_footprint_index(images: list[_GeoreferencedImage], crs: str | None) -> shapely.STRtree:
    def compute_diagonal(image: _GeoreferencedImage) -> shapely.Geometry | None:
        try:
            bounds = image.extent.compute_padded_bounds(crs)
        except UserError:  # such as a local coordinate system, which cannot be transformed to `crs`
            return None
        return shapely.linestrings(bounds) if np.isfinite(bounds).all() else None

    return shapely.STRtree(list(map(compute_diagonal, images)))


def _find_intersecting_images(
    layer: LabelLayer, images: list[_GeoreferencedImage]
) -> list[tuple[_GeoreferencedImage, ProjectedFeatures]]:
    """Return the images that `layer` intersects, preferring those under its own directory location."""
    directory_tokens = set(compute_directory_key(layer.directory_parts))
    images = [image for image in images if image.is_compatible_with(layer)]
    local_images = [
        image
        for image in images
        if directory_tokens <= set(compute_directory_key(image.record.directory_parts))
    ]
    for candidates in (local_images, images):
        matches = []
        for image in candidates:
            projection = layer.project_features(image.record.image_path, image.extent)
            if len(projection.feature_indices) or not len(layer.features):
                matches.append((image, projection))
        if matches:
            return matches
    return []


def _mark_class_layers(
    layers: Sequence[LabelLayer], images: list[_GeoreferencedImage], image_file_names: Set[str]
) -> None:
    """Set `is_class_layer` if several layers share a file or an image and their names can be classes."""
    named_splits = set(filter(None, (parse_split_name(layer.normalized_name) for layer in layers)))
    candidates = {
        layer
        for layer in layers
        if layer.normalized_name not in image_file_names
        and not _GENERIC_LAYER_NAME_PATTERN.fullmatch(layer.normalized_name)
        # Without other split names, "train" may be a class.
        and not (parse_split_name(layer.normalized_name) and named_splits != {"train"})
        and not is_region_class(layer.normalized_name)
    }
    groups: dict[object, set[LabelLayer]] = defaultdict(set)
    for layer in candidates:
        groups[layer.features.path].add(layer)
    for image in images:
        groups[image] = candidates.intersection(item.layer for item in image.projected_features)
    if any(len({layer.normalized_name for layer in group}) > 1 for group in groups.values()):
        for layer in candidates:
            layer.is_class_layer = True
        return
    classless = [
        layer
        for layer in candidates
        if not (layer.features.fields or layer.class_field or layer.single_class)
    ]
    if len({layer.normalized_name for layer in classless}) > 1:
        message = "The layers have no class field, so all objects are %r; --class-field %s uses layer names"
        logger.info(message, DEFAULT_CLASS_NAME, LAYER_NAME_FIELD)


def _reject_ambiguous_acquisitions(images: list[_GeoreferencedImage]) -> None:
    """Raise if two images of the same area both intersect two layers that contain the same class."""
    images = [
        image for image in images if len(image.projected_features) > 1 and not image.has_per_image_layer
    ]
    for first, second in _find_overlapping_footprints(list(filter(_find_conflicting_layers, images))):
        raise UserError(
            f"{first.record.image} and {second.record.image} cover the same area, and "
            f"{' and '.join(_find_conflicting_layers(first))} label it; name each layer after its image, "
            "or put each pair in a separate directory"
        )


def _reject_ambiguous_image_names(images: list[_GeoreferencedImage]) -> None:
    """Raise if a layer or a feature references a name shared by two different images of the same area."""
    stem_counts = Counter(image.record.stem for image in images)
    same_stem_images = [image for image in images if stem_counts[image.record.stem] > 1]
    for first, second in _find_overlapping_footprints(same_stem_images):
        second_indices = {item.layer: item.feature_indices for item in second.projected_features}
        for layer, indices, _ in first.projected_features if first.record.stem == second.record.stem else ():
            if (
                (layer.is_per_image or layer.has_image_references)
                and np.isin(indices, second_indices.get(layer, [])).any()
                and not are_images_equivalent(first.record.image_path, second.record.image_path)
            ):
                raise UserError(
                    f"{layer.features} names an image that matches both {first.record.image} and "
                    f"{second.record.image}; declare the image's path in a field named image, or put each "
                    "image and its layer in a separate directory"
                )


def _find_overlapping_footprints(
    images: list[_GeoreferencedImage],
) -> Iterator[tuple[_GeoreferencedImage, _GeoreferencedImage]]:
    images = [image for image in images if image.extent.georeference.crs]
    extents = [image.extent for image in images]
    footprints = np.array(
        [extent.georeference.compute_boundary_polygon(extent.size, WGS84) for extent in extents], object
    )
    for first, second in shapely.STRtree(footprints).query(footprints).T.tolist() if images else ():
        footprint, other = footprints[first], footprints[second]
        min_intersection = _MIN_FOOTPRINT_OVERLAP * min(footprint.area, other.area)
        if first < second and (footprint & other).area > min_intersection:
            yield images[first], images[second]


def _find_conflicting_layers(image: _GeoreferencedImage) -> list[str]:
    layers_by_class: dict[str, dict[str, str]] = defaultdict(dict)
    for layer, indices, _ in image.projected_features:
        for name in () if layer.has_image_references else set(layer.class_names[indices]):
            layers_by_class[name].setdefault(layer.normalized_name, str(layer.features))
    return next((list(layers.values())[:2] for layers in layers_by_class.values() if len(layers) > 1), [])


def _report_unassigned_features(
    layers: Sequence[LabelLayer],
    records: list[DatasetRecord],
    images: list[_GeoreferencedImage],
    diagnostics: DiagnosticCollector,
) -> None:
    records_by_stem = {record.stem.casefold(): record for record in records}
    per_image_directories = {layer.features.path.parent for layer in layers if layer.is_per_image}
    is_any_assigned = any(layer.is_assigned.any() for layer in layers)
    for layer in layers:
        features, unassigned_count = layer.features, int((~layer.is_assigned).sum())
        diagnostics += features.diagnostics
        if not unassigned_count:
            continue
        record = records_by_stem.get(layer.normalized_name)
        if unassigned_count < len(features):
            diagnostics.append(Diagnostic("outside-image", str(features), unassigned_count))
        elif records and (record or not is_any_assigned):
            with diagnostics.capture_errors("malformed-label"):
                _raise_unassigned_layer_error(layer, record or (images[0].record if images else records[0]))
        else:
            kind = "orphan-label" if features.path.parent in per_image_directories else "unpaired-labels"
            diagnostics.append(Diagnostic(kind, str(features)))


def _raise_unassigned_layer_error(layer: LabelLayer, record: DatasetRecord) -> None:
    features = layer.features
    extent = GeoreferencedExtent.from_image_or_raise(record.image_path, features)
    if extent.georeference.crs is None and features.crs:
        raise UserError(
            f"{record.image} has no coordinate system, so {features}, which is in "
            f"{get_crs_name(features.crs)}, cannot be projected onto it; add a .prj or .aux.xml sidecar file"
        )
    crs_name = get_crs_name(features.crs) if features.crs else "the image's own CRS"
    raise UserError(
        f"{features}: none of its {len(features)} polygons lies in an image, such as {record.image}, "
        f"read as {crs_name}; export it with its CRS, or as longitude then latitude"
    )


def _build_paired_record(image: _GeoreferencedImage, is_partially_labeled: bool) -> DatasetRecord:
    splits = {split for projection in image.projected_features for split in projection.get_splits()}
    splits -= {image.record.split}
    if len(splits) > 1 or not all(is_split_compatible(image.record.split, split) for split in splits):
        split_names = " and ".join(sorted(filter(None, {*splits, image.record.split})))
        raise UserError(
            f"{image.record.image} is assigned to {split_names} by its directory and its labels, but an "
            "image can be in only one split; divide it, or omit the splits so that d2q holds out blocks"
        )
    first = image.projected_features[0].layer.features
    read_annotations = partial(merge_layers, image.extent, image.projected_features, is_partially_labeled)
    annotation = AnnotationSource(first.path, first.format, read_annotations)
    return image.record._replace(annotation=annotation, split=next(iter(splits), image.record.split))
