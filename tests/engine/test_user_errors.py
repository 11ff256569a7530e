import shutil

import pytest
import torch

from d2q.engine import D2QDETR
from d2q.engine.launch import TrainingJob
from d2q.errors import UserError


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_itr=3", "did you mean train.max_iter"),
        ("trian.max_iter=3", "did you mean train.max_iter"),
        ("optimizer.epsilon=1", "did you mean optimizer.eps"),
        ("model.reassign=false", "did you mean model.criterion.reassign"),
        ("model.backbone.name=resnet18", "is a SmallConvNet, which takes widths.*base and fast"),
        ("train.seed.x=1", "no key"),
        ("train.max_iter", "KEY=VALUE"),
        ("optimizer.lr=fast", "must be a number"),
        ("train.amp.enabled=maybe", "true or false"),
        ("data.scales=[1,", "cannot parse"),
    ],
)
def test_invalid_override_is_rejected(override, message):
    with pytest.raises(UserError, match=message):
        TrainingJob("tiny", [override]).config  # noqa: B018


def test_overrides_are_parsed_and_coerced():
    overrides = """optimizer.eps=1e-6 optimizer.betas=(0.8,0.9) model.sampling_points=2 train.max_iter=1e3
        train.clip_norm=None data.train_splits=train,val data.version=1.0 data.scales=0.5,1
        dataloader.train.mapper.augmentations.0.strength=0.1"""
    config = TrainingJob("tiny", overrides.split()).config
    assert (config.optimizer.eps, config.optimizer.betas, config.model.sampling_points) == (
        1e-6,
        [0.8, 0.9],
        2,
    )
    assert (repr(config.train.max_iter), config.train.clip_norm, config.data.version) == ("1000", None, "1.0")
    assert (config.data.train_splits, config.data.scales) == (["train", "val"], [0.5, 1])
    assert config.dataloader.train.mapper.augmentations[0].strength == 0.1


@pytest.mark.parametrize(
    "path", ["my data/a, b", "données/航空", "[old] (2)=x", "2024", "no", "${HOME}", r"C:\new#1?"]
)
def test_path_override_is_not_parsed(path):
    assert TrainingJob("tiny", [f"data.root={path}"]).config.data.root == path


def test_unknown_config_error_lists_the_builtin_configs():
    with pytest.raises(UserError, match="fast, small, tiny, D2QDETR/"):
        TrainingJob("tinny").launch_workers()


def test_evaluation_rejects_missing_damaged_and_incompatible_checkpoints(
    make_job, completed_run_directory, dataset_root, tmp_path
):
    def evaluate(*overrides):
        make_job(tmp_path / "out", *overrides, eval_only=True).launch_workers()

    checkpoint_override = f"train.init_checkpoint={completed_run_directory / 'model_final.pth'}"
    with pytest.raises(UserError, match="no checkpoint"):
        evaluate()
    with pytest.raises(UserError, match="does not match"):
        evaluate(checkpoint_override, "model.decoupled=false")
    (tmp_path / "truncated.pth").write_bytes(
        (completed_run_directory / "model_final.pth").read_bytes()[:5000]
    )
    torch.save({"model": {}, "code": shutil.copy}, tmp_path / "code.pth")
    for name in ("truncated.pth", "code.pth"):
        with pytest.raises(UserError, match="corrupt, or holds more"):
            evaluate(f"train.init_checkpoint={tmp_path / name}")
    renamed_root = shutil.copytree(dataset_root, tmp_path / "renamed")
    for path in renamed_root.rglob("*.txt"):
        path.write_text(path.read_text().replace(" car ", " tram "))
    with pytest.raises(UserError, match="objects of tram"):
        evaluate(checkpoint_override, f"data.root={renamed_root}")
    assert not (tmp_path / "out" / "eval").exists()


def test_external_checkpoint_without_matching_keys_is_rejected(make_job, tmp_path):
    torch.save({"other.weight": torch.zeros(3)}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="none of the weights"):
        make_job(tmp_path / "out", f"train.init_checkpoint={tmp_path / 'other.pth'}").launch_workers()


def test_truncated_validation_image_fails_before_the_first_step(make_job, dataset_root, tmp_path):
    root = shutil.copytree(dataset_root, tmp_path / "data")
    image = root / "val" / "images" / "val0001.png"
    image.write_bytes(image.read_bytes()[:3000])
    with pytest.raises(UserError, match="val0001"):
        make_job(tmp_path / "out", f"data.root={root}").launch_workers()
    assert not (tmp_path / "out" / "metrics.json").exists()


def test_out_of_memory_error_names_the_config_keys(make_job, tmp_path, monkeypatch):
    monkeypatch.setattr(D2QDETR, "compute_loss_sums", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(UserError, match="largest_tile"):
        make_job(tmp_path).launch_workers()


def test_empty_val_split_fails_before_the_first_step(make_job, dataset_root, tmp_path):
    root = shutil.copytree(dataset_root, tmp_path / "data")
    for label_path in root.glob("val/labelTxt/*"):
        label_path.write_text("")
    with pytest.raises(UserError, match="no objects to validate on"):
        make_job(tmp_path / "run", f"data.root={root}").launch_workers()
    assert not list(tmp_path.glob("run/*.pth"))


def test_detectron2_import_error_prints_one_line(d2q_command, tmp_path, monkeypatch):
    (tmp_path / "detectron2.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (line,) = d2q_command("train", tmp_path, "--out", tmp_path / "run").stderr.splitlines()
    assert "undefined symbol" in line and "conda install" in line
