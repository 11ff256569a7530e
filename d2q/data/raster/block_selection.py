"""Selects the blocks of a remote raster that may be fetched for a region."""

from collections.abc import Callable

import cv2
import numpy as np
import shapely

from d2q.data.raster.channels import Mask
from d2q.data.raster.metadata import Size

# Context may bring the total to twice the touched blocks' bytes, less the header and partly used ranges.
_CONTEXT_BYTE_RATIO, _RESERVED_BYTES = 0.8, 32 << 10
_MAX_CONTEXT_DISTANCE = 4096  # px


class BlockSelection:
    """The blocks that overlap `region`, and the nearest others as context, until `add_area` adds more.

    `region`, the raster's `size` and `block_size` are in px. `get_byte_count` takes a row and a column.
    """

    def __init__(
        self,
        region: shapely.Geometry,
        size: Size,
        block_size: Size,
        get_byte_count: Callable[[int, int], int],
    ) -> None:
        x, y = np.meshgrid(np.arange(0, size[0], block_size[0]), np.arange(0, size[1], block_size[1]))
        self.region, self._boxes = region, shapely.box(x, y, x + block_size[0], y + block_size[1])
        self.is_selected: Mask = np.zeros(x.shape, bool)  # [rows, columns]
        if not region.is_empty:
            self.add_area(region)
            self._add_context(block_size, get_byte_count)
        self._skipped_blocks = shapely.STRtree(self._boxes[~self.is_selected])

    def add_area(self, area: shapely.Geometry) -> None:
        shapely.prepare(area)
        overlaps = shapely.intersects(area, self._boxes)
        overlaps[overlaps] = ~shapely.touches(area, self._boxes[overlaps])
        self.is_selected = self.is_selected | overlaps

    def exceeds_initial_blocks(self, shapes: np.ndarray) -> Mask:
        """Return `[N]`: whether each of `shapes`, in px, intersects a block that was skipped at first."""
        return np.isin(np.arange(len(shapes)), self._skipped_blocks.query(shapes, "intersects")[0])

    def _add_context(self, block_size: Size, get_byte_count: Callable[[int, int], int]) -> None:
        touched_bytes = sum(get_byte_count(*index) for index in np.argwhere(self.is_selected).tolist())
        kernel = np.ones([2 * (_MAX_CONTEXT_DISTANCE // length) + 3 for length in block_size[::-1]], np.uint8)
        is_candidate = (cv2.dilate(self.is_selected.astype(np.uint8), kernel) > 0) & ~self.is_selected
        tree = shapely.STRtree(shapely.get_parts(self.region))
        _, distances = tree.query_nearest(self._boxes[is_candidate], return_distance=True, all_matches=False)
        remaining_bytes = _CONTEXT_BYTE_RATIO * touched_bytes - _RESERVED_BYTES
        for row, column in np.argwhere(is_candidate)[np.argsort(distances, kind="stable")].tolist():
            if (remaining_bytes := remaining_bytes - get_byte_count(row, column)) < 0:
                break
            self.is_selected[row, column] = True
