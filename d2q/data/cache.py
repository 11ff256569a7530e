"""A disk cache of decoded scenes, resampled to their `SquareGrid`, for fast crops at any scale."""

import io
import logging
import math
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from d2q.data.filesystem import get_cache_directory
from d2q.data.raster.channels import Image, apply_per_channel_group, get_channel_count, validate_bands
from d2q.data.raster.files import list_raster_files
from d2q.data.raster.radiometry import PER_IMAGE_RADIOMETRY, Radiometry
from d2q.data.raster.reader import open_raster, read_image_size
from d2q.errors import UserError
from d2q.filesystem.atomic import compute_digest, compute_file_sha256, write_atomically
from d2q.filesystem.locks import hold_lock
from d2q.threads import map_in_threads

logger = logging.getLogger(__name__)

READER_VERSION = 4  # increment it when a file decodes to other pixels, or the layout changes
_DOWNSAMPLE_CHUNK_SIZE = 512  # rows
# In row-major order, each row of a crop would cost a whole 4 KiB page.
BLOCK_WIDTH = 64  # px


@dataclass(frozen=True)
class CachedImage:
    """A file with the shape as a NumPy array, then vertical strips of `BLOCK_WIDTH` px, each row-major.

    `image[top:bottom, left:right]` reads that window as a `[height, width, channels]` array.
    """

    path: Path
    shape: tuple[int, ...]  # height, width, channels
    offset: int  # bytes before the first pixel

    @classmethod
    def open(cls, path: Path) -> "CachedImage | None":
        """Open a cache file, or return None if it is missing or truncated."""
        try:
            with path.open("rb") as file:
                image = cls(path, tuple(np.load(file).tolist()), file.tell())
                return image if file.seek(0, os.SEEK_END) == image.offset + math.prod(image.shape) else None
        except (FileNotFoundError, ValueError, EOFError):
            return None

    @classmethod
    def write(cls, path: Path, shape: tuple[int, ...], strips: Iterable[Image]) -> "CachedImage":
        """Write an image of `shape` from `strips`, full-width arrays that cover it from top to bottom."""
        # No fsync: it triples a small image's write time, and a truncated file is decoded again.
        with write_atomically(path, fsync=False) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, shape)
            image, top = cls(path, shape, file.tell()), 0
            for strip in strips:
                for left in range(0, shape[1], BLOCK_WIDTH):
                    file.seek(image._compute_offset(left, top))
                    file.write(np.ascontiguousarray(strip[:, left : left + BLOCK_WIDTH]).data)
                top += len(strip)
        return image

    def __getitem__(self, window: tuple[slice, slice]) -> Image:
        height, width, channel_count = self.shape
        (top, bottom, _), (left, right, _) = window[0].indices(height), window[1].indices(width)
        pixels = np.empty((bottom - top, right - left, channel_count), np.uint8)
        with io.FileIO(self.path) as file:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # disables readahead
            for start in range(left - left % BLOCK_WIDTH, right, BLOCK_WIDTH):
                block = np.empty((bottom - top, min(BLOCK_WIDTH, width - start), channel_count), np.uint8)
                file.seek(self._compute_offset(start, top))
                if file.readinto(block.data) != block.size:
                    raise OSError(f"{self.path} was truncated while it was in use")
                low, high = max(left, start), min(right, start + BLOCK_WIDTH)
                pixels[:, low - left : high - left] = block[:, low - start : high - start]
        return pixels

    def _compute_offset(self, block_left: int, row: int) -> int:
        height, width, channel_count = self.shape
        block_width = min(BLOCK_WIDTH, width - block_left)
        return self.offset + (block_left * height + row * block_width) * channel_count


