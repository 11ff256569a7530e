import json

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data import transforms as T
from detectron2.engine import DefaultPredictor, SimpleTrainer
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.modeling.backbone import BasicStem, ResNet
from detectron2.structures import Instances, RotatedBoxes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from d2q import Detector
from d2q.data import load_dataset, read_image
from d2q.demo import generate_dataset
from d2q.engine import D2QDETR, add_d2q_config, get_config, register_dataset, runner
from d2q.engine.launch import TrainingJob
from d2q.errors import UserError
from d2q.evaluation import score
from d2q.geometry.boxes import convert_detectron2_to_corners
from d2q.ops import convex_iou


def load_run(directory):
    config = LazyConfig.load(str(directory / "config.yaml"))
    model = instantiate(config.model).eval()
    DetectionCheckpointer(model).load(str(directory / "model_final.pth"))
    return config, model


@pytest.fixture
def model(completed_run_directory):
    return load_run(completed_run_directory)[1]


@pytest.fixture(scope="module")
def trained_run_directory(tmp_path_factory):
    """The directory of a short run of the default recipe, from random weights."""
    directory = tmp_path_factory.mktemp("trained")
    generate_dataset(directory / "scenes", 40, 6, size=448)
    path_overrides = [f"data.root={directory / 'scenes'}", f"train.output_dir={directory}"]
    TrainingJob("tiny", [*path_overrides, "train.max_iter=300", "train.shipped_start=false"]).launch_workers()
    return directory


def test_default_recipe_converges_and_prediction_reproduces_its_ap(trained_run_directory):
    run_metrics, dataset = (
        json.loads((trained_run_directory / "eval" / "scores.json").read_text()),
        load_dataset(trained_run_directory / "scenes"),
    )
    assert run_metrics["AP50"] > 45  # typically about 60
    detector, scenes = Detector.load(trained_run_directory / "model.safetensors"), dataset.get_split("val")
    detections = {scene.name: detector(scene.image, min_score=0.01) for scene in scenes}
    assert score(detections, scenes, dataset.class_names).mean.ap50 == pytest.approx(
        run_metrics["AP50"], abs=1e-3
    )


def test_calibrated_thresholds_are_stored_in_the_model_file_and_checkpoint(trained_run_directory):
    detector, checkpoint_detector = (
        Detector.load(trained_run_directory / name) for name in ("model.safetensors", "model_final.pth")
    )
    assert detector.card == checkpoint_detector.card and detector.card.min_scores
    dataset = load_dataset(trained_run_directory / "scenes")

    def compute_f1(min_score):
        detections = {scene.name: detector(scene.image, min_score) for scene in dataset.get_split("val")}
        rows = score(detections, dataset.get_split("val"), dataset.class_names).class_metrics.values()
        return sum(row.recall * row.object_count for row in rows) / sum(
            row.object_count + row.detection_count for row in rows
        )

    assert compute_f1(None) > max(compute_f1(0.1), compute_f1(0.6))


def test_run_writes_sample_images_and_tensorboard_summaries(trained_run_directory):
    assert read_image(trained_run_directory / "samples.jpg").shape == (780, 780, 3)
    tags = EventAccumulator(str(trained_run_directory)).Reload().Tags()
    assert "AP on val/car" in tags["scalars"] and "val/val0000" in tags["images"]


def test_inference_on_dataset_reproduces_the_runs_map(trained_run_directory):
    config, model = load_run(trained_run_directory)
    config.dataloader.evaluator.output_dir = None
    results = inference_on_dataset(
        model, instantiate(config.dataloader.test), instantiate(config.dataloader.evaluator)
    )
    assert results["rotated"]["mAP"] == pytest.approx(
        json.loads((trained_run_directory / "eval" / "scores.json").read_text())["mAP"]
    )


def test_outputs_are_rotated_boxes_at_the_requested_size(model):
    image = torch.randint(256, (3, 100, 150), dtype=torch.uint8)
    outputs = model([{"image": image}, {"image": image, "height": 200, "width": 300}])
    original, doubled = (output["instances"] for output in outputs)
    assert isinstance(original.pred_boxes, RotatedBoxes) and doubled.image_size == (200, 300)
    offset = model.label_offset.compute_offset()  # in output pixels, so it is not scaled
    torch.testing.assert_close(doubled.pred_points - offset, 2 * (original.pred_points - offset))
    box_corners = torch.tensor(convert_detectron2_to_corners(original.pred_boxes.tensor.numpy()))
    assert convex_iou(box_corners, original.pred_corners, aligned=True).min() > 0.999


