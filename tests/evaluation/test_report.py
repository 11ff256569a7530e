import base64
import json
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
import scipy.stats

from d2q.data.protocols import get_protocol
from d2q.data.structures import Detections, Scene
from d2q.evaluation.matching import match_detections
from d2q.evaluation.metrics import compute_metrics, evaluate_detections, score
from d2q.evaluation.report import write_report
from d2q.evaluation.report.charts import build_loss_charts, build_validation_chart, read_metric_history
from d2q.evaluation.report.error_analysis import (
    compute_ap_by_size,
    compute_errors,
    compute_operating_point,
    describe_false_negative,
    describe_false_positive,
    select_round_robin,
)
from d2q.evaluation.thresholds import ThresholdCurve, select_min_scores
from d2q.geometry.boxes import convert_boxes_to_corners

CLASS_NAMES = ("<script>alert(1)</script>", "b&amp;{{ 7 * 7 }}")
SCENE_NAME = '"><img src=x onerror=alert(1)>'


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def make_squares(*boxes):
    return convert_boxes_to_corners([[x, 100, side, side, 0] for x, side in boxes])


@pytest.fixture
def evaluation_inputs(tmp_path):
    """By descending score: true positive, wrong class, true positive, duplicate, background."""
    image = np.zeros((200, 600, 3), np.uint8)
    image[80:120, 380:420, 2] = 255  # the undetected object, in red
    cv2.imwrite(tmp_path / "a.png", image)
    ground_truth = make_squares((100, 10), (200, 20), (300, 40), (400, 40))
    scene = Scene(SCENE_NAME, tmp_path / "a.png", ground_truth, np.array([0, 0, 1, 1]), np.zeros(4, bool))
    boxes = make_squares((100, 10), (200, 20), (300, 40), (301, 40), (500, 10))
    detections = Detections(
        boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.5]), np.array([0, 1, 1, 1, 0]), CLASS_NAMES
    )
    return {SCENE_NAME: detections}, [scene], CLASS_NAMES


def test_error_analysis_matches_manual_computation(evaluation_inputs):
    matches = match_detections(*evaluation_inputs, get_protocol("custom"))
    outcomes = matches.compute_outcomes()
    assert ThresholdCurve.from_outcomes(matches.scores, outcomes, 4).select_best_threshold() == 0.65
    operating_point = compute_operating_point(matches, outcomes, matches.scores >= 0.65)
    assert operating_point == pytest.approx({"precision": 200 / 3, "recall": 50, "f1": 400 / 7})
    errors = compute_errors(matches, outcomes, matches.scores >= 0.5)
    assert errors.confusion_matrix.tolist() == [[1, 1, 0], [0, 1, 1], [1, 1, 0]]
    strict_errors = compute_errors(matches, outcomes, matches.scores >= 0.85)
    assert strict_errors.confusion_matrix.tolist() == [[1, 0, 1], [0, 0, 2], [0, 0, 0]]
    assert strict_errors.false_negatives.tolist() == [3, 1, 2]
    ap_by_size = compute_ap_by_size(matches, outcomes, "area")
    assert list(ap_by_size.values()) == [(1, 100), (1, 0), (2, 50), (0, None)]


def test_round_robin_interleaves_classes():
    assert select_round_robin(np.array([1, 1, 1, 0, 2, 0]), 5) == [0, 3, 4, 1, 5]


def test_report_is_self_contained_and_escapes_names(evaluation_inputs, tmp_path):
    write_report(
        tmp_path / "report.html", *evaluate_detections(*evaluation_inputs), subtitle=f"<img> of {SCENE_NAME}"
    )
    page = ReportParser(tmp_path / "report.html")
    assert not page.tags & {"script", "img", "link"}
    assert all(
        name in page.text
        for name in (
            *CLASS_NAMES,
            f"<img> of {SCENE_NAME}",
            "0.65minimum score",
            f"labeled as {CLASS_NAMES[0]}",
        )
    )
    assert [link[:23] for link in page.links] == ["data:image/jpeg;base64,"] * 3
    crop = cv2.imdecode(np.frombuffer(base64.b64decode(page.links[0][23:]), np.uint8), cv2.IMREAD_COLOR)
    assert np.abs(crop[112, 112] - np.array([0, 0, 255])).max() < 8


