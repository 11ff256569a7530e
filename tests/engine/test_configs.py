import json
import math
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import timm
import torch
from detectron2.config import LazyConfig, instantiate

from d2q import Detector
from d2q.engine import DataSource, register_dataset, sources, training_tiles
from d2q.engine.config import list_builtin_configs
from d2q.engine.launch import TrainingJob

PROJECT_DIRECTORY = Path(__file__).parents[2] / "projects" / "D2QDETR"
# The other benchmarks need their own layouts, and are in test_benchmark_configs.py.
DETECTOR_CONFIGS = [
    name for name in list_builtin_configs() if not re.search("D2Former|hrsc|dior|dota20", name)
]
REDUCED_SIZE_OVERRIDES = """
    train.max_iter=1 train.device=cpu train.amp.enabled=false
    dataloader.train.total_batch_size=1 dataloader.train.num_workers=0 dataloader.test.num_workers=0
    data.tile_size=64 data.overlap=0 data.scales=0.2
    model.width=64 model.heads=4 model.hidden=32 model.first_queries=20 model.last_queries=10
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def dota_root(dataset_root, tmp_path_factory):
    """The generated scenes under DOTA's class names, with a test split that has no labels."""
    root = shutil.copytree(dataset_root, tmp_path_factory.mktemp("dota") / "DOTA")
    names = dict(
        car="small-vehicle", truck="large-vehicle", boat="ship", aircraft="plane", court="tennis-court"
    )
    for path in root.glob("*/labelTxt/*"):
        path.write_text(re.sub(r"\S+", lambda word: names.get(word[0], word[0]), path.read_text()))
    (root / "test" / "images").mkdir(parents=True)
    shutil.copy(root / "val" / "images" / "val0000.png", root / "test" / "images" / "P0006.png")
    return root


@pytest.mark.parametrize("name", [name for name in DETECTOR_CONFIGS if not name.endswith("rcnn")])
def test_builtin_config_and_its_rcnn_head_train_at_reduced_size(name, dota_root, tmp_path):
    overrides = [f"data.root={dota_root}", *REDUCED_SIZE_OVERRIDES]
    backbone = TrainingJob(name).config.model.backbone.get("name")
    if "small" in name:  # BatchNorm needs more than one value per channel at stride 64
        overrides.append("data.tile_size=128")
    if backbone:
        assert timm.get_pretrained_cfg(backbone).hf_hub_id
        small_backbone = "swin_tiny_patch4_window7_224" if name.endswith("swin_l_dota10") else "resnet10t"
        overrides += [f"model.backbone.name={small_backbone}", "model.backbone.pretrained=false"]
    TrainingJob(name, [*overrides, f"train.output_dir={tmp_path / 'detector'}"]).launch_workers()
    assert len(zipfile.ZipFile(tmp_path / "detector" / "eval" / "Task1.zip").namelist()) == (
        16 if "15" in name else 15
    )
    assert (tmp_path / "detector" / "eval" / "scores.json").exists() == (
        "dota1" not in name or "small" in name
    )
    if f"{name}_rcnn" in DETECTOR_CONFIGS:
        detector = tmp_path / "detector" / "model_final.pth"
        TrainingJob(
            f"{name}_rcnn",
            [*overrides, f"train.output_dir={tmp_path / 'rcnn'}", f"train.init_checkpoint={detector}"],
        ).launch_workers()
        before, after = (
            torch.load(path)["model"] for path in (detector, tmp_path / "rcnn" / "model_final.pth")
        )
        assert all(after[key].equal(weight) for key, weight in before.items()) and len(after) > len(before)
    shutil.rmtree(tmp_path)


def test_epoch_schedule_resolves_max_iter_from_the_dataset_size(make_job, tmp_path):
    config = TrainingJob("ablation_5_dynamic").config
    multiplier = instantiate(config.lr_multiplier)
    assert (config.train.epochs, multiplier(39.9 / 50), multiplier(40.1 / 50)) == (50, 1, 0.1)
    job = make_job(
        tmp_path,
        "train.max_iter=null",
        "train.epochs=2",
        "data.crop_size=null",
        "dataloader.train.dataset.rare_share=0",
        "dataloader.train.dataset.empty_share=1",
    )
    job.launch_workers()
    tile_count = len(instantiate(job.config.dataloader.train.dataset))
    last_metrics = json.loads((tmp_path / "metrics.json").read_text().splitlines()[-1])
    assert last_metrics["iteration"] + 1 == math.ceil(2 * tile_count / 4)


def test_matched_iou_script_reports_every_layer(completed_run_directory, tmp_path):
    command = [
        sys.executable,
        PROJECT_DIRECTORY / "plot_matched_iou.py",
        completed_run_directory,
        tmp_path / "figure.png",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == ["layer 1", "layer 2"]
    assert (tmp_path / "figure.png").stat().st_size > 5000


def test_data_queries_sets_the_last_layers_query_count():
    for overrides, expected in [([], 1000), (["data.queries=300"], 300)]:
        assert instantiate(TrainingJob("r50_dota10", overrides).config.model.last_queries) == expected


def test_edited_labels_are_reloaded_and_class_names_are_escaped(make_job, dataset_root, tmp_path):
    root = shutil.copytree(dataset_root, tmp_path / "data")
    make_job(tmp_path / "first", f"data.root={root}", "train.max_iter=1").launch_workers()
    for path in root.rglob("*.txt"):
        path.write_text(path.read_text().replace(" car ", " ??? "))
    make_job(tmp_path / "second", f"data.root={root}", "train.max_iter=1").launch_workers()
    assert "???" in Detector.load(tmp_path / "second" / "model.safetensors").class_names
    assert (
        "???" in instantiate(LazyConfig.load(str(tmp_path / "second" / "config.yaml")).model).card.class_names
    )


def test_run_loads_the_dataset_once(make_job, tmp_path, monkeypatch):
    calls, load_dataset = [], sources.load_dataset
    monkeypatch.setattr(
        sources, "load_dataset", lambda *arguments: calls.append(1) or load_dataset(*arguments)
    )
    make_job(tmp_path, "train.max_iter=2", "train.keep_best=true", "train.eval_period=1").launch_workers()
    assert len(calls) == 1


def test_training_tiles_use_the_catalog_names_argument(dataset_root):
    register_dataset("only_val", dataset_root, "val")
    tiles = training_tiles(
        DataSource(root=str(dataset_root), test_split="only_val"), names=["only_val"]
    ).tiles
    assert [scene.name for scene in tiles.scenes] == ["val0000", "val0001"]


def test_documented_custom_loss_trains_and_resumes(d2q_command, dataset_root, tmp_path):
    documentation = (PROJECT_DIRECTORY.parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", documentation, re.S):
        (tmp_path / name).write_text(code, encoding="utf-8")
    command, batch_override = (
        ["train", dataset_root, "--out", tmp_path / "run"],
        "dataloader.train.total_batch_size=2",
    )
    first = d2q_command(*command, "--config", tmp_path / "my_config.py", batch_override, "train.max_iter=1")
    resumed = d2q_command(*command, "--resume", "train.max_iter=2")
    assert first.returncode == resumed.returncode == 0, first.stderr + resumed.stderr
    last_metrics = json.loads((tmp_path / "run" / "metrics.json").read_text().splitlines()[-1])
    assert last_metrics["iteration"] == 1 and last_metrics["loss_center"] > 0
