import itertools
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
from detectron2.config import instantiate
from detectron2.data import transforms as T

from d2q.data import Scene
from d2q.data.cache import SceneCache
from d2q.data.tiling.grid import PAD_COLOR, Tiling
from d2q.data.tiling.sampling import CropTarget, Tile, TileIndex
from d2q.engine import TrainingMapper
from d2q.engine.augmentations import RandomPlacement
from d2q.engine.launch import TrainingJob
from d2q.engine.training.data_loader import ResumableRepeatFactorSampler
from d2q.geometry.boxes import compute_signed_areas, convert_boxes_to_corners

SCENE_SIZES = np.array([[400, 300]])


@pytest.fixture
def blob_scene(tmp_path):
    """A black scene with one Gaussian blob, whose centroid is the center of its box."""
    x, y = np.meshgrid(np.arange(400) + 0.5, np.arange(300) + 0.5)
    image = np.zeros((300, 400, 3), np.uint8)
    image[..., 1] = 255 * np.exp(-((x - 190.3) ** 2 + (y - 140.8) ** 2) / 50)
    cv2.imwrite(str(tmp_path / "blob.png"), image)
    return Scene(
        "blob",
        tmp_path / "blob.png",
        convert_boxes_to_corners([190.3, 140.8, 40, 30, 0.4]),
        np.array([0]),
        np.array([False]),
    )


