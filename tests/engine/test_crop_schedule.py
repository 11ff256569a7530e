"""Progressive crop sizes."""

import numpy as np
import pytest
import torch

from d2q.data import Scene
from d2q.data.tiling.crop_schedule import CropSchedule
from d2q.data.tiling.estimation import estimate_crop_size
from d2q.engine import D2QDETR
from d2q.geometry.boxes import convert_boxes_to_corners

PROGRESSIVE_RESIZING_OVERRIDES = ["data.crop_size=64", "dataloader.train.dataset.crop_growth_period=5"]


@pytest.mark.parametrize(
    ("object_size", "expected_sizes"), [(30, (192,)), (120, (192, 288)), (500, (192, 288, 384))]
)
def test_final_crop_size_depends_on_object_size(object_size, expected_sizes):
    corners = convert_boxes_to_corners([[600, 600, object_size / 2, 10, 0]] * 40)
    required_size = estimate_crop_size([Scene("", None, corners, np.zeros(40, int))], np.array([2.0]))
    assert CropSchedule.from_range(192, required_size, 384, period=10).sizes == expected_sizes


def test_total_cost_is_the_sum_of_step_costs_and_is_invertible():
    schedule = CropSchedule((192, 288, 384), period=7)
    step_costs = [1] * 7 + [2.25] * 7 + [4] * 16
    for max_iter in range(31):
        assert schedule.compute_total_cost(max_iter) == sum(step_costs[:max_iter])
        assert schedule.count_iterations(sum(step_costs[:max_iter])) == pytest.approx(max_iter)


def test_run_grows_crops_and_queries_and_resumes_exactly(make_job, load_final_state, tmp_path, monkeypatch):
    compute_losses, steps = D2QDETR.compute_loss_sums, []

    def record_step(self, batch):
        steps.append((batch["images"].shape[1], self.network.training_queries))
        return compute_losses(self, batch)

    monkeypatch.setattr(D2QDETR, "compute_loss_sums", record_step)
    overrides = [
        *PROGRESSIVE_RESIZING_OVERRIDES,
        "model.training_queries=6",
        "dataloader.train.num_workers=1",
    ]
    make_job(tmp_path, *overrides).launch_workers()
    assert steps == [(64, 6)] * 5 + [(96, 10)] * 5 + [(128, 15)] * 2

    expected = load_final_state(tmp_path)
    (tmp_path / "model_final.pth").unlink()
    (tmp_path / "last_checkpoint").write_text("model_0000007.pth")
    make_job(tmp_path, *overrides, resume=True).launch_workers()
    torch.testing.assert_close(load_final_state(tmp_path), expected, atol=0, rtol=0)
