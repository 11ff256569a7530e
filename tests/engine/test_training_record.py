"""A model's training record determines later holdouts and the default evaluation scenes, in every command."""

import json
import shutil
from pathlib import Path

import pytest
from detectron2.config import instantiate

from d2q import Detector
from d2q.data import load_dataset
from d2q.demo import generate_dataset
from d2q.engine.launch import TrainingJob, build_training_job
from d2q.errors import UserError
from d2q.inference.evaluation import evaluate_detector

MINIMAL_CONFIG_PATH = str(Path(__file__).with_name("minimal_config.py"))


def run_training(data, output_directory, *overrides, initial_model=None):
    """Return the run's `DataSource`, rebuilt from its config.yaml."""
    overrides = ["train.max_iter=1", *overrides]
    build_training_job(
        data, output_directory, MINIMAL_CONFIG_PATH, initial_model=initial_model, overrides=overrides
    ).launch_workers()
    return instantiate(TrainingJob(str(output_directory / "config.yaml")).config.data)


def get_scene_names(scenes):
    return {scene.name for scene in scenes}


def read_object_count(run_directory):
    return json.loads((run_directory / "eval/scores.json").read_text())["objects"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`all/train` has 8 scenes, `train_subset` 4 of them, and `all/val` one other."""
    root = tmp_path_factory.mktemp("unseen")
    generate_dataset(root / "all", 8, 1, size=200)
    shutil.copytree(root / "all/train", root / "train_subset", ignore=shutil.ignore_patterns("*000[0246].*"))
    return root


@pytest.fixture(scope="module")
def initial_data(root):
    return run_training(root / "train_subset", root / "run")


def test_eval_of_a_renamed_copy_uses_the_runs_holdout(root, initial_data, tmp_path):
    copy = shutil.copytree(root / "train_subset", tmp_path / "copy")
    for path in copy.glob("*/*"):
        path.rename(path.with_name(f"copy_{path.name}"))
    detector, dataset = Detector.load(root / "run/model.safetensors"), load_dataset(copy)
    for split in (None, "val"):
        evaluation = evaluate_detector(detector, dataset, split)
        assert get_scene_names(evaluation.scenes) == {
            f"copy_{scene.name}" for scene in initial_data.evaluation_scenes
        }
    assert len(evaluate_detector(detector, dataset, "train").scenes) == 4
    with pytest.raises(UserError, match="no split 'val'"):
        evaluate_detector(
            detector, load_dataset(shutil.copytree(root / "all/val", tmp_path / "other")), "val"
        )


def test_eval_only_uses_all_unseen_scenes(root, initial_data, tmp_path):
    other = shutil.copytree(root / "all/val", tmp_path / "other")
    other_count = len(load_dataset(other).splits["train"][0].labels)
    for data, expected in [(root / "train_subset", read_object_count(root / "run")), (other, other_count)]:
        checkpoint = f"train.init_checkpoint={root / 'run/model_final.pth'}"
        TrainingJob(
            MINIMAL_CONFIG_PATH,
            [f"data.root={data}", checkpoint, f"train.output_dir={tmp_path}"],
            eval_only=True,
        ).launch_workers()
        assert read_object_count(tmp_path) == expected


def test_fine_tuning_validates_on_unseen_scenes_and_resumes_without_the_initial_model(
    root, initial_data, tmp_path
):
    initial_model = Path(shutil.copy(root / "run/model.safetensors", tmp_path))
    data, run = shutil.copytree(root / "all/train", tmp_path / "data"), tmp_path / "run"
    fine_tuning_data = run_training(data, run, initial_model=initial_model)
    holdout_names = get_scene_names(fine_tuning_data.evaluation_scenes)
    assert get_scene_names(initial_data.evaluation_scenes) <= holdout_names
    assert not holdout_names & get_scene_names(
        [
            *initial_data.split_selection.training_collection.scenes,
            *fine_tuning_data.split_selection.training_collection.scenes,
        ]
    )
    expected = Detector.load(run / "model.safetensors").card.training_record
    initial_model.unlink()
    TrainingJob(
        MINIMAL_CONFIG_PATH, [f"data.root={data}", f"train.output_dir={run}", "train.max_iter=2"], resume=True
    ).launch_workers()
    assert Detector.load(run / "model.safetensors").card.training_record == expected


def test_fine_tuning_on_the_training_scenes_has_no_holdout(root, tmp_path):
    run_training(root / "train_subset", tmp_path / "a", "data.test_split=train")
    fine_tuning_data = run_training(
        root / "train_subset", tmp_path / "b", initial_model=tmp_path / "a/model.safetensors"
    )
    assert len(fine_tuning_data.split_selection.training_collection.scenes) == 4
    assert "overstate" in (tmp_path / "b/eval/report.html").read_text()
