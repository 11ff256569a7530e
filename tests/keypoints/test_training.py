import json
import os
import shutil

import cv2
import numpy as np
import pytest
import torch

pytest.importorskip("detectron2")

from detectron2.config import instantiate

import d2q
from d2q.data.cache import SceneCache
from d2q.engine import get_config
from d2q.engine.launch import TrainingJob
from d2q.engine.matching_data import training_items
from d2q.engine.muon import ConvMuon, orthogonalize_matrices
from d2q.errors import UserError
from d2q.keypoints import homographies as hg
from d2q.keypoints.pairs.training import sample_homography_pair
from tests.forked_process import ForkedProcess

SMALL_MODEL_OVERRIDES = [
    "model.network.widths=[16,16,32]",
    "model.network.depths=[0,1,1]",
    "model.network.descriptor_size=32",
    "dataloader.train.mapper.size=64",
    "dataloader.train.mapper.strength=0.3",
    "model.losses.keypoints=24",
    "train.device=cpu",
    "train.log_period=10",
]


def run_training(directory, *overrides, eval_only=False):
    TrainingJob(
        "D2Former/d2former_tiny",
        [*SMALL_MODEL_OVERRIDES, f"train.output_dir={directory}", *overrides],
        eval_only=eval_only,
    ).launch_workers()
    return json.loads((directory / "eval" / "scores.json").read_text())


def test_training_on_images_generalizes_to_unseen_scene(tmp_path, scene_image, unrelated_image):
    (tmp_path / "images").mkdir()
    (sequence := tmp_path / "test" / "v_unrelated").mkdir(parents=True)
    homography = hg.build_translation((40, -50)) @ hg.build_rotation(18)
    images = {"images/scene.png": scene_image, "test/v_unrelated/1.png": unrelated_image}
    for name, image in (
        images | {"test/v_unrelated/2.png": hg.warp_image(unrelated_image, homography, (400, 300))}
    ).items():
        cv2.imwrite(str(tmp_path / name), image)
    np.savetxt(sequence / "H_1_2", homography)
    data = [f"data.root={tmp_path / 'images'}", f"data.test_root={sequence.parent}"]

    before = run_training(tmp_path / "before", *data, "train.max_iter=10", "optimizer.lr=0")
    after = run_training(tmp_path / "after", *data, "train.max_iter=150")
    assert after["d2former/all"]["matching score"] > 1.5 * before["d2former/all"]["matching score"]
    assert after["d2former/all"]["AUC@10px"] > 80
    assert after["sift/all"] == before["sift/all"]
    model_path = tmp_path / "after" / "model.safetensors"
    assert (
        run_training(tmp_path / "again", *data, f"train.init_checkpoint={model_path}", eval_only=True)
        == after
    )
    assert d2q.Matcher.load(model_path)(sequence / "1.png", sequence / "2.png")


def test_distributed_metrics_match_saved_model(tmp_path, scene_image, unrelated_image):
    (images := tmp_path / "images").mkdir()
    for name, image in dict(a=scene_image, b=unrelated_image).items():
        cv2.imwrite(str(images / f"{name}.png"), image)
    data = [f"data.root={images}", "dataloader.evaluator.baselines=[]"]
    launcher = ["train_net.py", "--config-file", "d2former_tiny", "--num-gpus", "2"]
    command = [*launcher, *SMALL_MODEL_OVERRIDES, *data]
    ForkedProcess(
        [*command, "train.max_iter=10", f"train.output_dir={tmp_path}"], dict(os.environ)
    ).wait_for_exit()
    reported = json.loads((tmp_path / "eval" / "scores.json").read_text())
    assert reported["d2former/all"]["matching score"] > 0
    assert run_training(tmp_path, *data, eval_only=True) == {
        key: pytest.approx(row) for key, row in reported.items()
    }


def test_training_on_posed_pairs_reduces_loss_and_reports_pose_auc(tmp_path, posed_views):
    copies = tmp_path / "copies"
    shutil.copytree(posed_views.pairs.parent, copies)  # test files are excluded from training
    metrics = run_training(
        tmp_path,
        f"data.root={copies / 'pairs.txt'}",
        f"data.test_root={posed_views.pairs}",
        "train.max_iter=400",
    )
    losses = [
        json.loads(line)["loss_descriptor"] for line in (tmp_path / "metrics.json").read_text().splitlines()
    ]
    assert losses[-1] < 0.7 * losses[0]
    assert metrics["d2former/all"]["AUC@20deg"] > 15  # at least one of the three poses is right
    assert metrics["sift/all"]["AUC@20deg"] > 90
    assert list(metrics["d2former/all"]) == ["AUC@5deg", "AUC@10deg", "AUC@20deg"]


@pytest.mark.parametrize(
    ("variant", "agent_counts"), [("a", []), ("b", [16]), ("c", [16]), ("d", [16, 16]), ("base", [32, 28])]
)
def test_every_parameter_receives_gradient(scene_image, variant, agent_counts):
    model = instantiate(get_config(f"D2Former/d2former_{variant}.py").model)
    assert [agents.shape[1] for agents in model.network(torch.zeros(2, 1, 32, 32)).agents] == agent_counts
    assert (model.network.context is not None) == (variant not in "ac")
    inputs = [
        sample_homography_pair(scene_image, np.random.default_rng(seed), 64, 20, 1.2, 1.2, 0.5)
        for seed in range(2)
    ]
    sum(model(inputs).values()).backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.abs().sum() > 0] == []

    blank = {key: torch.zeros_like(value) for key, value in inputs[0].items()}
    assert all(loss.isfinite() for loss in model([blank]).values())


def test_evaluation_images_are_excluded_from_training(tmp_path):
    (tmp_path / "val").mkdir()
    names = ["a.png", "b.png", "val/c.png"]
    for name in names:
        cv2.imwrite(str(tmp_path / name), np.zeros((8, 8), np.uint8))
    for test_root, expected in ((None, names[1:]), (str(tmp_path / "val"), names[:2])):
        assert training_items(str(tmp_path), test_root, SceneCache()) == [
            tmp_path / name for name in expected
        ]
    with pytest.raises(UserError, match="reserved for evaluation"):
        training_items(str(tmp_path), str(tmp_path), SceneCache())


def test_muon_orthogonalizes_gradient_and_skips_nonfinite_step():
    torch.manual_seed(0)
    kernel, bias = torch.zeros(16, 4, 3, 3, requires_grad=True), torch.zeros(16, requires_grad=True)
    kernel.grad, bias.grad = torch.randn_like(kernel), torch.ones(16)
    left, _, right = torch.linalg.svd(kernel.grad.flatten(1), full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize_matrices(kernel.grad.flatten(1)) - left @ right, 2) < 0.35

    optimizer = ConvMuon([kernel, bias], lr=0.1, kernel_lr_factor=4)
    optimizer.step()
    torch.testing.assert_close(kernel.flatten(1), -0.4 * orthogonalize_matrices(kernel.grad.flatten(1)))
    torch.testing.assert_close(bias, torch.full((16,), -0.1))
    stepped = kernel.clone()
    kernel.grad.fill_(torch.nan)
    optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.ones(())
    optimizer.step()
    assert torch.equal(kernel, stepped)
