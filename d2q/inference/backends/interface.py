"""The interface that every backend implements. Importing this does not import PyTorch."""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from d2q.serialization.metadata import ModelMetadata

TILE_SIZE_MULTIPLE = 32  # px
# Beyond this many detections per tile, the N x N self-attention costs more than a larger tile saves.
_MAX_EFFICIENT_QUERY_COUNT = 700
_MAX_EFFICIENT_TILE_SIZE = 2048  # px; bounds the memory of the feature maps


class TileOutputs(NamedTuple):
    """N detections per tile, by descending score, in tile pixels. The fields name the ONNX outputs."""

    corners: NDArray[np.float32]  # [B, N, 4, 2]
    scores: NDArray[np.float32]  # [B, N]
    labels: NDArray[np.int64]  # [B, N]
    points: NDArray[np.float32]  # [B, N, K, 2]


class TileNetwork(Protocol):
    """A loaded detector on any backend."""

    card: ModelMetadata
    batch_size: int  # in tiles of `card.tiling.size`; more pixels per batch do not increase throughput
    is_translation_invariant: bool  # if so, tiles may have any size; see `__call__`

    def __call__(self, tiles: NDArray[np.uint8]) -> TileOutputs:
        """Run inference on `tiles` `[B, height, width, channels]`.

        Both sides are `card.tiling.size`, or any multiples of `TILE_SIZE_MULTIPLE` if the network is
        translation-invariant. N is then proportional to the tile's area, and the cost of the decoder's
        self-attention to the square of N, so tiles should not exceed `compute_max_tile_size`.
        """
        ...


def compute_max_tile_size(network: TileNetwork) -> int:
    """The side in px of the largest square tile that `network` runs efficiently; at least the model's own."""
    size, query_count = network.card.tiling.size, network.card.queries
    if not network.is_translation_invariant or not query_count:
        return size
    max_size = min(size * math.sqrt(_MAX_EFFICIENT_QUERY_COUNT / query_count), _MAX_EFFICIENT_TILE_SIZE)
    return max(size, int(max_size) // TILE_SIZE_MULTIPLE * TILE_SIZE_MULTIPLE)
