"""The first rank's part of a prediction: planning the jobs, saving their results and writing the output."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import shapely

from d2q.data.raster.reader import verify_image
from d2q.data.raster.urls import RasterUrl
from d2q.data.structures import Detections
from d2q.errors import UserError, prefix_errors
from d2q.evaluation.thresholds import MIN_SCORE_THRESHOLD
from d2q.filesystem.atomic import compute_digest
from d2q.filesystem.output_directory import OutputDirectory
from d2q.geometry.boxes import compute_axis_aligned_bounds
from d2q.geometry.components import IndexPair, find_components
from d2q.inference.batch.acquisitions import assign_acquisitions, list_pairs_to_compare
from d2q.inference.batch.catalog import InputCatalog, LoadedModel
from d2q.inference.batch.comparison import OverlapComparator
from d2q.inference.batch.deduplication import (
    DeduplicatedDetections,
    deduplicate_detections,
)
from d2q.inference.batch.inputs import VECTOR_FORMATS, InputImage, PredictionOptions
from d2q.inference.batch.layout import SpatialLayout
from d2q.inference.batch.names import assign_acquisition_names
from d2q.inference.batch.planning import PredictionJob, Shard, WindowRange, build_shards, plan_jobs
from d2q.inference.batch.store import DetectionStore, get_versioned_job_key
from d2q.inference.batch.writer import OutputWriter
from d2q.inference.image_task import filter_by_class
from d2q.inference.postprocessing import TileDetections, filter_by_score
from d2q.progress import track_progress
from d2q.results.geo_boxes import GeoBoxes

logger = logging.getLogger(__name__)

type RangeResult = TileDetections | str  # the detections of a range's tiles, or why they could not be read

_SEAM_MARGIN = 2  # px; a seam job keeps the boxes that come this close to the seam
_MAX_LISTED_NAMES = 5


@dataclass
class PredictionSummary:
    """Of all the directory's images in the formats that were written."""

    image_count: int = 0
    reused_count: int = 0  # of the images that needed no prediction
    requested_count: int = 0  # of the images that the command names
    failed_count: int = 0
    object_counts: Counter[str] = field(default_factory=Counter)  # by class name


class _AcquisitionGrouping(NamedTuple):
    layout: SpatialLayout
    acquisitions: list[int]


