"""Files that earlier releases stored, at formats 1 and 2."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from detectron2.config import LazyConfig, instantiate

import d2q
from d2q.data import read_image
from d2q.data.tiling.grid import Tiling
from d2q.engine.config import load_config
from d2q.engine.launch import TrainingJob, build_training_job
from d2q.errors import UserError
from d2q.evaluation import read_results
from d2q.serialization.metadata import ModelMetadata
from d2q.serialization.saved_model import load_saved_model
from projects.Pretraining.datasets import SyntheticCrops, SyntheticScenes

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
BACKBONE_WEIGHT_KEY = "network.backbone.stages.1.0.0.weight"


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Change the working directory to a copy of the format 1 files."""
    monkeypatch.chdir(shutil.copytree(RELEASED_DIRECTORY / "1", tmp_path / "1"))


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """Change the working directory to a copy of the format 2 files, which were trained on `1/scenes`."""
    ignore = shutil.ignore_patterns("predict")
    monkeypatch.chdir(shutil.copytree(RELEASED_DIRECTORY / "2", tmp_path / "2", ignore=ignore))
    shutil.copytree(RELEASED_DIRECTORY / "1/scenes", "scenes")


def read_checkpoint(path):
    return torch.load(path, weights_only=True)


def test_format_1_model_file_gives_the_recorded_detections(format_1):
    expected = json.loads(Path("demo-on-val0.json").read_text())
    actual = d2q.Detector.load("demo.safetensors", "cpu")("scenes/val/images/val0.png", min_score=0.5)
    np.testing.assert_allclose(actual.corners, expected["corners"], atol=0.1)


@pytest.mark.parametrize("version", [1, 2])
def test_default_recipe_fine_tunes_the_model_files_architecture_and_weights(request, version):
    request.getfixturevalue(f"format_{version}")
    model_path, overrides = Path("demo.safetensors"), ["train.max_iter=2", "optimizer.lr=1e-4"]
    build_training_job(
        Path("scenes"), Path("out"), initial_model=model_path, overrides=overrides
    ).launch_workers()
    initial, final = load_saved_model(model_path), load_saved_model(Path("out/model.safetensors"))
    assert (final.network["own_axes"], final.network["translation_invariant"]) == (version == 2, False)
    assert 0 < (final.weights[BACKBONE_WEIGHT_KEY] - initial.weights[BACKBONE_WEIGHT_KEY]).abs().max() < 1e-3
    assert json.loads(Path("out/eval/scores.json").read_text())["AP50"] > 50


@pytest.mark.parametrize("config", ["detector-run/config.yaml", "tiny"])
def test_format_1_run_resumes(format_1, config):
    TrainingJob(config, ["data.root=scenes", "train.output_dir=detector-run"], resume=True).launch_workers()
    assert read_checkpoint("detector-run/model_final.pth")["iteration"] == 11


def test_format_1_checkpoint_gives_equal_detections_with_the_current_recipe(format_1):
    def evaluate(config, overrides, output_directory):
        paths = ["data.root=scenes", "train.init_checkpoint=old.pth", f"train.output_dir={output_directory}"]
        TrainingJob(config, [*overrides, *paths], eval_only=True).launch_workers()
        return read_results(Path(output_directory, "eval/Task1.zip")).group_by_scene()["val0"]

    # The stored run is narrower than format 1's `tiny`, so give its checkpoint weights of that size.
    widths = ["model.width=64", "model.hidden=128", "model.heads=4"]
    torch.manual_seed(0)
    model = instantiate(TrainingJob("detector-run/config.yaml", widths).config.model)
    for parameter in model.network.parameters():  # zero-initialized heads would mask the preceding layers
        parameter.data += 0.05 * torch.randn_like(parameter)
    torch.save(read_checkpoint("detector-run/model_0000003.pth") | {"model": model.state_dict()}, "old.pth")
    backbone = ["model.backbone.widths=[8,8,16,16]", "model.backbone.depths=[0,0,0,0]"]
    expected = evaluate("detector-run/config.yaml", widths, "expected")
    actual = evaluate("tiny", [*backbone, "model.last_queries=10"], "actual")
    assert (expected.scores > 0).sum() >= 10
    np.testing.assert_array_equal(actual.scores, expected.scores)
    np.testing.assert_array_equal(actual.corners, expected.corners)


