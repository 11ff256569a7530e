import pytest
import torch

from d2q.ops.attention import compute_gather_attention, compute_reference_attention


@pytest.mark.parametrize("frame_count", [1, 2])
def test_gather_form_equals_grid_sample_inside_and_outside_the_maps(frame_count):
    generator = torch.Generator().manual_seed(0)
    shapes = [(7, 9), (4, 1), (1, 3), (1, 1)]
    values = torch.randn(2, 71, 3, 8, generator=generator)
    samples = torch.randn(2, 50, 3, 4, 2, 3, generator=generator)
    frames = torch.randn(frame_count, 50, 4, 2, 3, generator=generator)
    frames[..., 2] = torch.rand(frames.shape[:-1], generator=generator) * torch.tensor(shapes).flip(1)
    samples[:, 0, :, :, :, 0] *= 1e9
    arguments = values, samples, frames, shapes
    torch.testing.assert_close(compute_gather_attention(*arguments), compute_reference_attention(*arguments))
