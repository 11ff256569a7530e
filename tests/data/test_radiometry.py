import cv2
import numpy as np
import pytest
import rasterio

from d2q.data import read_image
from d2q.data.raster.radiometry import Radiometry
from d2q.data.raster.reader import open_raster
from d2q.demo import generate_scene
from d2q.errors import UserError

SIZE = 400


@pytest.fixture(scope="module")
def scene():
    """A float32 image with an 11-bit value range."""
    return generate_scene(np.random.default_rng(0), SIZE, SIZE)[0].astype(np.float32) * 8


def read_stretched(image, radiometry):
    with open_raster(image, None, radiometry) as raster:
        return raster.read(0, 0, raster.width, raster.height).astype(int)


def fit_radiometry(*images):
    return Radiometry.from_percentiles([open_raster(image).band_percentiles for image in images])


def generate_occlusion(kind, fraction, rng):
    """Return the per-pixel opacity and values of an occlusion that covers `fraction` of the image."""
    y, x = np.indices((SIZE, SIZE))
    strip, radius = (x < fraction * SIZE).astype(float), SIZE * (fraction / np.pi) ** 0.5
    distance = np.hypot(x - 200, y - 200)
    return {
        "high fill": (strip, 65535),
        "low fill": (strip, -9999),
        "minimum float": (strip, np.finfo(np.float32).min),
        "cloud": (distance < radius, rng.normal(12000, 1500, (SIZE, SIZE))),
        "dim cloud": (distance < radius, rng.normal(3500, 100, (SIZE, SIZE))),
        "soft cloud": (np.clip(3 * (1 - distance / radius), 0, 1), 9000),
        "glint": (rng.random((SIZE, SIZE)) < fraction, rng.uniform(4000, 60000, (SIZE, SIZE))),
    }[kind]


@pytest.mark.parametrize("fraction", [0.01, 0.1, 0.25])
@pytest.mark.parametrize(
    "kind", ["high fill", "low fill", "minimum float", "cloud", "dim cloud", "soft cloud", "glint"]
)
def test_stretch_is_robust_to_occlusion(scene, kind, fraction):
    opacity, values = (
        np.atleast_3d(array) for array in generate_occlusion(kind, fraction, np.random.default_rng(0))
    )
    is_unoccluded = opacity[..., 0] == 0
    occluded = (scene * (1 - opacity) + values * opacity).astype(np.float32)
    with_nodata = np.where(is_unoccluded[..., None], scene, np.nan)
    assert np.abs(read_image(occluded).astype(int) - read_image(with_nodata))[is_unoccluded].mean() < 10


def test_stretch_is_robust_to_combined_fill_and_cloud(scene):
    occluded = scene.copy()
    occluded[:, :160], occluded[300:, 300:] = (
        -9999,
        np.random.default_rng(0).normal(12000, 300, (100, 100, 1)),
    )
    with_nodata = np.where(occluded == scene, scene, np.nan)
    assert np.abs(read_image(occluded).astype(int) - read_image(with_nodata))[:300, 160:].mean() < 10


def test_percentiles_are_unfiltered_without_outliers(scene):
    coast = scene.copy()
    coast[:, 100:] = np.random.default_rng(0).normal(250, 10, (SIZE, SIZE - 100, 1))
    for image in (scene, coast):
        actual = np.transpose(open_raster(image).band_percentiles)
        np.testing.assert_allclose(actual, np.percentile(image, (0.5, 50, 99.5), axis=(0, 1)), rtol=1e-5)


def test_recorded_stretch_is_consistent_between_crop_and_scene(scene):
    radiometry = fit_radiometry(scene, scene * 1.2, scene[:200])
    windows = [
        np.s_[y : y + 64, x : x + 64] for y in range(0, SIZE - 64, 64) for x in range(0, SIZE - 64, 64)
    ]
    expected = read_stretched(scene, radiometry)
    assert all(
        np.array_equal(read_stretched(scene[window], radiometry), expected[window]) for window in windows
    )
    assert (
        max(
            np.abs(read_stretched(scene[window], Radiometry()) - expected[window]).max() for window in windows
        )
        > 50
    )


@pytest.mark.parametrize("majority_index", range(4))
def test_one_stretch_is_fitted_per_value_range(scene, majority_index):
    images = [scene, scene / 2040, scene * 10000 / 2040, scene * 32]
    radiometry = fit_radiometry(*images, *[images[majority_index]] * 5)
    assert len(radiometry.stretches) == 4
    assert all(np.abs(read_stretched(image, radiometry) - read_image(scene)).max() <= 1 for image in images)


def test_incompatible_image_uses_per_image_stretch_with_warning(scene, caplog):
    assert np.abs(read_stretched(scene / 2040, fit_radiometry(scene)) - read_image(scene)).max() <= 1
    assert "not in the training images' units" in caplog.text


def test_value_range_applies_except_to_uint8(scene):
    eight_bit, radiometry = (scene / 8).astype(np.uint8), Radiometry((0, 4080))
    assert np.abs(read_stretched(scene, radiometry) - scene / 16).max() <= 0.5
    assert np.array_equal(read_stretched(eight_bit, radiometry), eight_bit)


@pytest.mark.parametrize("value_range", [(5, 5), (9, 1), (1,), (0, float("inf")), ("a", "b")])
def test_invalid_value_range_raises_user_error(value_range):
    with pytest.raises(UserError, match="two finite numbers, low < high"):
        Radiometry(value_range)


@pytest.mark.parametrize(("suffix", "bands"), [(".png", 1), (".png", 3), (".tif", 3), (".pgm", 1)])
def test_bit_depth_is_read_from_header(tmp_path, suffix, bands):
    for dtype in (np.uint8, np.uint16):
        cv2.imwrite(tmp_path / f"a{suffix}", np.ones((8, 8, bands), dtype))
        assert open_raster(tmp_path / f"a{suffix}").is_8_bit == (dtype == np.uint8)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("alpha", [0, 1])
def test_all_zero_alpha_band_is_ignored(tmp_path, alpha):
    pixels = np.full((4, 64, 64), 90, np.uint8)
    pixels[3] = 0
    pixels[3, 60, 60] = alpha
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 64, 64, 4, dtype="uint8") as file:
        file.write(pixels)
    valid = open_raster(tmp_path / "a.tif").read_valid_mask(0, 0, 32, 32)
    assert not valid.any() if alpha else valid is None
