"""A short digest that identifies an image by its contents, without reading all of a large file."""

import hashlib
from functools import cache
from pathlib import Path

from d2q.data.raster.files import OPENCV_DRIVERS, detect_driver
from d2q.data.raster.metadata import Window
from d2q.data.raster.reader import open_raster

# Model files store these digests, so the sampling must never change.
_CHUNK_SIZE = 32 << 10  # bytes
# Any change shifts the rest of a compressed stream. Other files may differ in only a few of their bytes.
_COMPRESSED_DRIVERS, _COMPRESSED_CHUNK_COUNT, _DEFAULT_CHUNK_COUNT = ("PNG", "JPEG", "WEBP"), 8, 1024
_WINDOW_SIZE = 256  # px


def compute_image_digest(path: Path) -> str:
    """Return 16 hexadecimal digits, independent of the file's name and directory.

    A PNG or JPEG is identified by its bytes, because it cannot be decoded in part. Any other raster is
    identified by its size and central pixels, so new overviews, tags or lossless compression change nothing.
    """
    stat = path.stat()
    return _compute_digest(path, stat.st_size, stat.st_ctime_ns, stat.st_ino)


@cache
def _compute_digest(path: Path, byte_count: int, *_file_state: int) -> str:
    driver = detect_driver(path)
    sample = None if driver in OPENCV_DRIVERS else _sample_pixels(path)
    chunk_count = _COMPRESSED_CHUNK_COUNT if driver in _COMPRESSED_DRIVERS else _DEFAULT_CHUNK_COUNT
    return hashlib.sha256(sample or _sample_bytes(path, byte_count, chunk_count)).hexdigest()[:16]


def _sample_pixels(path: Path) -> bytes | None:
    """Return the central window's bytes, or None if it is too uniform to identify the raster."""
    with open_raster(path) as raster:
        width, height = (min(side, _WINDOW_SIZE) for side in raster.size)
        window = Window((raster.width - width) // 2, (raster.height - height) // 2, width, height)
        pixels, is_valid = raster.read_raw_window(window)
        differs_from_neighbor = pixels[:, 1:] != pixels[:, :-1]
        if is_valid is not None:
            differs_from_neighbor &= is_valid[:, 1:]
        if differs_from_neighbor.sum() <= 0.1 * differs_from_neighbor.size:
            return None
        return f"{raster.width}x{raster.height}".encode() + pixels.tobytes()


def _sample_bytes(path: Path, byte_count: int, chunk_count: int) -> bytes:
    """Return all bytes of a small file, or evenly spaced chunks from the first byte to the last."""
    if byte_count <= _CHUNK_SIZE * chunk_count:
        return path.read_bytes()
    chunks = [str(byte_count).encode()]
    with path.open("rb") as file:
        for index in range(chunk_count):
            file.seek(index * (byte_count - _CHUNK_SIZE) // (chunk_count - 1))
            chunks.append(file.read(_CHUNK_SIZE))
    return b"".join(chunks)
