import cv2
import numpy as np
import pytest
import shapely

from d2q.errors import UserError
from d2q.keypoints import homographies as hg
from d2q.keypoints.alignment.estimation import fit_homography
from d2q.keypoints.pairs import posed, training


def compute_photometric_error(pair):
    """Return the 90th percentile of the intensity difference between cells and their targets."""
    images, differences = pair["images"][:, 0].float().numpy(), []
    for view in range(2):
        source, target = (cv2.blur(image, (2, 2)) for image in (images[view], images[1 - view]))
        x, y = pair["targets"][view].numpy() + 0.5
        difference = source[2::4, 2::4] - cv2.remap(target, x, y, cv2.INTER_LINEAR)
        differences.append(np.abs(difference)[pair["visible"][view, 0].numpy() > 0])
    return np.quantile(np.concatenate(differences), 0.9)


@pytest.fixture
def disable_distortion(monkeypatch):
    for module in (training, posed):
        monkeypatch.setattr(
            module, "apply_photometric_distortion", lambda image, *_: hg.convert_to_gray(image)
        )


def assert_valid_correspondences(pair):
    assert pair["visible"].mean() > 0.3
    for offset in ((1.5, 0), (-1.5, 0), (0, 1.5), (0, -1.5)):
        shifted = pair["targets"] + pair["targets"].new_tensor(offset)[:, None, None]
        assert compute_photometric_error(pair) < compute_photometric_error(pair | {"targets": shifted})


@pytest.mark.parametrize("seed", range(4))
def test_homography_pair_has_valid_correspondences(scene_image, disable_distortion, seed):
    image = scene_image if seed else scene_image[:50, :90]
    assert_valid_correspondences(
        training.sample_homography_pair(image, np.random.default_rng(seed), 128, 30, 1.3, 1.4, 1)
    )


@pytest.mark.parametrize("index", range(3))
def test_posed_crops_have_valid_correspondences(posed_views, disable_distortion, index):
    pair = posed.read_posed_pairs(posed_views.pairs)[index]
    images = [cv2.imread(str(path)) for path in pair.image_paths]
    assert_valid_correspondences(posed.crop_posed_pair(pair, images, np.random.default_rng(index), 128, 1))


def test_reprojection_preserves_world_points_and_masks_occlusions(posed_views):
    pair = posed.read_posed_pairs(posed_views.pairs)[0]
    pixels = np.dstack(np.meshgrid(np.arange(320.0), np.arange(240.0)))
    depths = [posed.read_depth(path, (320, 240)) for path in pair.depth_paths]
    projected = posed.reproject_points(pixels, depths, pair.intrinsics, pair.pose)
    is_visible = np.isfinite(projected[..., 0])
    x, y = projected[is_visible].round().astype(int).T
    assert np.abs(posed_views.points[1][y, x] - posed_views.points[0][is_visible]).max() < 0.02
    assert is_visible.mean() > 0.6
    assert not is_visible[100:140, 65:85].any()  # the wall just left of the board


@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [
        (0, "missing.png", "not found: .*missing.png"),
        (2, "5", "turns"),
        (4, "3,5", "3,5"),
        (10, "161", "K is"),
        (22, "2", "T_AB"),
        (39, "", "39 fields"),
    ],
)
def test_invalid_pair_line_reports_line_number_and_cause(posed_views, field, text, cause):
    lines = posed_views.pairs.read_text().splitlines()
    fields = lines[1].split()
    fields[field] = text
    path = posed_views.pairs.with_name("bad.txt")
    path.write_text(f"\ufeff# views\r\n{lines[0]}\r\n\r\n{' '.join(fields)}", encoding="utf-8")
    with pytest.raises(UserError, match=f"line 4: .*{cause}"):
        posed.read_posed_pairs(path)


def test_8_bit_depth_map_raises(posed_views):
    with pytest.raises(UserError, match="not a depth map"):
        posed.read_depth(posed_views.pairs.with_name("0.png"), (320, 240))


@pytest.mark.parametrize("seed", range(10))
def test_geometry_agrees_with_opencv_and_shapely(seed):
    rng, size = np.random.default_rng(seed), (300, 200)
    homography = hg.sample_homography(rng, size, 180, 2, 1.6) * rng.choice([-3, 0.2])
    source_points = rng.uniform(0, size, (200, 2))
    target_points = cv2.perspectiveTransform(source_points[None], homography)[0]
    np.testing.assert_allclose(hg.project_points(homography, source_points), target_points)

    footprint = shapely.Polygon(
        hg.project_points(np.linalg.inv(homography), hg.compute_image_corners((301, 201)) - 0.5)
    )
    expected = footprint.intersection(shapely.Polygon(hg.compute_image_corners(size)))
    assert shapely.Polygon(hg.compute_overlap_polygon(homography, size, size)).area == pytest.approx(
        expected.area
    )

    noisy = np.where(
        rng.random((200, 1)) < 0.6, rng.uniform(0, size, (200, 2)), rng.normal(target_points, 0.3)
    )
    assert (
        np.linalg.norm(
            hg.project_points(fit_homography(source_points, noisy), source_points) - target_points, axis=1
        ).mean()
        < 0.2
    )
