"""Raster header records, pixel windows and size limits."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from d2q.data.raster.georeference import Georeference
from d2q.errors import UserError

MAX_PIXELS = 2**30  # of an in-memory image: 32,768 x 32,768
MAX_WINDOWED_PIXELS = 2**34  # of a raster that is read by window: 131,072 x 131,072

Size = tuple[int, int]  # width, height


class Window(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class RasterMetadata(NamedTuple):
    """The metadata of a raster file and its sidecar files."""

    georeference: Georeference | None = None
    nodata: float | None = None
    color_interpretation: tuple[str, ...] = ()  # per band, such as "red" or "alpha"
    acquisition_date: str | None = None  # YYYY-MM-DD
    timestamp: float | None = None  # POSIX seconds, if the date has a time of day


EMPTY_METADATA = RasterMetadata()


@dataclass(frozen=True)
class RasterInfo:
    """The properties of a raster that are known without decoding its pixels."""

    size: Size
    georeference: Georeference | None
    is_8_bit: bool

    @cached_property
    def gsd(self) -> float | None:
        """The ground sample distance in m/px, or None without usable georeferencing."""
        return self.georeference.compute_gsd(self.size) if self.georeference else None


def check_pixel_count(
    name: object, width: int, height: int, limit: int = MAX_PIXELS, hint: str = "save it as a tiled TIFF"
) -> None:
    if width * height > limit:
        raise UserError(f"{name}: {width:,} x {height:,} px exceeds the limit of {limit:,} pixels; {hint}")
