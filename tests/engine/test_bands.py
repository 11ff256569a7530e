"""Images with more than three bands, from training to ONNX export."""

import json

import cv2
import numpy as np
import pytest
import rasterio
import timm
import torch
from typer.testing import CliRunner

from d2q import Detector
from d2q.cli.main import app
from d2q.data.formats.dota import format_dota_labels
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.onnx_export import export_onnx
from d2q.modeling import TimmBackbone

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
OVERRIDES = ["train.max_iter=100", "data.crop_size=96", "data.scales=1", "train.device=cpu"]


def write_scenes(root, count, seed):
    """A decoy matches a tank in the first three bands, and differs only in the fourth."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        pixels = rng.normal(1000, 60, (4, 192, 192)).astype(np.uint16)
        centers = np.mgrid[24:192:48, 24:192:48].reshape(2, -1).T + rng.uniform(-8, 8, (16, 2))
        corners = convert_boxes_to_corners([[*center, 26, 14, rng.uniform(0, 3.2)] for center in centers])
        names = rng.choice(["tank", "decoy"], 16).tolist()
        for box, name in zip(corners, names, strict=True):
            for band, value in zip(pixels, (1900, 1700, 1500, 2000 if name == "tank" else 300), strict=True):
                cv2.fillConvexPoly(band, ((box - 0.5) * 16).astype(np.int32), (value,), shift=4)
        root.mkdir(parents=True, exist_ok=True)
        (root / f"{index}.txt").write_text(format_dota_labels(corners, names))
        with rasterio.open(root / f"{index}.tif", "w", "GTiff", 192, 192, 4, dtype="uint16") as file:
            file.write(pixels)


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_model_separates_classes_that_differ_only_in_the_fourth_band(tmp_path):
    write_scenes(tmp_path / "data" / "train", 8, seed=0)
    write_scenes(tmp_path / "data" / "val", 3, seed=1)
    model, image = tmp_path / "run" / "model.safetensors", tmp_path / "data" / "val" / "0.tif"
    options = ["--out", tmp_path / "run", "--config", "tiny"]
    run_cli("train", tmp_path / "data", *options, "data.bands=[1,2,3,4]", *OVERRIDES)
    card = json.loads(run_cli("info", model, "--json"))["card"]
    assert card["bands"] == [1, 2, 3, 4]
    assert card["validation"]["mAP"] > 85  # three bands could reach about 55
    assert f"mAP {card['validation']['mAP']:.2f}" in run_cli("info", model)

    export_onnx(model, tmp_path / "model.onnx")
    expected, actual = (Detector.load(path)(image) for path in (model, tmp_path / "model.onnx"))
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    assert expected.draw().shape[2] == 3
    with pytest.raises(UserError, match="takes 4 bands"):
        Detector.load(model, bands=[1, 2, 3])


def test_five_bands_pass_through_every_resampling(make_job, tmp_path):
    (tmp_path / "data").mkdir()
    with rasterio.open(tmp_path / "data/a.tif", "w", "GTiff", 900, 900, 5, dtype="uint8") as file:
        file.write(np.random.default_rng(0).integers(0, 256, (5, 900, 900), np.uint8))
    boxes = convert_boxes_to_corners(
        [[x, y, 60, 30, 1] for x in range(80, 900, 150) for y in range(80, 900, 150)]
    )
    (tmp_path / "data/a.txt").write_text(format_dota_labels(boxes, ["car"] * len(boxes)))
    overrides = (
        f"data.root={tmp_path / 'data'}",
        "data.bands=[5,4,3,2,1]",
        "data.scales=0.3",
        "train.max_iter=2",
    )
    make_job(tmp_path / "run", *overrides).launch_workers()
    assert Detector.load(tmp_path / "run" / "model_final.pth").card.channel_count == 5


def test_pretrained_stem_is_adapted_to_the_channel_count(monkeypatch):
    weights = timm.create_model("resnet10t").state_dict()
    monkeypatch.setattr(
        "timm.models._builder._resolve_pretrained_source", lambda _: ("state_dict", dict(weights))
    )
    first_weight = next(TimmBackbone("resnet10t", channels=4).parameters())
    torch.testing.assert_close(first_weight, weights["conv1.0.weight"][:, [0, 1, 2, 0]] * 0.75)
