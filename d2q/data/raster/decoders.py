"""Decoding of PNG, JPEG, BMP, WebP and PPM files. Pillow reads the header and OpenCV the pixels."""

from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from affine import Affine
from numpy.typing import NDArray
from PIL import (
    BmpImagePlugin,
    ExifTags,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    WebPImagePlugin,
)

from d2q.errors import UserError

# Used directly, because Image.open's decompression bomb limit is lower than MAX_PIXELS.
_PILLOW_PLUGINS: dict[str, Any] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "WEBP": WebPImagePlugin.WebPImageFile,
    "PNM": PpmImagePlugin.PpmImageFile,
}
_STRIP_HEIGHT = 64


class ImageHeader(NamedTuple):
    width: int  # after applying the EXIF orientation
    height: int
    orientation: int
    has_alpha: bool
    is_8_bit: bool


def read_header(path: Path, driver: str) -> ImageHeader:
    with path.open("rb") as file:
        try:
            image = _PILLOW_PLUGINS[driver](file)
            # The base class's method: the PNG override decodes the image to find a trailing EXIF chunk.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        except (OSError, SyntaxError, ValueError) as error:
            raise UserError(f"{path}: the image is truncated or damaged ({error})") from None
    width, height = image.size[::-1] if orientation in (5, 6, 7, 8) else image.size
    # Pillow reports 16-bit color as an 8-bit mode, but its raw mode has the file's bit depth.
    is_high_bit_depth = image.mode.startswith("I") or any(";16B" in str(tile.args) for tile in image.tile)
    return ImageHeader(width, height, orientation, image.has_transparency_data, not is_high_bit_depth)


def decode_image(path: Path, header: ImageHeader) -> NDArray[Any]:
    """Decode gray, RGB or RGBA `[H, W, bands]` at the file's bit depth, with EXIF orientation applied."""
    try:
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise UserError(f"{path}: cannot decode the image ({error.err})") from None
    if pixels is None:
        raise UserError(f"{path}: the image is truncated or damaged")
    if pixels.ndim == 3:
        conversion = cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
        # By strip, because OpenCV makes a temporary copy for an in-place conversion.
        for top in range(0, len(pixels), _STRIP_HEIGHT):
            cv2.cvtColor(strip := pixels[top : top + _STRIP_HEIGHT], conversion, dst=strip)
    band_count = 4 if header.has_alpha else 3
    return apply_exif_orientation(np.atleast_3d(pixels)[..., :band_count], header.orientation)


def apply_exif_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Apply an EXIF orientation, 1 to 8, to `[H, W, bands]`."""
    is_transposed, row_step, column_step = _decompose_orientation(orientation)
    pixels = pixels.swapaxes(0, 1) if is_transposed else pixels
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def compute_orientation_transform(header: ImageHeader) -> Affine:
    """Return the transform from displayed to stored pixel coordinates."""
    is_transposed, row_step, column_step = _decompose_orientation(header.orientation)
    x_offset, y_offset = header.width * (column_step < 0), header.height * (row_step < 0)
    flip = Affine(column_step, 0, x_offset, 0, row_step, y_offset)
    return Affine.permutation() @ flip if is_transposed else flip


def _decompose_orientation(orientation: int) -> tuple[bool, int, int]:
    """Return whether the axes are transposed, and the row and column steps (1 or -1)."""
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return orientation in (5, 6, 7, 8), row_step, column_step
