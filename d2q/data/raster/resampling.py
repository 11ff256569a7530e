"""Resampling a raster to pixels that are square on the ground, for training, prediction and matching."""

import math
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import cv2
import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from d2q.data.raster.backends import RasterBackend, RasterReader
from d2q.data.raster.channels import Image, Mask, apply_per_channel_group
from d2q.data.raster.georeference import Georeference, transform_points
from d2q.data.raster.metadata import RasterMetadata, Size, Window
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray, orient_clockwise

# Ratio of a pixel's major to its minor axis on the ground. Web Mercator's is up to 1.007.
MAX_SQUARE_ASPECT_RATIO = 1.01
MAX_ASPECT_RATIO = 100
_MIN_SHEAR = 0.003  # smaller shears distort a right angle by less than 0.2°
_BLOCK_SIZE = 2048  # px; at `MAX_ASPECT_RATIO`, a block's source is within OpenCV's limit of 32,767 px
_ANTIALIAS_SIGMA = 0.4  # output px


@dataclass(frozen=True)
class SquareGrid:
    """A pixel grid that is square and not flipped on the ground, with the source's pixel area."""

    size: Size
    transform: Affine = field(default_factory=Affine.identity)  # image to grid pixels

    @property
    def is_identity(self) -> bool:
        return self.transform == Affine.identity()

    def transform_points(self, points: FloatArray) -> FloatArray:
        """Transform `points` `[..., 2]` from image to grid pixels."""
        return transform_points(points, self.transform)

    def transform_region(self, region: shapely.Geometry | None) -> shapely.Geometry | None:
        return region if self.is_identity else shapely.transform(region, self.transform_points)

    def inverse_transform_points(self, points: FloatArray) -> FloatArray:
        """Transform `points` `[..., 2]` from grid to image pixels."""
        return points if self.is_identity else transform_points(points, ~self.transform)

    def restore_boxes(self, corners: FloatArray) -> FloatArray:
        """Transform boxes `[N, 4, 2]` from grid to image pixels, keeping their corners clockwise."""
        return corners if self.is_identity else orient_clockwise(self.inverse_transform_points(corners))


def compute_square_grid(georeference: Georeference | None, size: Size) -> SquareGrid:
    """Compute the grid at the center of an image of `size` px; the identity if it is not georeferenced."""
    jacobian = georeference.compute_ground_jacobian(size) if georeference else None
    if jacobian is None:
        return SquareGrid(size)
    aspect_ratio = np.linalg.cond(jacobian)
    if aspect_ratio > MAX_ASPECT_RATIO:
        raise UserError(
            f"its pixels are {aspect_ratio:,.0f} times as long as wide on the ground, which exceeds the "
            f"limit of {MAX_ASPECT_RATIO}; check its georeferencing, or reproject it with gdalwarp"
        )
    # The determinant is negative unless the image is flipped, since y is down and north is up.
    determinant = np.linalg.det(jacobian)
    x_scale, shear, y_scale = 1.0, 0.0, -float(np.sign(determinant))
    if aspect_ratio > MAX_SQUARE_ASPECT_RATIO:
        # The R of the Jacobian's QR decomposition: omitting the rotation keeps rows horizontal.
        x_step, y_step = jacobian.T / math.sqrt(abs(determinant))
        x_scale = float(np.linalg.norm(x_step))
        shear, y_scale = float(x_step @ y_step) / x_scale, y_scale / x_scale
    linear = Affine(x_scale, shear if abs(shear / y_scale) > _MIN_SHEAR else 0, 0, 0, y_scale, 0)
    corners = transform_points(np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * size, linear)
    width, height = np.ptp(corners, axis=0).round().clip(min=1).astype(int).tolist()
    return SquareGrid((width, height), Affine.translation(*(-corners.min(axis=0)).tolist()) @ linear)


