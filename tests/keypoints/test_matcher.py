import tracemalloc

import cv2
import numpy as np
import pytest
import rasterio
import torch
from typer.testing import CliRunner

import d2q
from d2q.cli.main import app
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.evaluation import read_results
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.keypoints import homographies as hg
from d2q.keypoints.alignment import aligner
from d2q.keypoints.alignment.result import Alignment
from d2q.keypoints.features import Features, SiftExtractor
from d2q.keypoints.pairs.metrics import compute_corner_error


def extract_fixed_sift(gray):
    """Extract SIFT descriptors at a fixed orientation and scale, so without invariance, like D²Former."""
    corners = cv2.goodFeaturesToTrack(gray, 400, 0.01, 4)
    points = np.zeros((0, 2)) if corners is None else corners[:, 0].astype(float)
    _, descriptors = cv2.SIFT.create().compute(gray, [cv2.KeyPoint(x, y, 3, 0) for x, y in points])
    descriptors = torch.zeros(0, 128) if descriptors is None else torch.from_numpy(descriptors)
    return Features(points, torch.nn.functional.normalize(descriptors, dim=1))


def write_geotiff(path, image, left, top):
    transform = rasterio.Affine(0.5, 0, 500_000 + left / 2, 0, -0.5, 4_000_000 - top / 2)
    with rasterio.open(
        path, "w", "GTiff", *hg.get_image_size(image), 3, "EPSG:32633", transform, "uint8", tiled=True
    ) as file:
        file.write(image.transpose(2, 0, 1))
    return path


def run_match(*arguments):
    return CliRunner().invoke(app, ["match", *map(str, arguments)])


@pytest.mark.parametrize(("degrees", "scale"), [(0, 1), (130, 1), (-80, 0.5)])
def test_search_recovers_rotation_and_scale(scene_image, degrees, scale):
    expected = np.vstack([cv2.getRotationMatrix2D((200, 150), degrees, scale), (1e-5, 0, 1)])
    actual = d2q.Matcher(extract_fixed_sift)(
        scene_image[:300, :400], hg.warp_image(scene_image, expected, (400, 300))
    )
    assert compute_corner_error(actual.homography, expected, (400, 300)) < 1
    errors = np.linalg.norm(hg.project_points(expected, actual.points_a) - actual.points_b, axis=1)
    assert actual.inlier_count > 50
    assert errors[actual.inliers].max() < 4


def test_thumbnail_aligns_with_full_resolution_image(scene_image):
    scene = cv2.resize(scene_image[:160, :160], (1024, 1024), interpolation=cv2.INTER_CUBIC)
    actual = d2q.Matcher(extract_fixed_sift)(scene, scene_image[:160, :160])
    expected = hg.build_resize_transform((1024, 1024), (160, 160))
    assert compute_corner_error(actual.homography, expected, (1024, 1024)) < 1


def add_caption(image):
    image = image.copy()
    for text, position in (("(c) 2024 Maps", (10, 30)), ("scale 1:500", (200, 285))):
        cv2.putText(image, text, position, cv2.FONT_HERSHEY_SIMPLEX, 1, (255, 255, 255), 2)
    return image


@pytest.mark.parametrize("case", ["unrelated", "same caption", "blank", "black", "one pixel"])
def test_unmatchable_images_give_no_homography(scene_image, unrelated_image, model_path, case):
    images = {
        "unrelated": (scene_image[:300, :400], unrelated_image),
        "same caption": (add_caption(scene_image[:300, :400]), add_caption(unrelated_image)),
        "blank": np.full((2, 200, 300), 128, np.uint8),
        "black": (np.zeros((200, 300), np.uint8), unrelated_image),
        "one pixel": (unrelated_image, unrelated_image[:1, :1]),
    }[case]
    actual = d2q.Matcher.load(model_path)(*images)
    assert (bool(actual), actual.homography, actual.inlier_count) == (False, None, 0)
    with pytest.raises(UserError, match="no reliable alignment"):
        actual.warp_image()


def test_large_rasters_align_in_bounded_memory(tmp_path, scene_image, monkeypatch):
    for name, value in dict(OVERVIEW_SIZE=256, TILE_SIZE=128).items():
        monkeypatch.setattr(aligner, name, value)
    scene = cv2.resize(scene_image, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)
    texture = cv2.GaussianBlur(
        np.random.default_rng(0).integers(0, 120, scene.shape[:2], np.uint8), (0, 0), 1.5
    )
    scene = scene // 2 + texture[..., None]
    expected = hg.build_translation((90.3, -60.6)) @ hg.build_rotation(4)
    image_a = write_geotiff(tmp_path / "a.tif", scene, 0, 0)
    image_b = write_geotiff(
        tmp_path / "b.tif", hg.warp_image(scene, expected, hg.get_image_size(scene)), 0, 0
    )
    matcher = d2q.Matcher(SiftExtractor(contrast_threshold=0))
    tracemalloc.start()
    actual, (_, peak) = matcher(image_a, image_b), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert compute_corner_error(actual.homography, expected, hg.get_image_size(scene)) < 0.2
    assert peak < scene.nbytes / 2


