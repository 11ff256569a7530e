"""The inputs and detections of an output directory, in its SQLite database."""

import io
import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from d2q.data.raster.georeference import Georeference
from d2q.data.raster.urls import RasterUrl, parse_path_or_url
from d2q.data.structures import Detections
from d2q.inference.batch.inputs import InputImage
from d2q.inference.batch.planning import Bounds, PredictionJob
from d2q.inference.postprocessing import TileDetections
from d2q.serialization.metadata import ModelMetadata

PIPELINE_VERSION = 1  # increment it when the same image, model and settings come to give other detections
BOX_COLUMN_COUNT = 10  # 8 coordinates, the score and the label

_SCHEMA = """
CREATE TABLE IF NOT EXISTS inputs (format, identity, record, PRIMARY KEY (format, identity));
CREATE TABLE IF NOT EXISTS detections (key PRIMARY KEY, version, column_count, layout, boxes);
CREATE TABLE IF NOT EXISTS comparisons (key PRIMARY KEY, is_equal);
CREATE TABLE IF NOT EXISTS parts (
    key, start, stop, overflowed, windows, boxes, PRIMARY KEY (key, start, stop));
"""

type RangeKey = tuple[str, int, int]  # a job's `get_versioned_job_key`, and the start and stop of its windows


class JobResult(NamedTuple):
    """A finished `PredictionJob`."""

    detections: Detections
    revisions: list[str]  # of its members
    bounds: Bounds
    size: tuple[int, int]
    is_seam: bool
    keeps_all_classes: bool  # whether an object may have a box for each of several classes


class DetectionStore:
    """Changes take effect with the database's next commit."""

    def __init__(self, database: sqlite3.Connection, card: ModelMetadata) -> None:
        self.database, self._card = database, card
        self.no_detections = self.decode_detections(np.zeros((0, BOX_COLUMN_COUNT)))
        database.executescript(_SCHEMA)

    def load_inputs(self) -> list[InputImage]:
        return [_decode_input(record) for (record,) in self.database.execute("SELECT record FROM inputs")]

    def save_inputs(self, images: Iterable[InputImage]) -> None:
        self.database.executemany(
            "INSERT INTO inputs VALUES (?, ?, ?) "
            "ON CONFLICT (format, identity) DO UPDATE SET record = excluded.record "
            "WHERE record != excluded.record",
            ((image.format, json.dumps(image.identity), _encode_input(image)) for image in images),
        )

    def retain_inputs(self, images: Iterable[InputImage]) -> None:
        """Delete all other inputs."""
        rows = set(self.database.execute("SELECT format, identity FROM inputs"))
        rows -= {(image.format, json.dumps(image.identity)) for image in images}
        self.database.executemany("DELETE FROM inputs WHERE format = ? AND identity = ?", rows)

    def has_result(self, key: str) -> bool:
        return bool(self.database.execute("SELECT 1 FROM detections WHERE key = ?", [key]).fetchone())

    def has_current_result(self, job: PredictionJob) -> bool:
        """Whether the stored result is from this `PIPELINE_VERSION`, with points if `job` needs them."""
        query = "SELECT 1 FROM detections WHERE key = ? AND version = ? AND column_count >= ?"
        parameters = job.key, PIPELINE_VERSION, BOX_COLUMN_COUNT + job.needs_points
        return bool(self.database.execute(query, parameters).fetchone())

    def load_result(self, key: str) -> JobResult | None:
        query = "SELECT column_count, layout, boxes FROM detections WHERE key = ?"
        if (row := self.database.execute(query, [key]).fetchone()) is None:
            return None
        detections = self.decode_detections(np.frombuffer(row[2]).reshape(-1, row[0]))
        result = JobResult(detections, **json.loads(row[1]))
        return result._replace(bounds=np.array(result.bounds))

    def save_result(
        self,
        job: PredictionJob,
        detections: Detections,
        keeps_all_classes: bool,
        version: int = PIPELINE_VERSION,
    ) -> None:
        layout = dict(
            revisions=[member.fingerprint for member in job.members],
            bounds=job.bounds.tolist(),
            size=job.size,
            is_seam=job.seam_bounds is not None,
            keeps_all_classes=keeps_all_classes,
        )
        table = encode_detections(detections)
        row = job.key, version, table.shape[1], json.dumps(layout), table.tobytes()
        self.database.execute("INSERT OR REPLACE INTO detections VALUES (?, ?, ?, ?, ?)", row)
        self.database.execute("DELETE FROM parts WHERE key = ?", [get_versioned_job_key(job)])

    def retain_results(self, keys: Iterable[str]) -> None:
        """Delete all other results."""
        unused = {key for (key,) in self.database.execute("SELECT key FROM detections")}.difference(keys)
        self.database.executemany("DELETE FROM detections WHERE key = ?", [[key] for key in unused])

    def load_comparisons(self) -> dict[str, bool | None]:
        rows = self.database.execute("SELECT key, is_equal FROM comparisons")
        return {key: None if is_equal is None else bool(is_equal) for key, is_equal in rows}

    def save_comparison(self, key: str, is_equal: bool | None) -> None:
        self.database.execute("INSERT OR REPLACE INTO comparisons VALUES (?, ?)", (key, is_equal))

    def list_ranges(self) -> set[RangeKey]:
        return set(self.database.execute("SELECT key, start, stop FROM parts"))

    def save_range(self, range_key: RangeKey, tile_detections: TileDetections) -> None:
        buffer, tables = (
            io.BytesIO(),
            [encode_detections(tile) for tile in tile_detections.detections_per_tile],
        )
        np.save(buffer, np.cumsum([len(table) for table in tables]))
        np.save(buffer, np.concatenate(tables) if tables else [])
        row = (
            *range_key,
            tile_detections.exceeds_query_limit,
            tile_detections.windows.tobytes(),
            buffer.getvalue(),
        )
        self.database.execute("INSERT OR REPLACE INTO parts VALUES (?, ?, ?, ?, ?, ?)", row)

    def delete_ranges(self, range_keys: Iterable[RangeKey]) -> None:
        self.database.executemany("DELETE FROM parts WHERE key = ? AND start = ? AND stop = ?", range_keys)

    def load_tile_detections(self, job: PredictionJob, last: TileDetections) -> TileDetections:
        """The saved ranges of `job`, followed by `last`. Their boxes are loaded on demand."""
        query = "SELECT rowid, windows, overflowed FROM parts WHERE key = ? ORDER BY start"
        row_ids, buffers, query_limit_flags = zip(
            *self.database.execute(query, [get_versioned_job_key(job)]), strict=True
        )
        windows = [*(np.frombuffer(buffer).reshape(-1, 4) for buffer in buffers), last.windows]
        tiles = _LazyConcatenation(
            list(map(len, windows)),
            lambda index: (
                self._load_range(row_ids[index]) if index < len(row_ids) else last.detections_per_tile
            ),
        )
        return TileDetections(
            np.concatenate(windows), tiles, any(query_limit_flags) or last.exceeds_query_limit
        )

    def decode_detections(self, table: NDArray[np.float64]) -> Detections:
        """The inverse of `encode_detections`."""
        point_count = (table.shape[1] - BOX_COLUMN_COUNT) // 2
        points = table[:, BOX_COLUMN_COUNT:].reshape(len(table), point_count, 2) if point_count else None
        corners, scores, labels = table[:, :8].reshape(-1, 4, 2), table[:, 8], table[:, 9].astype(np.int64)
        return Detections(corners, scores, labels, self._card.class_names, points, self._card.heading_classes)

    def _load_range(self, row_id: int) -> list[Detections]:
        (data,) = self.database.execute("SELECT boxes FROM parts WHERE rowid = ?", [row_id]).fetchone()
        buffer = io.BytesIO(data)
        ends, table = np.load(buffer), np.load(buffer)
        return list(map(self.decode_detections, np.split(table, ends[:-1])))


