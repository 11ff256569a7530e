import json
from collections import Counter

import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image


class FileFactory:
    """Writes a dataset's files under `root`."""

    UTM = Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)

    def __init__(self, root):
        self.root = root
        self._rng = np.random.default_rng(0)

    def make_path(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def write_text(self, name, text):
        self.make_path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.root / name

    def write_json(self, name, document):
        return self.write_text(name, json.dumps(document))

    def generate_noise(self, width=200, height=100):
        return self._rng.integers(0, 256, (height, width, 3), np.uint8)

    def write_image(self, name, width=200, height=100):
        Image.fromarray(self.generate_noise(width, height)).save(self.make_path(name), compress_level=0)
        return self.root / name

    def write_geotiff(self, name, pixels=None, **profile):
        pixels = np.atleast_3d(self.generate_noise() if pixels is None else pixels)
        height, width, count = pixels.shape
        profile = dict(crs="EPSG:32633", transform=self.UTM, dtype=pixels.dtype) | profile
        with rasterio.open(self.make_path(name), "w", "GTiff", width, height, count, **profile) as file:
            file.write(pixels.transpose(2, 0, 1))
        return self.root / name

    def write_dota(self, stem, text="10 10 50 10 50 30 10 30 car 0\n", split="train", size=(200, 100)):
        self.write_image(f"{split}/images/{stem}.png", *size)
        return self.write_text(f"{split}/labelTxt/{stem}.txt", text)


@pytest.fixture
def file_factory(tmp_path):
    return FileFactory(tmp_path / "data.v2 é")


@pytest.fixture
def count_diagnostics():
    """A function that counts a dataset's diagnostics by kind."""

    def count_by_kind(dataset):
        return Counter(
            diagnostic.kind for diagnostic in dataset.problems for _ in range(diagnostic.occurrence_count)
        )

    return count_by_kind
