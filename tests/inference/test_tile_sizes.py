"""Tile sizes that are fitted to each image, for a translation-invariant network."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio import Affine

from d2q.data.tiling.grid import Tiling
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.backends import loader
from d2q.inference.detector import Detector
from d2q.inference.tile_sizes import plan_windows

BOXES = [[x, y, 36, 14, 0.3] for x in range(40, 880, 90) for y in range(40, 680, 90)]


class InvariantNetwork:
    """Runs a `ColorBlobNetwork` on tiles of any size, with a query count proportional to their area."""

    is_translation_invariant = True

    def __init__(self, network, query_count):
        self.network, self.batch_size, self.shapes = network, network.batch_size, []
        self.card = replace(network.card, queries=query_count)

    def __call__(self, tiles):
        self.shapes.append(tiles.shape[:2])
        network, size = copy.copy(self.network), tiles.shape[1]
        network.card = replace(self.card, tiling=Tiling(size, 0))
        network.query_count = round(self.card.queries * (size / self.card.tiling.size) ** 2)
        return network(tiles)


def sort_centers(corners):
    return np.array(
        sorted(corners.mean(axis=1).tolist(), key=lambda center: np.floor_divide(center, 90).tolist())
    )


def test_windows_cover_the_image_with_no_more_pixels():
    rng, tiling = np.random.default_rng(0), Tiling(512, 96, (1,))
    for size in map(tuple, rng.integers(20, 5000, (60, 2)).tolist()):
        windows = plan_windows(tiling, size, 1100, lambda fitted, size=size: fitted.compute_windows(*size))
        x, y, side, tile_size = windows.T
        assert shapely.union_all(shapely.box(x, y, x + side, y + side)).covers(shapely.box(0, 0, *size))
        assert (tile_size**2).sum() <= len(tiling.compute_windows(*size)) * 512**2
        assert tile_size[0] % 32 == 0
        assert (512 if len(windows) > 1 else 256) <= tile_size[0] <= 1100


@pytest.mark.parametrize(("query_count", "scales"), [(50, (1, 0.5)), (3, (1,))])  # 3 forces subdivision
def test_fitted_tiles_find_every_object(make_detector, render_boxes, query_count, scales):
    expected = convert_boxes_to_corners(BOXES)
    network = InvariantNetwork(make_detector(scales=scales).network, query_count)
    images = [render_boxes(expected, 900, 700), render_boxes(expected[:1], 100, 80)] * 2
    for image, task in zip(images, Detector(network, large_tiles=True).scan(images), strict=True):
        expected_centers = sort_centers(expected if len(image) == 700 else expected[:1])
        np.testing.assert_allclose(sort_centers(task.detections().corners), expected_centers, atol=1.5)
    assert max(size for _, size in network.shapes) > 128
    assert all(count == 1 or count * size**2 <= 3 * 128**2 for count, size in network.shapes)


def test_command_enlarges_tiles_only_on_request(
    detector, run_command, render_boxes, save_geotiff, monkeypatch
):
    network = InvariantNetwork(detector.network, 50)
    monkeypatch.setattr(loader, "load_network", lambda *_: network)
    image = render_boxes(convert_boxes_to_corners(BOXES), 900, 700)
    save_geotiff("map.tif", image, Affine(0.5, 0, 5e5, 0, -0.5, 5e6))
    for option in (
        "--large-tiles",
        "",
        "--large-tiles --compile",
    ):  # stored tiles of the one grid must not be reused for the other
        network.shapes.clear()
        run_command(f"predict model map.tif --out out {option}")
        assert len(json.loads(Path("out/map.geojson").read_text())["features"]) == len(BOXES)
        assert (max(size for _, size in network.shapes) > 128) == (option == "--large-tiles")
