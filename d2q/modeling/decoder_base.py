"""The interface that `point_decoder` and `oriented_decoder` both implement.

Each has a query generator, `(tokens, grid, query_count) -> InitialQueries`, and a `Decoder`.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from d2q.modeling.heads import BoxHead

if TYPE_CHECKING:
    from d2q.modeling.oriented_decoder.proposals import Proposals
    from d2q.modeling.point_decoder.denoising import DenoisingQueries


class Predictions(NamedTuple):
    logits: Tensor  # [B, N, num_classes]
    points: Tensor  # [B, N, K, 2], px


class InitialQueries(NamedTuple):
    queries: Any  # in the decoder's query type
    encoder_outputs: list[Predictions]  # for one-to-one assignment; may be empty
    proposals: "Proposals | None" = None  # for one-to-many assignment


class DecoderOutputs(NamedTuple):
    decoded: list[Predictions]  # one per layer
    denoising_outputs: list[Predictions]  # one per layer, or empty
    denoising: "DenoisingQueries | None" = None
    heading_vectors: Tensor | None = None  # [B, N, 2], of the last layer; see `HeadingHead`


class Decoder(nn.Module):
    """`(queries, tokens, grid, targets) -> DecoderOutputs`. Layer i refines `query_counts[i]` queries."""

    layers: nn.ModuleList
    query_counts: list[int]
    box_head_type: type[BoxHead]


def compute_query_counts(first_count: int, last_count: int, decay: float, num_layers: int) -> list[int]:
    """Eq. 1: the query count of each decoder layer."""
    return [int((first_count - last_count) * decay**i) + last_count for i in range(num_layers)]


def select_topk_queries(logits: Tensor, count: int) -> Tensor:
    """Indices `[B, min(count, N)]` of the queries with the highest `logits` `[B, N, num_classes]`, sorted."""
    return logits.amax(-1).topk(min(count, logits.shape[1]), dim=1).indices