@pytest.mark.parametrize("scale", [0.25, 0.5, 1, 1.5])
@pytest.mark.parametrize(
    "augmentations",
    [[], [T.RandomFlip(), T.RandomRotation([-20, 20]), T.ResizeShortestEdge(200, 400, "choice")]],
)
@pytest.mark.parametrize("crop_target", [None, CropTarget(np.array([190, 140]), 400)], ids=["tile", "crop"])
def test_boxes_and_pixels_get_the_same_transform(blob_scene, scale, augmentations, crop_target, monkeypatch):
    monkeypatch.setattr("d2q.engine.augmentations.MIN_DOWNSAMPLED_SCENE_PIXELS", 0)  # always use the pyramid
    mapper = TrainingMapper(SceneCache(), RandomPlacement(rotation=0.7, zoom=1.3, shift=0.1), augmentations)
    side = round(256 / scale)
    tile = Tile(blob_scene, (400, 300), (190 - side // 2, 140 - side // 2, side), 256, crop_target)
    np.random.seed(0)
    for _ in range(15):
        mapped = mapper([tile])
        corners, (red, green, _) = mapped["instances"].gt_corners.double().numpy(), mapped["image"].numpy()
        moments = cv2.moments(green * (red == 0).astype(float))
        centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
        assert compute_signed_areas(corners) > 0
        np.testing.assert_allclose(corners[0].mean(0), centroid, atol=0.15)


@pytest.mark.parametrize(
    ("angles", "expected_fraction"), [([], 0.8), ([0.4, 1], 0.8), ([0, 0.4], 0.4), ([0, 0], 0)]
)
def test_rotation_probability_scales_with_the_fraction_of_rotated_boxes(angles, expected_fraction):
    boxes = [[50, 50, 20, 10, angle] for angle in angles] + [[900, 900, 20, 10, 0]]
    scene = Scene("", None, convert_boxes_to_corners(boxes), np.zeros(len(boxes), int))
    np.random.seed(0)
    crops = map(RandomPlacement(rotation=0.8), [Tile(scene, (1000, 1000), (0, 0, 128), 128)] * 500)
    assert np.mean([abs(crop.matrix[0, :2].prod()) > 1e-9 for crop in crops]) == pytest.approx(
        expected_fraction, abs=0.05
    )


@pytest.mark.parametrize(("side", "level_count"), [(512, 1), (1024, 3)])
def test_only_large_scenes_get_pyramid_levels(tmp_path, side, level_count):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((side, side, 3), np.uint8))
    tile = Tile(
        Scene("a", tmp_path / "a.png"), (side, side), (0, 0, 400), 100, CropTarget(np.full(2, 200), 9)
    )
    TrainingMapper(SceneCache(tmp_path / "cache"), RandomPlacement())([tile])
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == level_count


def test_spatial_index_matches_brute_force():
    rng = np.random.default_rng(0)
    corners = convert_boxes_to_corners(rng.random((5000, 5)) * (4000, 4000, 90, 30, 3))
    scene = Scene("", None, corners, np.zeros(5000, int))
    for low in rng.uniform(-200, 4000, (30, 2)):
        intersects = (corners.max(1) > low).all(1) & (corners.min(1) < low + 300).all(1)
        assert scene.find_intersecting_objects(low, low + 300).tolist() == np.flatnonzero(intersects).tolist()
    assert "_left_edge_index" in vars(scene)


def test_mosaic_boxes_align_with_their_objects(blob_scene):
    mapper = TrainingMapper(SceneCache(), RandomPlacement(rotation=0.5, zoom=1.2))
    tile, counts = Tile(blob_scene, (400, 300), (62, 12, 256), 256), []
    np.random.seed(0)
    for _ in range(20):
        mapped = mapper([tile] * 4)
        x, y = mapped["instances"].gt_corners.mean(1).long().T
        assert (mapped["image"][1, y, x] > 240).all()
        counts.append(len(x))
    assert np.mean(counts) > 3 and max(counts) == 4


def test_truncated_objects_are_kept_unclipped_or_dropped(blob_scene):
    # 75% inside the tile, 65% inside the tile, and truncated by the scene's border.
    boxes = convert_boxes_to_corners([[123, 40, 20, 10, 0], [125, 80, 20, 10, 0], [2, 100, 20, 10, 0]])
    scene = replace(blob_scene, corners=boxes, labels=np.arange(3), difficult=np.zeros(3, bool))
    tile = TileIndex([scene], SCENE_SIZES, Tiling(128, 0))[0]
    mapped = TrainingMapper(SceneCache(), RandomPlacement())([tile])["instances"]
    assert sorted(mapped.gt_classes.tolist()) == [0, 2]
    np.testing.assert_allclose(compute_signed_areas(mapped.gt_corners.numpy()), 200, rtol=1e-5)


def test_pixels_outside_the_scene_region_are_padding(blob_scene):
    scene = replace(
        blob_scene, region=shapely.box(0, 0, 400, 300) - shapely.box(150, 100, 230, 180)
    ).select_objects([])
    mapper = TrainingMapper(SceneCache(), RandomPlacement(rotation=1))
    greens = np.concatenate(
        [np.unique(mapper([tile])["image"][1]) for tile in TileIndex([scene], SCENE_SIZES, Tiling(128, 64))]
    )
    assert greens.max() == PAD_COLOR[1] and greens.min() == 0


def test_rare_classes_are_oversampled_and_empty_tiles_undersampled():
    box = convert_boxes_to_corners([20, 20, 10, 10, 0])
    scenes = [Scene("", None, box, np.array([label]), np.array([False])) for label in [1] + [0] * 99]
    scenes += [Scene("", None)] * 100
    repeat_factors = TileIndex(scenes, np.full((200, 2), 64), Tiling(64, 0)).compute_repeat_factors(
        rare_fraction=0.09, empty_fraction=0.2
    )
    assert repeat_factors[:2] == pytest.approx([3, 1])
    assert repeat_factors[100:].sum() / repeat_factors.sum() == pytest.approx(0.2)


def test_sampler_follows_repeat_factors_and_resumes_at_any_iteration():
    batches = list(
        itertools.islice(
            ResumableRepeatFactorSampler(np.array([1, 3, 0.5, 0.5, 1]), 4, seed=5, start_iter=0), 300
        )
    )
    indices = np.array([index for batch in batches for _, index in batch]).reshape(-1, 6)
    assert ((indices == 1).sum(1) == 3).all() and len(np.unique(indices, axis=0)) > 50
    assert np.bincount(indices.ravel()) / len(indices) == pytest.approx([1, 3, 0.5, 0.5, 1], abs=0.1)
    assert (
        next(iter(ResumableRepeatFactorSampler(np.array([1, 3, 0.5, 0.5, 1]), 4, seed=5, start_iter=77)))
        == batches[77]
    )


def test_small_images_are_not_padded_to_1024(real_data):
    data = instantiate(TrainingJob("base", [f"data.root={real_data / 'ssdd'}"]).config.data)
    assert 500 < data.card.tiling.size / max(data.card.tiling.scales) < 576
    assert data.card.class_names == ("ship",)
    # 12 of the 928 training images are copies of test images.
    assert (data.evaluation_splits, len(data.split_selection.training_collection.scenes)) == (("test",), 916)
