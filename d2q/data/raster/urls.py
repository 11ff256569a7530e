"""URLs of remote rasters. This does not import GDAL."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import shapely

from d2q.errors import UserError

if TYPE_CHECKING:
    from d2q.data.raster.remote import RemoteBackend

_URL_PATTERN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]+)://(?:[^/?#]*@)?(?P<location>[^?#]*)(?P<query>.*)", re.I | re.S
)
_SCHEMES = ("https", "http", "s3")


class RasterUrl(Path):
    """A URL that the user gave, and the only kind of path that `open_raster` reads over the network.

    Only `gdal_path` has the URL's query and password. As text it is the rest of the URL, and as a file system
    path it is `/scheme:/host/...`, so it names outputs like any file. Derived paths are plain local paths.
    """

    def __init__(self, url: str, region: shapely.Geometry | None = None) -> None:
        match = _URL_PATTERN.fullmatch(url)
        assert match
        scheme, location = match["scheme"].lower(), match["location"]
        self._url, self._redacted_url = url, f"{scheme}://{location}"
        if scheme not in _SCHEMES or not re.fullmatch(r"[^/]+/.*[^/]", location):
            raise UserError(
                f"{self._redacted_url}: expected the https://, http:// or s3:// URL of one GeoTIFF"
            )
        is_decodable = scheme != "s3" and unquote(location).isprintable()
        self._local_path = f"/{scheme}:/{unquote(location) if is_decodable else location}"
        super().__init__(self._local_path)
        remainder = url.partition("://")[2]
        self.gdal_path = f"/vsis3/{remainder}" if scheme == "s3" else f"/vsicurl/{scheme}://{remainder}"
        self.has_secret = remainder != location
        self.region = region  # in px; if set, blocks far from it are not fetched, and read as nodata
        self.is_offline = False  # set for a URL from a stored record, which must not be requested

    def with_segments(self, *segments: str | os.PathLike[str]) -> Any:
        return Path(*segments)

    def __str__(self) -> str:
        return self._redacted_url

    def __fspath__(self) -> str:
        return self._local_path

    def __reduce__(self) -> tuple[Any, ...]:
        return RasterUrl, (self._url, self.region), {"is_offline": self.is_offline}

    @cached_property
    def backend(self) -> "RemoteBackend":
        """One dataset for all readers, so that GDAL's block cache saves them from fetching a block again."""
        from d2q.data.raster.remote import RemoteBackend  # GDAL is slow to import

        if self.is_offline:
            raise UserError(f"{self} is not fetched, because this command does not name it")
        return RemoteBackend(self)


def is_url(text: str) -> bool:
    return bool(_URL_PATTERN.fullmatch(text))


def parse_path_or_url(text: str) -> Path:
    """Call it only on the user's own arguments: a URL in a file must never be requested."""
    return RasterUrl(text) if is_url(text) else Path(text)
