import numpy as np
import pytest
import shapely

from d2q.data import load_labels
from d2q.data.protocols import get_protocol
from d2q.data.structures import Detections
from d2q.data.tiling.grid import Tiling, compute_visible_fractions
from d2q.evaluation.matching import TRUE_POSITIVE, match_detections
from d2q.geometry.boxes import compute_signed_areas, convert_boxes_to_corners, convert_corners_to_boxes
from d2q.inference import postprocessing
from d2q.inference.postprocessing import merge_tile_detections

TWO_WINDOWS = np.array([[0, 0, 100], [60, 0, 100]])  # the first ends at x = 100, the second starts at x = 60


def merge_boxes(tile_boxes, windows=TWO_WINDOWS, image_size=(160, 100), check_points=True):
    """`tile_boxes` has rows of (x, y, length, width, angle, score, label) per tile, in image px."""
    tiles = []
    for rows, (x, y, window_size, *_) in zip(tile_boxes, windows, strict=True):
        rows = np.reshape(rows, (-1, 7))
        corners = (convert_boxes_to_corners(rows[:, :5]) - (x, y)) * 100 / window_size
        tiles.append(Detections(corners, rows[:, 5], rows[:, 6].astype(int), ("a", "b"), corners[:, :3]))
    merged = merge_tile_detections(tiles, windows, 100, image_size)
    if check_points:
        np.testing.assert_allclose(merged.points, merged.corners[:, :3])
    boxes = convert_corners_to_boxes(merged.corners)
    return np.column_stack([boxes[:, [0, 2]], merged.scores]).round(6).tolist()  # x, length, score


def test_nms_is_per_class_within_and_across_tiles():
    first = [(80, 50, 20, 8, 0, 0.7, 0), (81, 50, 20, 8, 0, 0.6, 0), (82, 50, 20, 8, 0, 0.5, 1)]
    assert merge_boxes([first, [(79, 50, 20, 8, 0, 0.9, 0)]]) == [[79, 20, 0.9], [82, 20, 0.5]]


@pytest.mark.parametrize("length", [5, 12, 28])
def test_complete_box_replaces_a_higher_scoring_truncated_box(length):
    truncated = (100 - length / 2, 50, length, 4, 0, 0.95, 0)
    complete = (115 - length, 50, 30, 4, 0, 0.6, 0)
    assert merge_boxes([[truncated], [complete]]) == [[115 - length, 30, 0.95]]


def test_larger_truncated_box_replaces_a_smaller_one():
    overhanging, truncated = (70, 50, 80, 10, 0, 0.6, 0), (85, 50, 50, 10, 0, 0.9, 0)
    assert merge_boxes([[overhanging], [truncated]]) == [[70, 80, 0.9]]


def test_coarser_scale_replaces_truncated_boxes():
    windows = np.array([*TWO_WINDOWS, [0, 0, 200]])
    tile_boxes = [
        [(60, 50, 80, 20, 0, 0.9, 0)],
        [(100, 50, 80, 20, 0, 0.8, 0)],
        [(80, 50, 120, 20, 0, 0.5, 0)],
    ]
    assert merge_boxes(tile_boxes, windows) == [[80, 120, 0.9]]


def test_low_scoring_box_does_not_replace_a_truncated_box():
    assert [95, 10, 0.9] in merge_boxes([[(95, 50, 10, 4, 0, 0.9, 0)], [(105, 50, 60, 30, 0, 0.05, 0)]])


def test_small_box_inside_a_large_box_is_kept():
    small, large = (95, 50, 8, 4, 0, 0.8, 0), (105, 50, 60, 30, 0, 0.9, 0)
    assert merge_boxes([[small], [small, large]]) == [[105, 60, 0.9], [95, 8, 0.8]]


def test_image_border_does_not_truncate_boxes():
    windows = np.array([[0, 0, 100], [0, 0, 200]])
    assert len(merge_boxes([[(4, 50, 8, 4, 0, 0.8, 0)], [(20, 50, 40, 30, 0, 0.9, 0)]], windows)) == 2


def test_adjacent_boxes_on_a_tile_boundary_survive_nms():
    ships = [(88, 48, 40, 5, np.pi / 4, 0.9, 0), (92, 44, 40, 5, np.pi / 4, 0.8, 0)]
    assert merge_boxes([ships, ships]) == [[88, 40, 0.9], [92, 40, 0.8]]


def test_padding_and_non_finite_boxes_are_dropped():
    tile_boxes = [[(80, 20, 10, 4, 0, 0.9, 0), (np.nan, 20, 10, 4, 0, 0.9, 0), (48, 20, 10, 4, 0, 0.5, 0)]]
    assert merge_boxes(tile_boxes, TWO_WINDOWS[:1], (50, 50)) == [[48, 10, 0.5]]


def test_empty_tiles_give_no_detections():
    assert merge_boxes([[], []]) == []


