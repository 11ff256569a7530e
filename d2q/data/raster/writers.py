"""PNG and JPEG encoding of RGB images."""

import struct
from pathlib import Path

import cv2
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from d2q.filesystem.atomic import write_atomically

_PNG_FILTER_UP = 2  # each byte minus the byte in the previous row
_PNG_COLOR_TYPE_RGB = 2


def encode_png(pixels: NDArray[np.uint8]) -> bytes:
    """Encode RGB `[H, W, 3]` as PNG. Compression dominates tiling time, so it uses ISA-L's fast deflate."""
    height, width, _ = pixels.shape
    rows = pixels.reshape(height, 3 * width)
    filtered = np.empty((height, 1 + 3 * width), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _PNG_FILTER_UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOR_TYPE_RGB, 0, 0, 0),
        b"IDAT": isal_zlib.compress(filtered.data, 1),
        b"IEND": b"",
    }
    parts = [b"\x89PNG\r\n\x1a\n"]
    for chunk_type, data in chunks.items():
        checksum = isal_zlib.crc32(data, isal_zlib.crc32(chunk_type))
        parts += [struct.pack(">I", len(data)), chunk_type, data, struct.pack(">I", checksum)]
    return b"".join(parts)


def encode_jpeg(pixels: NDArray[np.uint8], quality: int = 90) -> bytes:
    """Encode RGB `[H, W, 3]` as JPEG, without chroma subsampling, which would fade thin lines."""
    chroma_sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, *chroma_sampling]
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def write_jpeg(path: Path, pixels: NDArray[np.uint8]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_jpeg(pixels))
