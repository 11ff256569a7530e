import json

import numpy as np
import pytest
import torch
from rasterio import Affine
from typer.testing import CliRunner

from d2q.cli.main import app
from d2q.data.tiling.grid import Tiling
from d2q.demo import generate_scene
from d2q.modeling import OrientedDETR, SmallConvNet
from d2q.serialization.detector import save_detector
from d2q.serialization.metadata import ModelMetadata


def test_exported_model_writes_the_same_geojson(tmp_path, monkeypatch, save_geotiff):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = dict(width=32, hidden=32, heads=2, encoder_layers=0, decoder_layers=1, last_queries=5)
    network = OrientedDETR(SmallConvNet((8, 8, 16, 16), (0, 0, 0, 0)), 2, **sizes).eval()
    save_detector(tmp_path / "model.safetensors", network, ModelMetadata(("ship", "car"), Tiling(128, 32)))
    pixels = generate_scene(np.random.default_rng(0), 256, 256)[0]
    save_geotiff("map.tif", pixels, Affine(0.5, 0, 5e5, 0, -0.5, 5e6))

    def predict_centers(model):
        run_command(f"predict {model} map.tif --out out --min-score 0 --device cpu")
        features = json.loads((tmp_path / "out" / "map.geojson").read_text())["features"]
        return np.array([feature["geometry"]["coordinates"][0][:4] for feature in features]).mean(axis=1)

    def run_command(command):
        assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0

    run_command("export model.safetensors model.onnx")
    expected, actual = predict_centers("model.safetensors"), predict_centers("model.onnx")
    assert len(expected) == len(actual) > 9
    assert np.abs(expected[:, None] - actual).max(axis=2).min(axis=1).max() < 4e-7  # degrees: 0.1 px
