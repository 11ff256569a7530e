"""Fits the tile size to an image, for a network that takes tiles of any size."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from d2q.data.raster.metadata import Size
from d2q.data.tiling.grid import Tiling
from d2q.inference.backends.interface import TILE_SIZE_MULTIPLE

_MIN_TILE_SIZE = 256  # px; a smaller tile has too few queries
_MAX_TILE_OVERHEAD = 0.25  # the extra time per pixel at `max_tile_size`, since self-attention is quadratic


def plan_windows(
    tiling: Tiling, size: Size, max_tile_size: int | None, list_windows: Callable[[Tiling], NDArray[np.int64]]
) -> NDArray[np.int64]:
    """Return `[T, 4]`: each window's x, y and side in an image of `size` px, and the side of its tile.

    Each scale gets its own tile size, or `tiling.size` if `max_tile_size` is None. `list_windows` returns the
    windows `[T, 3]` of a tiling.
    """
    parts = []
    for scale in tiling.scales:
        scaled_size = math.ceil(size[0] * scale), math.ceil(size[1] * scale)
        tile_size = select_tile_size(tiling, scaled_size, max_tile_size) if max_tile_size else tiling.size
        windows = list_windows(Tiling(tile_size, tiling.overlap, (scale,)))
        parts.append(np.column_stack([windows, np.full(len(windows), tile_size)]))
    return np.concatenate(parts)


@lru_cache(256)
def select_tile_size(tiling: Tiling, size: Size, max_tile_size: int) -> int:
    """Return the tile size that covers an image of `size` px in the least estimated time.

    It is below `tiling.size` only if one tile holds the whole image.
    """
    min_size = max(min(tiling.size, max(*size, _MIN_TILE_SIZE)), tiling.overlap + 1)
    first_size = math.ceil(min_size / TILE_SIZE_MULTIPLE) * TILE_SIZE_MULTIPLE

    def estimate_cost(tile_size: int) -> float:
        step = tile_size - tiling.overlap
        tile_count = math.prod(1 + math.ceil(max(length - tile_size, 0) / step) for length in size)
        return tile_count * tile_size**2 * (1 + _MAX_TILE_OVERHEAD * (tile_size / max_tile_size) ** 2)

    return min([tiling.size, *range(first_size, max_tile_size + 1, TILE_SIZE_MULTIPLE)], key=estimate_cost)
