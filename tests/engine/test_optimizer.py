import pytest
import torch
from detectron2.config import instantiate

from d2q.engine import Muon, muon_groups
from d2q.engine.launch import TrainingJob
from d2q.engine.muon import orthogonalize_matrices
from d2q.engine.training.trainer import ModelEma


@pytest.mark.parametrize("shape", [(12, 432), (3, 64, 64), (2, 192, 64)])
@pytest.mark.parametrize("iterations", [3, 5])
def test_newton_schulz_applies_the_quintic_to_each_singular_value(shape, iterations):
    matrices = 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(4, -1, keepdim=True)
    for _ in range(iterations):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left * values[..., None, :] @ right
    torch.testing.assert_close(
        orthogonalize_matrices(matrices, iterations), expected.float(), atol=1e-3, rtol=0
    )
    assert not orthogonalize_matrices(0 * matrices, iterations).any()


def test_muon_matches_pytorch_muon():
    torch.manual_seed(0)
    actual, expected = (torch.nn.Parameter(torch.zeros(32, 96)) for _ in range(2))
    optimizers = [
        Muon([{"params": [actual], "orthogonal": True}], 0.01),
        torch.optim.Muon([expected], 0.01, 0.05, 0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(10):
        actual.grad = expected.grad = torch.randn(32, 96)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.95
    assert actual.norm().item() == pytest.approx(expected.norm().item(), rel=0.15)
    assert optimizers[0].param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize(("name", "overrides"), [("tiny", []), ("fast", ["model.backbone.pretrained=false"])])
def test_muon_updates_only_randomly_initialized_hidden_matrices(name, overrides):
    model = instantiate(TrainingJob(name, overrides).config.model)
    names = {weight: path for path, weight in model.named_parameters()}
    groups = muon_groups(model, 1.0)
    assert sorted(names[weight] for group in groups for weight in group["params"]) == sorted(names.values())
    muon_weights = [weight for group in groups if group["orthogonal"] for weight in group["params"]]
    assert all(
        weight.any() and weight.dim() > 1 and "class_head" not in names[weight] for weight in muon_weights
    )
    assert any("backbone" in names[weight] for weight in muon_weights) == (name == "tiny")


def test_ema_includes_batch_norm_statistics():
    norm = torch.nn.BatchNorm2d(1, momentum=1)
    ema = ModelEma(norm, decay=0.75)
    norm(torch.full((2, 1, 1, 1), 8.0))
    ema.update_weights(iteration=10**6)
    with ema.apply_ema_weights():
        assert norm.running_mean.item() == 2
    assert norm.running_mean.item() == 8
