from pathlib import Path

import numpy as np

from d2q.data.raster.metadata import Window
from d2q.data.raster.mosaic import Mosaic, MosaicBackend
from d2q.data.raster.reader import open_raster


def test_rows_of_many_chips_open_each_chip_once():
    side, column_count = 8, 150  # a row exceeds the number of open rasters
    image = np.random.default_rng(0).integers(1, 256, (2 * side, column_count * side, 3), np.uint8)
    bounds = side * np.array([(x, y, x + 1, y + 1) for y in range(2) for x in range(column_count)])
    opened_paths = []

    def open_chip(path):
        opened_paths.append(path)
        left, top, right, bottom = bounds[int(path.name)]
        return open_raster(image[top:bottom, left:right])

    paths = tuple(Path(str(index)) for index in range(len(bounds)))
    backend = MosaicBackend(Mosaic(paths, bounds, image.shape[1::-1], None), open_chip)
    for y in (0, 3, 7):
        window = Window(5, y, image.shape[1] - 7, side)
        actual = backend.read_window(window, (1, 2, 3), window[2:])
        np.testing.assert_array_equal(actual, image[y : y + side, 5:-2])
    assert sorted(opened_paths) == sorted(paths)
