import numpy as np
import pytest
import shapely

from d2q.data.formats.regions import rasterize_region
from d2q.data.structures import Scene
from d2q.data.tiling.grid import (
    MIN_VISIBLE_FRACTION,
    PAD_COLOR,
    Tiling,
    assign_objects_to_tiles,
    compute_visible_fractions,
    make_tile,
)
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners

CORNERS = convert_boxes_to_corners(
    np.random.default_rng(0).uniform([-20, -20, 4, 4, 0], [520, 320, 150, 60, 4], (400, 5))
)


def test_windows_match_mmrotate():
    windows = Tiling(1024, 500, (0.5, 1.5)).compute_windows(2500, 700).tolist()
    assert windows[:2] == [[0, 0, 2048], [452, 0, 2048]]
    assert [x for x, y, _ in windows[2:] if y == 17] == [0, 349, 698, 1047, 1396, 1745, 1817]


def test_windows_are_unique_and_cover_the_scene():
    for width, height, size, overlap in np.random.default_rng(0).integers(
        [1, 1, 32, 0], [300, 300, 99, 32], (50, 4)
    ):
        windows = Tiling(size, overlap).compute_windows(width, height)
        covered = np.zeros((height, width), bool)
        for x, y, side in windows:
            covered[y : y + side, x : x + side] = True
            assert x + side <= max(width, side) and y + side <= max(height, side)
        assert covered.all() and len(np.unique(windows, axis=0)) == len(windows)


@pytest.mark.parametrize("arguments", [(64, 64), (64, -1), (64, 0, ()), (64, 0, (0,)), (64, 0, (np.nan,))])
def test_invalid_tilings_are_rejected(arguments):
    with pytest.raises(UserError):
        Tiling(*arguments)


@pytest.mark.parametrize("side", [32, 64, 128])
def test_make_tile_scales_coordinates_and_pads(side):
    pixels = np.zeros((24, 28, 3), np.uint8)
    pixels[8:12, 16:20] = 255
    tile, scale = make_tile(pixels, side, 64), 64 / side
    content = tile[: int(24 * scale), : int(28 * scale), 0]
    assert (np.argwhere(content > 127).mean(axis=0) + 0.5).tolist() == [10 * scale, 18 * scale]
    assert tile.shape == (64, 64, 3) and (tile[int(24 * scale) :] == PAD_COLOR).all()


def test_visible_fractions_match_shapely():
    polygons, bounds = shapely.polygons(CORNERS), (100, 50, 300, 200)
    expected = shapely.area(shapely.intersection(polygons, shapely.box(*bounds))) / shapely.area(polygons)
    np.testing.assert_allclose(compute_visible_fractions(CORNERS, bounds), expected, atol=1e-9)


@pytest.mark.parametrize("region", [None, shapely.Polygon([(0, 0), (500, 0), (0, 300)])])
def test_tile_assignment_matches_brute_force(region):
    scene = Scene("a", None, CORNERS, np.zeros(400, int), np.zeros(400, bool), region=region)
    assignment = assign_objects_to_tiles(scene, (500, 300), Tiling(128, 20))
    clipped = shapely.intersection(shapely.polygons(CORNERS), shapely.box(0, 0, 500, 300))

    def is_mostly_inside(shape):
        return (
            shapely.area(shapely.intersection(clipped, shape)) >= MIN_VISIBLE_FRACTION * shapely.area(clipped)
        ) & ~shapely.is_empty(clipped)

    expected = np.array(
        [is_mostly_inside(shapely.box(x, y, x + side, y + side)) for x, y, side in assignment.windows]
    )
    in_region = is_mostly_inside(region or shapely.box(0, 0, 500, 300))
    expected &= in_region
    assert [indices.tolist() for indices in assignment.object_indices] == [
        np.flatnonzero(row).tolist() for row in expected
    ]
    assert (
        assignment.is_unassigned.tolist() == (in_region & ~expected.any(axis=0)).tolist()
        and assignment.is_unassigned.any()
    )


def test_region_mask_tests_pixel_centers():
    region = shapely.Polygon([(3.2, 1.1), (60.3, 9.7), (20.9, 50.4)]).difference(shapely.box(20, 15, 25, 22))
    y, x = np.mgrid[10:40, 5:45] + 0.5
    np.testing.assert_array_equal(rasterize_region(region, 5, 10, 40, 30), shapely.contains_xy(region, x, y))
    assert not rasterize_region(region, 100, 100, 4, 4).any()
