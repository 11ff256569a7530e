import json
import socket
import zipfile

import pytest
import torch

from d2q.engine import D2QDETR

# One step without batch statistics, after which the optimizer's first moment is 0.1 * gradient.
ONE_STEP = ["train.max_iter=1", "model.backbone.norm=group", "train.clip_norm=null"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def load_first_moments(output_directory):
    checkpoint = torch.load(output_directory / "model_final.pth", weights_only=True)
    return [state["exp_avg"] for state in checkpoint["trainer"]["optimizer"]["state"].values()]


def assert_same_gradients(actual_directory, expected_directory):
    actual, expected = load_first_moments(actual_directory), load_first_moments(expected_directory)
    assert max(moment.abs().max() for moment in expected) > 0.01
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def single_process_run(make_job, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("single_process")
    make_job(output_directory, *ONE_STEP).launch_workers()
    return output_directory


def test_two_rank_gradients_match_single_process(start_training, single_process_run, tmp_path):
    start_training(tmp_path, "--num-gpus", "2", *ONE_STEP, use_new_interpreter=True).wait_for_exit()
    assert_same_gradients(tmp_path, single_process_run)


def test_two_machine_gradients_match_single_process(start_training, single_process_run, tmp_path):
    arguments = ["--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{find_free_port()}", *ONE_STEP]
    for machine in [start_training(tmp_path, "--machine-rank", str(rank), *arguments) for rank in range(2)]:
        machine.wait_for_exit()
    assert_same_gradients(tmp_path, single_process_run)


def test_torchrun_gradients_match_single_process(start_training, single_process_run, tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    start_training(tmp_path, *ONE_STEP, launcher_arguments=torchrun).wait_for_exit()
    assert_same_gradients(tmp_path, single_process_run)


def test_micro_batch_gradients_match_full_batch(make_job, single_process_run, tmp_path):
    make_job(tmp_path, *ONE_STEP, "train.micro_batch_size=3").launch_workers()
    assert_same_gradients(tmp_path, single_process_run)


def test_gradients_after_out_of_memory_match_full_batch(make_job, single_process_run, tmp_path, monkeypatch):
    def compute_loss_sums(self, batch, original=D2QDETR.compute_loss_sums):
        if len(batch["images"]) > 1:
            torch.empty(1 << 60, dtype=torch.uint8)
        return original(self, batch)

    monkeypatch.setattr(D2QDETR, "compute_loss_sums", compute_loss_sums)
    make_job(tmp_path, *ONE_STEP).launch_workers()
    assert_same_gradients(tmp_path, single_process_run)


def test_rank_without_objects_contributes_background_gradients(
    start_training, make_job, single_process_run, tmp_path, monkeypatch
):
    def compute_loss_sums(self, batch, original=D2QDETR.compute_loss_sums):
        batch["counts"][1::2] = 0  # rank 1's shard of the batch
        return original(self, batch)

    monkeypatch.setattr(D2QDETR, "compute_loss_sums", compute_loss_sums)
    make_job(tmp_path / "expected", *ONE_STEP).launch_workers()
    start_training(tmp_path / "actual", "--num-gpus", "2", *ONE_STEP, fault="empty 1").wait_for_exit()
    assert_same_gradients(tmp_path / "actual", tmp_path / "expected")
    with pytest.raises(AssertionError, match="not close"):
        assert_same_gradients(tmp_path / "actual", single_process_run)


def test_distributed_evaluation_equals_one_process(start_training, completed_run_directory, tmp_path):
    """Two ranks get one scene each, and the third gets an empty shard."""
    arguments = [
        f"train.init_checkpoint={completed_run_directory / 'model_final.pth'}",
        "data.scales=[1,0.5]",
        "dataloader.test.batch_size=1",
        "dataloader.evaluator.min_score=0",
    ]
    start_training(tmp_path / "many", "--eval-only", "--num-gpus", "3", *arguments).wait_for_exit()
    start_training(tmp_path / "one", "--eval-only", *arguments).wait_for_exit()
    actual, expected = (zipfile.ZipFile(tmp_path / run / "eval/Task1.zip") for run in ("many", "one"))
    names = expected.namelist()
    assert list(map(actual.read, names)) == list(map(expected.read, names))
    assert sum(expected.read(name).count(b"\n") for name in names) > 10


def test_all_ranks_exit_when_one_is_killed(start_training, tmp_path):
    start_training(tmp_path, "--num-gpus", "2", "train.max_iter=100000", fault="kill 1 3").wait_for_exit(
        expect_success=False
    )
    assert not (tmp_path / "model_final.pth").exists()


def test_sigterm_to_the_launcher_saves_a_checkpoint(start_training, tmp_path):
    """test_hard_negatives.py checks that two ranks resume exactly."""
    arguments = ["--num-gpus", "2", "train.max_iter=10000", "train.checkpointer.period=0"]
    process = start_training(tmp_path, *arguments, fault="terminate-launcher 1 3")
    assert "Stopped and saved" in process.wait_for_exit(expect_success=False)
    assert 3 <= torch.load(tmp_path / (tmp_path / "last_checkpoint").read_text())["iteration"] < 100


def test_nan_on_one_rank_skips_the_step_on_all_ranks(start_training, load_final_state, tmp_path):
    log = start_training(tmp_path, "--num-gpus", "2", fault="nan 1 2 9").wait_for_exit()
    skipped = [line for line in log.splitlines() if "Skipped iteration" in line]
    assert len(skipped) == 2 and "iteration 9" in skipped[1] and "train000" in skipped[1]
    weights, _, optimizer_state = load_final_state(tmp_path)
    assert {int(state["step"]) for state in optimizer_state.values()} == {10}
    assert all(weight.isfinite().all() for weight in weights.values())
    assert json.loads((tmp_path / "metrics.json").read_text().splitlines()[-1])["total_loss"] > 0


def test_consecutive_nan_steps_stop_the_run(start_training, load_final_state, tmp_path):
    log = start_training(
        tmp_path, "train.max_iter=100", fault=f"nan 0 {' '.join(map(str, range(5, 100)))}"
    ).wait_for_exit(expect_success=False)
    assert "20 consecutive iterations" in log and "Traceback" not in log
    weights, _, _ = load_final_state(tmp_path, (tmp_path / "last_checkpoint").read_text())
    assert all(weight.isfinite().all() for weight in weights.values())


def test_indivisible_batch_size_is_reported_once(start_training, tmp_path):
    log = start_training(tmp_path, "--num-gpus", "2", "dataloader.train.total_batch_size=3").wait_for_exit(
        expect_success=False
    )
    assert log.count("multiple of the 2 ranks") == 1 and "Traceback" not in log
    assert not (tmp_path / "config.yaml").exists()


def start_two_machines(start_training, output_directory, first_overrides, second_overrides):
    arguments = ["--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{find_free_port()}"]
    return [
        start_training(output_directory, *arguments, "--machine-rank", str(rank), *overrides)
        for rank, overrides in enumerate([first_overrides, second_overrides])
    ]


def test_ranks_with_different_compile_settings_fall_back_to_eager(start_training, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    machines = start_two_machines(start_training, tmp_path, ["train.compile=true"], ["train.compile=false"])
    first_log, _ = (machine.wait_for_exit() for machine in machines)
    assert "another rank runs in eager mode" in first_log and (tmp_path / "model.safetensors").exists()


def test_machines_with_different_settings_are_rejected(start_training, tmp_path):
    for machine in start_two_machines(
        start_training, tmp_path, ["train.eval_period=3"], ["train.eval_period=5"]
    ):
        assert "train.eval_period is 3 on rank 0 and 5 on rank 1" in machine.wait_for_exit(
            expect_success=False
        )
