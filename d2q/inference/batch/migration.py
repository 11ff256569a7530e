"""Reading the output directories of format 2, whose database has a `results` row for each job.

That format stored only digests of the settings and of the areas of interest. They are recomputed here as it
computed them, to find out whether they equal those of the current command.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from d2q.data.cache import get_stat_signature
from d2q.data.filesystem import normalize_scene_name
from d2q.data.formats.vector import read_layers
from d2q.errors import UserError
from d2q.evaluation.thresholds import MIN_SCORE_THRESHOLD
from d2q.filesystem.atomic import compute_digest
from d2q.filesystem.output_directory import OutputDirectory
from d2q.geometry.crs import reproject_points
from d2q.inference.batch.deduplication import DeduplicatedDetections
from d2q.inference.batch.inputs import InputImage, PredictionOptions, get_canonical_path, read_input
from d2q.inference.batch.layout import transform_pixels
from d2q.inference.batch.names import compute_relative_paths
from d2q.inference.batch.planning import PredictionJob, build_mosaic_job, build_single_job
from d2q.inference.batch.store import BOX_COLUMN_COUNT, DetectionStore, get_versioned_job_key
from d2q.inference.batch.writer import compute_output_digest, list_image_files

_VERSION = "0.1.0"


class Migration:
    """`model_digest` and `settings_digest` are the current command's, as `InputImage` has them."""

    def __init__(
        self,
        directory: OutputDirectory,
        store: DetectionStore,
        options: PredictionOptions,
        weights_digest: str,
        image_crs: str,
        model_digest: str,
        settings_digest: str,
    ) -> None:
        self.directory, self.store, self.options = directory, store, options
        self.model_digest, self.settings_digest = model_digest, settings_digest
        encoded_areas = options.aoi and _encode_areas(options.aoi, image_crs)
        self.legacy_model_digest = compute_digest(weights_digest, encoded_areas)

    def migrate_results(self, bands: Sequence[int] | None) -> None:
        """Move each row of `results` into `inputs` and `detections`, in the open transaction."""
        database, recorded = self.store.database, self.directory.list_recorded_files()
        row_ids = [row_id for (row_id,) in database.execute("SELECT rowid FROM results")]
        for row_id in row_ids:
            row = database.execute("SELECT * FROM results WHERE rowid = ?", [row_id]).fetchone()
            format, name, model_digest, key, sources, width, height, boxes = row
            paths = list(map(Path, json.loads(sources)))
            is_current = key in self._compute_keys(format, name, paths)
            members = [_read_member(path, format, bands, (width, height)) for path in paths]
            for member in members:
                is_same_model = model_digest == self.legacy_model_digest
                member.model_digest = self.model_digest if is_same_model else model_digest
                member.settings_digest, member.is_migrated = self.settings_digest if is_current else key, True
                member.visualization = "boxes" if f"pictures/{name}.jpg" in recorded else ""
            job = _rebuild_job(members, (width, height))
            detections = self.store.decode_detections(np.frombuffer(boxes).reshape(-1, BOX_COLUMN_COUNT))
            # Format 2 did not resample to square pixels, so a new request replaces such a result.
            version = int(_has_square_pixels(job))
            self.store.save_result(
                job, detections, bool((detections.scores < MIN_SCORE_THRESHOLD).any()), version
            )
            objects = DeduplicatedDetections(detections, detections[:0])
            for member in members:
                member.result_keys = [job.key]
                for file_name in list_image_files(member, name) if len(members) == 1 else ():
                    member.output_digests[file_name] = compute_output_digest(member, file_name, objects)
            if len(members) > 1 and members[0].visualization:  # kept until each member's is drawn
                members[0].output_digests[f"pictures/{name}.jpg"] = ""
            self.store.save_inputs(members)
        database.execute("DROP TABLE results")

    def migrate_ranges(self, jobs: Sequence[PredictionJob], images: Sequence[InputImage]) -> None:
        """Give the saved window ranges of an interrupted command to the `jobs` that continue it."""
        database = self.store.database
        relative_paths = dict(zip(images, compute_relative_paths(images), strict=True))
        for job in filter(_has_square_pixels, jobs):
            members = sorted(job.members, key=lambda member: member.path.absolute())
            first, planned_windows = members[0], set(map(tuple, job.windows[:, :3].tolist()))
            path = relative_paths[first] if first.format == "gpkg" else normalize_scene_name(first.path.name)
            stems, suffix = (
                (path, path.removesuffix(normalize_scene_name(first.path.suffix))),
                "_mosaic" * (len(members) > 1),
            )
            paths = [member.path for member in members]
            has_same_grid = job.region is None and self.options.max_tile_size is None
            for stem in stems:
                for key in self._compute_keys(first.format, stem + suffix, paths, [job.needs_points]):
                    query = "SELECT rowid, start, stop, windows FROM parts WHERE key = ?"
                    for row_id, start, stop, data in database.execute(query, [key]).fetchall():
                        saved = np.frombuffer(data).reshape(-1, 4)[:, :3].round().astype(int).tolist()
                        expected = set(map(tuple, job.windows[start:stop, :3].tolist()))
                        # The areas of interest are projected more exactly now, which can shift the ranges.
                        if planned_windows.intersection(map(tuple, saved)) == expected or has_same_grid:
                            update = "UPDATE OR REPLACE parts SET key = ? WHERE rowid = ?"
                            database.execute(update, [get_versioned_job_key(job), row_id])

    def _compute_keys(
        self, format: str, name: str, paths: Sequence[Path], points_options: Sequence[bool] = (False, True)
    ) -> Iterator[str]:
        """The keys that format 2 would give a job with the current settings and files."""
        options = self.options
        with suppress(UserError, OSError):
            states = [(str(path.resolve()), get_stat_signature(path)) for path in paths]
            read_options = dict(bands=options.bands, value_range=options.value_range, flips=options.flips)
            for points in points_options:
                load_options = read_options, options.mixed_precision
                settings = load_options, options.min_score, options.scales, options.gsd, points
                yield compute_digest(_VERSION, self.legacy_model_digest, settings, format, name, states)


