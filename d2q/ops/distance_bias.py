"""The attention bias that draws each of the oriented decoder's queries to its neighbors."""

import torch
from torch import Tensor

from d2q.ops import native

_BIAS_SCALE = -1.5
_MAX_DISTANCE = 99.0

torch.library.define("d2q::distance_bias", "(Tensor fields, float scale, float limit) -> (Tensor, Tensor)")


def compute_distance_bias(fields: Tensor) -> tuple[Tensor, Tensor]:
    """Return -1.5 log(1 + d) `[B, N, N]`, and each row's minimum d `[B, N]` left of the diagonal, at most 99.

    `fields` `[B, 7, N]` holds each box's center (x, y), its log area, and the row-major 2 x 2 matrix from an
    image offset to its local frame. d_ij is the squared distance of center j in box i's local frame, plus
    |log(area_j / area_i)|. It has no gradient. Eager fp32 inference on a CPU takes a fused kernel.
    """
    is_eager_inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    if (
        is_eager_inference
        and fields.is_cpu
        and fields.dtype == torch.float32
        and native.supports_tensor(fields)
    ):
        return torch.ops.d2q.distance_bias(fields.contiguous(), _BIAS_SCALE, _MAX_DISTANCE)
    x, y, log_areas, ux, uy, vx, vy = fields.detach()[..., None].unbind(1)
    dx, dy = x.mT - x, y.mT - y
    u, v = dx * ux + dy * uy, dx * vx + dy * vy
    distances = u.square_().add_(v.square_()).add_((log_areas.mT - log_areas).abs_())
    indices = torch.arange(fields.shape[2], device=fields.device)
    min_distances = distances.where(indices < indices[:, None], _MAX_DISTANCE).amin(-1)
    return (distances + 1).log_().mul_(_BIAS_SCALE), min_distances
