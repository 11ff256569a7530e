"""Estimation of scales, overlap and query count, and sampling of training crops."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from d2q.data import Scene
from d2q.data.cache import SceneCache
from d2q.data.tiling import estimation
from d2q.data.tiling.grid import PAD_COLOR, Tiling
from d2q.data.tiling.sampling import CropIndex, TileIndex
from d2q.engine import TrainingMapper
from d2q.engine.augmentations import RandomPlacement
from d2q.geometry.boxes import convert_boxes_to_corners

SCENE_SIZES = np.array([[3000, 3000]])


def build_scene(lengths, labels=0):
    rng, lengths = np.random.default_rng(0), np.asarray(lengths, float)
    count = len(lengths)
    boxes = np.column_stack(
        [rng.uniform(400, 2600, (count, 2)), lengths, lengths / 4, rng.uniform(0, 3, count)]
    )
    return Scene(
        "", None, convert_boxes_to_corners(boxes), np.zeros(count, int) + labels, np.zeros(count, bool)
    )


@pytest.mark.parametrize(
    ("length", "scale"), [(0.01, 4), (16, 2), (30, 1), (35, 1), (128, 0.25), (360, 0.0884)]
)
def test_base_scale_upsamples_small_objects_and_downsamples_large_ones(length, scale):
    assert estimation.estimate_base_scale([build_scene([length] * 50)], [16]) == scale


def test_base_scale_is_1_within_the_size_range():
    actual = [
        estimation.estimate_base_scale([build_scene([length] * 50)], [20, 48]) for length in (20, 50, 90, 192)
    ]
    assert actual == [2, 1, 1, 0.5]


def test_base_scale_weights_classes_equally_and_down_weights_outliers():
    imbalanced = build_scene([8] * 5000 + [32] * 500, [0] * 5000 + list(range(1, 11)) * 50)
    with_outliers = build_scene([4] * 2 + [32] * 50, [0] * 2 + [1] * 50)
    assert (
        estimation.estimate_base_scale([imbalanced], [16])
        == estimation.estimate_base_scale([with_outliers], [16])
        == 1
    )


@pytest.mark.parametrize("train_crop_size", [192, 512])
@pytest.mark.parametrize("large_lengths", [[], [300, 500, 900, 900]])
def test_coarser_scales_are_added_until_all_objects_are_assigned(train_crop_size, large_lengths):
    scene = build_scene(np.append(np.linspace(10, 100, 300), large_lengths))
    scales = estimation.estimate_scales([scene], 1.0, train_crop_size, 512, SCENE_SIZES)
    overlap = estimation.estimate_overlap(
        estimation.compute_object_extents([scene]), scales, train_crop_size, 512
    )
    assert (len(scales) > 1) == bool(large_lengths)
    assert TileIndex([scene], SCENE_SIZES, Tiling(512, overlap, scales)).object_assignments[2] == 0
    assert bool(TileIndex([scene], SCENE_SIZES, Tiling(512, overlap)).object_assignments[2]) == bool(
        large_lengths
    )


@pytest.mark.parametrize(
    ("count", "max_length", "scales"), [(25, 100, (1, 0.4)), (1000, 100, (1,)), (25, 220, (1, 0.4))]
)
def test_small_datasets_get_a_margin_for_larger_objects(count, max_length, scales):
    scene = build_scene(np.linspace(10, max_length, count))
    assert estimation.estimate_scales([scene], 1.0, 192, 512, SCENE_SIZES) == scales


def test_query_count_quantile_ignores_an_outlier_tile():
    counts = np.array([0] * 1000 + [60] * 99 + [1400])
    assert estimation.estimate_query_count(counts, 0.95) == 100
    assert estimation.estimate_query_count(counts, 1) == 2000


def test_repeat_factors_favor_rare_classes_and_down_weight_dense_clusters():
    boxes = [[20 + i, 20, 8, 4, 0] for i in range(64)] + [[900, 900, 8, 4, 0], [1500, 1500, 8, 4, 0]]
    scene = Scene("", None, convert_boxes_to_corners(boxes), np.array([0] * 65 + [1]), np.zeros(66, bool))
    crops = CropIndex(TileIndex([scene], SCENE_SIZES, Tiling(512, 0)), 192)
    repeat_factors = crops.compute_repeat_factors(rare_fraction=1, empty_fraction=0.2)
    assert [repeat_factors[:64].sum(), repeat_factors[65]] == pytest.approx(
        [8 * repeat_factors[64], 3 * repeat_factors[64]]
    )
    assert repeat_factors[66:].sum() == pytest.approx(0.2 * repeat_factors.sum())


def test_class_balancing_is_damped_for_classes_with_few_objects():
    centers = np.array(list(np.ndindex(32, 32))) * 130 + 20  # one object per density cell
    labels = np.repeat([0, 1, 2], [960, 30, 2])
    corners = convert_boxes_to_corners([[x, y, 8, 4, 0] for x, y in centers[: len(labels)]])
    tiles = TileIndex(
        [Scene("", None, corners, labels, labels < 0)], np.array([[4200, 4200]]), Tiling(512, 0)
    )
    crops = CropIndex(tiles, 192)
    frequent_weight, common_weight, rare_weight = np.bincount(
        labels, crops.compute_repeat_factors(rare_fraction=1, empty_fraction=0)[: len(labels)]
    )
    assert [frequent_weight / common_weight, common_weight / rare_weight] == pytest.approx([2, 15**0.5])
    assert np.ptp(crops.compute_repeat_factors(rare_fraction=0, empty_fraction=0)[: len(labels)]) == 0


@pytest.mark.parametrize("tile_count", [1, 4])
@pytest.mark.parametrize(("length", "expected"), [(24, 24), (160, 40)])
def test_crop_contains_its_target_at_a_scale_where_it_fits(tmp_path, tile_count, length, expected):
    corners = convert_boxes_to_corners([170, 900, length, length / 2, 0])
    image = np.zeros((1200, 1200, 3), np.uint8)
    cv2.fillConvexPoly(image, corners[0].astype(np.int32), (0, 255, 0))
    cv2.imwrite(str(tmp_path / "a.png"), image)
    scene = replace(build_scene([1]), image=tmp_path / "a.png", corners=corners)
    crops = CropIndex(TileIndex([scene], np.array([[1200, 1200]]), Tiling(512, 64, (1, 0.25))), 192)
    mapper, padding = TrainingMapper(SceneCache(), RandomPlacement(rotation=0.5)), []
    np.random.seed(0)
    for _ in range(20):
        mapped = mapper([crops[0] for _ in range(tile_count)])
        gt_corners, green = mapped["instances"].gt_corners, mapped["image"][1]
        assert len(gt_corners) >= (tile_count if length < 100 else 1)
        assert (gt_corners[:, 2] - gt_corners[:, 0]).norm(dim=1).tolist() == pytest.approx(
            [expected * 1.25**0.5] * len(gt_corners), 0.01
        )
        x, y = (
            (0.8 * gt_corners + 0.2 * gt_corners.mean(1, keepdim=True))[
                gt_corners.flatten(1).amin(1).argmax()
            ]
            .long()
            .clamp(0, 191)
            .T
        )
        assert (green[y, x] > 200).sum() >= (4 if tile_count == 1 else 2)
        padding.append((green == PAD_COLOR[1]).float().mean())
    assert np.mean(padding) < 0.05
