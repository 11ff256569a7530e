import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import d2q
from d2q.data import read_image
from d2q.data.cache import SceneCache
from d2q.engine import RotatedEvaluator
from d2q.engine.launch import build_training_job
from d2q.serialization.saved_model import load_saved_model

MINIMAL_CONFIG_PATH = str(Path(__file__).with_name("minimal_config.py"))
MIN_HOLDOUT_TARGET = "d2q.engine.detection.task._MIN_OBJECTS_FOR_HOLDOUT"


@pytest.fixture
def root_without_val(dataset_root, tmp_path):
    root = shutil.copytree(dataset_root, tmp_path / "data")
    (root / "val").rename(root / "test")
    return root


def read_last_iteration(run_directory):
    return load_saved_model(run_directory / "model_final.pth").training_state["iteration"]


def test_train_holds_out_validation_and_keeps_the_best_model(root_without_val, tmp_path, monkeypatch, capsys):
    evaluated_splits, map_values = [], iter([10, 30, 20, 99])

    def evaluate(self):
        evaluated_splits.append({scene.image.parent.parent.name for scene in self.data.evaluation_scenes})
        return {"rotated": {"mAP": next(map_values)}}

    monkeypatch.setattr(RotatedEvaluator, "evaluate", evaluate)
    monkeypatch.setattr(MIN_HOLDOUT_TARGET, 0)
    directory = tmp_path / "run"
    build_training_job(
        root_without_val, directory, MINIMAL_CONFIG_PATH, overrides=["train.eval_period=4"]
    ).launch_workers()
    assert evaluated_splits == [{"train"}] * 3 + [{"test"}]
    assert "holding out" in capsys.readouterr().err
    actual, expected = (
        load_saved_model(directory / name).weights for name in ("model.safetensors", "model_0000007.pth")
    )
    offsets = [weights.pop("label_offset.weight") for weights in (actual, expected)]
    torch.testing.assert_close(
        *offsets, atol=5e-5, rtol=0
    )  # the model metadata rounds the offset to 0.001 px
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_train_fine_tunes_a_model_file_on_new_classes_and_resumes(
    d2q_command, dataset_root, completed_run_directory, tmp_path
):
    root, directory = shutil.copytree(dataset_root, tmp_path / "data"), tmp_path / "my run"
    for path in root.rglob("*.txt"):
        path.write_text(path.read_text().replace(" aircraft ", " ${zeppelin} ").replace(" boat ", " car "))
    model_path, overrides = (
        completed_run_directory / "model.safetensors",
        ["train.max_iter=2", "optimizer.lr=0"],
    )
    result = d2q_command("train", root, "--out", directory, "--from", model_path, *overrides)
    assert result.returncode == 0, result.stderr
    assert "Before training" in result.stderr
    assert "all (mAP)" in result.stdout and f"Next: d2q predict '{directory}" in result.stderr
    initial, final = load_saved_model(model_path), load_saved_model(directory / "model.safetensors")
    assert final.card.class_names == ("${zeppelin}", "car", "court", "truck")
    head_key = "network.queries.class_head.weight"
    assert final.weights[head_key][1].equal(initial.weights[head_key][initial.card.class_names.index("car")])
    assert all(
        weight.equal(initial.weights[key])
        for key, weight in final.weights.items()
        if "class_head" not in key and not key.endswith(("running_mean", "running_var", "tracked"))
    )
    build_training_job(root, directory, overrides=["train.max_iter=3"], resume=True).launch_workers()
    assert read_last_iteration(directory) == 2


@pytest.mark.parametrize(
    ("min_object_count", "override", "expected_scene_count"),
    [  # the three training scenes have 27 objects
        (28, "train.seed=0", 3),
        (27, "train.seed=0", 2),
        (28, "train.keep_best=true", 2),
        (28, "data.test_split=val", 2),
    ],
)
def test_small_dataset_with_a_test_split_has_no_default_holdout(
    root_without_val, tmp_path, monkeypatch, min_object_count, override, expected_scene_count
):
    monkeypatch.setattr(MIN_HOLDOUT_TARGET, min_object_count)
    directory, overrides = tmp_path / "run", ["train.max_iter=2", override]
    build_training_job(root_without_val, directory, MINIMAL_CONFIG_PATH, overrides=overrides).launch_workers()
    assert f" {expected_scene_count} scenes, " in (directory / "log.txt").read_text()
    assert f"keep_best: {str(expected_scene_count == 2).lower()}" in (directory / "config.yaml").read_text()


def test_short_run_validates_once_before_evaluating_on_a_test_split(root_without_val, make_job, tmp_path):
    overrides = [f"data.root={root_without_val}", "train.keep_best=true", "train.max_iter=2"]
    make_job(tmp_path / "run", *overrides).launch_workers()
    assert (tmp_path / "run" / "log.txt").read_text().count("After 2 iterations") == 1


def test_run_interrupted_during_decoding_resumes_with_its_overrides(dataset_root, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SceneCache, "populate", raise_interrupt)
        build_training_job(
            dataset_root, tmp_path, MINIMAL_CONFIG_PATH, overrides=["train.max_iter=3"]
        ).launch_workers()
    build_training_job(dataset_root, tmp_path, resume=True).launch_workers()
    assert read_last_iteration(tmp_path) == 2


def test_demo_writes_detections_and_metrics(tmp_path, monkeypatch):
    from d2q.cli import train

    monkeypatch.setattr(train, "TRAIN_SCENE_COUNT", 2)
    monkeypatch.setattr(train, "VALIDATION_SCENE_COUNT", 1)
    train.run_demo(tmp_path, ["train.max_iter=2"])
    assert len(zipfile.ZipFile(tmp_path / "eval" / "Task1.zip").namelist()) == 5
    assert json.loads((tmp_path / "eval" / "scores.json").read_text())["protocol"] == "custom"


def test_prediction_scores_match_evaluation(completed_run_directory, dataset_root):
    image = dataset_root / "val" / "images" / "val0000.png"
    actual = d2q.Detector.load(completed_run_directory / "model.safetensors")(
        read_image(image), min_score=0.01
    )
    archive = zipfile.ZipFile(completed_run_directory / "eval" / "Task1.zip")
    rows = [line.split() for name in archive.namelist() for line in archive.read(name).decode().splitlines()]
    expected_scores = sorted((float(row[1]) for row in rows if row[0] == "val0000"), reverse=True)
    np.testing.assert_allclose(actual.scores[:20], expected_scores[:20], atol=1e-5)


def test_doctor_reports_the_extension_and_pytorch_version(d2q_command):
    result = d2q_command("doctor")
    assert result.returncode == 0 and "built for cpu" in result.stdout and torch.__version__ in result.stdout