def needs_migration(store: DetectionStore) -> bool:
    return bool(store.database.execute("SELECT 1 FROM sqlite_master WHERE name = 'results'").fetchone())


def _read_member(path: Path, format: str, bands: Sequence[int] | None, size: tuple[int, int]) -> InputImage:
    try:
        return read_input(path, format, bands, needs_georeference=False)
    except UserError:
        return InputImage(path, get_canonical_path(path), format, "", size)


def _rebuild_job(members: list[InputImage], size: tuple[int, int]) -> PredictionJob:
    """If the files no longer give a job of `size`, its members lose their georeferencing."""
    job = build_single_job(members[0]) if len(members) == 1 else None
    if job is None and all(member.georeference for member in members):
        origins = (transform_pixels(np.zeros((1, 2)), member, members[0])[0] for member in members)
        job = build_mosaic_job(members, [origin.round().astype(np.int64) for origin in origins])
    if job and job.size == size:
        return job
    for member in members:
        member.georeference, member.size, member.file_digest = None, size, ""
    return build_mosaic_job(members, [np.zeros(2, np.int64)] * len(members))


def _has_square_pixels(job: PredictionJob) -> bool:
    try:
        return job.georeference is None or job.grid.is_identity
    except UserError:
        return False


def _encode_areas(path: Path, image_crs: str) -> list[bytes]:
    """The polygons in longitude and latitude, as format 2 approximated them."""
    repair = partial(shapely.make_valid, method="structure", keep_collapsed=False)
    shapes = []
    for layer in read_layers(path):
        transform = partial(reproject_points, source=layer.crs or image_crs, target="EPSG:4326")
        for shape in map(repair, map(layer.get_geometry, range(len(layer)))):
            if not shape.is_empty:
                shape = repair(shapely.transform(shape.segmentize(shape.envelope.length / 16), transform))
            shapes.append(shape)
    return shapely.to_wkb(shapes).tolist()