def test_format_1_config_builds_the_model_that_its_checkpoint_predicts_with(format_1):
    shutil.rmtree("scenes/train")
    model = instantiate(LazyConfig.load("detector-run/config.yaml").model).eval()
    model.load_state_dict(read_checkpoint("detector-run/model_0000003.pth")["model"])
    tile = read_image("scenes/val/images/val0.png")[:128, :128].copy()
    expected = model([{"image": torch.from_numpy(tile).permute(2, 0, 1)}])[0]["instances"]
    actual = d2q.Detector.load("detector-run/model_0000003.pth").network(tile[None])
    np.testing.assert_allclose(actual.corners[0], expected.pred_corners, atol=0.01)
    Path("detector-run/config.yaml").unlink()
    with pytest.raises(UserError, match=r"config\.yaml beside it"):
        d2q.Detector.load("detector-run/model_0000003.pth")


def test_format_1_matcher_recovers_a_similarity_transform(format_1):
    image = read_image("scenes/val/images/val0.png")
    expected = cv2.getRotationMatrix2D((150, 150), 12, 0.9)
    warped_image = cv2.warpAffine(image, expected, image.shape[1::-1])
    actual = d2q.Matcher.load("matcher.safetensors")(image, warped_image).homography[:2]
    np.testing.assert_allclose(actual @ (100, 200, 1), expected @ (100, 200, 1), atol=1)


@pytest.mark.parametrize(
    ("config", "overrides"),
    [("detector-run/config.yaml", []), ("tiny", ["data.root=scenes", "train.output_dir=detector-run"])],
)
def test_format_2_detector_run_resumes_with_its_weights(format_2, config, overrides):
    overrides = [*overrides, "train.max_iter=41", "train.minutes=null"]
    TrainingJob(config, overrides, resume=True).launch_workers()
    before, after = (read_checkpoint(f"detector-run/model_{name}.pth") for name in ("0000039", "final"))
    assert after["iteration"] == 40 and not after["description"]["network"]["translation_invariant"]
    weights = (checkpoint["model"][BACKBONE_WEIGHT_KEY] for checkpoint in (after, before))
    torch.testing.assert_close(*weights, atol=0.01, rtol=0)
    assert len(d2q.Detector.load("detector-run/model.safetensors")("scenes/val/images/val0.png"))


def test_format_2_time_budgeted_run_resumes_with_the_saved_max_iter(format_2, monkeypatch):
    def stop_before_training(trainer, start_iter, max_iter):
        raise InterruptedError(start_iter, max_iter)

    monkeypatch.setattr("d2q.engine.training.trainer.Trainer.train", stop_before_training)
    with pytest.raises(InterruptedError) as interruption:
        build_training_job(Path("scenes"), Path("detector-run"), resume=True).launch_workers()
    time_budget_state = read_checkpoint("detector-run/model_0000039.pth")["trainer"]["hooks"]["Pace"]
    assert interruption.value.args == (40, time_budget_state["iterations"])


def test_format_2_config_builds_the_model_that_its_checkpoint_predicts_with(format_2):
    model = instantiate(LazyConfig.load("detector-run/config.yaml").model).eval()
    model.load_state_dict(read_checkpoint("detector-run/model_0000039.pth")["model"])
    tile = cv2.resize(read_image("scenes/val/images/val0.png"), (384, 384))
    expected = model([{"image": torch.from_numpy(tile).permute(2, 0, 1)}])[0]["instances"]
    actual = d2q.Detector.load("detector-run/model_0000039.pth").network(tile[None])
    np.testing.assert_allclose(actual.scores[0, :5], expected.scores[:5], atol=1e-4)


def test_format_2_pretraining_config_loads_with_migrated_import_paths(format_2):
    config = yaml.safe_load(Path("detector-run/config.yaml").read_text())
    tiling = {"_target_": "d2q.data.tiles.tiling.Tiling", "size": 512, "overlap": 96}
    card = {"_target_": "d2q.inference.model_card.ModelCard", "class_names": ["car"], "tiling": tiling}
    scenes = {
        "_target_": "d2q.engine.synthetic.SyntheticScenes",
        "side": 64,
        "uses": 1,
        "seed": "${train.seed}",
    }
    dataset = {"_target_": "d2q.engine.synthetic.SyntheticCrops", "scenes": scenes, "size": 32}
    config["model"]["card"], config["dataloader"]["train"]["dataset"] = card, dataset
    Path("pretraining.yaml").write_text(yaml.safe_dump(config))
    actual = load_config("pretraining.yaml")
    assert instantiate(actual.model.card) == ModelMetadata(("car",), Tiling(512, 96))
    crops = instantiate(actual.dataloader.train.dataset)
    assert (type(crops), type(crops.scenes)) == (SyntheticCrops, SyntheticScenes)


def test_format_2_matcher_run_resumes(format_2):
    TrainingJob("matcher-run/config.yaml", ["dataloader.test=null"], resume=True).launch_workers()
    assert read_checkpoint("matcher-run/model_final.pth")["iteration"] == 7
    assert isinstance(d2q.Matcher.load("matcher-run/model.safetensors"), d2q.Matcher)
