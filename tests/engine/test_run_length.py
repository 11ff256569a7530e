import itertools
import json
import re
from types import SimpleNamespace

import pytest
import torch

from d2q.engine.training import run_length, trainer
from d2q.engine.training.hooks import ValidationHook
from d2q.engine.training.run_length import ValidationSchedule
from d2q.errors import UserError


@pytest.fixture
def clock(monkeypatch):
    """A fake clock on which setup takes no time, and a step takes `clock.step_seconds(iteration)`."""
    clock = SimpleNamespace(now=0.0, step_seconds=lambda _: 1.0)

    def run_step(self, original=trainer.Trainer.run_step):
        clock.now += clock.step_seconds(self.iter)
        original(self)

    monkeypatch.setattr(run_length, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(run_length.Pace, "before_train", lambda hook: setattr(hook, "start_time", 0.0))
    monkeypatch.setattr(trainer.Trainer, "run_step", run_step)
    return clock


def test_time_budget_tracks_step_duration_and_completes_the_lr_schedule(make_job, clock, tmp_path):
    clock.step_seconds = lambda iteration: 20 if iteration == 0 else 0.5 if iteration < 30 else 1
    make_job(
        tmp_path, "train.max_iter=null", "train.minutes=3", "train.checkpointer.period=0"
    ).launch_workers()
    assert 170 < clock.now <= 180
    learning_rates = [json.loads(line)["lr"] for line in (tmp_path / "metrics.json").read_text().splitlines()]
    assert learning_rates[-1] < 0.05 * max(learning_rates)
    assert (tmp_path / "model_final.pth").exists()


def test_time_budgeted_run_resumes_with_the_saved_max_iter(make_job, clock, load_final_state, tmp_path):
    overrides = ["train.max_iter=null", "train.minutes=0.5", "train.checkpointer.period=24"]
    make_job(tmp_path, *overrides).launch_workers()
    expected = load_final_state(tmp_path)
    (tmp_path / "model_final.pth").unlink()
    (tmp_path / "last_checkpoint").write_text("model_0000023.pth")
    make_job(tmp_path, *overrides, resume=True).launch_workers()
    torch.testing.assert_close(load_final_state(tmp_path), expected, atol=0, rtol=0)


def test_all_ranks_use_the_max_iter_of_rank_0(start_training, tmp_path):
    """30 s fit at most 30 steps on rank 0's clock, and at most 10 on rank 1's."""
    arguments = ["--num-gpus", "2", "train.max_iter=null", "train.minutes=0.5"]
    log = start_training(tmp_path, *arguments, fault="slow-clock 1").wait_for_exit()
    first_max_iter, second_max_iter = map(int, re.findall(r"final max_iter (\d+);", log))
    assert 20 < first_max_iter == second_max_iter <= 30
    assert torch.load(tmp_path / "model_final.pth")["iteration"] == first_max_iter - 1


@pytest.mark.parametrize("minutes", ["0", "-1", "soon", ".inf"])
def test_invalid_minutes_are_rejected(make_job, tmp_path, minutes):
    with pytest.raises(UserError, match="positive number"):
        make_job(tmp_path, "train.max_iter=null", f"train.minutes={minutes}").launch_workers()


@pytest.mark.parametrize(("max_iter", "cost"), list(itertools.product([50, 999, 6000], [0, 3, 49, 280, 1e4])))
def test_validation_fits_its_time_fraction_and_includes_the_final_model(max_iter, cost):
    counts = [
        ValidationSchedule(0, True, cost).count_due_validations(completed_steps, max_iter)
        for completed_steps in range(max_iter + 1)
    ]
    assert counts[-1] * cost <= max_iter / 10
    assert (counts[-1] > counts[-2]) == (max_iter >= max(200, 20 * cost))


@pytest.mark.parametrize(
    ("ap_drops", "expected_iterations"), [((2, 0, 1.5), 8), ((0, 2, 0.9), 12), ((0, 0.6, 1.2), 8)]
)
def test_best_model_is_selected_by_ap50_95_with_a_tolerance(
    make_job, tmp_path, monkeypatch, ap_drops, expected_iterations
):
    def initialize_hook(self, _, *arguments, original=ValidationHook.__init__):
        assert 0 < arguments[-1] < 10
        metrics = ({"mAP": 50 + ap_drop, "AP50:95": 50 - ap_drop * arguments[-1]} for ap_drop in ap_drops)
        original(self, lambda _: {"rotated": next(metrics)}, *arguments)

    monkeypatch.setattr(ValidationHook, "__init__", initialize_hook)
    make_job(tmp_path, "train.keep_best=true", "train.eval_period=4").launch_workers()
    assert f"Keeping the model after {expected_iterations} iterations" in (tmp_path / "log.txt").read_text()


def test_progressive_resizing_run_stays_within_time_budget(make_job, clock, tmp_path):
    clock.step_seconds = lambda iteration: 1 if iteration < 30 else 2.25 if iteration < 60 else 4
    overrides = ["data.crop_size=64", "dataloader.train.dataset.crop_growth_period=30"]
    make_job(tmp_path, "train.max_iter=null", "train.minutes=4", *overrides).launch_workers()
    assert "crops of 128 px" in (tmp_path / "log.txt").read_text()
    assert 220 < clock.now <= 240