def test_report_renders_without_detections_or_images(evaluation_inputs, tmp_path):
    (tmp_path / "a.png").unlink()
    write_report(
        tmp_path / "report.html",
        *evaluate_detections({}, *evaluation_inputs[1:]),
        metrics_file=tmp_path / "none.json",
    )
    page = ReportParser(tmp_path / "report.html")
    assert "No detection matches" in page.text
    assert not page.links


def test_loss_charts_skip_truncated_lines_and_use_resumed_values(tmp_path):
    steps = [(10, 4.0), (20, 9.0), (20, 2.0), (30, float("nan")), (40, 1.0)]
    lines = [
        json.dumps({"iteration": index, "total_loss": loss, "loss_box_0": 1, "lr": 0.1})
        for index, loss in steps
    ]
    lines.insert(2, '{"iteration": 3')
    (tmp_path / "metrics.json").write_text("\n".join(lines))
    charts = build_loss_charts(read_metric_history(tmp_path / "metrics.json"))
    assert list(charts) == ["total_loss"]
    assert charts["total_loss"].lines == {"total_loss": "25.0,4.8 50.0,52.4 100.0,76.2"}


def test_validation_chart_plots_logged_ap(tmp_path):
    records = [
        {"iteration": index, "rotated/AP50": 2 * ap, "rotated/AP75": 0, "rotated/AP50:95": ap}
        for index, ap in [(5, 10), (10, 40)]
    ]
    (tmp_path / "metrics.json").write_text("\n".join(map(json.dumps, records)))
    chart = build_validation_chart(read_metric_history(tmp_path / "metrics.json"))
    assert (chart.lines["AP50"], chart.lines["AP50:95"]) == ("50.0,80.0 100.0,20.0", "50.0,90.0 100.0,60.0")
    assert build_validation_chart({}) is None


def test_per_class_threshold_requires_min_object_count():
    """The best threshold is 0.6 for cars and 0.3 for boats. Two ships are too few for a per-class one."""
    labels, false_positive_labels = np.repeat([0, 1, 2], [40, 20, 2]), np.repeat([0, 1], [30, 10])
    boxes = make_squares(*((20 * index, 10) for index in range(len(labels) + len(false_positive_labels))))
    scores = np.concatenate([np.array([0.7, 0.4, 0.95])[labels], np.array([0.5, 0.2])[false_positive_labels]])
    scene = Scene("a", None, boxes[: len(labels)], labels, np.zeros(len(labels), bool))
    names = ("car", "boat", "ship")
    matches, _ = evaluate_detections(
        {"a": Detections(boxes, scores, np.append(labels, false_positive_labels), names)}, [scene], names
    )
    assert select_min_scores(matches, ["boat", "car", "ship", "unlabeled"]) == (0.3, 0.6, 0.6, 0.6)
    assert select_min_scores(evaluate_detections({}, [scene], names)[0], names) is None


def test_report_counts_errors_at_the_models_min_scores(evaluation_inputs, tmp_path):
    model_min_scores = {"unlabeled": 0.1, CLASS_NAMES[1]: 0.755, CLASS_NAMES[0]: 0.36}
    write_report(
        tmp_path / "report.html", *evaluate_detections(*evaluation_inputs), model_min_scores=model_min_scores
    )
    text = " ".join(ReportParser(tmp_path / "report.html").text.split())
    assert "0.36 to 0.755the model's minimum score" in text and "0.65" not in text
    # Scores 0.9, 0.8 and 0.5 are kept, and only the first is a true positive.
    assert "precision is 33.3, recall 25.0" in text and "detected only at score 0.70" in text


def match_boxes(objects, detections):
    """`objects` are (x, label), and `detections` (x, label, score) by descending score. Sides are 40 px."""
    corners, detected_corners = (
        make_squares(*((row[0], 40) for row in rows)) for rows in (objects, detections)
    )
    scene = Scene("a", None, corners, np.array(objects)[:, 1], np.zeros(len(objects), bool))
    _, labels, scores = np.array(detections).T
    names = ("car", "van")
    return evaluate_detections(
        {"a": Detections(detected_corners, scores, labels.astype(int), names)}, [scene], names
    )[0]


