"""The output files of a prediction. Only this step depends on the output format."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import shapely

from d2q.data.filesystem import normalize_scene_name
from d2q.data.raster.writers import write_jpeg
from d2q.errors import UserError
from d2q.filesystem.atomic import compute_digest
from d2q.filesystem.output_directory import OutputDirectory, filter_file_names
from d2q.geometry.crs import WGS84
from d2q.inference.batch import names
from d2q.inference.batch.areas import COUNTS_FILE_NAME, AreasOfInterest
from d2q.inference.batch.deduplication import DeduplicatedDetections
from d2q.inference.batch.inputs import InputImage, select_shared_crs
from d2q.inference.batch.store import BOX_COLUMN_COUNT, encode_detections
from d2q.inference.visualization import VISUALIZATION_DIRECTORY_NAME, draw_detections
from d2q.results import writers
from d2q.results.geo_boxes import GeoBoxes
from d2q.results.geopackage import GEOPACKAGE_FILE_NAME, write_geopackage
from d2q.results.writers import AGGREGATE_FILE_PATTERNS, PER_IMAGE_RESULT_SUFFIXES, ImageResult
from d2q.serialization.metadata import ModelMetadata


def filter_deleted_outputs(images: Iterable[InputImage], directory: OutputDirectory) -> list[InputImage]:
    """Without the images whose output the user has deleted, which would otherwise be written again."""
    deleted, recorded = directory.prune_deleted_files(), directory.list_recorded_files()
    deleted_formats = {
        format
        for format, patterns in AGGREGATE_FILE_PATTERNS.items()
        if format not in PER_IMAGE_RESULT_SUFFIXES
        and filter_file_names(deleted, patterns)
        and not filter_file_names(recorded, patterns)
    }
    remaining = []
    for image in images:
        missing = image.output_digests.keys() - recorded
        if image.format not in deleted_formats and all(map(_is_visualization, missing)):
            digests = {name: value for name, value in image.output_digests.items() if name in recorded}
            visualization = "" if missing else image.visualization
            remaining.append(replace(image, output_digests=digests, visualization=visualization))
    return remaining


def list_image_files(image: InputImage, name: str) -> list[str]:
    """The files that hold the results of `image` alone, whose output name is `name`."""
    suffix = PER_IMAGE_RESULT_SUFFIXES.get(image.format)
    files = [names.build_file_name(name, suffix)] if suffix else []
    if image.visualization:
        files.append(f"{VISUALIZATION_DIRECTORY_NAME}/{names.build_file_name(name, '.jpg')}")
    return files if image.is_in_aoi else []


def compute_output_digest(image: InputImage, file_name: str, objects: DeduplicatedDetections) -> str:
    """Changes if the content of `file_name` does."""
    tables = (encode_detections(detections)[:, :BOX_COLUMN_COUNT] for detections in objects)
    hashes = [hashlib.sha256(table.tobytes()).hexdigest() for table in tables]
    return compute_digest(image.fingerprint, hashes, _is_visualization(file_name) and image.visualization)


class OutputWriter:
    """Writes the files of `formats`. `images` are all of the directory's, in any format."""

    def __init__(
        self,
        directory: OutputDirectory,
        images: Sequence[InputImage],
        formats: Collection[str],
        card: ModelMetadata,
        areas: AreasOfInterest | None,
    ) -> None:
        self.directory, self.images, self.formats = directory, images, formats
        self.card, self.areas = card, areas
        self.output_names = names.assign_output_names(images)

    def check_outputs(self, images: Iterable[InputImage]) -> None:
        """Raise `UserError` if a file of `images` or an aggregate file cannot be replaced safely."""
        file_names = [name for image in images for name in self._list_files(image)]
        input_paths = [image.path for image in self.images] + ([self.areas.path] if self.areas else [])
        self.directory.check_replaceable([*file_names, *self.list_stale_files()], input_paths)

    def list_stale_files(self) -> set[str]:
        """The aggregate files of `formats`, and the files in the manifest that belong to no input."""
        patterns = [pattern for format in self.formats for pattern in AGGREGATE_FILE_PATTERNS.get(format, ())]
        patterns += [COUNTS_FILE_NAME] if self.areas else []
        stale = self.directory.list_recorded_files().union(self.directory.find_files(*patterns))
        for format in {image.format for image in self.images}.difference(self.formats):
            stale.difference_update(filter_file_names(stale, AGGREGATE_FILE_PATTERNS.get(format, ())))
        for image in self.images:
            is_written = image.format in self.formats
            stale.difference_update(self._list_files(image) if is_written else image.output_digests)
        return stale

    def write_image_files(
        self,
        staging_directory: Path,
        image: InputImage,
        objects: DeduplicatedDetections,
        overwrite_modified: bool,
        report_error: Callable[[UserError], None],
    ) -> None:
        """Write those whose content has changed or, with `overwrite_modified`, differing from it on disk."""
        digests = {name: compute_output_digest(image, name, objects) for name in self._list_files(image)}
        for name, value in list(digests.items()):
            is_current = image.output_digests.get(name) == value
            if is_current and (not overwrite_modified or self.directory.is_unmodified(name)):
                continue
            path = staging_directory / name
            if _is_visualization(name):
                if not self._write_visualization(path, image, objects, report_error):
                    image.visualization = ""
                    del digests[name]
            else:
                writers.write_per_image_results(
                    path,
                    image.format,
                    objects.all_detections,
                    image.size,
                    image.georeference,
                    len(objects.duplicates),
                )
        image.output_digests = digests

    def write_aggregate_files(
        self,
        staging_directory: Path,
        images: Sequence[InputImage],
        objects: Sequence[DeduplicatedDetections],
        acquisitions: Sequence[int],
    ) -> None:
        """The files that hold the results of all the `images`, which have one format."""
        format, results = images[0].format, self._iterate_results(images, objects)
        writers.write_aggregate_files(
            staging_directory, format, results, self.card.class_names, images[0].path
        )
        if format == "gpkg" or self.areas:
            self._write_vector_outputs(staging_directory, images, objects, acquisitions)

    def _iterate_results(
        self, images: Sequence[InputImage], objects: Sequence[DeduplicatedDetections]
    ) -> Iterator[ImageResult]:
        """`file_name` is the image's file name or, if that is not unique, its relative path."""
        file_names = [normalize_scene_name(image.path.name) for image in images]
        paths = names.compute_relative_paths(images)
        name_counts, path_counts = Counter(file_names), Counter(paths)
        for image, file_name, path, item in zip(images, file_names, paths, objects, strict=True):
            if name_counts[file_name] > 1:  # paths that differ only in their encoding are equal as text
                file_name = path if path_counts[path] == 1 else ascii(image.absolute_path)
            scene_name = names.escape_dota_name(self.output_names[image.identity])
            yield ImageResult(scene_name, file_name, image.size, item.all_detections)

    def _list_files(self, image: InputImage) -> list[str]:
        return list_image_files(image, self.output_names[image.identity])

    def _write_visualization(
        self,
        path: Path,
        image: InputImage,
        objects: DeduplicatedDetections,
        report_error: Callable[[UserError], None],
    ) -> bool:
        """Returns whether the image's pixels could be read."""
        if not image.is_file_unchanged():
            return False
        try:
            pixels = draw_detections(
                image.path, objects.all_detections, self.card, image.visualization == "points"
            )
        except UserError as error:
            report_error(error)
            return False
        write_jpeg(path, pixels)
        return True

    def _write_vector_outputs(
        self,
        staging_directory: Path,
        images: Sequence[InputImage],
        objects: Sequence[DeduplicatedDetections],
        acquisitions: Sequence[int],
    ) -> None:
        is_geopackage = images[0].format == "gpkg"
        crs = select_shared_crs(images) if is_geopackage else WGS84
        acquisition_names = names.assign_acquisition_names(images, acquisitions)
        boxes_by_name, footprints = defaultdict(list), defaultdict(list)
        for index, path in enumerate(names.compute_relative_paths(images)):
            image, name = images[index], acquisition_names[acquisitions[index]]
            assert image.georeference
            boxes = GeoBoxes.from_detections(objects[index].kept, image.georeference, crs)
            boxes = boxes.assign_columns(source_image=path)
            boxes_by_name[name].append(
                boxes.assign_columns(survey=name) if len(acquisition_names) > 1 else boxes
            )
            footprints[name].append(image.footprint)
        layers = {name: GeoBoxes.concatenate_boxes(boxes_by_name[name]) for name in sorted(boxes_by_name)}
        if is_geopackage:
            write_geopackage(
                staging_directory / GEOPACKAGE_FILE_NAME, GeoBoxes.concatenate_boxes(list(layers.values()))
            )
        if self.areas:
            results = {name: (layer, shapely.union_all(footprints[name])) for name, layer in layers.items()}
            self.areas.write_counts(staging_directory / COUNTS_FILE_NAME, results, self.card.class_names)


def _is_visualization(file_name: str) -> bool:
    return file_name.startswith(f"{VISUALIZATION_DIRECTORY_NAME}/")
