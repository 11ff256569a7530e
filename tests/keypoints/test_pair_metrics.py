import cv2
import numpy as np
import pytest

from d2q.errors import UserError
from d2q.keypoints import homographies as hg
from d2q.keypoints.features import OrbExtractor, SiftExtractor
from d2q.keypoints.pairs.benchmarks import build_posed_pair_loaders, find_sequence_pairs, read_homography
from d2q.keypoints.pairs.corruptions import build_corruption_pairs
from d2q.keypoints.pairs.metrics import (
    PairMetrics,
    compute_corner_error,
    compute_pose_error,
    compute_repeatability,
    evaluate_pair,
    summarize_metrics,
)

CORRUPTION_GROUPS = ["light", "blur", "noise", "combined", "shadows", "clouds", "motion", "jpeg", "impulses"]


def test_metrics_match_analytic_values():
    errors = {"a": [0, 1.5], "b": [4, np.inf]}
    summary = summarize_metrics(
        [PairMetrics(g, {"corner_error": e}) for g, values in errors.items() for e in values]
    )
    assert summary["all"] == pytest.approx({"AUC@3px": 37.5, "AUC@5px": 47.5, "AUC@10px": 61.25})
    assert summary["b"]["AUC@5px"] == pytest.approx(10)
    assert compute_corner_error(hg.build_translation((3, 4)), np.eye(3), (50, 40)) == pytest.approx(5)
    assert compute_corner_error(None, np.eye(3), (50, 40)) == np.inf
    assert compute_repeatability(
        np.array([[0, 0], [9, 9], [20, 0]]), np.array([[0, 2], [9, 13]])
    ) == pytest.approx(0.4)


def test_pose_error_equals_ground_truth_perturbation():
    world_points = np.random.default_rng(0).uniform((-2, -2, 4), (2, 2, 9), (100, 3))
    intrinsics = np.array([[[f, 0, 320], [0, f, 240], [0, 0, 1.0]] for f in (500, 700)])
    pose = np.eye(4)
    pose[:3, :3], pose[0, 3] = cv2.Rodrigues(np.array([0, 0.2, 0]))[0], -1
    source_points = cv2.projectPoints(world_points, np.zeros(3), np.zeros(3), intrinsics[0], None)[0][:, 0]
    target_points = cv2.projectPoints(
        world_points, np.array([0, 0.2, 0]), pose[:3, 3].copy(), intrinsics[1], None
    )[0][:, 0]
    rotated, translated = pose.copy(), pose.copy()
    rotated[:3, :3], translated[1, 3] = hg.build_rotation(7) @ pose[:3, :3], 1
    errors = [
        compute_pose_error(source_points, target_points, intrinsics, expected)
        for expected in (pose, rotated, translated)
    ]
    assert errors == pytest.approx([0, 7, 45], abs=0.1)


def test_sift_recovers_poses_of_rotated_and_downscaled_views(posed_views):
    pairs = [load() for load in build_posed_pair_loaders(posed_views.pairs)]
    assert pairs[1].image_a.shape == (320, 240)
    for pair in [*pairs, pairs[0].limit_short_side(200)]:
        assert evaluate_pair(SiftExtractor(contrast_threshold=0), pair).values["pose_error"] < 3


@pytest.mark.parametrize(
    ("directory", "files", "group"),
    [("v_town", ("1.ppm", "2.ppm", "H_1_2"), "v"), ("town", ("img1.png", "img2.png", "H1to2p"), "town")],
)
def test_hpatches_and_oxford_layouts_are_evaluated(tmp_path, scene_image, directory, files, group):
    path_a, path_b, homography_path = (tmp_path / directory / name for name in files)
    path_a.parent.mkdir()
    homography = np.array([[0.9, 0.1, 12], [-0.1, 1, 20], [1e-4, 0, 1]])
    cv2.imwrite(str(path_a), scene_image[:300, :400])
    cv2.imwrite(str(path_b), cv2.warpPerspective(scene_image, homography, (360, 340)))
    np.savetxt(homography_path, homography)
    (pair,) = (load() for load in find_sequence_pairs(tmp_path))
    assert pair.group == group
    assert evaluate_pair(OrbExtractor(), pair).values["corner_error"] < 3
    for variant in (pair, pair.limit_short_side(200)):
        values = evaluate_pair(SiftExtractor(), variant, with_alignment=True).values
        assert max(values["corner_error"], values["aligned_corner_error"]) < 0.5
        assert 0.3 < values["matching score"] <= values["repeatability"] < 1
    path_b.unlink()
    with pytest.raises(UserError, match="image 2"):
        find_sequence_pairs(tmp_path)


@pytest.mark.parametrize("text", ["", "1 0 0\n0 1 0", "1,5 0 0\n0 1 0\n0 0 1", "1 0 0\n1 0 0\n0 0 1"])
def test_invalid_homography_file_raises(tmp_path, text):
    (tmp_path / "H").write_text(text)
    with pytest.raises(UserError, match="not a homography"):
        read_homography(tmp_path / "H")


def test_corruption_pairs_are_deterministic_and_match_their_homographies(tmp_path, unrelated_image):
    cv2.imwrite(str(tmp_path / "scene.png"), unrelated_image)
    loaders = build_corruption_pairs([tmp_path / "scene.png"], pairs_per_image=1)
    pairs = [load() for load in loaders]
    assert [pair.group for pair in pairs] == CORRUPTION_GROUPS
    np.testing.assert_array_equal(loaders[2]().image_b, pairs[2].image_b)
    assert evaluate_pair(SiftExtractor(contrast_threshold=0), pairs[0]).values["corner_error"] < 1
