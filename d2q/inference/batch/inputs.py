"""The options and the input images of a prediction."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import shapely

from d2q.data.cache import get_stat_signature
from d2q.data.filesystem import LABEL_SUFFIXES, is_ignored_file, remove_redundant_rasters, walk_directory
from d2q.data.raster.backends import Size
from d2q.data.raster.files import filter_image_names
from d2q.data.raster.georeference import Georeference
from d2q.data.raster.reader import open_raster
from d2q.data.raster.urls import RasterUrl
from d2q.errors import UserError, prefix_errors
from d2q.filesystem.atomic import compute_digest
from d2q.filesystem.output_directory import list_unmodified_outputs
from d2q.geometry.crs import WGS84, is_same_crs
from d2q.results.geo_boxes import require_georeference

logger = logging.getLogger(__name__)

VECTOR_FORMATS = ("geojson", "gpkg")
_MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class PredictionOptions:
    """The options of `d2q predict`."""

    output_directory: Path
    format: str | None = None
    classes: Sequence[str] | None = None
    min_score: float | None = None
    scales: Sequence[float] | None = None
    gsd: float | None = None
    max_tile_size: int | None = None  # `predict_files` takes it from the detector
    bands: Sequence[int] | None = None
    value_range: tuple[float, float] | None = None
    flips: bool = False
    mixed_precision: bool | None = None
    draw: bool = False
    points: bool = False
    aoi: Path | None = None
    one_survey: bool = False
    overwrite: bool = False


@dataclass(eq=False)
class InputImage:
    """An image in one output format. The store keeps every field, so results outlive the image's file."""

    path: Path
    identity: str  # the same for every spelling of `path`
    format: str
    file_digest: str  # of the size and times of the file and its sidecars, or of a URL's version
    size: Size
    georeference: Georeference | None = None  # None without usable georeferencing
    pixel_type: str = ""  # images of different types cannot form a mosaic
    date: str | None = None  # YYYY-MM-DD
    timestamp: float | None = None  # POSIX seconds, if the metadata has a time of day
    model_digest: str = ""  # of the weights and the areas of interest
    settings_digest: str = ""  # of the options that change the detections
    one_survey: bool = False
    is_in_aoi: bool = True
    footprint: shapely.Geometry | None = None  # geographic: its valid pixels in the areas of interest
    visualization: str = ""  # "boxes", "points", or empty for none
    is_migrated: bool = False  # whether its detections are from a format 2 directory
    result_keys: list[str] = field(default_factory=list)  # of its own or its mosaic's result, then its seams'
    output_digests: dict[str, str] = field(default_factory=dict)  # of its detections, by output file name

    @property
    def fingerprint(self) -> str:
        """A digest that changes with the file, the model or the settings."""
        return compute_digest(
            self.identity, self.file_digest, self.size, self.model_digest, self.settings_digest
        )

    @property
    def absolute_path(self) -> str:
        return os.path.abspath(self.path)  # noqa: PTH100 (`resolve` would follow links)

    def is_file_unchanged(self) -> bool:
        try:
            return _compute_file_digest(self.path) == self.file_digest
        except (UserError, OSError):
            return False


def _compute_file_digest(path: Path) -> str:
    return compute_digest(path.backend.version if isinstance(path, RasterUrl) else get_stat_signature(path))


def get_canonical_path(path: Path) -> str:
    """Links to one file are separate inputs, because each has its own name and sidecars."""
    return str(path.parent.resolve() / path.name)


def read_input(
    path: Path, format: str | None, bands: Sequence[int] | None, needs_georeference: bool
) -> InputImage:
    """Read the header of `path`. `format` is by default geojson if it has a CRS, and otherwise dota."""
    try:
        file_digest = _compute_file_digest(path)
        with open_raster(path, bands) as raster:
            format = format or ("geojson" if raster.georeference and raster.georeference.crs else "dota")
            image = InputImage(path, get_canonical_path(path), format, file_digest, raster.size)
            try:
                with prefix_errors(path):
                    image.georeference = require_georeference(raster.georeference)
            except UserError:
                if needs_georeference or format in VECTOR_FORMATS:
                    raise
                return image
            if not raster.is_8_bit:
                samples, _ = raster.read_raw_window(raster.first_pixel_window)
                image.pixel_type = f"{samples.shape[2]} x {samples.dtype.name}"
            image.date, image.timestamp = raster.metadata.acquisition_date, raster.metadata.timestamp
            return image
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from None


def select_shared_crs(images: Sequence[InputImage]) -> str:
    """The images' coordinate system if they all have the same, and otherwise longitude and latitude."""
    crs_list = [image.georeference.crs for image in images if image.georeference and image.georeference.crs]
    return crs_list[0] if crs_list and all(is_same_crs(crs_list[0], crs) for crs in crs_list) else WGS84


def list_images(paths: Sequence[Path]) -> list[Path]:
    """The files among `paths` and the images in the directories among them, once each."""
    candidates = []
    for path in paths:
        if not isinstance(path, RasterUrl) and not path.exists():
            raise UserError(f"{path}: no such image or directory")
        candidates += _list_directory_images(path) if path.is_dir() else [path]
    images: dict[str, Path] = {}
    for image in sorted(candidates, key=os.path.abspath):
        first = images.setdefault(get_canonical_path(image), image)
        if (
            isinstance(image, RasterUrl)
            and isinstance(first, RasterUrl)
            and image.gdal_path != first.gdal_path
        ):
            raise UserError(f"{image} is given twice with different queries, which do not identify an image")
    return list(images.values())


def _list_directory_images(root: Path) -> list[Path]:
    """Without the visualizations that d2q wrote."""
    images, skipped, outputs = [], [], set()
    for directory, names in walk_directory(root):
        outputs |= list_unmodified_outputs(directory)
        image_names = filter_image_names(names)
        images += [path for name in image_names if (path := directory / name) not in outputs]
        other_names = (
            name for name in sorted(set(names).difference(image_names)) if not is_ignored_file(name)
        )
        skipped += [directory / name for name in other_names if not name.lower().endswith(LABEL_SUFFIXES)]
        hidden_names = sorted(path.name for path in directory.glob(".[!_]*"))  # ._* is macOS metadata
        skipped += [directory / name for name in filter_image_names(hidden_names)]
    if skipped := [path for path in skipped if path not in outputs]:
        listing = ", ".join(map(str, skipped[:_MAX_LISTED_FILES]))
        logger.warning(
            "skipping %d file(s) that are hidden, or are not images in a format that d2q reads: %s",
            len(skipped),
            listing + " and more" * (len(skipped) > _MAX_LISTED_FILES),
        )
    if not images:
        raise UserError(f"{root} holds no images")
    return remove_redundant_rasters(sorted(images))
