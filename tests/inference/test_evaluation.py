"""`d2q eval`, score thresholds and test-time augmentation."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from d2q import Detector
from d2q.data import Dataset, Scene, load_dataset, read_image
from d2q.data.structures import Detections
from d2q.data.training_record import TrainingRecord
from d2q.errors import UserError
from d2q.evaluation import score
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.evaluation import evaluate_detector
from d2q.inference.postprocessing import filter_by_score
from d2q.inference.tta import FlipTTA

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "1"
BOXES = convert_boxes_to_corners([[40, 30, 30, 12, 0.4], [90, 80, 24, 14, 2], [30, 100, 20, 10, 1]])


@pytest.fixture
def make_dataset(render_boxes, tmp_path):
    """Build a dataset with the given class names and one training scene of two ships and a car."""
    cv2.imwrite(tmp_path / "a.png", render_boxes(BOXES, 128, 128, [0, 0, 1])[..., ::-1])
    scene = Scene("a", tmp_path / "a.png", BOXES, np.array([0, 0, 1]), np.zeros(3, bool))
    return lambda *names: Dataset(names, {"train": [scene]})


def test_dataset_without_val_split_is_evaluated_entirely(make_detector, make_dataset):
    mean = evaluate_detector(make_detector(), make_dataset("Ship", "car")).metrics.mean
    assert (mean.object_count, mean.ap) == (3, 100)


@pytest.mark.parametrize(
    ("class_name_map", "expected"),
    [
        ({"ship": "boat"}, {"boat": 100, "van": 0}),
        ({"ship": "boat", "van": "car"}, {"boat": 100, "car": 100}),
        (dict.fromkeys(["ship", "car", "boat", "van"], "object"), {"object": 100}),
    ],
)
def test_class_name_map_applies_to_model_and_dataset_classes(
    make_detector, make_dataset, class_name_map, expected, tmp_path
):
    evaluation = evaluate_detector(
        make_detector(), make_dataset("boat", "van"), class_name_map=class_name_map
    )
    assert evaluation.metrics.to_json()["classes"] == expected
    evaluation.write_outputs(tmp_path / "out", "")


@pytest.mark.parametrize(
    ("class_name_map", "message"), [({}, "--rename OLD=NEW"), ({"shp": "boat"}, "'shp'")]
)
def test_unmatched_class_names_raise_user_error(make_detector, make_dataset, class_name_map, message):
    with pytest.raises(UserError, match=message):
        evaluate_detector(make_detector(), make_dataset("boat", "van"), class_name_map=class_name_map)


def test_min_score_overrides_per_class_thresholds(make_detector, render_boxes):
    detector, image = make_detector(), render_boxes(BOXES, 128, 128, [0, 0, 1])
    detector.card = replace(detector.card, min_scores=(0.9, 0.7))
    assert detector(image).labels.tolist() == [1] and len(detector(image, min_score=0.3)) == 3


def test_class_agnostic_nms_is_off_at_evaluation_thresholds():
    boxes = convert_boxes_to_corners([[50, 50, 30, 12, 0], [51, 50, 30, 12, 0], [50, 50, 50, 16, 0]])
    detections = Detections(boxes, np.array([0.6, 0.5, 0.4]), np.arange(3), ("car", "truck", "stall"))
    assert filter_by_score(detections, np.full(3, 0.3)).labels.tolist() == [0, 2]
    assert filter_by_score(detections, np.array([0.7, 0.3, 0.3])).labels.tolist() == [1, 2]
    assert len(filter_by_score(detections, np.full(3, 0.01))) == 3


def test_flip_tta_preserves_exact_detections(make_detector, render_boxes):
    detector, image = make_detector(), render_boxes(BOXES, 128, 128, [0, 0, 1])
    expected, actual = detector(image), Detector(FlipTTA(detector.network))(image)
    assert len(detector.network.batch_sizes) == 5
    for detections in (expected, actual):
        order = np.argsort(detections.corners.mean(1)[:, 0])
        np.testing.assert_allclose(detections.corners[order].mean(1), BOXES[[2, 0, 1]].mean(1), atol=0.7)
    np.testing.assert_allclose(actual.scores, expected.scores)


def test_flip_tta_improves_ap_of_a_trained_model():
    dataset = load_dataset(RELEASED_DIRECTORY / "scenes")
    baseline, flipped = (
        evaluate_detector(
            Detector.load(RELEASED_DIRECTORY / "demo.safetensors", flips=flips), dataset, "train"
        ).metrics.mean
        for flips in (False, True)
    )
    assert flipped.ap50_95 > baseline.ap50_95 + 2


@pytest.mark.parametrize("fill_value", [12_000, 65_535])
def test_bright_outliers_do_not_reduce_ap(fill_value):
    dataset, detector = (
        load_dataset(RELEASED_DIRECTORY / "scenes"),
        Detector.load(RELEASED_DIRECTORY / "demo.safetensors"),
    )
    scenes, ap_values = dataset.get_split("train"), []
    for is_filled in (False, True):
        detections = {}
        for scene in scenes:
            pixels = read_image(scene.image).astype(np.uint16) * 8
            margin = np.full((len(pixels) // 3, *pixels.shape[1:]), fill_value * is_filled, np.uint16)
            margin -= np.random.default_rng(0).integers(
                0, 1 + 2000 * (margin.max() == 12_000), margin.shape, np.uint16
            )
            boxes = detector(np.vstack([pixels, margin]), 0.01)
            detections[scene.name] = boxes[boxes.corners.mean(1)[:, 1] < len(pixels)]
        ap_values.append(score(detections, scenes, dataset.class_names).mean.ap50)
    assert ap_values[0] > 80 and abs(ap_values[1] - ap_values[0]) <= 2


def test_report_shows_thresholds_and_training_overlap(make_detector, make_dataset, tmp_path):
    detector, dataset = make_detector(), make_dataset("ship", "car")
    record = TrainingRecord().add_run(dataset.splits["train"], [])
    detector.card = replace(detector.card, min_scores=(0.36, 0.36), training_record=record)
    evaluate_detector(detector, dataset).write_outputs(tmp_path / "out", "A model")
    page = (tmp_path / "out/report.html").read_text()
    assert "<b>0.36</b>" in page and "trained on regions that contain 3 of 3 objects" in page