def test_georeference_prior_aligns_chip_too_small_for_overview(tmp_path, scene_image, monkeypatch):
    monkeypatch.setattr(aligner, "OVERVIEW_SIZE", 200)
    matcher, chip = d2q.Matcher(extract_fixed_sift), scene_image[500:690, 300:490]
    assert not matcher(scene_image, chip)
    paths = (
        write_geotiff(tmp_path / "a.tif", scene_image, 0, 0),
        write_geotiff(tmp_path / "b.tif", chip, 311, 493),
    )
    expected = hg.build_translation((300, 500))
    assert compute_corner_error(matcher(*paths[::-1]).homography, expected, (190, 190)) < 0.5
    assert compute_corner_error(np.linalg.inv(matcher(*paths).homography), expected, (190, 190)) < 0.5


def test_image_and_detections_warp_consistently(scene_image):
    image_a, no_points = np.tile(scene_image, (2, 2, 1))[:1200, :1400], np.zeros((0, 2))
    image_b = np.rot90(image_a)
    rotation = np.array([[0, 1, 0], [-1, 0, 1399], [0, 0, 1.0]])
    actual = Alignment(rotation, no_points, no_points, np.zeros(0, bool), image_a[:, :1300], image_b)
    np.testing.assert_array_equal(actual.warp_image(), image_a[:, :1300])
    boxes = convert_boxes_to_corners([[50, 1380, 20, 10, 0], [50, 20, 20, 10, 0]])
    warped_boxes = actual.warp_detections(Detections(boxes, np.array([0.9, 0.8]), np.array([0, 0]), ("car",)))
    np.testing.assert_allclose(warped_boxes.corners, convert_boxes_to_corners([20, 50, 20, 10, np.pi / 2]))


def test_command_writes_outputs_and_removes_stale_ones_on_failure(
    tmp_path, scene_image, unrelated_image, model_path
):
    path_a = write_geotiff(tmp_path / "may.tif", scene_image[:320, :416], 0, 0)
    path_b, unrelated_path, output_directory = tmp_path / "june.png", tmp_path / "other.png", tmp_path / "out"
    cv2.imwrite(str(path_b), scene_image[32:352, 64:480, ::-1])
    cv2.imwrite(str(unrelated_path), unrelated_image)
    (tmp_path / "Task1_car.txt").write_text("june 0.9 10 10 30 10 30 20 10 20\nother 0.8 1 1 5 1 5 5 1 5\n")

    result = run_match(
        model_path, path_a, path_b, "--out", output_directory, "--warp", "--detections", tmp_path
    )
    assert result.exit_code == 0
    homography = np.loadtxt(output_directory / "homography.txt")
    assert compute_corner_error(homography, hg.build_translation((-64, -32)), (416, 320)) < 0.5
    rows = np.genfromtxt(output_directory / "matches.csv", delimiter=",", names=True)
    assert np.median(rows["x_a"] - rows["x_b"]) == pytest.approx(64, abs=0.5)
    assert cv2.imread(str(output_directory / "matches.jpg")).shape[1] > 2 * 416
    warped_boxes = read_results(output_directory / "warped_detections").group_by_scene()["may"]
    np.testing.assert_allclose(warped_boxes.corners, convert_boxes_to_corners([84, 47, 20, 10, 0]), atol=0.5)
    with rasterio.open(output_directory / "warped.tif") as warped, rasterio.open(path_a) as reference:
        assert (warped.transform, warped.crs) == (reference.transform, reference.crs)
        assert not warped.dataset_mask()[:30].any()
        assert np.abs(warped.read()[:3].astype(int) - reference.read())[:, 34:, 66:].mean() < 3

    result = run_match(model_path, path_a, output_directory / "warped.tif", "--out", output_directory)
    assert "is an input" in str(result.exception)
    result = run_match(model_path, path_a, unrelated_path, "--out", output_directory)
    assert "no reliable alignment" in str(result.exception)
    assert {path.name for path in output_directory.glob("[!.]*.*")} == {"matches.csv", "matches.jpg"}


def test_pretrained_matcher_aligns_rotated_and_blurred_view(tmp_path, scene_image):
    expected = hg.build_translation((200, -40)) @ hg.build_rotation(35) @ np.diag([0.8, 0.8, 1])
    cv2.imwrite(str(tmp_path / "a.png"), scene_image[:400, :400, ::-1])
    cv2.imwrite(
        str(tmp_path / "b.png"), cv2.blur(hg.warp_image(scene_image, expected, (400, 400)), (7, 1))[..., ::-1]
    )
    assert run_match(tmp_path / "a.png", tmp_path / "b.png", "--out", tmp_path / "out").exit_code == 0
    assert compute_corner_error(np.loadtxt(tmp_path / "out" / "homography.txt"), expected, (400, 400)) < 0.3


@pytest.mark.parametrize(("scale", "degrees"), [(0.4, 0), (1, 100), (0.7, 200), (1, 280)])
def test_raw_matches_tolerate_scale_and_rotation(scene_image, scale, degrees):
    image_a, size = scene_image[:640, :560], round(640 * scale)
    transform = hg.build_rotation(degrees) @ np.diag([scale, scale, 1]) @ hg.build_translation((-280, -320))
    expected = hg.build_translation((size / 2, size / 2)) @ transform
    image_b = hg.warp_image(image_a, expected, (size, size))
    source_points, target_points = d2q.Matcher.load().matches(image_a, image_b)
    assert (
        np.mean(np.linalg.norm(hg.project_points(expected, source_points) - target_points, axis=1)[:100] < 2)
        > 0.9
    )
