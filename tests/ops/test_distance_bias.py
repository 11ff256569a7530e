import numpy as np
import pytest
import torch

from d2q.ops.distance_bias import compute_distance_bias


@pytest.mark.parametrize("count", [1, 7, 131])
@pytest.mark.parametrize("is_inference", [False, True])
def test_both_forms_match_the_formula(count, is_inference):
    fields = torch.randn(2, 7, count, generator=torch.Generator().manual_seed(0))
    fields[1, :2] *= 1000
    with torch.inference_mode(is_inference), torch.profiler.profile(acc_events=True) as profile:
        bias, min_distances = compute_distance_bias(fields)
    assert any(event.name == "d2q::distance_bias" for event in profile.events()) == is_inference
    for image, boxes in enumerate(fields.mT.double().numpy()):
        for index, box in enumerate(boxes):
            offsets = (boxes[:, :2] - box[:2]) @ box[3:].reshape(2, 2).T
            distances = np.square(offsets).sum(1) + np.abs(boxes[:, 2] - box[2])
            np.testing.assert_allclose(bias[image, index], -1.5 * np.log1p(distances), atol=1e-4)
            assert min_distances[image, index] == pytest.approx(distances[:index].min(initial=99), rel=1e-4)
