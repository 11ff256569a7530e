"""A user-defined backbone, neck, head and activations, from training to prediction."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import instantiate
from typer.testing import CliRunner

from d2q import Detector
from d2q.cli.main import app
from d2q.engine.detection.initialization import load_pretrained_weights
from d2q.engine.launch import TrainingJob, build_training_job
from d2q.engine.trusted_config import TrustedConfig
from d2q.errors import UserError
from d2q.evaluation import read_results
from d2q.serialization.saved_model import load_saved_model
from d2q.weights import TINY_WEIGHTS_PATH

MINIMAL_CONFIG_PATH = Path(__file__).with_name("minimal_config.py")
MODULES_SOURCE = """
from detectron2.layers import ShapeSpec
from torch import nn

from d2q.engine import D2QDETR


class PatchBackbone(nn.Module):
    def __init__(self, pretrained):
        super().__init__()
        self.levels = nn.ModuleDict({str(stride): nn.Conv2d(3, 8, stride, stride) for stride in (8, 16, 32)})

    def output_shape(self):
        return {name: ShapeSpec(channels=8, stride=int(name)) for name in self.levels}

    def forward(self, images):
        return {name: level(images) for name, level in self.levels.items()}


class GatedNeck(nn.Module):
    def __init__(self, neck, width):
        super().__init__()
        self.inner, self.gate = neck, nn.Conv2d(width, width, 1)

    def forward(self, features):
        return [level * self.gate(level).sigmoid() for level in self.inner(features)]


class CustomDetector(D2QDETR):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.network.neck = GatedNeck(self.network.neck, arguments["width"])
        last_layer = self.network.decoder.layers[-1]
        last_layer.class_head = nn.Sequential(nn.SiLU(), last_layer.class_head)
        self.auxiliary_head = nn.Linear(2, 2).requires_grad_(False)
"""
CONFIG_TEMPLATE = """
from custom_modules import CustomDetector, PatchBackbone
from detectron2.config import LazyCall, LazyConfig

globals().update(LazyConfig.load({base!r}))
model._target_ = CustomDetector
"""


@pytest.fixture(autouse=True)
def _isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("custom_modules", None)


def write_config(directory, base, extra_lines=""):
    directory.mkdir(exist_ok=True)
    (directory / "custom_modules.py").write_text(MODULES_SOURCE)
    (directory / "config.py").write_text(CONFIG_TEMPLATE.format(base=str(base)) + extra_lines)
    return str(directory / "config.py")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, dataset_root):
    """A finished run that validated and kept its best model. Its code is in `../code`."""
    root = tmp_path_factory.mktemp("custom")
    config = write_config(
        root / "code", MINIMAL_CONFIG_PATH, "model.backbone = LazyCall(PatchBackbone)(pretrained=True)"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        overrides = ["train.max_iter=2", "train.eval_period=1"]
        build_training_job(dataset_root, root / "run", config, overrides=overrides).launch_workers()
    del sys.modules["custom_modules"]
    return root / "run"


@pytest.mark.parametrize("name", ["model.safetensors", "model_final.pth"])
def test_loading_without_a_trusted_config_names_the_code_and_imports_none(run_directory, name):
    with pytest.raises(UserError, match=r"custom_modules\.GatedNeck.*--trust-config .*config\.yaml"):
        Detector.load(run_directory / name)
    assert "custom_modules" not in sys.modules


@pytest.mark.parametrize(
    ("name", "config"), [("model.safetensors", "config.yaml"), ("model_final.pth", "../code/config.py")]
)
def test_trusted_config_gives_the_runs_detections(run_directory, dataset_root, name, config):
    detector = Detector.load(run_directory / name, trusted_config=TrustedConfig(run_directory / config))
    actual = detector(dataset_root / "val/images/val0000.png", min_score=0.01)
    expected = read_results(run_directory / "eval/Task1.zip").group_by_scene()["val0000"]
    expected = expected[expected.scores > 0]  # a class without detections has a placeholder line
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(actual.scores, np.sort(expected.scores)[::-1], atol=1e-4)


def test_export_with_a_trusted_config_needs_no_code_afterwards(run_directory, dataset_root, tmp_path):
    pytest.importorskip("onnx")
    model, config = run_directory / "model.safetensors", run_directory / "config.yaml"
    arguments = ["export", str(model), str(tmp_path / "model.onnx"), "--trust-config", str(config)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    image = dataset_root / "val/images/val0000.png"
    expected = Detector.load(model, trusted_config=TrustedConfig(config))(image, 0.01)
    actual = Detector.load(tmp_path / "model.onnx")(image, 0.01)
    np.testing.assert_allclose(actual.scores[:10], expected.scores[:10], atol=1e-4)


def test_missing_or_changed_code_is_reported(run_directory, tmp_path):
    run_copy = shutil.copytree(run_directory, tmp_path / "run")
    config = run_copy / "config.yaml"
    config.write_text(config.read_text().replace(str(run_directory.parent), "/moved"))
    with pytest.raises(UserError, match=r"custom_modules.*PYTHONPATH"):
        Detector.load(run_copy / "model.safetensors", trusted_config=TrustedConfig(config))
    (run_copy / "custom_modules.py").write_text(MODULES_SOURCE.replace(".sigmoid()", ".tanh()"))
    sys.path_importer_cache.pop(str(run_copy), None)
    with pytest.raises(UserError, match="does not reproduce"):
        Detector.load(run_copy / "model.safetensors", trusted_config=TrustedConfig(config))
    with pytest.raises(UserError, match="does not reproduce"):
        TrainingJob(str(config), [f"train.output_dir={run_copy}"], eval_only=True).launch_workers()


def test_eval_only_and_fine_tuning_take_the_custom_config(run_directory, dataset_root, tmp_path):
    model, config = run_directory / "model.safetensors", str(run_directory.parent / "code/config.py")
    overrides = [
        f"data.root={dataset_root}",
        f"train.init_checkpoint={model}",
        f"train.output_dir={tmp_path}",
    ]
    TrainingJob(config, overrides, eval_only=True).launch_workers()
    actual, expected = (
        json.loads((run / "eval/scores.json").read_text()) for run in (tmp_path, run_directory)
    )
    assert actual == expected
    with pytest.raises(UserError, match=r"CustomDetector.*--config"):
        build_training_job(dataset_root, tmp_path / "tuned", initial_model=model)
    overrides = ["train.max_iter=1", "optimizer.lr=0"]
    build_training_job(
        dataset_root, tmp_path / "tuned", config, initial_model=model, overrides=overrides
    ).launch_workers()
    before, after = (load_saved_model(path).weights for path in (model, tmp_path / "tuned/model.safetensors"))
    assert after["network.neck.gate.weight"].equal(before["network.neck.gate.weight"])


def test_pretrained_weights_load_into_wrapped_modules(tmp_path):
    tiny = MINIMAL_CONFIG_PATH.parents[2] / "configs/tiny.py"
    model = instantiate(TrainingJob(write_config(tmp_path, tiny), ["data.largest_tile=128"]).config.model)
    initial_gate = model.network.neck.gate.weight.clone()
    load_pretrained_weights(model)
    pretrained, weights = load_saved_model(TINY_WEIGHTS_PATH).weights, model.state_dict()
    for key in (key for key in pretrained if key.startswith(("network.backbone.", "network.neck."))):
        actual = weights[key.replace("neck.", "neck.inner.")]
        torch.testing.assert_close(actual, pretrained[key], check_dtype=False)
    assert model.network.neck.gate.weight.equal(initial_gate)
