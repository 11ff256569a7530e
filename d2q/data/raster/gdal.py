"""Opening rasters with GDAL, restricted to explicitly listed files, and reading their metadata.

By default GDAL opens any sibling file with any driver, and a VRT under any name can reference a URL.
"""

import codecs
import multiprocessing
import os
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import rasterio
from affine import Affine
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from d2q.data.parsers import read_text, read_xml
from d2q.data.raster.files import RAW_DRIVERS, find_text_sidecars, is_world_file
from d2q.data.raster.georeference import Georeference
from d2q.data.raster.metadata import MAX_WINDOWED_PIXELS, RasterMetadata, check_pixel_count
from d2q.errors import UserError, prefix_errors
from d2q.filesystem.atomic import escape_file_name
from d2q.geometry.crs import WGS84, parse_crs
from d2q.threads import get_thread_count

WARNING_FILTER_LOCK = threading.RLock()  # warning filters are process-global
ACQUISITION_DATE_TAGS = ("acquisitiondatetime", "acquisition_date", "acquisition_time", "nitf_idatim")
# Matches ISO 8601, TIFF's "2026:05:01 10:00:00" and NITF's "20260501100000".
_DATETIME_PATTERN = re.compile(
    r"\s*(\d{4})\D?(\d\d)\D?(\d\d)(?:\D?(\d\d):?(\d\d):?(\d\d)?(?:\.\d+)?\s*([+-]\d\d(?::?\d\d)?)?)?"
)
_SAFE_ERROR_PATTERN = re.compile(
    r"HTTP response code: \d+|CURL error: [\w :.,'-]+|not recognized as[\w ]+|Range downloading[\w ]+"
)

# GDAL's default block cache is 5% of the physical memory.
if "GDAL_CACHEMAX" not in os.environ:
    rasterio.env.set_gdal_config("GDAL_CACHEMAX", 512 << 20)


def disable_sibling_search() -> rasterio.Env:
    # VRT worker threads would not inherit the first option, which is thread-local.
    return rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", VRT_NUM_THREADS="1")


def open_isolated_dataset(
    path: Path, driver: str, name: str | None = None, **options: Any
) -> rasterio.DatasetReader:
    """Open `path` without its sibling files. `name`, a TIFF page or validated VRT XML, overrides `path`."""
    is_utf8 = escape_file_name(str(path.absolute())) == str(path.absolute())  # GDAL requires UTF-8
    if driver in RAW_DRIVERS or not (name or is_utf8):
        headers = {key: file for key, file in find_text_sidecars(path).items() if key.endswith(".hdr")}
        with open_with_sidecars(path, driver, headers) as dataset:
            return _reject_overview_file_tag(path, dataset)
    with disable_sibling_search():
        return _reject_overview_file_tag(
            path, _open_dataset(path, driver, name or path.absolute(), **options)
        )


def _reject_overview_file_tag(path: Path, dataset: rasterio.DatasetReader) -> rasterio.DatasetReader:
    if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
        raise UserError(f"{path}: its OVERVIEW_FILE tag names another file, which d2q will not open")
    return dataset


@contextmanager
def open_with_sidecars(
    path: Path, driver: str, sidecars: Mapping[str, Path]
) -> Iterator[rasterio.DatasetReader]:
    """Open the image in a temporary directory with only `sidecars`. The dataset stays open on exit."""
    with TemporaryDirectory() as directory, rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="FALSE"):
        link_path = Path(directory, f"image{escape_file_name(path.suffix).lower()}")
        link_path.symlink_to(path.absolute())
        for suffix, file in sidecars.items():
            content = file.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
            Path(directory, f"image{suffix}").write_bytes(content)
        yield _open_dataset(path, driver, link_path)


def _open_dataset(path: Path, driver: str, name: Path | str, **options: Any) -> rasterio.DatasetReader:
    # A forked worker would deadlock on its parent's decoding thread pool.
    thread_count = 1 if multiprocessing.parent_process() else get_thread_count()
    options |= {"NUM_THREADS": thread_count} if driver == "GTiff" else {}
    try:
        return _open_and_validate(path, driver, name, options)
    except RasterioError as error:
        with rasterio.Env() as environment:
            if driver not in environment.drivers():
                raise UserError(f"{path}: this GDAL has no {driver} driver; see docs/data.md") from None
        raise UserError(f"{path}: the image is truncated or damaged ({str(error)[:300]})") from None


