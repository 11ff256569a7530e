"""Rasters whose pixels are stretched, sheared or flipped on the ground, against the same scene in UTM."""

from dataclasses import replace

import cv2
import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from rasterio import Affine, warp

from d2q.data.cache import SceneCache
from d2q.data.raster import resampling
from d2q.data.raster.reader import open_raster, read_image
from d2q.data.splits import SceneCollection
from d2q.data.structures import Scene
from d2q.errors import UserError
from d2q.geometry import compute_polygon_iou
from d2q.geometry.boxes import compute_signed_areas, convert_boxes_to_corners

CRS, UTM = "EPSG:32632", Affine(0.5, 0, 5e5, 0, -0.5, 6651411)  # at 9° E, 60° N
BOXES = convert_boxes_to_corners(
    [[50 + 70 * (index % 4), 50 + 60 * (index // 4), 44, 20, 0.3 * index] for index in range(12)]
)
DEGREES = Affine(6e-6, 0, 9, 0, -6e-6, 60)
GRIDS = {  # the coordinate system, transform, width and height of a raster that covers the scene
    "degrees": ("EPSG:4326", DEGREES, 480, 185),
    "wide": (CRS, UTM @ Affine.scale(1.6, 0.7), 200, 345),
    "south-up": (CRS, UTM @ Affine(1, 0, 0, 0, -1, 240), 320, 240),
    "transposed": (CRS, UTM @ Affine(0, 1.3, 0, 0.8, 0, 0), 300, 246),
    "sheared": (CRS, UTM @ Affine(1, 0.5, -120, 0, 1, 0), 440, 240),
    "rotated degrees": ("EPSG:4326", DEGREES @ Affine(0.8, -0.6, 90, 0.6, 0.8, -270), 520, 480),
}


@pytest.fixture
def save_warped(save_geotiff, tmp_path):
    def save(image, name, **profile):
        crs, transform, width, height = GRIDS[name]
        warped = np.zeros((3, height, width), np.uint8)
        grids = dict(src_transform=UTM, src_crs=CRS, dst_transform=transform, dst_crs=crs)
        warp.reproject(image.transpose(2, 0, 1), warped, resampling=warp.Resampling.bilinear, **grids)
        return save_geotiff(tmp_path / f"{name}.tif", warped.transpose(1, 2, 0), transform, crs, **profile)

    return save


def transform_from_utm(points, name):
    """From the UTM scene's pixels to the raster's."""
    crs, transform, *_ = GRIDS[name]
    xy = pyproj.Transformer.from_crs(CRS, crs, always_xy=True).transform(*(UTM @ points.reshape(-1, 2).T))
    return np.transpose(~transform @ xy).reshape(points.shape)


def sort_by_nearest_center(corners, expected):
    distances = np.linalg.norm(expected.mean(axis=1)[:, None] - corners.mean(axis=1), axis=2)
    return corners[distances.argmin(axis=1)]


def assert_rectangular(corners):
    diagonals = np.linalg.norm(corners[:, :2] - corners[:, 2:], axis=2)
    np.testing.assert_allclose(diagonals[:, 0], diagonals[:, 1], rtol=1e-3)


@pytest.mark.parametrize("name", GRIDS)
def test_detections_are_in_image_pixels_and_rectangles_on_the_ground(
    make_detector, render_boxes, save_warped, name
):
    detections = make_detector(overlap=64)(save_warped(render_boxes(BOXES, 320, 240), name))
    expected = transform_from_utm(BOXES, name)
    assert len(detections) == len(BOXES) and detections.size == GRIDS[name][2:]
    assert compute_polygon_iou(sort_by_nearest_center(detections.corners, expected), expected).min() > 0.85
    assert (compute_signed_areas(detections.corners) > 0).all()
    np.testing.assert_allclose(detections.points.mean(axis=1), detections.corners.mean(axis=1), atol=1e-3)
    to_utm = pyproj.Transformer.from_crs(detections.crs, CRS, always_xy=True)
    assert_rectangular(np.transpose(to_utm.transform(*detections.map_corners.T)))


def test_south_up_raster_gives_the_north_up_detections(make_detector, render_boxes, save_geotiff, tmp_path):
    image, detector = render_boxes(BOXES, 320, 240), make_detector()
    detector.card = replace(detector.card, label_offset=(0.5, 1.5))
    north_up = detector(save_geotiff(tmp_path / "north.tif", image, UTM, CRS))
    south_up = detector(save_geotiff(tmp_path / "south.tif", image[::-1], GRIDS["south-up"][1], CRS))
    actual, expected = (np.sort(detections.map_corners, axis=1) for detections in (south_up, north_up))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", GRIDS)
def test_training_labels_and_regions_lie_on_the_resampled_pixels(render_boxes, save_warped, name):
    path, corners = save_warped(render_boxes(BOXES, 320, 240), name), transform_from_utm(BOXES, name)
    scene = Scene(
        name, path, corners, np.zeros(12, int), np.zeros(12, bool), region=shapely.Polygon(corners[5])
    )
    collection = SceneCollection([scene], ("ship",))
    (resampled,) = collection.scenes
    is_foreground = SceneCache(path.parent).open(path)[:, :][..., 0] > 157
    assert collection.sizes.tolist() == [list(is_foreground.shape[::-1])]
    assert_rectangular(resampled.corners)
    assert (compute_signed_areas(resampled.corners) > 0).all()
    y, x = np.indices(is_foreground.shape) + 0.5
    is_labeled = shapely.contains_xy(shapely.multipolygons(shapely.polygons(resampled.corners)), x, y)
    assert (is_labeled & is_foreground).sum() / (is_labeled | is_foreground).sum() > 0.9
    assert resampled.region.symmetric_difference(shapely.Polygon(resampled.corners[5])).area < 1e-6


@pytest.mark.parametrize("name", GRIDS)
def test_resampled_windows_match_gdal_and_the_full_read(save_warped, monkeypatch, name):
    rng = np.random.default_rng(0)
    image = cv2.resize(
        rng.integers(40, 216, (30, 40, 3), np.uint8), (320, 240), interpolation=cv2.INTER_CUBIC
    )
    path = save_warped(image, name, nodata=0)
    with open_raster(path).resample() as raster:
        full_image, valid = (
            raster.read(0, 0, *raster.size).astype(int),
            raster.read_valid_mask(0, 0, *raster.size),
        )
        valid = np.ones(full_image.shape[:2], bool) if valid is None else valid
        expected = np.zeros((3, *full_image.shape[:2]), np.uint8)
        grids = dict(src_transform=UTM, src_crs=CRS, dst_crs=raster.georeference.crs)
        grids |= dict(dst_transform=raster.georeference.transform, resampling=warp.Resampling.cubic)
        warp.reproject(image.transpose(2, 0, 1), expected, **grids)
        assert np.abs(full_image - expected.transpose(1, 2, 0))[valid].mean() < 2.5
        assert (valid == expected.any(axis=0)).mean() > 0.99

        monkeypatch.setattr(resampling, "_BLOCK_SIZE", 50)
        for x, y, width, height in rng.integers(1, 200, (5, 4)).tolist():
            window = raster.read(x, y, width, height)
            assert np.abs(window - full_image[y : y + height, x : x + width]).mean() < 0.2
        downsampled = cv2.resize(
            full_image[:200, :300].astype(np.uint8), (75, 50), interpolation=cv2.INTER_AREA
        )
        assert np.median(np.abs(raster.read(0, 0, 300, 200, (75, 50)).astype(int) - downsampled)) < 6


def test_nearly_square_pixels_are_not_resampled(render_boxes, save_geotiff, tmp_path):
    image = render_boxes(BOXES, 320, 240)
    for crs, transform in (
        (CRS, UTM @ Affine.rotation(30)),
        ("EPSG:3857", Affine(0.5, 0, 0, 0, -0.5, 100)),
        ("EPSG:4326", Affine(1e-5, 0, 9, 0, -5e-6, 60)),
        (None, Affine(1e-5, 0, 9, 0, -2e-5, 60)),
    ):
        with open_raster(save_geotiff(tmp_path / "a.tif", image, transform, crs)) as raster:
            assert raster.resample() is raster


def test_resampling_preserves_band_selection_and_stretch(tmp_path):
    bands = np.random.default_rng(0).integers(0, 4000, (5, 24, 32), np.uint16)
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 32, 24, 5, CRS, GRIDS["south-up"][1], "uint16"
    ) as file:
        file.write(bands)
    for band_indices in (None, [2], [5, 1], [1, 2, 3, 4], [5, 4, 3, 2, 1]):
        with open_raster(tmp_path / "a.tif", band_indices).resample() as raster:
            np.testing.assert_array_equal(
                raster.read(0, 0, 32, 24), read_image(tmp_path / "a.tif", band_indices)[::-1]
            )


def test_extreme_aspect_ratio_fails_only_its_image(make_detector, render_boxes, save_geotiff, tmp_path):
    image = render_boxes(BOXES, 320, 240)
    path = save_geotiff(tmp_path / "thin.tif", image, UTM @ Affine.scale(1, 500), CRS)
    failed, succeeded = make_detector().scan([path, image])
    with pytest.raises(UserError, match=r"thin\.tif: its pixels are 500 times as long as wide"):
        failed.detections()
    assert len(succeeded.detections()) == len(BOXES)