class PredictionCoordinator:
    def __init__(
        self,
        model: LoadedModel,
        options: PredictionOptions,
        paths: Sequence[Path],
        directory: OutputDirectory,
    ) -> None:
        self._model_metadata, self._batch_size = model.detector.card, model.detector.network.batch_size
        self._options, self._directory = options, directory
        self._store = DetectionStore(directory.database, self._model_metadata)
        self._catalog = InputCatalog(model, options, paths, directory, self._store)
        self._requested_count, self._needs_plan = len(paths), True
        self._groupings: list[_AcquisitionGrouping] = []  # for each format
        self._result_keys: dict[InputImage, list[str]] = {}  # as planned
        self._isolated_images: set[InputImage] = set()  # written as soon as they are predicted
        self._predicted_images: set[InputImage] = set()
        self._written_images: set[InputImage] = set()
        self._failed_jobs: set[PredictionJob] = set()

    def plan_shards(self) -> list[Shard]:
        """The work that is left. After a failure, the other images are planned as if it was not requested."""
        jobs = None
        while self._needs_plan and self._catalog.list_requested_images():
            self._needs_plan = False
            jobs = self._plan_pending_jobs()
        if jobs is None or self._needs_plan:
            return []
        catalog, images = self._catalog, self._catalog.list_images()
        if not any(image.is_in_aoi for image in images) and not catalog.failed_identities:
            raise UserError(
                f"no image touches the polygons of {self._options.aoi}; check its coordinate system"
            )
        self._writer = OutputWriter(
            self._directory, images, catalog.formats, self._model_metadata, catalog.areas
        )
        self._writer.check_outputs(
            {*catalog.list_requested_images(), *(image for job in jobs for image in job.members)}
        )

        if catalog.migration and self._store.list_ranges():
            catalog.migration.migrate_ranges(jobs, catalog.list_images(catalog.formats[0]))
        shards, saved = list(build_shards(jobs, self._batch_size)), self._store.list_ranges()
        keys = [(get_versioned_job_key(shard[0].job), shard[0].start, shard[0].stop) for shard in shards]
        stale_keys, job_keys = saved.difference(keys), {key for key, _, _ in keys}
        if catalog.failed_identities:  # a rerun resumes the failed images
            stale_keys = {key for key in stale_keys if key[0] in job_keys}
        self._store.delete_ranges(stale_keys)
        return [shard for shard, key in zip(shards, keys, strict=True) if key not in saved]

    def save_results(self, results: Sequence[tuple[WindowRange, RangeResult]]) -> None:
        """Commit one round of shards."""
        written = []
        with self._directory.stage_outputs() as staging_directory:
            for window_range, result in results:
                job = window_range.job
                if job in self._failed_jobs or (detections := self._save_range(window_range, result)) is None:
                    continue
                if (image := job.members[0]) in self._isolated_images:
                    self._write_image(
                        staging_directory, image, DeduplicatedDetections(detections, detections[:0])
                    )
                    written.append(image)
        self._store.save_inputs(written)  # their `output_digests` are true only once the files are in place

    def write_outputs(self) -> PredictionSummary:
        catalog, summary = self._catalog, PredictionSummary(requested_count=self._requested_count)
        if catalog.list_requested_images():
            images, stale_files = catalog.list_images(), list[str]()
            for image, keys in self._result_keys.items():
                image.result_keys = keys
            self._store.retain_inputs(images)
            self._store.save_inputs(images)
            self._store.retain_results(key for image in images for key in image.result_keys)
            with self._directory.stage_outputs(stale_files) as staging_directory:
                for grouping in self._groupings:
                    self._write_format(staging_directory, grouping, summary)
                stale_files += self._writer.list_stale_files()
            with self._directory.database:
                self._store.save_inputs(image for image in images if image.output_digests)
        summary.failed_count = len(catalog.failed_identities)
        return summary

    def _plan_pending_jobs(self) -> list[PredictionJob]:
        catalog, store, pending = self._catalog, self._store, []
        self._groupings, self._result_keys, self._isolated_images = [], {}, set()
        for format in catalog.formats:
            layout = SpatialLayout(catalog.list_images(format))
            acquisitions = assign_acquisitions(layout, self._compare_overlaps(layout))
            self._groupings.append(_AcquisitionGrouping(layout, acquisitions))
            for job in self._plan_jobs(layout, acquisitions):
                is_requested = any(map(catalog.is_requested, job.members))
                is_stored = store.has_current_result(job) if is_requested else store.has_result(job.key)
                if not is_stored and any(image.is_in_aoi for image in job.members):
                    try:
                        job.plan_windows(self._model_metadata, self._options, catalog.areas)
                    except UserError as error:
                        self._exclude_members(job, error)
                    pending += [job] if len(job.windows) else []
        return pending

    def _compare_overlaps(self, layout: SpatialLayout) -> dict[IndexPair, bool | None]:
        """Each pair is compared once, and the result is stored, because an earlier file may be gone."""
        catalog, stored, comparator = self._catalog, self._store.load_comparisons(), OverlapComparator(layout)
        comparisons: dict[IndexPair, bool | None] = {}
        for pair in track_progress(list_pairs_to_compare(layout), "Comparing overlaps"):
            first, second = (layout.images[index] for index in pair)
            key = compute_digest(first.identity, first.file_digest, second.identity, second.file_digest)
            if key in stored:
                comparisons[pair] = stored[key]
            elif catalog.is_source_unchanged(first) and catalog.is_source_unchanged(second):
                try:
                    comparisons[pair] = comparator.compare_pair(pair)
                    self._store.save_comparison(key, comparisons[pair])
                except (UserError, OSError):  # a damaged image is reported when it is predicted
                    comparisons[pair] = None
            else:
                comparisons[pair] = False
                unreadable_image, other_image = (
                    (second, first) if catalog.is_source_unchanged(first) else (first, second)
                )
                if (
                    catalog.is_requested(other_image)
                    and unreadable_image.identity not in catalog.failed_identities
                ):
                    catalog.drop_stored_image(
                        unreadable_image,
                        f"{self._directory.path} holds results for {unreadable_image.path}, which is "
                        f"missing or has changed, so it cannot be compared with {other_image.path} "
                        "where they overlap",
                    )
                    self._needs_plan = True
        return comparisons

    def _plan_jobs(self, layout: SpatialLayout, acquisitions: Sequence[int]) -> list[PredictionJob]:
        """Also sets the `_result_keys` of their members."""
        images, indices = layout.images, self._select_plannable_indices(layout)
        jobs = plan_jobs(layout, acquisitions, indices, self._model_metadata, self._options)
        keys = defaultdict(list)
        for job in jobs:
            for image in job.members:
                keys[image].append(job.key)
        retained_seams = {key for image in images if image not in keys for key in image.result_keys[1:]}
        for image, planned_keys in keys.items():
            seam_keys = [key for key in image.result_keys if key in retained_seams]
            self._result_keys[image] = planned_keys + seam_keys
        touching = {index for pair in layout.touching_pairs for index in pair}
        self._isolated_images.update(images[index] for index in indices - touching)
        return jobs

    def _select_plannable_indices(self, layout: SpatialLayout) -> set[int]:
        """The images that this command can predict with their own settings. The rest keep their results."""
        catalog, images, indices = self._catalog, layout.images, set()
        for component in find_components(len(images), layout.touching_pairs):
            has_requested = any(catalog.is_requested(images[index]) for index in component)
            indices |= {
                index
                for index in component
                if catalog.has_current_settings(images[index])
                and (has_requested or not images[index].is_migrated)
                and catalog.is_source_unchanged(images[index])
            }
        # The rest of a mosaic that cannot be predicted again keeps the mosaic's result.
        retained_keys = {
            key for index, image in enumerate(images) if index not in indices for key in image.result_keys[:1]
        }
        return {
            index
            for index in indices
            if catalog.is_requested(images[index]) or retained_keys.isdisjoint(images[index].result_keys[:1])
        }

    def _save_range(self, window_range: WindowRange, result: RangeResult) -> Detections | None:
        """Returns the job's detections once its last range has succeeded."""
        job, start, stop = window_range
        if isinstance(result, str):
            self._exclude_unreadable_images(job, result)
            return None
        if not window_range.is_last:
            self._store.save_range((get_versioned_job_key(job), start, stop), result)
            return None
        min_scores = self._model_metadata.resolve_min_scores(self._options.min_score)
        tile_detections = self._store.load_tile_detections(job, result) if start else result
        # Nodata along a seam needs no warning.
        if job.seam_bounds is not None and not tile_detections.detections_per_tile:
            detections = self._store.no_detections
        else:
            card, options = self._model_metadata, self._options
            detections = tile_detections.merge_detections(
                job.image, job.size, card, min_scores.min(), job.grid, job.get_gsd(card, options)
            )
            detections = filter_by_class(filter_by_score(detections, min_scores), options.classes)
        detections = _filter_job_detections(job, detections)
        if job.georeference and (job.members[0].format in VECTOR_FORMATS or self._catalog.areas):
            try:
                with prefix_errors(job.image):
                    GeoBoxes.from_detections(detections, job.georeference)
            except UserError as error:
                self._exclude_members(job, error)
                return None
        self._store.save_result(job, detections, bool(min_scores.min() < MIN_SCORE_THRESHOLD))
        if job.seam_bounds is None:
            for image in job.members:
                image.result_keys, image.is_migrated = self._result_keys[image], False
            self._store.save_inputs(job.members)
            self._predicted_images.update(job.members)
        return detections

    def _exclude_unreadable_images(self, job: PredictionJob, message: str) -> None:
        """Exclude the members that cannot be read or, if the cause is not found, all of them."""
        failed_identities = self._catalog.failed_identities
        for image in job.members if len(job.members) > 1 else ():
            try:
                # Verifying a URL would download all of it.
                if image.identity not in failed_identities and not isinstance(image.path, RasterUrl):
                    verify_image(image.path, self._model_metadata.bands)
            except (UserError, OSError) as error:
                self._catalog.exclude_failed_image(image, error)
        if failed_identities.isdisjoint(image.identity for image in job.members):
            self._exclude_members(job, message)
        self._failed_jobs.add(job)
        self._needs_plan = True

    def _exclude_members(self, job: PredictionJob, error: Exception | str) -> None:
        for image in job.members:
            self._catalog.exclude_failed_image(
                image, error if len(job.members) == 1 else f"{image.path}: {error}"
            )
        self._needs_plan = True

    def _write_image(
        self, staging_directory: Path, image: InputImage, objects: DeduplicatedDetections
    ) -> None:
        overwrite_modified = self._catalog.is_requested(image) and image not in self._written_images
        report_error = partial(self._catalog.report_error, image.identity)
        self._writer.write_image_files(staging_directory, image, objects, overwrite_modified, report_error)
        self._written_images.add(image)

    def _write_format(
        self, staging_directory: Path, grouping: _AcquisitionGrouping, summary: PredictionSummary
    ) -> None:
        layout, acquisitions = grouping
        all_objects = deduplicate_detections(layout, acquisitions, self._store, self._catalog.areas)
        rows = [row for row in zip(layout.images, all_objects, acquisitions, strict=True) if row[0].is_in_aoi]
        if outside_count := len(layout.images) - len(rows):
            logger.info("%d image(s) lie outside the polygons of %s", outside_count, self._options.aoi)
        if not rows:
            return
        images, objects, image_acquisitions = zip(*rows, strict=True)
        for image, image_objects in zip(images, objects, strict=True):
            self._write_image(staging_directory, image, image_objects)
            labels = image_objects.kept.labels.tolist()
            summary.object_counts.update(self._model_metadata.class_names[label] for label in labels)
        self._writer.write_aggregate_files(staging_directory, images, objects, image_acquisitions)
        summary.image_count += len(images)
        summary.reused_count += len(set(images) - self._predicted_images)
        _log_acquisitions(images, image_acquisitions)
        self._log_retained_results(grouping)
        if images[0].format != "gpkg" and any(len(image_objects.duplicates) for image_objects in objects):
            logger.info(
                "Some images overlap. An object there is counted once, and is listed under each image that "
                "shows it; GeoJSON marks the additional entries with `duplicate`"
            )

    def _log_retained_results(self, grouping: _AcquisitionGrouping) -> None:
        """Log which results are from other settings, and where that leaves a boundary without a seam."""
        catalog, (layout, acquisitions) = self._catalog, grouping
        if count := sum(not catalog.has_current_settings(image) for image in layout.images):
            logger.info("%d earlier image(s) keep their results, which are from other options", count)
        for pair in layout.touching_pairs:
            images = (layout.images[index] for index in pair)
            earlier, new = sorted(images, key=self._predicted_images.__contains__)
            shares_pixel_grid = (
                acquisitions[pair[0]] == acquisitions[pair[1]] and layout.get_grid_offset(*pair) is not None
            )
            if new in self._predicted_images and earlier not in self._result_keys and shares_pixel_grid:
                logger.warning(
                    "%s touches %s, which cannot be predicted again with the same options, so an object "
                    "that their boundary truncates may count twice; name both in one command",
                    new.path,
                    earlier.path,
                )
                return


def _filter_job_detections(job: PredictionJob, detections: Detections) -> Detections:
    """Those on the seam of a seam job, and otherwise those whose centers lie in the areas of interest."""
    if job.seam_bounds is not None:
        bounds = compute_axis_aligned_bounds(detections.corners)
        start, end = job.seam_bounds[:2] - _SEAM_MARGIN, job.seam_bounds[2:] + _SEAM_MARGIN
        return detections[((bounds[:, :2] < end) & (bounds[:, 2:] > start)).all(axis=1)]
    if job.region is not None:
        return detections[shapely.intersects_xy(job.region, *detections.corners.mean(axis=1).T)]
    return detections


def _log_acquisitions(images: Sequence[InputImage], acquisitions: Sequence[int]) -> None:
    georeferenced_rows = [row for row in zip(images, acquisitions, strict=True) if row[0].georeference]
    if len({acquisition for _, acquisition in georeferenced_rows}) > 1:
        names = sorted(assign_acquisition_names(*zip(*georeferenced_rows, strict=True)).values())
        logger.warning(
            "some rasters differ in date or in pixels where they overlap, so they are counted apart as %d "
            "surveys (%s); --one-survey merges them",
            len(names),
            ", ".join(names[:_MAX_LISTED_NAMES]),
        )
