"""Resampled regions of a raster, each with the homography from the raster's pixels to its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from d2q.data.raster.channels import convert_to_rgb
from d2q.data.raster.reader import Raster
from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.features import Extractor, Features, match_features

BORDER_MARGIN = 6  # px; keypoints closer to the data boundary describe the boundary itself
_NODATA_KERNEL = np.ones((15, 15), np.uint8)  # black regions at least this large are undeclared nodata

BLOCK_SIZE = 1024


def read_region(
    raster: Raster, scale: float, points: FloatArray | None = None
) -> tuple[hg.Image, hg.Image, FloatArray]:
    """Read the whole raster, or the bounding box of `points` `[N, 2]` px, at `min(scale, 1)`.

    Return the RGB pixels `[H, W, 3]`, a mask `[H, W]` that is 255 where they are valid, and the homography
    from the raster to the region.
    """
    raster_size = np.array([raster.width, raster.height])
    low, high = np.zeros(2, int), raster_size
    if points is not None:
        low = np.clip(points.min(0) - 2, 0, raster_size - 1).astype(int)
        high = np.clip(points.max(0) + 4, low + 1, raster_size).astype(int)
    x, y, width, height = np.concatenate([low, high - low]).tolist()
    size = max(1, round(width * min(scale, 1))), max(1, round(height * min(scale, 1)))
    pixels = raster.read(x, y, width, height, size)
    has_data = raster.read_valid_mask(x, y, width, height, size)
    valid = np.full(size[::-1], 255, np.uint8) if has_data is None else has_data * np.uint8(255)
    raster_to_view = hg.build_resize_transform((width, height), size) @ hg.build_translation(-low)
    return np.ascontiguousarray(convert_to_rgb(pixels)), valid, raster_to_view


@dataclass(frozen=True, eq=False)
class View:
    gray: hg.Image  # [H, W]
    valid_mask: hg.Image  # [H, W], 255 where there is data
    raster_to_view: FloatArray  # [3, 3], from the raster's pixels to the view's

    @classmethod
    def read(cls, raster: Raster, scale: float, points: FloatArray | None = None) -> "View":
        return cls.from_pixels(*read_region(raster, scale, points))

    @classmethod
    def from_pixels(cls, pixels: hg.Image, valid: hg.Image, raster_to_view: FloatArray) -> "View":
        gray = hg.convert_to_gray(pixels)
        return cls(
            gray, valid * (cv2.morphologyEx(gray, cv2.MORPH_CLOSE, _NODATA_KERNEL) > 0), raster_to_view
        )

    @property
    def size(self) -> hg.Size:
        return hg.get_image_size(self.gray)

    def warp_to_canvas(self, raster_to_view: FloatArray, size: hg.Size) -> "View":
        """Warp to a canvas of `size`, where `raster_to_view` maps the raster's pixels to the canvas."""
        transform = raster_to_view @ np.linalg.inv(self.raster_to_view)
        valid = cv2.warpPerspective(self.valid_mask, transform, size, flags=cv2.INTER_NEAREST)
        gray = hg.warp_image(self.gray, transform, size, cv2.BORDER_REPLICATE)
        return View(gray, np.asarray(valid), raster_to_view)

    def apply_affine(self, transform: FloatArray) -> "View":
        """Apply an affine `transform` `[3, 3]`, expanding the canvas to contain the whole view."""
        corners = hg.project_points(transform, hg.compute_image_corners(self.size))
        width, height = (np.ptp(corners, axis=0).round().astype(int) + 1).tolist()
        raster_to_view = hg.build_translation(-corners.min(0)) @ transform @ self.raster_to_view
        return self.warp_to_canvas(raster_to_view, (width, height))

    def extract_features(self, extractor: Extractor) -> "ViewFeatures":
        features = extractor(self.gray)
        keep = self.compute_interior_mask(features.points)
        return ViewFeatures(features[keep], np.linalg.inv(self.raster_to_view))

    def compute_interior_mask(self, points: FloatArray) -> NDArray[np.bool_]:
        kernel = np.ones((2 * BORDER_MARGIN + 1,) * 2, np.uint8)
        interior = cv2.erode(self.valid_mask, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
        x, y = points.astype(int).clip(0, np.subtract(self.size, 1)).T
        return interior[y, x] > 0


@dataclass(frozen=True, eq=False)
class ViewFeatures:
    """The features of a view, and the homography from the view to its raster."""

    features: Features
    view_to_raster: FloatArray

    def match_features(self, other: "ViewFeatures") -> tuple[FloatArray, FloatArray]:
        """Return the source and target points `[M, 2]` in raster pixels, by descending similarity."""
        source_points, target_points = match_features(self.features, other.features)
        return hg.project_points(self.view_to_raster, source_points), hg.project_points(
            other.view_to_raster, target_points
        )


def iterate_warped_blocks(
    raster: Raster, to_raster: FloatArray, size: hg.Size
) -> Iterator[tuple[tuple[int, int], hg.Image, hg.Image]]:
    """Warp `raster` blockwise to a canvas of `size`. Yield (top left corner, RGB pixels, valid mask).

    `to_raster` `[3, 3]` maps the canvas to the raster. Blocks outside the raster are skipped.
    """
    for y, x in product(range(0, size[1], BLOCK_SIZE), range(0, size[0], BLOCK_SIZE)):
        block_size = (min(BLOCK_SIZE, size[0] - x), min(BLOCK_SIZE, size[1] - y))
        from_block = to_raster @ hg.build_translation((x, y))
        overlap = hg.compute_overlap_polygon(from_block, block_size, (raster.width, raster.height))
        if not len(overlap):
            continue
        scale = 1.25 / abs(hg.compute_local_scale(from_block, overlap.mean(0)))
        pixels, valid, raster_to_view = read_region(raster, scale, hg.project_points(from_block, overlap))
        transform = np.linalg.inv(raster_to_view @ from_block)
        valid = np.asarray(cv2.warpPerspective(valid, transform, block_size, flags=cv2.INTER_NEAREST))
        warped = hg.warp_image(pixels, transform, block_size, cv2.BORDER_REPLICATE)
        yield (x, y), warped & valid[..., None], valid
