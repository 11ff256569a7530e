import pytest
import torch

from d2q.ops import deformable_attention
from d2q.ops.attention import compute_reference_attention

SHAPES = [(7, 9), (4, 5), (2, 3), (1, 1)]


def build_random_inputs(device, dtype, channels=32, levels=4, points=4, frame_count=2, queries=11):
    generator = torch.Generator().manual_seed(0)
    shapes = SHAPES[:levels]
    values = torch.randn(2, sum(h * w for h, w in shapes), 3, channels, generator=generator)
    samples = torch.randn(2, queries, 3, levels, points, 3, generator=generator)
    frames = torch.randn(frame_count, queries, levels, 2, 3, generator=generator)
    frames[..., 2] = torch.rand(frames.shape[:-1], generator=generator) * torch.tensor(shapes).flip(1)
    values, samples = (tensor.to(device, dtype).requires_grad_() for tensor in (values, samples))
    return values, samples, frames.to(device), shapes


def test_output_matches_closed_form(device):
    values = torch.tensor([0.0, 10, 20, 30], device=device).view(1, 4, 1, 1).expand(-1, -1, -1, 8)
    frames = torch.tensor([[2.0, 0, 0.5], [0, 1, 0.5]], device=device).view(1, 1, 1, 2, 3)
    # Weight 3/4 halfway between 20 and 30; weight 1/4 halfway between 10 and the zeros outside.
    samples = torch.tensor([[0.25, 1, torch.tensor(3.0).log()], [0.75, 0, 0]], device=device)
    output = deformable_attention(values, samples.view(1, 1, 1, 1, 2, 3), frames, [(2, 2)])
    assert output.flatten().tolist() == pytest.approx([0.75 * 25 + 0.25 * 5] * 8)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        dict(channels=16, levels=3, frame_count=1),
        dict(channels=8, levels=1, points=1),
        dict(channels=40, points=7),
    ],
)
def test_output_and_gradients_match_the_reference(dtype, tolerance, sizes, device):
    values, samples, frames, shapes = build_random_inputs(device, dtype, **sizes)
    fp64_inputs = [tensor.detach().double().requires_grad_() for tensor in (values, samples)]
    output = deformable_attention(values, samples, frames, shapes)
    reference = compute_reference_attention(*fp64_inputs, frames.double(), shapes)
    grad_output = torch.randn_like(output.mT.contiguous()).mT
    results = output, *torch.autograd.grad(output, [values, samples], grad_output)
    reference_results = reference, *torch.autograd.grad(reference, fp64_inputs, grad_output.double())
    for actual, expected in zip(results, reference_results, strict=True):
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def test_gradcheck(device):
    values, samples, frames, shapes = build_random_inputs(
        device, torch.float64, channels=8, levels=2, queries=3
    )
    assert torch.autograd.gradcheck(
        lambda *inputs: deformable_attention(*inputs, frames, shapes),
        [values, samples],
        fast_mode=True,
        nondet_tol=1e-12,
    )


@pytest.mark.parametrize("offset", [float("nan"), float("inf"), -1e30])
def test_nonfinite_and_out_of_range_offsets_sample_zeros(offset, device):
    values, samples, frames, shapes = build_random_inputs(device, torch.float32)
    samples.data[..., :2] = offset
    output = deformable_attention(values, samples, frames, shapes)
    output.sum().backward()
    assert not output.any() and not values.grad.any()


def test_empty_queries_give_empty_output_and_zero_gradients(device):
    values, samples, frames, shapes = build_random_inputs(device, torch.float32, queries=0)
    output = deformable_attention(values, samples, frames, shapes)
    output.sum().backward()
    assert output.shape == (2, 0, 96) and not values.grad.any()


def test_token_count_mismatch_is_rejected():
    values, samples, frames, shapes = build_random_inputs("cpu", torch.float32)
    with pytest.raises(RuntimeError, match="tokens"):
        deformable_attention(values[:, 1:], samples, frames, shapes)


def test_opcheck(device):
    values, samples, frames, shapes = build_random_inputs(device, torch.float32, queries=3)
    torch.library.opcheck(
        torch.ops.d2q.attention, (values, samples, frames, [n for shape in shapes for n in shape])
    )