@pytest.mark.parametrize(
    ("other_objects", "detections", "expected"),
    [
        ([], [(300, 0, 0.9)], "not detected at any score"),
        ([], [(100, 0, 0.2)], "detected only at score 0.20"),
        ([], [(100, 1, 0.9)], "detected as van, at score 0.90"),
        ([], [(100, 1, 0.9), (100, 0, 0.2)], "detected as van, at score 0.90"),
        ([], [(100, 1, 0.2)], "detected as van, at score 0.20"),
        ([], [(100, 1, 0.2), (100, 0, 0.1)], "detected only at score 0.10"),
        ([], [(130, 0, 0.9), (120, 0, 0.8)], "its best box has IoU 0.33, at score 0.80"),
        ([], [(120, 1, 0.9)], "a box of class van has IoU 0.33"),
        ([(102, 0)], [(102, 0, 0.9)], "a duplicate label: the box matched another label, at IoU 0.90"),
        ([(102, 0)], [(102, 0, 0.9), (100, 0, 0.1)], "a duplicate label"),
        ([(100, 1)], [(100, 1, 0.9)], "also labeled as van"),
        ([(120, 0)], [(111, 0, 0.9)], "one box covers both"),
    ],
)
def test_false_negative_causes(other_objects, detections, expected):
    matches = match_boxes([(100, 0), *other_objects], detections)
    assert describe_false_negative(matches, 0, matches.scores >= 0.3).startswith(expected)


@pytest.mark.parametrize(
    ("x", "label", "expected"),
    [
        (101, 0, "a duplicate detection"),
        (100, 1, "labeled as car"),
        (120, 0, "a localization error, at IoU 0.33"),
        (120, 1, "on a label of car, at IoU 0.33"),
        (300, 0, "on background"),
    ],
)
def test_false_positive_causes(x, label, expected):
    assert describe_false_positive(match_boxes([(100, 0)], [(100, 0, 0.9), (x, label, 0.8)]), 1) == expected


def evaluate_random_detector(rng, object_counts, recall, false_positive_rate):
    labels = np.repeat(np.arange(len(object_counts)), object_counts)
    corners = make_squares(*((20 * index, 10) for index in range(2 * len(labels))))
    is_detected = rng.random(2 * len(labels)) < np.repeat([recall, false_positive_rate], len(labels))
    scores = np.concatenate([rng.uniform(0.3, 1, len(labels)), rng.uniform(0, 0.7, len(labels))])
    names = tuple("abc"[: len(object_counts)])
    scene = Scene("a", None, corners[: len(labels)], labels, np.zeros(len(labels), bool))
    return score({"a": Detections(corners, scores, np.tile(labels, 2), names)[is_detected]}, [scene], names)


def test_map_of_100_on_11_objects_has_wilson_interval():
    metrics = evaluate_random_detector(np.random.default_rng(0), [11], 1, 0)
    expected = scipy.stats.binomtest(11, 11).proportion_ci(method="wilson")
    assert metrics.map_interval == pytest.approx((100 * expected.low, 100), abs=0.01)
    assert "From 11 objects, the 95% confidence interval of the mAP is 74 to 100." in metrics.table()


@pytest.mark.parametrize("object_counts", [[11], [40, 8, 3]])
def test_map_interval_covers_the_population_map(object_counts):
    rng = np.random.default_rng(0)
    population_map = evaluate_random_detector(rng, [3000], 0.8, 0.4).mean.ap
    intervals = [evaluate_random_detector(rng, object_counts, 0.8, 0.4).map_interval for _ in range(100)]
    assert sum(low <= population_map <= high for low, high in intervals) >= 90


def test_report_keeps_one_class_per_object_as_prediction_does(tmp_path):
    matches = match_boxes([(100, 0)], [(100, 0, 0.9), (101, 1, 0.8)])
    metrics = compute_metrics(matches, get_protocol("custom"), "area")
    write_report(tmp_path / "report.html", matches, metrics, model_min_scores={"car": 0.3, "van": 0.3})
    assert "precision is 100.0" in ReportParser(tmp_path / "report.html").text
