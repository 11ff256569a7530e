import shutil

import pytest
import torch

from d2q.errors import UserError


@pytest.mark.parametrize(
    ("fault", "worker_count", "expected_checkpoint"),
    [
        ("kill 0 6", 0, "model_0000003.pth"),
        ("kill-during-checkpoint 0 7", 0, "model_0000003.pth"),
        ("full-disk 0 5", 0, "model_0000003.pth"),
        ("SIGTERM 0 5", 2, "model_0000005.pth"),
        ("SIGINT 0 1", 2, "model_0000001.pth"),
    ],
)
def test_interrupted_run_resumes_to_identical_weights(
    start_training,
    completed_run_directory,
    load_final_state,
    tmp_path,
    fault,
    worker_count,
    expected_checkpoint,
):
    log = start_training(tmp_path, f"dataloader.train.num_workers={worker_count}", fault=fault).wait_for_exit(
        expect_success=False
    )
    assert "Traceback" not in log
    assert ("cannot write" in log) == fault.startswith("full-disk")
    assert (tmp_path / "last_checkpoint").read_text() == expected_checkpoint
    start_training(tmp_path, "--resume").wait_for_exit()
    torch.testing.assert_close(
        load_final_state(tmp_path), load_final_state(completed_run_directory), atol=0, rtol=0
    )
    assert not list(tmp_path.glob(".*partial*"))


def test_completed_run_has_the_documented_files(completed_run_directory):
    names = """config.yaml metrics.json model_final.pth model.safetensors events.out* eval/scores.json
        eval/Task1.zip eval/Task2.zip eval/report.html eval/pictures/*.jpg"""
    assert [name for name in names.split() if not any(completed_run_directory.glob(name))] == []


def test_new_run_rejects_a_used_output_directory(make_job, completed_run_directory):
    with pytest.raises(UserError, match="--resume"):
        make_job(completed_run_directory).launch_workers()


def test_resume_starts_in_an_empty_directory_and_prunes_old_checkpoints(make_job, tmp_path):
    make_job(
        tmp_path, "train.checkpointer.period=2", "train.checkpointer.max_to_keep=2", resume=True
    ).launch_workers()
    assert sorted(path.stem for path in tmp_path.glob("*.pth")) == [
        "model_0000007",
        "model_0000009",
        "model_final",
    ]


@pytest.mark.parametrize("options", [dict(eval_only=True), dict(resume=True)])
def test_rerunning_a_completed_run_preserves_its_files_and_metrics(
    make_job, completed_run_directory, tmp_path, options
):
    output_directory = shutil.copytree(completed_run_directory, tmp_path / "run")
    (output_directory / "eval" / "scores.json").unlink()
    make_job(output_directory, **options).launch_workers()
    for name in ["model_final.pth", "eval/scores.json", *(["config.yaml"] if "eval_only" in options else [])]:
        assert (output_directory / name).read_bytes() == (completed_run_directory / name).read_bytes()
