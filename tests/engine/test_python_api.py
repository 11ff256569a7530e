"""`d2q.train`, hooks and writers, ViT backbones, and the manual's examples of them."""

import json
import logging
import os
import pickle
import random
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from detectron2.config import LazyCall, LazyConfig
from detectron2.engine import CallbackHook, HookBase
from detectron2.utils.events import JSONWriter
from typer.testing import CliRunner

import d2q
from d2q.cli.main import app
from d2q.engine import get_config
from d2q.errors import UserError
from d2q.serialization.saved_model import load_saved_model

MINIMAL_CONFIG_PATH = Path(__file__).with_name("minimal_config.py")
MANUAL = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
# Without an evaluator's report, a run takes a fraction of a second.
QUICK_OVERRIDES = {"train.max_iter": 2, "dataloader.evaluator.output_dir": None, "data.scales": [0.4]}


@pytest.fixture
def train_quickly(dataset_root):
    def train_model(directory, overrides=None, **options):
        options.setdefault("config", MINIMAL_CONFIG_PATH)
        return d2q.train(dataset_root, directory, overrides=QUICK_OVERRIDES | (overrides or {}), **options)

    return train_model


def get_process_state():
    loggers = map(logging.getLogger, ("", "d2q", "detectron2", "fvcore", "detectron2.utils.events"))
    return {
        "loggers": [(list(logger.handlers), logger.level, logger.propagate) for logger in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "rngs": (random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()),
        "hash seed": os.environ.get("PYTHONHASHSEED"),
        "sys.path": list(sys.path),
    }


def test_train_equals_the_command_on_any_thread_and_restores_the_process(
    train_quickly, dataset_root, tmp_path
):
    expected_state = get_process_state()
    with torch.no_grad():
        detector = train_quickly(tmp_path / "main", {"optimizer.lr": np.float32(0.5)})
    with ThreadPoolExecutor() as pool:
        overrides = {"optimizer.lr": 0.5, "dataloader.train.num_workers": 1}
        pool.submit(train_quickly, tmp_path / "thread", overrides).result()
    assert get_process_state() == expected_state
    assert (tmp_path / "main" / "log.txt").read_text().count("Training 0.0 M parameters") == 1

    arguments = ["train", dataset_root, "--out", tmp_path / "command", "--config", MINIMAL_CONFIG_PATH]
    arguments += ["optimizer.lr=0.5", *(f"{key}={value}" for key, value in QUICK_OVERRIDES.items())]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    expected = load_saved_model(tmp_path / "command" / "model.safetensors")
    for name in ("main", "thread"):
        actual = load_saved_model(tmp_path / name / "model.safetensors")
        torch.testing.assert_close(actual.weights, expected.weights, atol=0, rtol=0)
    assert detector.card == expected.card


def test_ctrl_c_saves_and_resume_restores_a_hooks_state(train_quickly, tmp_path):
    class StepCounter(HookBase):
        step_count = 0

        def after_step(self):
            self.step_count += 1
            if self.trainer.iter == 0:
                signal.raise_signal(signal.SIGINT)
            elif self.trainer.iter == 2:
                self.trainer.max_iter = 3

        def state_dict(self):
            return {"step_count": self.step_count}

        def load_state_dict(self, state):
            self.step_count = state["step_count"]

    expected_state, hook = get_process_state(), StepCounter()
    with pytest.raises(KeyboardInterrupt):
        train_quickly(tmp_path, {"train.max_iter": 50}, hooks=[StepCounter()])
    assert get_process_state() == expected_state
    train_quickly(tmp_path, {"train.max_iter": 50}, config=None, resume=True, hooks=[hook])
    assert hook.step_count == 3
    assert load_saved_model(tmp_path / "model_final.pth").training_state["iteration"] == 2


@pytest.mark.parametrize("method", ["before_train", "after_train"])
def test_hook_error_propagates_and_restores_the_process(method, train_quickly, tmp_path):
    expected_state = get_process_state()
    nested_run = CallbackHook(**{method: lambda _: train_quickly(tmp_path / "nested")})
    with pytest.raises(UserError, match=r"another d2q\.train call"):
        train_quickly(tmp_path, hooks=[nested_run])
    assert get_process_state() == expected_state


def test_config_yaml_keeps_the_importable_callbacks_and_loads(train_quickly, tmp_path, capsys):
    config, iterations = LazyConfig.load(str(MINIMAL_CONFIG_PATH)), []
    unpicklable_hook = CallbackHook(after_step=lambda trainer: iterations.append(trainer.iter))
    unpicklable_hook.lock = threading.Lock()
    scalar_hook = LazyCall(CallbackHook)(after_step=lambda trainer: trainer.storage.put_scalar("custom", 7))
    config.train.hooks = [unpicklable_hook, LazyCall(HookBase)(), scalar_hook]
    config.train.writers = [LazyCall(JSONWriter)(json_file="${train.output_dir}/custom.json")]
    train_quickly(tmp_path, config=config)
    assert iterations == [0, 1] and config.data.root is None
    assert re.findall(r"omits train.hooks\[(\d)", capsys.readouterr().err) == ["2", "0"]
    saved = LazyConfig.load(str(tmp_path / "config.yaml"))
    assert [hook._target_.rpartition(".")[2] for hook in saved.train.hooks] == ["HookBase"]
    train_quickly(tmp_path, {"train.max_iter": 3}, config=None, resume=True)
    records = [json.loads(line) for line in (tmp_path / "custom.json").read_text().splitlines()]
    assert records[0]["custom"] == 7
    assert [record["iteration"] for record in records if "final/rotated/mAP" in record] == [2, 3]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"hooks": [HookBase]}, r"hooks\[0\] must be an instance"),
        ({"hooks": HookBase()}, "hooks must be a list"),
        ({"writers": [HookBase()]}, "EventWriter"),
        ({"overrides": {"train.hooks": [{"_target_": "no_module.Hook"}]}}, r"instantiate train.hooks\[0\]"),
        ({"overrides": {"optimizer.lr": "high"}}, "must be a number"),
        ({"overrides": {"train.max_itr": 1}}, "did you mean train.max_iter"),
        ({"epochs": 0}, "epochs must be positive"),
    ],
)
def test_invalid_arguments_leave_the_directory_usable(options, expected, train_quickly, tmp_path):
    with pytest.raises(UserError, match=expected):
        train_quickly(tmp_path, **options)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock", "log.txt"}