class SceneCache:
    """A cache with one directory per image path, band selection and radiometry.

    A directory holds the decoded image and its downsampled levels, named by a digest of the file's contents,
    so machines with separate copies of the file share them. A `.state` file per copy avoids rehashing it.
    """

    def __init__(
        self,
        cache_dir: str | Path | None = None,
        bands: Sequence[int] | None = None,
        radiometry: Radiometry = PER_IMAGE_RADIOMETRY,
    ) -> None:
        root = Path(cache_dir).expanduser() if cache_dir else get_cache_directory()
        self.directory = root.absolute() / "scenes"
        self.bands, self.radiometry = validate_bands(bands), radiometry
        self._open_images: dict[tuple[Path, int], CachedImage] = {}

    def populate(self, paths: Iterable[Path]) -> None:
        """Decode the images that are missing or have changed, after checking the free disk space."""
        missing = [path for path in dict.fromkeys(map(Path, paths)) if not self._find_entry(path)]
        if not missing:
            return
        sizes = {path: get_channel_count(self.bands) * math.prod(read_image_size(path)) for path in missing}
        self._make_directory()
        free_bytes = shutil.disk_usage(self.directory).free
        # Files already in an image's directory are stale or from another rank, and need no new space.
        byte_count = sum(
            max(size - _compute_directory_size(self._get_directory(path)), 0) for path, size in sizes.items()
        )
        if byte_count > free_bytes:
            raise UserError(
                f"the decoded scenes need {byte_count / 1e9:.1f} GB in {self.directory}, which has "
                f"{free_bytes / 1e9:.1f} GB free; set data.cache_dir or $D2Q_CACHE to a larger disk"
            )
        logger.info("Decoding %d scenes (%.1f GB) into %s", len(missing), byte_count / 1e9, self.directory)
        map_in_threads(self._decode, missing, "Decoding scenes")

    def open(self, path: Path, downsample_factor: int = 1) -> CachedImage:
        """Return the scene downsampled by `downsample_factor`, a power of two, decoding it on a cache miss.

        Only the first call checks whether the file has changed, since that costs more than reading a crop.
        """
        image = self._open_images.get((path, downsample_factor))
        if image is None or not image.path.exists():
            image = (
                self._downsample_image(path, downsample_factor)
                if downsample_factor > 1
                else self._find_entry(path)
            )
            image = self._open_images[path, downsample_factor] = image or self._decode(path)
        return image

    def _downsample_image(self, path: Path, downsample_factor: int) -> CachedImage:
        source = self.open(path, downsample_factor // 2)
        entry_path = source.path.with_name(f"{source.path.name.partition('.')[0]}.{downsample_factor}.npy")
        height, width = source.shape[0] // 2, source.shape[1] // 2
        downsample = partial(cv2.resize, dsize=None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        rows = range(0, 2 * height, _DOWNSAMPLE_CHUNK_SIZE)
        chunks = (source[top : min(top + _DOWNSAMPLE_CHUNK_SIZE, 2 * height), : 2 * width] for top in rows)
        strips = (apply_per_channel_group(downsample, chunk) for chunk in chunks)
        with hold_lock(entry_path.with_name("lock")):
            shape = height, width, source.shape[2]
            return CachedImage.open(entry_path) or CachedImage.write(entry_path, shape, strips)

    def _get_directory(self, path: Path) -> Path:
        return self.directory / compute_digest(os.path.realpath(path), self.bands, self.radiometry)

    def _get_signature_path(self, path: Path) -> Path:
        return self._get_directory(path) / f"{compute_digest(get_stat_signature(path), READER_VERSION)}.state"

    def _find_entry(self, path: Path) -> CachedImage | None:
        signature_path = self._get_signature_path(path)
        try:
            return CachedImage.open(signature_path.with_name(f"{signature_path.read_text()}.npy"))
        except FileNotFoundError:
            return None

    def _make_directory(self) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot create the cache ({error}); set data.cache_dir or $D2Q_CACHE") from None

    def _decode(self, path: Path) -> CachedImage:
        self._make_directory()
        signature_path = self._get_signature_path(path)
        signature_path.parent.mkdir(exist_ok=True)
        with hold_lock(signature_path.with_name("lock")):
            if image := self._find_entry(path):  # another rank has decoded it
                return image
            content_digest = compute_digest(list(map(compute_file_sha256, _list_files(path))), READER_VERSION)
            entry_path = signature_path.with_name(f"{content_digest}.npy")
            if not (image := CachedImage.open(entry_path)):
                for stale_path in [
                    *signature_path.parent.glob("*.npy"),
                    *signature_path.parent.glob("*.state"),
                ]:
                    stale_path.unlink()
                with open_raster(path, self.bands, self.radiometry).resample() as raster:
                    shape = raster.height, raster.width, get_channel_count(self.bands)
                    strips = (raster.read(*window) for window in raster.iterate_strips())
                    image = CachedImage.write(entry_path, shape, strips)
            with write_atomically(signature_path, fsync=False) as temporary_path:
                temporary_path.write_text(content_digest)
        return image


def get_stat_signature(image: Path) -> list[tuple[int, int, int]]:
    """Return sizes and timestamps that change with the image, its sidecars or a VRT's sources."""
    # Includes ctime, because copying tools preserve mtime.
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, _list_files(image))]


def _list_files(image: Path) -> list[Path]:
    files = list_raster_files(image) if image.exists() else []
    if files and image.suffix.lower() == ".vrt":
        from d2q.data.raster.vrt import load_vrt

        files += load_vrt(image).sources
    return files


def _compute_directory_size(directory: Path) -> int:
    try:
        return sum(file.stat().st_size for file in directory.iterdir())
    except FileNotFoundError:
        return 0
