import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import instantiate

import d2q
from d2q.engine.launch import TrainingJob
from d2q.keypoints.matcher import load_matcher
from d2q.serialization.saved_model import read_checkpoint
from d2q.weights import AERIAL_WEIGHTS_PATH, MATCHER_WEIGHTS_PATH, TINY_WEIGHTS_PATH
from projects.Pretraining import datasets

REPOSITORY_ROOT = Path(__file__).parents[2]
PACK_WEIGHTS_SCRIPT = REPOSITORY_ROOT / "tools" / "pack_weights.py"
CONFIG_DIRECTORY = REPOSITORY_ROOT / "projects" / "Pretraining" / "configs"
SMALL_BATCH_OVERRIDE = "dataloader.train.total_batch_size=2"


def test_scene_is_generated_once_and_reused_for_several_samples():
    scenes = datasets.SyntheticScenes(side=64, uses=3, seed=0)
    names = [scenes[index].name for index in range(6 * datasets.SCENE_CHUNK_SIZE)]
    assert set(np.unique(names, return_counts=True)[1]) == {3}
    assert scenes._get_scene.cache_info().misses == len(set(names))
    assert len(set(names[40:56])) == 16
    assert datasets.SyntheticScenes(64, 3, seed=1)[0].name not in names


def test_resumed_loader_yields_identical_crops():
    job = TrainingJob(str(CONFIG_DIRECTORY / "tiny_start.py"), [SMALL_BATCH_OVERRIDE])
    node = job.config.dataloader.train
    batches = list(itertools.islice(instantiate(node), 3))
    resumed_batch = next(iter(instantiate({**node, "dataset": instantiate(node.dataset), "start_iter": 2})))
    assert not batches[0][0]["image"].equal(batches[2][0]["image"])
    for expected, actual in zip(batches[2], resumed_batch, strict=True):
        assert actual["image"].equal(expected["image"])
        assert len(actual["instances"])
        assert actual["instances"].gt_corners.equal(expected["instances"].gt_corners)


@pytest.mark.parametrize(
    ("config_name", "pretrained_path", "read_metadata"),
    [
        ("tiny_start.py", TINY_WEIGHTS_PATH, lambda path: d2q.Detector.load(path).class_names),
        ("d2former_shipped.py", MATCHER_WEIGHTS_PATH, lambda path: load_matcher(path).init_kwargs),
    ],
    ids=["detector", "matcher"],
)
def test_pretraining_produces_model_compatible_with_pretrained_weights(
    config_name, pretrained_path, read_metadata, tmp_path
):
    overrides = [SMALL_BATCH_OVERRIDE, "train.max_iter=2", f"train.output_dir={tmp_path}"]
    TrainingJob(str(CONFIG_DIRECTORY / config_name), overrides, resume=True).launch_workers()
    trained_path, packed_path = tmp_path / "model.safetensors", tmp_path / "packed.safetensors"
    subprocess.run([sys.executable, PACK_WEIGHTS_SCRIPT, trained_path, packed_path], check=True)
    assert packed_path.stat().st_size < 0.55 * trained_path.stat().st_size
    expected, actual = (read_checkpoint(path)["model"] for path in (trained_path, packed_path))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-7, check_dtype=False)
    assert read_metadata(packed_path) == read_metadata(pretrained_path)


@pytest.mark.parametrize(
    ("config_name", "overrides", "expected_message"),
    [
        ("tiny", [], "Starting from the pretrained weights"),
        ("small", [], "Starting from the pretrained weights"),
        ("tiny", ["model.heads=4"], "which has another model.heads"),
        ("tiny", ["train.shipped_start=false"], None),
    ],
)
def test_config_loads_pretrained_weights_if_compatible(
    dataset_root, tmp_path, config_name, overrides, expected_message
):
    negligible_lr_overrides = ["train.max_iter=1", "optimizer.lr=1e-9", "data.scales=0.5", "train.device=cpu"]
    TrainingJob(
        config_name,
        [f"data.root={dataset_root}", f"train.output_dir={tmp_path}", *negligible_lr_overrides, *overrides],
    ).launch_workers()
    pretrained_path = TINY_WEIGHTS_PATH if config_name == "tiny" else AERIAL_WEIGHTS_PATH
    pretrained, trained = (
        read_checkpoint(path)["model"] for path in (pretrained_path, tmp_path / "model_final.pth")
    )
    key, log = "network.backbone.stages.1.0.0.weight", (tmp_path / "log.txt").read_text()
    assert torch.allclose(trained[key], pretrained[key].float(), atol=1e-4) == (not overrides)
    assert expected_message in log if expected_message else "the pretrained" not in log
