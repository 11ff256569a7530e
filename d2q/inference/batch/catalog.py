"""The inputs of an output directory: those that the command names, and those of earlier commands."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import shapely

from d2q.data.formats.vector import read_layers
from d2q.data.raster.urls import RasterUrl
from d2q.errors import UserError, prefix_errors
from d2q.filesystem.atomic import compute_digest
from d2q.filesystem.output_directory import OutputDirectory
from d2q.geometry.crs import get_crs_name
from d2q.inference.batch.areas import AreasOfInterest
from d2q.inference.batch.inputs import (
    InputImage,
    PredictionOptions,
    get_canonical_path,
    read_input,
    select_shared_crs,
)
from d2q.inference.batch.migration import Migration, needs_migration
from d2q.inference.batch.planning import build_single_job
from d2q.inference.batch.store import DetectionStore
from d2q.inference.batch.writer import filter_deleted_outputs
from d2q.inference.detector import Detector
from d2q.progress import track_progress

logger = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    detector: Detector
    weights_digest: str


class InputCatalog:
    """A requested image supersedes its stored record, unless it fails."""

    def __init__(
        self,
        model: LoadedModel,
        options: PredictionOptions,
        paths: Sequence[Path],
        directory: OutputDirectory,
        store: DetectionStore,
    ) -> None:
        self._model_metadata, self._options, self._directory = model.detector.card, options, directory
        self.failed_identities: set[str] = set()
        self.areas: AreasOfInterest | None = None
        self.migration: Migration | None = None
        self._requested_images: dict[
            tuple[str, str], InputImage
        ] = {}  # by format and identity, as is `_stored`
        self._stored_images: dict[tuple[str, str], InputImage] = {}
        self._is_source_unchanged: dict[InputImage, bool] = {}

        images = []
        for path in track_progress(paths, "Opening images"):
            if options.aoi and isinstance(path, RasterUrl):
                path.region = shapely.Polygon()  # no block is fetched until the areas are projected
            with self._report_errors(path):
                images.append(
                    read_input(path, options.format, self._model_metadata.bands, options.aoi is not None)
                )
        if not images:
            return
        image_crs = select_shared_crs(images)
        self.areas = (
            AreasOfInterest.from_file(options.aoi, image_crs, options.classes) if options.aoi else None
        )
        areas_digest = options.aoi and _compute_areas_digest(options.aoi)
        self._model_digest = compute_digest(model.weights_digest, areas_digest)
        self._settings_digest = self._compute_settings_digest()
        if needs_migration(store):
            digests = self._model_digest, self._settings_digest
            self.migration = Migration(directory, store, options, model.weights_digest, image_crs, *digests)
            self.migration.migrate_results(self._model_metadata.bands)
        stored = filter_deleted_outputs(store.load_inputs(), directory)
        store.retain_inputs(stored)
        self._stored_images = {_get_key(image): image for image in stored}
        for image in track_progress(images, "Checking images"):
            with self._report_errors(image.path):
                self._add_requested_image(image)
        if self._requested_images:
            self._resolve_stored_images(images)

    @property
    def formats(self) -> list[str]:
        """Those that the command writes."""
        return sorted({format for format, _ in self._requested_images})

    def list_images(self, format: str | None = None) -> list[InputImage]:
        """In the order of their paths. By default, those of all formats."""
        images = (self._stored_images | self._requested_images).values()
        selected = (image for image in images if format in (None, image.format))
        return sorted(selected, key=lambda image: (image.absolute_path, image.identity))

    def list_requested_images(self) -> list[InputImage]:
        return list(self._requested_images.values())

    def is_requested(self, image: InputImage) -> bool:
        return self._requested_images.get(_get_key(image)) is image

    def is_source_unchanged(self, image: InputImage) -> bool:
        """Whether the file still holds the pixels that `image` describes."""
        if image not in self._is_source_unchanged:
            self._is_source_unchanged[image] = self.is_requested(image) or image.is_file_unchanged()
        return self._is_source_unchanged[image] and image.identity not in self.failed_identities

    def has_current_settings(self, image: InputImage) -> bool:
        return image.settings_digest == self._settings_digest

    def exclude_failed_image(self, image: InputImage, error: Exception | str) -> None:
        """Report `error`. Results that an earlier command stored for `image` are kept."""
        self.report_error(image.identity, error)
        self._requested_images.pop(_get_key(image), None)

    def report_error(self, identity: str, error: Exception | str) -> None:
        if identity not in self.failed_identities:
            logger.error("%s", error)
            self.failed_identities.add(identity)

    def drop_stored_image(self, image: InputImage, reason: str) -> None:
        """Discard the results of an earlier command, which needs --overwrite."""
        self._directory.require_overwrite(reason)
        self._stored_images.pop(_get_key(image), None)

    @contextmanager
    def _report_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.report_error(get_canonical_path(path), error)

    def _compute_settings_digest(self) -> str:
        """Of the effective values, so that passing a default value explicitly changes nothing."""
        card, options = self._model_metadata, self._options
        thresholds = card.resolve_min_scores(options.min_score).tolist()
        pixel_settings = list(map(float, options.scales or ())), options.gsd, card.bands, options.value_range
        extras = [value for value in (options.classes, options.max_tile_size) if value]
        return compute_digest(thresholds, pixel_settings, options.flips, options.mixed_precision, *extras)

    def _add_requested_image(self, image: InputImage) -> None:
        options, job = self._options, build_single_job(image)
        image.model_digest, image.settings_digest = self._model_digest, self._settings_digest
        job.get_tiling(self._model_metadata, options), job.grid
        if self.areas and image.georeference and isinstance(image.path, RasterUrl):
            with prefix_errors(image.path):
                image.path.region = self.areas.compute_pixel_region(image.georeference, image.size)
        previous = self._stored_images.get(_get_key(image))
        image.output_digests = previous.output_digests if previous else {}
        if previous and previous.fingerprint == image.fingerprint:
            image.result_keys, image.visualization = previous.result_keys, previous.visualization
            image.footprint = previous.footprint
        if options.draw or options.points:
            image.visualization = "points" if options.points else "boxes"
        self._compute_footprint(image, is_source_unchanged=True)
        self._requested_images[_get_key(image)] = image

    def _compute_footprint(self, image: InputImage, is_source_unchanged: bool) -> None:
        if self.areas and image.georeference and image.is_in_aoi and image.footprint is None:
            with prefix_errors(image.path):
                image.is_in_aoi = self.areas.compute_pixel_region(image.georeference, image.size).area > 0
            if image.is_in_aoi and is_source_unchanged:
                image.footprint = self.areas.compute_imaged_footprint(
                    [image.path], self._model_metadata.bands
                )
            elif image.is_in_aoi:
                image.footprint = image.georeference.compute_footprint(shapely.box(0, 0, *image.size))

    def _resolve_stored_images(self, new_images: Sequence[InputImage]) -> None:
        """Reject or drop the stored results that cannot be combined with those of `new_images`."""
        output_directory, formats = self._directory.path, self.formats
        new_keys = set(map(_get_key, new_images))
        new_images_by_stem = {
            image.path.stem.casefold(): image
            for image in new_images
            if _get_key(image) not in self._stored_images
        }
        for key, image in list(self._stored_images.items()):
            needs_georeference = image.format == "gpkg" or self.areas is not None
            same_stem_image = (
                new_images_by_stem.get(image.path.stem.casefold()) if image.format in formats else None
            )
            if image.model_digest != self._model_digest and key in new_keys:
                del self._stored_images[key]
            elif image.model_digest != self._model_digest:
                self.drop_stored_image(
                    image,
                    f"{output_directory} holds results for {image.path} from another model or other areas "
                    "of interest, which would be mixed with these",
                )
            elif key in self._requested_images:
                continue
            elif same_stem_image and not (
                image.file_digest and (isinstance(image.path, RasterUrl) or image.path.exists())
            ):
                self.drop_stored_image(
                    image,
                    f"{output_directory} holds results for {image.path}, which is missing and may be the "
                    f"same image as {same_stem_image.path}",
                )
            elif (
                image.georeference is None and needs_georeference and (self.areas or image.format in formats)
            ):
                self.drop_stored_image(
                    image, f"{image.path} is missing or has changed, and its results would be lost"
                )
        for image in list(self._stored_images.values()) if self.areas else ():
            # counts.csv is the same for every format, so it covers the images of all of them.
            key = formats[0], image.identity
            format_copy = replace(image, format=key[0], output_digests={}, visualization="")
            if (
                key not in self._requested_images
                and (image := self._stored_images.setdefault(key, format_copy)).footprint is None
            ):
                with self._report_errors(image.path):
                    self._compute_footprint(image, self.is_source_unchanged(image))
        for image in self.list_images() if self._options.one_survey else ():
            image.one_survey |= image.format in formats


def _get_key(image: InputImage) -> tuple[str, str]:
    return image.format, image.identity


def _compute_areas_digest(path: Path) -> str:
    """Of the polygons as the file has them, so that it does not depend on how they are projected."""
    layers = [
        (layer.crs and get_crs_name(layer.crs), [layer.get_geometry(row).wkb for row in range(len(layer))])
        for layer in read_layers(path)
    ]
    return compute_digest(layers)
