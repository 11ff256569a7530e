"""Heading over 360°: which of a box's four edges is the object's front."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2q.modeling.layers import build_zero_init_mlp
from d2q.modeling.oriented_decoder.boxes import OrientedBoxes


class HeadingHead(nn.Module):
    """Predicts a vector towards the front. Its dot product with an edge's normal is that edge's logit."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.mlp = build_zero_init_mlp(embed_dim, embed_dim, 2)

    def forward(self, features: Tensor, boxes: OrientedBoxes) -> Tensor:
        """Map `features` `[B, N, C]`, in the frames of `boxes`, to image-frame vectors `[B, N, 2]`."""
        u, v = self.mlp(features).float().unbind(-1)
        return torch.stack([boxes.cos * u - boxes.sin * v, boxes.sin * u + boxes.cos * v], -1)


def compute_edge_logits(heading_vectors: Tensor, corners: Tensor) -> Tensor:
    """`[..., 4]`: the logit that the edge from corner i to i + 1 of `corners` `[..., 4, 2]` is the front."""
    offsets = (corners + corners.roll(-1, -2)) / 2 - corners.mean(-2, keepdim=True)
    return (F.normalize(offsets, dim=-1) * heading_vectors[..., None, :]).sum(-1)


def compute_heading_loss(heading_vectors: Tensor, corners: Tensor) -> Tensor:
    """`[...]`: the cross-entropy over the edges of the target `corners`, whose first edge is the front."""
    return -compute_edge_logits(heading_vectors, corners).log_softmax(-1)[..., 0]


def roll_front_edge_first(corners: Tensor, heading_vectors: Tensor) -> Tensor:
    """Shift `corners` `[..., 4, 2]` cyclically, so that the first edge faces `heading_vectors` `[..., 2]`."""
    front_indices = compute_edge_logits(heading_vectors, corners).argmax(-1, keepdim=True)
    indices = (front_indices + torch.arange(4, device=corners.device)) % 4
    return corners.gather(-2, indices[..., None].expand_as(corners))