def open_remote_dataset(url: Path, gdal_path: str, options: Mapping[str, Any]) -> rasterio.DatasetReader:
    """Open a GeoTIFF, and no format that can name other URLs. A `RasterioError` is left to the caller."""
    return _reject_overview_file_tag(url, _open_and_validate(url, "GTiff", gdal_path, options))


def describe_error(error: BaseException, has_secret: bool) -> str:
    """Return GDAL's message. It can quote any part of a URL, so with `has_secret` only a known phrase."""
    message = str(error.__cause__ or error)
    if not has_secret:
        return message
    match = _SAFE_ERROR_PATTERN.search(message)
    return match[0] if match else "the connection failed, or the file is damaged"


def _open_and_validate(
    path: Path, driver: str, name: Path | str, options: Mapping[str, Any]
) -> rasterio.DatasetReader:
    with WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        dataset = rasterio.open(name, driver=driver, **options)
    if not dataset.count:
        raise UserError(f"{path} has no bands")
    check_pixel_count(path, dataset.width, dataset.height, MAX_WINDOWED_PIXELS, "split it into tiles")
    return dataset


def read_raster_metadata(dataset: rasterio.DatasetReader) -> RasterMetadata:
    interpretation = [color.name for color in dataset.colorinterp]
    descriptions = [(text or "").strip().lower().removesuffix(" band") for text in dataset.descriptions]
    # Most writers tag any three 8-bit bands as red, green and blue, whereas a description is deliberate.
    if {"red", "green", "blue"} <= set(descriptions):
        interpretation = [
            name or ("alpha" if color == "alpha" else "")
            for name, color in zip(descriptions, interpretation, strict=True)
        ]
    georeference, acquisition_time = _read_georeference(dataset), _read_acquisition_time(dataset)
    return RasterMetadata(georeference, dataset.nodata, tuple(interpretation), *acquisition_time)


def read_sidecar_metadata(path: Path, driver: str, sidecars: Mapping[str, Path]) -> RasterMetadata:
    """Read metadata from the image and `sidecars` in GDAL's order of precedence, then from a .prj."""
    if aux_xml_path := sidecars.get(f"{path.suffix.lower()}.aux.xml"):
        read_xml(aux_xml_path)  # raises on a malformed file, which GDAL would silently ignore
    with open_with_sidecars(path, driver, sidecars) as dataset, dataset:
        metadata = read_raster_metadata(dataset)
    if metadata.georeference is None:
        for suffix, file in sidecars.items():
            if is_world_file(suffix, path):
                raise UserError(f"{file}: a world file must have six numbers, one per line")
    return apply_prj_sidecar(metadata, sidecars)


def apply_prj_sidecar(metadata: RasterMetadata, sidecars: Mapping[str, Path]) -> RasterMetadata:
    if metadata.georeference is None or metadata.georeference.crs or ".prj" not in sidecars:
        return metadata
    text = read_text(sidecars[".prj"])
    with prefix_errors(sidecars[".prj"]):
        return metadata._replace(georeference=replace(metadata.georeference, crs=parse_crs(text)))


def _read_georeference(dataset: rasterio.DatasetReader) -> Georeference | None:
    center = dataset.width / 2, dataset.height / 2
    if not dataset.transform.is_identity and not dataset.transform.is_degenerate:
        return Georeference(dataset.transform, dataset.crs.to_wkt() if dataset.crs else None, center=center)
    gcps, crs = dataset.gcps
    if len(gcps) >= 3:
        return Georeference(Affine.identity(), crs.to_wkt() if crs else None, tuple(gcps), center=center)
    return Georeference(Affine.identity(), WGS84, rpcs=dataset.rpcs, center=center) if dataset.rpcs else None


def _read_acquisition_time(dataset: rasterio.DatasetReader) -> tuple[str | None, float | None]:
    """Return the acquisition date and POSIX timestamp. A time without an offset is UTC."""
    tags = {key.lower(): value for key, value in (dataset.tags() | dataset.tags(ns="IMAGERY")).items()}
    for key in (*ACQUISITION_DATE_TAGS, "tifftag_datetime"):
        if match := _DATETIME_PATTERN.match(tags.get(key, "")):
            try:
                day = date(*map(int, match.groups()[:3])).isoformat()
            except ValueError:  # such as 0000:00:00
                continue
            hour, minute, second, offset = match.groups("")[3:]
            with suppress(ValueError):  # no time, or one such as 25:61
                time = datetime.fromisoformat(f"{day}T{hour}:{minute}:{second or '00'}{offset}")
                return day, time.replace(tzinfo=time.tzinfo or UTC).timestamp()
            return day, None
    return None, None