class ResampledBackend(RasterBackend):
    """The 8-bit channels of `raster` on `grid`. A sheared grid has no data outside the raster's bounds."""

    def __init__(self, raster: RasterReader, grid: SquareGrid, name: str, channel_count: int) -> None:
        self.name, self._raster, self._grid, self._channel_count = name, raster, grid, channel_count
        self.width, self.height = grid.size
        self.is_8_bit = True

    @property
    def metadata(self) -> RasterMetadata:
        georeference = self._raster.metadata.georeference
        return RasterMetadata(georeference and georeference.compose_transform(~self._grid.transform))

    @property
    def band_count(self) -> int:
        return self._channel_count

    def read_window(self, window: Window, bands: tuple[int, ...], size: Size) -> NDArray[Any]:
        pixels = np.zeros((size[1], size[0], self.band_count), np.uint8)
        for block in self._plan_blocks(window, size):
            source_pixels = self._raster.read(*block.source_window, block.source_size)
            pixels[block.slices] = block.warp_pixels(source_pixels)
            if self._grid.transform.b:
                pixels[block.slices][~block.warp_mask(None, mask_out_of_bounds=True)] = 0
        return pixels

    def read_mask(self, window: Window, size: Size) -> Mask | None:
        is_sheared = bool(self._grid.transform.b)
        mask = np.zeros(size[::-1], bool)
        for block in self._plan_blocks(window, size):
            valid = self._raster.read_valid_mask(*block.source_window, block.source_size)
            mask[block.slices] = block.warp_mask(valid, is_sheared) if is_sheared or valid is not None else 1
        return None if mask.all() else mask

    def close(self) -> None:
        self._raster.close()

    def _plan_blocks(self, window: Window, size: Size) -> list["_WarpBlock"]:
        """Split an output of `size` px into blocks, and return those that intersect the raster."""
        steps = np.divide(window[2:], size)
        output_to_image = ~self._grid.transform @ Affine.translation(*window[:2]) @ Affine.scale(*steps)
        downsample_factor = max(steps.min(), 1)  # downsampling factor of the source read
        margin = 2 * downsample_factor + 2 * np.linalg.norm(
            np.reshape(output_to_image[:6], (2, 3))[:, :2], axis=1
        )
        raster_size, blocks = (self._raster.width, self._raster.height), []
        for y, x in product(range(0, size[1], _BLOCK_SIZE), range(0, size[0], _BLOCK_SIZE)):
            width, height = min(_BLOCK_SIZE, size[0] - x), min(_BLOCK_SIZE, size[1] - y)
            block_to_image = output_to_image @ Affine.translation(x, y)
            corners = np.array([[0, 0], [width, 0], [0, height], [width, height]])
            corners = transform_points(corners, block_to_image)
            low = np.floor(corners.min(axis=0) - margin).clip(min=0).astype(int)
            extent = np.minimum(np.ceil(corners.max(axis=0) + margin), raster_size).astype(int) - low
            if (extent > 0).all():
                source_size = np.ceil(extent / downsample_factor).astype(int)
                to_source = Affine.scale(*(source_size / extent)) @ Affine.translation(*-low) @ block_to_image
                source_window = Window(*low.tolist(), *extent.tolist())
                target = Window(x, y, width, height)
                blocks.append(_WarpBlock(target, source_window, tuple(source_size.tolist()), to_source))
        return blocks


@dataclass(frozen=True)
class _WarpBlock:
    target_window: Window  # in the output
    source_window: Window  # in the raster
    source_size: Size  # at which `source_window` is read
    target_to_source: Affine  # from block pixels to the source pixels at `source_size`

    @property
    def slices(self) -> tuple[slice, slice]:
        x, y, width, height = self.target_window
        return np.s_[y : y + height, x : x + width]

    def warp_pixels(self, pixels: Image) -> Image:
        steps = np.linalg.norm(np.reshape(self.target_to_source[:6], (2, 3))[:, :2], axis=1)
        sigmas = _ANTIALIAS_SIGMA * np.sqrt((steps**2 - 1).clip(min=0))
        kernel_size = (2 * np.round(3 * sigmas).astype(int) + 1).tolist()

        def warp_channels(channels: Image) -> Image:
            blurred = cv2.GaussianBlur(channels, kernel_size, sigmaX=sigmas[0], sigmaY=sigmas[1])
            return self._warp_affine(blurred, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE)

        return apply_per_channel_group(warp_channels, pixels)

    def warp_mask(self, valid: Mask | None, mask_out_of_bounds: bool) -> Mask:
        """Warp `valid` (None if all valid). With `mask_out_of_bounds`, out-of-raster pixels are false."""
        mask = np.ones(self.source_size[::-1], np.uint8) if valid is None else valid.astype(np.uint8)
        border = cv2.BORDER_CONSTANT if mask_out_of_bounds else cv2.BORDER_REPLICATE
        return self._warp_affine(mask, cv2.INTER_NEAREST, border) > 0

    def _warp_affine(self, pixels: NDArray[Any], interpolation: int, border: int) -> Image:
        # OpenCV's integer coordinates are pixel centers.
        centered = Affine.translation(-0.5, -0.5) @ self.target_to_source @ Affine.translation(0.5, 0.5)
        matrix, flags = np.reshape(centered[:6], (2, 3)), interpolation | cv2.WARP_INVERSE_MAP
        warped = cv2.warpAffine(pixels, matrix, self.target_window[2:], flags=flags, borderMode=border)
        return np.asarray(warped)