@pytest.mark.filterwarnings("ignore:The filesystem tracking backend")
def test_documented_mlflow_example_logs_the_run(dataset_root, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    mlflow = pytest.importorskip("mlflow")
    (code,) = re.findall(r"```python\n(import mlflow\n.*?)```", MANUAL, re.S)
    monkeypatch.chdir(tmp_path)
    Path("DATA").symlink_to(dataset_root)
    overrides = QUICK_OVERRIDES | {"train.log_period": 1}
    monkeypatch.setattr(d2q, "train", partial(d2q.train, config=MINIMAL_CONFIG_PATH, overrides=overrides))
    exec(code, {})
    run, client = mlflow.last_active_run(), mlflow.MlflowClient()
    history = {
        metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "total_loss")
    }
    records = map(json.loads, Path("run/metrics.json").read_text().splitlines())
    assert history == pytest.approx({record["iteration"]: record["total_loss"] for record in records})
    assert (
        run.data.metrics["final/rotated/mAP"] == json.loads(Path("run/eval/scores.json").read_text())["mAP"]
    )
    assert [artifact.path for artifact in client.list_artifacts(run.info.run_id)] == ["model.safetensors"]


def test_documented_neck_trains_and_is_in_the_returned_detector(
    train_quickly, dataset_root, tmp_path, request
):
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", MANUAL, re.S):
        (tmp_path / name).write_text(code, encoding="utf-8")
    request.addfinalizer(lambda: sys.modules.pop("my_modules", None))
    biases = []
    hook = CallbackHook(
        before_train=lambda trainer: biases.append(trainer.model.network.neck.gate.bias.clone())
    )
    overrides = {"dataloader.train.total_batch_size": 1, "data.largest_tile": 128, "train.device": "cpu"}
    detector = train_quickly(tmp_path / "run", overrides, config=tmp_path / "my_neck_config.py", hooks=[hook])
    trained_bias = load_saved_model(tmp_path / "run/model.safetensors").weights["network.neck.gate.bias"]
    assert not trained_bias.equal(biases[0])
    assert detector.network.network.neck.gate.bias.equal(trained_bias)
    assert len(detector(dataset_root / "val/images/val0000.png", min_score=0.001))


def test_vit_from_a_weights_file_resumes_and_fine_tunes_without_it(train_quickly, tmp_path):
    weights_path, config = tmp_path / "vit [1].pth", LazyConfig.load(str(MINIMAL_CONFIG_PATH))
    expected_weights = timm.create_model("test_vit").state_dict()
    torch.save(expected_weights, weights_path)
    config.model.backbone = get_config("fast.py").model.backbone
    config.model.backbone.update(name="test_vit", window_size=96, weights_path=str(weights_path))
    config.model.decoder_layers, config.data.crop_size = 1, 64
    config.optimizer.params.backbone_lr_factor = 0.0
    train_quickly(tmp_path / "run", config=config)
    first_weights = load_saved_model(tmp_path / "run/model.safetensors").weights
    weights_path.unlink()
    train_quickly(tmp_path / "run", {"train.max_iter": 3}, config=None, resume=True)
    model_path = tmp_path / "run/model.safetensors"
    weights, key = load_saved_model(model_path).weights, "blocks.0.attn.qkv.weight"
    assert weights[f"network.backbone.body.model.{key}"].equal(expected_weights[key])
    pyramid_key = "network.backbone.pyramid.levels.0.weight"  # `backbone_lr_factor` does not apply to it
    assert not weights[pyramid_key].equal(first_weights[pyramid_key])
    tuned = train_quickly(tmp_path / "tuned", config=MINIMAL_CONFIG_PATH, initial_weights=model_path)
    assert tuned.network.network.backbone.body.window_size == 96
