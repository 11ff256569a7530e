"""Multi-scale deformable attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from d2q.ops import native

SpatialShapes = Sequence[tuple[int, int]]


def deformable_attention(values: Tensor, samples: Tensor, frames: Tensor, shapes: SpatialShapes) -> Tensor:
    """For each query and head, the softmax-weighted sum of bilinear samples of `values`.

    - `values` `[B, S, H, D]`: L feature maps of `shapes` (height, width), flattened and concatenated. D is a
      multiple of 8.
    - `samples` `[B, Q, H, L, P, 3]`: an offset (dx, dy) and a logit for each of P sampling points per level.
    - `frames` `[B or 1, Q, L, 2, 3]`: affine transforms from offsets to each level's pixels, whose centers
      are at half-integers. The feature maps are zero-padded. `frames` has no gradient.

    Returns `[B, Q, H * D]`. Positions and sums are fp32 or wider. An export uses
    `compute_gather_attention`, and without the extension this falls back to `compute_reference_attention`.
    """
    frames = frames.detach().to(torch.promote_types(values.dtype, torch.float32))
    if _is_exporting():
        return compute_gather_attention(values, samples, frames, shapes)
    if not native.supports_tensor(values):
        return compute_reference_attention(values, samples, frames, shapes)
    flat_shapes = [size for shape in shapes for size in shape]
    return torch.ops.d2q.attention(values, samples.to(values.dtype), frames, flat_shapes)


@native.mark_constant_result
def _is_exporting() -> bool:
    """Evaluated outside the trace, where PyTorch 2.10 and 2.11 would return True for `torch.compile`."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def compute_reference_attention(
    values: Tensor, samples: Tensor, frames: Tensor, shapes: SpatialShapes
) -> Tensor:
    """`deformable_attention`, implemented with `grid_sample`."""
    batch_size, query_count, num_heads, num_levels, num_points, _ = samples.shape
    samples = samples.to(frames.dtype).transpose(1, 2)
    weights = samples[..., 2].flatten(3).softmax(-1)
    weights = weights.reshape(batch_size * num_heads, 1, query_count, num_levels, num_points)
    tokens = values.to(frames.dtype).permute(0, 2, 3, 1).flatten(0, 1)
    feature_maps = tokens.split([height * width for height, width in shapes], dim=-1)
    sums = []
    for level, (height, width) in enumerate(shapes):
        frame, offsets = frames[:, None, :, level, None], samples[:, :, :, level]
        pixels = frame[..., 0] * offsets[..., :1] + frame[..., 1] * offsets[..., 1:2] + frame[..., 2]
        grid = torch.stack([pixels[..., 0] * (2 / width) - 1, pixels[..., 1] * (2 / height) - 1], dim=-1)
        feature_map = feature_maps[level].unflatten(-1, (height, width))
        sampled = F.grid_sample(feature_map, grid.flatten(0, 1), align_corners=False)
        sums.append((sampled * weights[:, :, :, level]).sum(-1))
    return sum(sums[1:], sums[0]).unflatten(0, (batch_size, num_heads)).flatten(1, 2).mT.to(values.dtype)


def compute_gather_attention(
    values: Tensor, samples: Tensor, frames: Tensor, shapes: SpatialShapes
) -> Tensor:
    """`deformable_attention` as gathers and matrix products, which ONNX Runtime runs faster than GridSample.

    Elementwise operators get a long last axis, since ONNX Runtime broadcasts one short row at a time. No
    tensor has more than six axes: OpenVINO gave wrong results with seven.
    """
    batch_size, token_count, num_heads, head_dim = values.shape
    _, query_count, _, num_levels, num_points, _ = samples.shape
    samples = samples.to(frames.dtype).reshape(-1, num_levels * num_points * 3).mT
    dx, dy, logits = samples.reshape(num_levels, num_points, 3, -1).unbind(2)  # [L, P, N], N = B * Q * H
    exponentials = (logits - logits.amax((0, 1))).exp()
    attention = exponentials / exponentials.sum((0, 1))
    frames = frames.flatten(3).permute(3, 2, 0, 1)[..., None].expand(-1, -1, batch_size, -1, num_heads)
    xx, xy, x0, yx, yy, y0 = frames.flatten(2)[:, :, None].unbind()  # [L, 1, N]
    heights, widths = (
        torch.stack([frames.new_ones(1, 1) * size for size in sizes]) for sizes in zip(*shapes, strict=True)
    )
    columns, column_weights = _compute_linear_taps(xx * dx + xy * dy + (x0 - 0.5), widths)
    rows, row_weights = _compute_linear_taps(yx * dx + yy * dy + (y0 - 0.5), heights)
    level_starts = (heights * widths).cumsum(0) - heights * widths
    row_starts = rows * widths[:, None] + level_starts[:, None]
    tokens = (row_starts[:, :, None] + columns[:, None]).int()  # [L, 2, 2, P, N]
    weights = (row_weights * attention[:, None])[:, :, None] * column_weights[:, None]
    images, heads = (torch.arange(count, device=values.device) for count in (batch_size, num_heads))
    offsets = (images[:, None, None] * (token_count * num_heads) + heads).expand(-1, query_count, -1)
    indices = tokens * num_heads + offsets.flatten().int()

    indices, weights = (tensor.flatten(1, 3).mT for tensor in (indices, weights))  # [L, N, 4 P]
    table = values.to(frames.dtype).reshape(-1, head_dim)
    # One level at a time, which bounds the memory of an encoder's many queries.
    sums = [weights[i, :, None] @ F.embedding(indices[i], table) for i in range(len(shapes))]
    return sum(sums[1:], sums[0]).reshape(batch_size, query_count, num_heads * head_dim).to(values.dtype)


def _compute_linear_taps(positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Indices below `lengths` and weights, both `[L, 2, ...]`, of a zero-padded linear interpolation."""
    first = positions.floor().relu().minimum(lengths - 1)
    second = (first + 1).minimum(lengths - 1)
    first_weights, second_weights = ((1 - (positions - index).abs()).relu() for index in (first, second))
    return torch.stack([first, second], 1), torch.stack([first_weights, second_weights * (second - first)], 1)


_SCHEMA_ARGUMENTS = "Tensor values, Tensor samples, Tensor frames, int[] shapes"
torch.library.define("d2q::attention", f"({_SCHEMA_ARGUMENTS}) -> Tensor")
torch.library.define("d2q::attention_backward", f"(Tensor gradient, {_SCHEMA_ARGUMENTS}) -> (Tensor, Tensor)")


@torch.library.register_fake("d2q::attention")
def _fake_attention(values: Tensor, samples: Tensor, frames: Tensor, shapes: list[int]) -> Tensor:
    return values.new_empty(*samples.shape[:2], values.shape[2] * values.shape[3])


@torch.library.register_fake("d2q::attention_backward")
def _fake_attention_backward(
    gradient: Tensor, values: Tensor, samples: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape), samples.new_empty(samples.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.shapes = inputs[3]


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.d2q.attention_backward(grad_output, *ctx.saved_tensors, ctx.shapes), None, None


torch.library.register_autograd("d2q::attention", _compute_gradients, setup_context=_setup_context)