def get_versioned_job_key(job: PredictionJob) -> str:
    return f"{job.key}-{PIPELINE_VERSION}" + "-points" * job.needs_points


def encode_detections(detections: Detections) -> NDArray[np.float64]:
    """A row for each box: corners, score, label and any points."""
    columns = [detections.corners.reshape(-1, 8), detections.scores, detections.labels]
    if (points := detections.points) is not None:
        columns.append(points.reshape(len(points), 2 * points.shape[1]))
    return np.column_stack(columns).astype(np.float64)


class _LazyConcatenation(Sequence[Detections]):
    """Sequences of these `lengths` end to end, of which one is in memory at a time."""

    def __init__(self, lengths: list[int], load_sequence: Callable[[int], Sequence[Detections]]) -> None:
        self._starts, self._load_sequence = np.cumsum([0, *lengths]), lru_cache(1)(load_sequence)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        sequence_index = int(self._starts[:-1].searchsorted(index, side="right")) - 1
        return self._load_sequence(sequence_index)[index - self._starts[sequence_index]]


def _encode_input(image: InputImage) -> str:
    """The field names of `InputImage` are the stored keys."""
    georeference = image.georeference and dict(
        transform=image.georeference.transform[:6],
        crs=image.georeference.crs,
        gcps=[(point.row, point.col, point.x, point.y, point.z) for point in image.georeference.gcps],
        rpcs=image.georeference.rpcs and image.georeference.rpcs.to_dict(),
        center=image.georeference.center,
    )
    footprint = shapely.to_wkb(image.footprint, hex=True)
    encoded = dict(path=str(image.path.absolute()), georeference=georeference, footprint=footprint)
    return json.dumps(vars(image) | encoded)


def _decode_input(record: str) -> InputImage:
    from rasterio.control import GroundControlPoint
    from rasterio.rpc import RPC

    image = InputImage(**(fields := json.loads(record)))
    if georeference := fields["georeference"]:
        gcps = tuple(GroundControlPoint(*point) for point in georeference["gcps"])
        rpcs = georeference["rpcs"] and RPC(**georeference["rpcs"])
        transform, center = Affine(*georeference["transform"]), tuple(georeference["center"])
        image.georeference = Georeference(transform, georeference["crs"], gcps, rpcs, center)
    footprint = shapely.from_wkb(fields["footprint"])
    if isinstance(path := parse_path_or_url(fields["path"]), RasterUrl):
        path.is_offline = True
    return replace(image, path=path, size=tuple(fields["size"]), footprint=footprint)
