"""Synthetic images of colored boxes, and a fake network that detects them exactly."""

import zlib

import cv2
import numpy as np
import pytest
import rasterio
from rasterio import Affine
from typer.testing import CliRunner

from d2q.cli.main import app
from d2q.data.tiling.grid import Tiling
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.backends import loader
from d2q.inference.backends.interface import TileOutputs
from d2q.inference.detector import Detector
from d2q.serialization.metadata import ModelMetadata

CLASS_COLORS = [(255, 0, 0), (0, 255, 0)]
BACKGROUND_VALUE = 60


class ColorBlobNetwork:
    """Detects each blob of a class color. Truncated objects score higher than complete ones."""

    batch_size = 3
    is_translation_invariant = False

    def __init__(self, card, query_count):
        self.card, self.query_count, self.batch_sizes = card, query_count, []

    def __call__(self, tiles):
        size = self.card.tiling.size
        assert tiles.dtype == np.uint8
        assert tiles.shape[1:] == (size, size, 3)
        self.batch_sizes.append(len(tiles))
        corners = np.zeros((len(tiles), self.query_count, 4, 2), np.float32)
        scores, labels = np.zeros(corners.shape[:2], np.float32), np.zeros(corners.shape[:2], np.int64)
        for index, tile in enumerate(tiles):
            blobs = [
                (label, contour)
                for label in range(len(CLASS_COLORS))
                for contour in cv2.findContours(
                    (tile[..., label] > 180).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
                )[0]
            ]
            for query, (label, contour) in enumerate(blobs[: self.query_count]):
                (x, y), (length, width), angle = cv2.minAreaRect(contour)
                corners[index, query] = cv2.boxPoints(((x + 0.5, y + 0.5), (length + 1, width + 1), angle))
                scores[index, query] = 0.95 if contour.min() == 0 or contour.max() == size - 1 else 0.8
                labels[index, query] = label
        return TileOutputs(corners, scores, labels, corners)


@pytest.fixture
def make_detector():
    def build_detector(
        size=128, overlap=48, scales=(1,), gsd=None, query_count=50, class_names=("ship", "car")
    ):
        return Detector(
            ColorBlobNetwork(ModelMetadata(class_names, Tiling(size, overlap, scales), gsd=gsd), query_count)
        )

    return build_detector


@pytest.fixture
def render_boxes():
    def render(corners, width, height, labels=None):
        image = np.full((height, width, 3), BACKGROUND_VALUE, np.uint8)
        for index, box in enumerate(corners):
            color = CLASS_COLORS[0 if labels is None else labels[index]]
            cv2.fillConvexPoly(image, np.round((box - 0.5) * 16).astype(np.int32), color, shift=4)
        return image

    return render


@pytest.fixture
def save_geotiff():
    def save(path, image, transform, crs="EPSG:32631", **profile):
        height, width, _ = image.shape
        with rasterio.open(
            path, "w", "GTiff", width, height, 3, crs, transform, "uint8", **profile
        ) as raster:
            raster.write(image.transpose(2, 0, 1))
        return path

    return save


@pytest.fixture
def detector(make_detector, monkeypatch):
    """The detector whose network the commands load, for any model path."""
    detector = make_detector(class_names=("ship", "../car"))
    detector.load_calls = []

    def load_network(*arguments):
        detector.load_calls.append(arguments)
        return detector.network

    monkeypatch.setattr(loader, "load_network", load_network)
    return detector


@pytest.fixture
def run_command(detector, tmp_path, monkeypatch):
    """Run a command line in a directory with the files `model` and `other-model`."""
    monkeypatch.chdir(tmp_path)
    for name in ("model", "other-model"):
        (tmp_path / name).write_text(name)
    return lambda command_line: CliRunner().invoke(app, command_line.split(), catch_exceptions=False)


@pytest.fixture
def run_predict(run_command, detector, monkeypatch):
    """Run `d2q predict model ARGUMENTS...` and return its output.

    As with a real network, the scores change with any pixel of the tile, so they show a change of tiling.
    """
    detect_blobs = ColorBlobNetwork.__call__

    def add_score_noise(network, tiles):
        outputs = detect_blobs(network, tiles)
        factors = [[1 - zlib.crc32(tile) / 2**32 / 20] for tile in tiles]
        return outputs._replace(scores=outputs.scores * np.float32(factors))

    def run(*arguments):
        detector.network.batch_sizes.clear()
        command = ["predict", "model", *map(str, arguments)]
        return CliRunner().invoke(app, command, catch_exceptions=False).stdout

    monkeypatch.setattr(ColorBlobNetwork, "__call__", add_score_noise)
    return run


@pytest.fixture
def sample_boxes():
    """A ship and a car."""
    return convert_boxes_to_corners([[60, 50, 36, 16, 0.4], [230, 120, 36, 16, 2.0]])


@pytest.fixture
def predict_samples(run_command, render_boxes, sample_boxes, save_geotiff, tmp_path):
    """Run `d2q predict` with, in sort order, images/a_nested/plain.v2.png and images/map.tif."""
    (tmp_path / "images" / "a_nested").mkdir(parents=True)
    image = render_boxes(sample_boxes, 300, 200, [0, 1])
    cv2.imwrite("images/a_nested/plain.v2.png", image[..., ::-1])
    save_geotiff("images/map.tif", image, Affine(0.5, 0, 5e5, 0, -0.5, 5e6))
    return lambda command_line, model="model": run_command(f"predict {model} {command_line}")


@pytest.fixture
def log_messages(monkeypatch):
    """The messages of d2q's loggers."""
    messages = []
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: messages.append(record.getMessage()))
    return messages