@pytest.mark.parametrize("channel_order", ["RGB", "BGR"])
def test_default_predictor_matches_the_model(model, completed_run_directory, dataset_root, channel_order):
    cfg = get_cfg()
    add_d2q_config(cfg)
    cfg.MODEL.D2Q_CONFIG, cfg.MODEL.WEIGHTS = (
        str(completed_run_directory / "config.yaml"),
        str(completed_run_directory / "model_final.pth"),
    )
    cfg.MODEL.DEVICE, cfg.INPUT.FORMAT = "cpu", channel_order
    predictor, image = DefaultPredictor(cfg), read_image(dataset_root / "val" / "images" / "val0000.png")
    assert isinstance(predictor.model, D2QDETR)
    expected = model([{"image": torch.tensor(image).permute(2, 0, 1)}])[0]["instances"]
    torch.testing.assert_close(
        predictor(image[..., ::-1].copy())["instances"].pred_points, expected.pred_points
    )


def test_simple_trainer_reduces_the_loss_on_rotated_boxes():
    model = instantiate(get_config("tiny.py").model)
    instances = Instances(
        (64, 64), gt_boxes=RotatedBoxes(torch.tensor([[30.0, 30, 30, 12, 20]])), gt_classes=torch.tensor([14])
    )
    batches = [[{"image": torch.rand(3, 64, 64) * 255, "instances": instances}]] * 20
    trainer = SimpleTrainer(model, batches, torch.optim.AdamW(model.parameters(), 1e-3))
    trainer.train(0, 20)
    losses = [value for value, _ in trainer.storage.history("total_loss").values()]
    assert losses[-1] < losses[0]


def test_detectron2_backbone_trains_and_is_recorded_as_custom_code(make_job, tmp_path, capsys):
    job = make_job(tmp_path, "train.max_iter=2")
    stages = L(ResNet.make_default_stages)(depth=18, norm="GN")
    job.config.model.backbone = L(ResNet)(
        stem=L(BasicStem)(norm="GN"), stages=stages, out_features=["res3", "res4", "res5"]
    )
    job.launch_workers()
    assert "--trust-config" in capsys.readouterr().err and (tmp_path / "eval" / "scores.json").exists()
    with pytest.raises(UserError, match=r"detectron2\.modeling\.backbone\.resnet\.ResNet\b"):
        Detector.load(tmp_path / "model.safetensors")


@pytest.mark.parametrize("removed_key", ["segmentation", "bbox_mode"], ids=["XYWHA_ABS", "polygons"])
def test_catalog_datasets_load_from_boxes_or_polygons(make_job, dataset_root, tmp_path, removed_key):
    for split in ("train", "val"):
        name = f"{removed_key}_{split}"
        register_dataset(f"complete_{name}", dataset_root, split)
        records = DatasetCatalog.get(f"complete_{name}")
        for annotation in (entry for record in records for entry in record["annotations"]):
            del annotation[removed_key]
        DatasetCatalog.register(name, lambda records=records: records)
        MetadataCatalog.get(name).thing_classes = MetadataCatalog.get(f"complete_{name}").thing_classes
    names = (
        f"dataloader.train.dataset.names={removed_key}_train",
        f"dataloader.test.dataset.names={removed_key}_val",
    )
    job = make_job(tmp_path, "data.root=null", "train.max_iter=2", *names)
    job.launch_workers()
    actual, expected = (
        instantiate(job.config.data).evaluation_scenes[0],
        load_dataset(dataset_root).splits["val"][0],
    )
    assert convex_iou(torch.tensor(actual.corners), torch.tensor(expected.corners), aligned=True).min() > 0.99
    np.testing.assert_array_equal(actual.labels, expected.labels)
    assert (tmp_path / "eval" / "scores.json").exists()


class SceneCountEvaluator(DatasetEvaluator):
    def reset(self):
        self.scene_count = 0

    def process(self, inputs, outputs):
        self.scene_count += len(outputs)

    def evaluate(self):
        return {"scene_count": {"scenes": self.scene_count}}


def test_run_applies_custom_augmentations_evaluator_eval_period_and_amp(make_job, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "get_amp_dtype", lambda _: torch.bfloat16)
    recorded_calls = set()

    def record_loss_call(self, batch, original=D2QDETR.compute_loss_sums):
        recorded_calls.add((torch.is_autocast_enabled("cpu"), batch["images"].shape[1]))
        return original(self, batch)

    monkeypatch.setattr(D2QDETR, "compute_loss_sums", record_loss_call)
    job = make_job(tmp_path, "train.eval_period=4", "train.amp.enabled=true")
    job.config.dataloader.train.mapper.augmentations = [
        L(T.Resize)(shape=160),
        L(T.RandomRotation)(angle=[-30, 30], expand=False),
    ]
    job.config.dataloader.evaluator = L(SceneCountEvaluator)()
    job.launch_workers()
    count = len(instantiate(job.config.dataloader.test.dataset))
    logged_metrics = [json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()]
    assert {
        line["iteration"]: line["scene_count/scenes"]
        for line in logged_metrics
        if "scene_count/scenes" in line
    } == {
        3: count,
        7: count,
    }
    assert json.loads((tmp_path / "eval" / "scores.json").read_text()) == {"scene_count": {"scenes": count}}
    assert recorded_calls == {(True, 160)}
