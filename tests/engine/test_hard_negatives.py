"""Hard negative mining and sampling."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from d2q.data import Scene
from d2q.data.cache import SceneCache
from d2q.data.structures import Detections
from d2q.data.tiling.grid import Tiling
from d2q.data.tiling.sampling import MAX_PROBABILITY_PER_HARD_NEGATIVE, HardNegativeSampler, TileIndex
from d2q.engine.detection.hooks import AlarmSearch
from d2q.geometry.boxes import convert_boxes_to_corners

CLASS_NAMES = ("ship", "buoy")
SHIP, DISTRACTOR_BOX = [100, 100, 40, 20, 0], [1100, 700, 40, 40, 0]


@pytest.fixture
def tiles(tmp_path):
    pixels = np.zeros((900, 1300, 3), np.uint8)
    cv2.fillPoly(
        pixels, list(convert_boxes_to_corners([SHIP, DISTRACTOR_BOX]).astype(np.int32)), (255, 255, 255)
    )
    cv2.imwrite(str(tmp_path / "sea.png"), pixels)
    scene = Scene(
        "sea", tmp_path / "sea.png", convert_boxes_to_corners([SHIP]), np.array([0]), np.array([False])
    )
    return TileIndex([scene], np.array([[1300, 900]]), Tiling(512, 64, (1.0, 0.25)))


def build_detections(*rows):
    boxes, scores, labels = zip(*rows, strict=True)
    return Detections(convert_boxes_to_corners(list(boxes)), np.array(scores), np.array(labels), CLASS_NAMES)


@pytest.mark.parametrize(
    ("box", "score", "label", "expected_count"),
    [
        (SHIP, 0.9, 0, 0),
        ([110, 100, 15, 15, 0], 0.9, 0, 0),  # inside the ship
        (SHIP, 0.9, 1, 1),
        ([100, 100, 100, 100, 0], 0.9, 0, 1),
        ([300, 300, 40, 20, 0], 0.9, 0, 1),
        ([300, 300, 40, 20, 0], 0.05, 0, 0),
        ([300, 950, 40, 20, 0], 0.9, 0, 0),  # in the padding
    ],
)
def test_hard_negatives_are_confident_detections_without_same_class_overlap(
    tiles, box, score, label, expected_count
):
    sampler = HardNegativeSampler(tiles, 192, 0.15)
    assert len(sampler.find_hard_negatives(build_detections((box, score, label)), 0)) == expected_count


def test_mining_centers_crops_on_false_positives_at_each_scale(tiles, tmp_path):
    class WhiteBlobNetwork:
        card = SimpleNamespace(class_names=CLASS_NAMES)
        batch_size = 1

        def __call__(self, batch):
            blobs = cv2.connectedComponentsWithStats((batch[0, ..., 0] > 200).astype(np.uint8))[2][1:]
            boxes = np.reshape([[x + w / 2, y + h / 2, w, h, 0] for x, y, w, h, _ in blobs], (-1, 5))
            count = len(boxes)
            return (
                convert_boxes_to_corners(boxes)[None],
                np.ones((1, count)),
                np.zeros((1, count), int),
                [None],
            )

    sampler, cache = HardNegativeSampler(tiles, 192, 0.15), SceneCache(tmp_path / "cache")
    cache.populate([tiles.scenes[0].image])
    hook = AlarmSearch(sampler, cache, 8, seed=0)
    sampler.update_hard_negatives(hook.mine_tiles(WhiteBlobNetwork(), list(range(len(tiles))), num_workers=0))
    np.random.seed(0)
    crops = [crop for crop in map(sampler.sample_crop, [None] * 20_000) if crop]
    assert len(crops) / 20_000 == pytest.approx(
        MAX_PROBABILITY_PER_HARD_NEGATIVE * len(sampler.table), rel=0.3
    )
    assert {crop.scale for crop in crops} == {1, 0.25}
    assert all(
        crop.size == 192 and crop.crop_target.center == pytest.approx(DISTRACTOR_BOX[:2], abs=3)
        for crop in crops
    )


def test_sampling_is_weighted_by_score_and_drops_replaced_rows(tiles):
    sampler = HardNegativeSampler(tiles, 192, 0.15)
    low_score_rows = [([x, y, 20, 10, 0], 0.2, 0) for x in range(200, 300, 10) for y in range(200, 300, 10)]
    sampler.update_hard_negatives(
        {
            0: sampler.find_hard_negatives(build_detections(*low_score_rows), 0),
            1: sampler.find_hard_negatives(build_detections((DISTRACTOR_BOX, 0.8, 0)), 1),
        }
    )

    def sample_center_xs():
        np.random.seed(0)
        return np.array(
            [crop.crop_target.center[0] for crop in map(sampler.sample_crop, [None] * 4000) if crop]
        )

    assert len(sample_center_xs()) / 4000 == pytest.approx(0.15, abs=0.02)
    assert (sample_center_xs() == DISTRACTOR_BOX[0]).mean() > 0.3
    sampler.update_hard_negatives({1: sampler.table[:0]})
    assert len(sampler.table) == 100 and DISTRACTOR_BOX[0] not in sample_center_xs()


def test_two_ranks_with_workers_resume_exactly_between_mining_rounds(
    start_training, load_final_state, tmp_path, monkeypatch
):
    monkeypatch.setenv("D2Q_TEST_HARD_NEGATIVES", "1")
    expected_directory = tmp_path / "uninterrupted"
    resumed_directory = tmp_path / "resumed"
    arguments = ["--num-gpus", "2", "train.max_iter=24"]
    assert start_training(expected_directory, *arguments).wait_for_exit().count("Mined ") == 3
    arguments += ["dataloader.train.num_workers=1"]
    start_training(resumed_directory, *arguments, fault="kill 0 13").wait_for_exit(expect_success=False)
    assert (
        len(torch.load(resumed_directory / "model_0000011.pth")["trainer"]["hooks"]["AlarmSearch"]["table"])
        > 20
    )
    start_training(resumed_directory, "--resume", *arguments).wait_for_exit()
    torch.testing.assert_close(
        load_final_state(resumed_directory), load_final_state(expected_directory), atol=0, rtol=0
    )
