import cv2
import pytest
import torch

from d2q.keypoints.features import (
    Features,
    LearnedExtractor,
    find_mutual_nearest_neighbors,
    refine_points,
    sample_descriptors,
    sample_feature_maps,
    select_topk_peaks,
)
from d2q.keypoints.losses import (
    compute_descriptor_loss,
    compute_diversity_loss,
    compute_peakiness_loss,
    compute_repeatability_loss,
)
from d2q.keypoints.network import ContextualDescriptors, D2Former, DetectorLevel, HierarchicalDetectors


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_cell_centers(height, width, stride=4):
    """Return the x and y coordinates `[2, h, w]` of the cell centers, in px."""
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([x, y]) * stride + (stride - 1) / 2


def test_contextual_descriptors_match_reference_equations():
    module, features = ContextualDescriptors(8, 3), torch.randn(2, 8, 4, 5) * 3
    actual, actual_agents = module(features)
    for image in range(2):
        local = features[image].flatten(1)  # d x hw, as on the slides
        query, key = module.query.weight @ module.initial_agents.T, module.key.weight @ local
        agents = (module.value.weight / 8**0.5) @ local @ (key.T @ query / 8**0.5).softmax(0)
        torch.testing.assert_close(actual_agents[image], agents.T)
        torch.testing.assert_close(actual[image].flatten(1), local + agents @ (agents.T @ local))


def test_mask_pooling_averages_masked_features():
    level, features = DetectorLevel(8, 2), torch.randn(1, 8, 3, 3)
    masks = torch.full((1, 2, 3, 3), -torch.inf)
    masks[0, 0, 0, 1] = masks[0, 1, 2] = 0
    level.masks.forward = lambda _: masks
    expected = torch.stack([features[0, :, 0, 1], features[0, :, 2].mean(1)])
    torch.testing.assert_close(level.pool_features(features)[0], expected)


def test_score_maps_are_products_with_detectors_that_depend_only_on_lower_levels():
    module, features = HierarchicalDetectors(8, (4, 3, 2)), torch.randn(1, 8, 16, 8)
    logits, detectors = module(features)
    torch.testing.assert_close(logits, torch.einsum("bnc,bchw->bnhw", detectors, features) / 8**0.5)
    middle_level_output = (detectors[:, 4:7] * torch.randn(3, 8)).sum()
    gradients = torch.autograd.grad(middle_level_output, [level.identities for level in module.levels])
    assert [bool(gradient.any()) for gradient in gradients] == [True, True, False]


def test_peaks_have_subpixel_accuracy():
    expected = torch.tensor([[21.3, 30.9], [50.0, 12.4]])
    squared_distances = (compute_cell_centers(12, 16)[None] - expected[..., None, None]).square().sum(1)
    scores = (torch.tensor([0.9, 0.5])[:, None, None] - squared_distances / 200).amax(0).clamp(min=0)
    peaks = select_topk_peaks(scores[None, None], 3)
    torch.testing.assert_close(peaks.points[0, :2], expected)
    assert peaks.scores[0, 2] == 0


def test_feature_sampling_is_aligned_with_cell_centers():
    points = torch.rand(1, 20, 2) * 30 + 2
    torch.testing.assert_close(sample_feature_maps(compute_cell_centers(10, 14)[None], points), points)


def test_refinement_recovers_perturbed_points():
    phases = compute_cell_centers(20, 24, stride=2)[None] * 0.4
    feature_maps, expected = torch.cat([phases.sin(), phases.cos()], 1), torch.rand(1, 30, 2) * 20 + 10
    actual = refine_points(
        sample_descriptors(feature_maps, expected, 2), feature_maps, expected + torch.tensor([1.5, -1.5])
    )
    assert (actual - expected).abs().max() < 0.25


def test_losses_match_analytic_values():
    impulse_score_maps = torch.zeros(2, 1, 16, 16)
    impulse_score_maps[0, 0, 1::4, 1::4] = impulse_score_maps[1, 0, 1::4, 2::4] = 1
    shift = torch.tensor([[4.0, 0], [-4, 0]])[..., None, None]
    centers, visible = compute_cell_centers(16, 16).expand(2, -1, -1, -1), torch.ones_like(impulse_score_maps)
    assert compute_repeatability_loss(impulse_score_maps, centers + shift, visible).max() < 1e-5
    assert compute_repeatability_loss(impulse_score_maps, centers, visible).min() > 0.999
    assert compute_peakiness_loss(impulse_score_maps).tolist() == pytest.approx([1 / 16] * 2, abs=2e-3)
    assert compute_peakiness_loss(visible).tolist() == [1, 1]
    agents = torch.tensor([[[1.0, 0], [0, 2], [-3, 0]]])
    assert compute_diversity_loss(agents).item() == pytest.approx(1 / 3)

    descriptors, is_visible = (
        torch.eye(3).expand(2, 3, 3),
        torch.tensor([[True, True, True], [True, True, False]]),
    )
    descriptor_nll = compute_descriptor_loss(descriptors, descriptors, is_visible, temperature=1)
    assert descriptor_nll[:, 0].exp().tolist() == pytest.approx([1 + 2 / torch.e, 1 + 1 / torch.e])


def test_mutual_nearest_neighbors_match_opencv():
    source, target = (torch.nn.functional.normalize(torch.randn(count, 8), dim=1) for count in (60, 45))
    expected = sorted(
        cv2.BFMatcher(crossCheck=True).match(source.numpy(), target.numpy()), key=lambda m: m.distance
    )
    actual = find_mutual_nearest_neighbors(*(Features(x[:, :2].numpy(), x) for x in (source, target)))
    assert actual.tolist() == [[match.queryIdx, match.trainIdx] for match in expected]


@pytest.mark.parametrize("shape", [(1, 1), (33, 70), (97, 64)])
def test_keypoints_lie_inside_image_of_any_size(shape):
    network = D2Former()
    actual = LearnedExtractor(network)(torch.randint(256, shape, dtype=torch.uint8).numpy())
    assert ((actual.points >= 0) & (actual.points < shape[::-1])).all()
    assert len(actual.points) >= shape[0] * shape[1] // 500
    assert network.training  # the extractor works on a copy
