import numpy as np
import pytest
import shapely

from d2q.data.structures import Detections, Scene
from d2q.errors import UserError
from d2q.evaluation import score
from d2q.geometry.boxes import convert_boxes_to_corners


def make_squares(xs):
    return convert_boxes_to_corners([[x, 50, 12, 12, 0] for x in xs])


def make_scene(xs, difficult=(), **fields):
    return Scene("s", None, make_squares(xs), np.zeros(len(xs), int), np.isin(xs, difficult), **fields)


def make_detections(xs, name="plane"):
    """Squares at `xs`, by descending score."""
    return {
        "s": Detections(make_squares(xs), np.linspace(0.9, 0.1, len(xs)), np.zeros(len(xs), int), (name,))
    }


def compute_plane_ap(detections, scene, protocol="custom", **options):
    return score(detections, [scene], ["plane"], protocol, **options).to_json()["classes"]["plane"]


def test_ap_matches_manual_computation():
    """TP, FP, TP on four objects: precision 1 up to recall 0.25, then 2/3 up to 0.5."""
    inputs = make_detections([0, 900, 100]), make_scene([0, 100, 200, 300])
    assert compute_plane_ap(*inputs, ap="area") == pytest.approx(25 + 25 * 2 / 3)
    assert compute_plane_ap(*inputs, ap="voc07") == pytest.approx(100 * (3 + 3 * 2 / 3) / 11)


def test_voc07_excludes_recall_of_exactly_0_3():
    assert compute_plane_ap(
        make_detections([0, 100, 200]), make_scene(range(0, 1000, 100)), ap="voc07"
    ) == pytest.approx(300 / 11)


def test_match_requires_iou_strictly_above_0_5():
    assert compute_plane_ap(make_detections([4]), make_scene([0])) == 0  # 8 / 16
    assert compute_plane_ap(make_detections([3.99]), make_scene([0])) == 100


def test_duplicate_detection_is_not_rematched():
    assert compute_plane_ap(make_detections([0, 1]), make_scene([0, 3])) == 50


def test_difficult_objects_follow_the_protocol():
    inputs = make_detections([100, 100, 0]), make_scene([0, 100, 200], difficult=[100, 200])
    assert compute_plane_ap(*inputs, "dota-v1.0", ap="area") == 100
    assert compute_plane_ap(*inputs, "dota-v1.5", ap="area") == pytest.approx(100 / 3 + 100 / 3 * 2 / 3)


def test_classes_without_objects_count_under_dota_and_are_excluded_under_custom():
    arguments = make_detections([0]), [make_scene([0])], ["plane", "ship"]
    assert score(*arguments, "dota-v1.0").to_json()["mAP"] == pytest.approx(100 / 15)
    custom = score(*arguments, "custom")
    assert custom.to_json()["mAP"] == 100
    assert custom.table().endswith("excluded: ship")


def test_classes_are_matched_by_name():
    detections = Detections(
        make_squares([0, 0]), np.array([0.9, 0.8]), np.array([0, 1]), ("bus", "Storage Tank")
    )
    metrics = score({"s": detections}, [make_scene([0])], ["storage_tank"], "dota-v1.0")
    assert metrics.class_metrics["storage-tank"].ap == 100
    assert metrics.mean.detection_count == 1


def test_only_the_region_is_scored():
    assert (
        compute_plane_ap(
            make_detections([500, 0]), make_scene([0, 300], region=shapely.box(-50, 0, 200, 100))
        )
        == 100
    )


def test_ap_at_higher_iou_thresholds():
    summary = score(make_detections([2]), [make_scene([0])], ["plane"]).to_json()  # IoU 10 / 14
    assert (summary["AP50"], summary["AP75"], summary["AP50:95"]) == (100, 0, 50)


def test_task_2_compares_inclusive_axis_aligned_bounds():
    assert compute_plane_ap(make_detections([4]), make_scene([0]), task=2) == 100  # 9 / 17
    assert compute_plane_ap(make_detections([4.4]), make_scene([0]), task=2) == 0
    cross = convert_boxes_to_corners([[50, 50, 40, 4, np.pi / 4], [50, 50, 40, 4, -np.pi / 4]])
    inputs = (
        {"s": Detections(cross[:1], np.ones(1), np.zeros(1, int), ("plane",))},
        Scene("s", None, cross[1:], np.zeros(1, int), np.zeros(1, bool)),
    )
    assert (compute_plane_ap(*inputs), compute_plane_ap(*inputs, task=2)) == (0, 100)


def test_no_detections_score_zero():
    assert (
        compute_plane_ap({}, make_scene([0]))
        == compute_plane_ap(make_detections([]), make_scene([0]), ap="voc07")
        == 0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"other": make_detections([0])["s"]}, [make_scene([0])], ["plane"]), "'other'"),
        ((make_detections([0]), [make_scene([], is_labeled=False)], ["plane"]), "has labels"),
        ((make_detections([0]), [make_scene([])], ["plane"]), "no objects"),
        ((make_detections([0]), [make_scene([0])], ["cow"], "dota-v1.0"), "use custom"),
        ((make_detections([0]), [make_scene([0])], ["plane"], "dota-v3"), "protocol must be one of"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(UserError, match=message):
        score(*arguments)