def test_simulated_tiles_recover_dota_ground_truth(real_data):
    """Simulated boxes are complete above 70% visibility and truncated above 10%, with random noise."""
    rng, dataset = np.random.default_rng(0), load_labels(real_data / "dota-val" / "labelTxt")
    scenes = [scene for split in dataset.splits.values() for scene in split if len(scene.labels)][::5]
    detections = {}
    for scene in scenes:
        size = tuple(scene.corners.max(axis=(0, 1)).astype(int) + 50)
        windows, tiles = Tiling(1024, 200, (1, 0.4)).compute_windows(*size), []
        for x, y, window_size in windows:
            visibility = compute_visible_fractions(scene.corners, (x, y, x + window_size, y + window_size))
            corners, is_truncated = scene.corners[visibility > 0.1], visibility[visibility > 0.1] < 0.7
            clipped = shapely.clip_by_rect(
                shapely.polygons(corners[is_truncated]), x, y, x + window_size, y + window_size
            )
            rings = shapely.get_coordinates(shapely.oriented_envelope(clipped)).reshape(-1, 5, 2)
            corners[is_truncated] = rings[:, :4]
            box_sizes = np.abs(compute_signed_areas(corners))[:, None, None] ** 0.5
            corners += rng.normal(0, 0.03, corners.shape) * box_sizes
            scores, labels = rng.uniform(0.35, 1, len(corners)), scene.labels[visibility > 0.1]
            tiles.append(
                Detections((corners - (x, y)) * 1024 / window_size, scores, labels, dataset.class_names)
            )
        detections[scene.name] = merge_tile_detections(tiles, windows, 1024, size)
    outcomes = match_detections(
        detections, scenes, dataset.class_names, get_protocol("dota-v1.5")
    ).compute_outcomes()
    object_count = sum(len(scene.labels) for scene in scenes)
    assert (outcomes == TRUE_POSITIVE).sum() > 0.998 * object_count
    assert len(outcomes) < 1.003 * object_count


TWO_SCALES = np.array([[0, 0, 100], [0, 0, 200]])


def test_multiscale_fusion_raises_the_score_and_averages_the_box():
    fine, coarse = (50, 50, 20, 8, 0, 0.6, 0), (52, 50, 20, 8, np.pi, 0.36, 0)
    unmatched = (20, 20, 9, 4, 0, 0.65, 0)
    weight = 0.36 * 40 / (0.36 * 40 + 0.6 * 160)
    actual = merge_boxes([[fine, unmatched], [coarse]], TWO_SCALES, (100, 100), check_points=False)
    np.testing.assert_allclose(actual, [[50 + 2 * weight, 20, 1 - 0.4 * 0.8], [20, 9, 0.65]], atol=1e-5)


@pytest.mark.parametrize(
    "coarse", [(52, 50, 20, 8, 0, 0.1, 0), (58, 50, 20, 8, 0, 0.5, 0)], ids=["low-score", "low-iou"]
)
def test_low_score_or_low_iou_match_is_not_fused(coarse):
    assert merge_boxes([[(50, 50, 20, 8, 0, 0.6, 0)], [coarse]], TWO_SCALES, (100, 100)) == [[50, 20, 0.6]]


def test_boxes_of_the_same_scale_are_not_fused():
    windows, car = np.array([[0, 0, 100, 1], [0, 0, 60, 1]]), (30, 30, 20, 8, 0, 0.6, 0)
    assert merge_boxes([[car], [car]], windows, (100, 100)) == [[30, 20, 0.6]]


def test_fused_box_is_a_rectangle():
    boxes = convert_boxes_to_corners([(50, 50, 40, 20, 0.1), (50, 50, 44, 16, -0.1)])
    tiles = [
        Detections(box[None] / factor, np.ones(1) / 2, np.zeros(1, int), ("a",))
        for box, factor in zip(boxes, (1, 2), strict=True)
    ]
    ((a, b, c, d),) = merge_tile_detections(tiles, TWO_SCALES, 100, (100, 100)).corners
    assert abs((b - a) @ (d - a)) < 1e-9
    assert 0 < np.arctan2(*(b - a)[::-1]) < 0.1
    np.testing.assert_allclose(a + c, b + d)


@pytest.mark.parametrize("seed", range(3))
def test_blockwise_merge_equals_global_merge(seed, monkeypatch):
    rng, size = np.random.default_rng(seed), (900, 700)
    objects = rng.uniform([0, 0, 8, 4, 0], [*size, 50, 15, 3], (900, 5))
    windows, tiles = Tiling(100, 30, (1, 0.4)).compute_windows(*size), []
    for x, y, window_size in windows:
        rows = np.flatnonzero(
            (np.abs(objects[:, :2] - (x, y) - window_size / 2) < window_size / 2).all(axis=1)
        )
        corners = convert_boxes_to_corners(
            objects[rows] + rng.normal(0, 0.5, (len(rows), 5)) * [1, 1, 1, 1, 0.1]
        )
        tiles.append(
            Detections((corners - (x, y)) * 100 / window_size, rng.random(len(rows)), rows % 2, ("a", "b"))
        )
    expected, nms_input_counts = merge_tile_detections(tiles, windows, 100, size), []
    apply_nms = postprocessing.apply_polygon_nms

    def record_nms_input(corners, *args, **kwargs):
        nms_input_counts.append(len(corners))
        return apply_nms(corners, *args, **kwargs)

    monkeypatch.setattr(postprocessing, "BLOCK_SIZE_IN_TILES", 2)
    monkeypatch.setattr(postprocessing, "apply_polygon_nms", record_nms_input)
    actual = merge_tile_detections(tiles, windows, 100, size)
    assert max(nms_input_counts) < sum(map(len, tiles)) / 4
    np.testing.assert_array_equal(actual.corners, expected.corners)
    np.testing.assert_array_equal(actual.scores, expected.scores)
