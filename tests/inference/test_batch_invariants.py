"""Seeded property tests: the results of `d2q predict` depend only on the inputs and the settings."""

import csv
import json
import os
import shutil
import sqlite3
from contextlib import closing
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from rasterio import Affine

from d2q.errors import UserError
from d2q.evaluation import read_results
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.batch import planning

FORMATS = ("gpkg", "geojson", "dota", "coco", "yolo")
WIDTH, HEIGHT = 330, 220
SITES = [
    ("EPSG:32631", Affine(0.5, 0, 5e5, 0, -0.5, 5e6)),
    ("EPSG:4326", Affine(5e-6, 0, 180 - 140 * 5e-6, 0, -5e-6, 60)),  # 1:2 pixels, across the antimeridian
    ("EPSG:32760", Affine(0.5, 0, 819380, 0, -0.5, 8118048)),  # across the antimeridian
    ("EPSG:3031", Affine(0.5, 0, -70, 0, 0.5, -50)),  # south-up, on the pole
]


class Acquisition(NamedTuple):
    paths: list[Path]
    footprints: list[shapely.Geometry]  # px
    centers: np.ndarray  # of its ships, px
    pixels: np.ndarray


class Scenario(NamedTuple):
    acquisitions: list[Acquisition]
    crs: str
    transform: Affine
    rng: np.random.Generator

    @property
    def paths(self):
        return [path for acquisition in self.acquisitions for path in acquisition.paths]


@pytest.fixture
def make_scenario(run_predict, render_boxes, save_geotiff, monkeypatch):
    """Tiled acquisitions of one site. 8 consecutive seeds give every site as chips and with seams."""

    def make(seed, acquisition_count=2):
        rng, (crs, transform) = np.random.default_rng(seed), SITES[seed % len(SITES)]
        monkeypatch.setattr(planning, "MAX_CHIP_SIZE", 2048 * ((seed + seed // 4) % 2))
        overlap, is_dated, acquisitions = rng.choice([0, 0, 12, 60]), rng.random() < 0.5, []
        for month in range(1, acquisition_count + 1):
            grid = np.array(list(product(range(30, WIDTH - 20, 54), range(28, HEIGHT - 20, 54))))
            centers = (grid + rng.integers(-6, 7, grid.shape) + 0.5)[rng.random(len(grid)) < 0.9]
            pixels = render_boxes(
                convert_boxes_to_corners([[*xy, 26, 12, rng.uniform(0, 3)] for xy in centers]), WIDTH, HEIGHT
            )
            texture = cv2.resize(rng.integers(0, 60, (14, 21), np.uint8), (WIDTH, HEIGHT))
            pixels = np.where(pixels == 60, pixels + texture[..., None], pixels)
            acquisition = Acquisition([], [], centers, pixels)
            # Every boundary passes through a row or a column of ships, and over 1 px from their centers.
            x_boundaries, y_boundaries = (
                [0, *(_sample_boundary(rng, centers[:, axis], line, overlap) for line in lines), size]
                for axis, lines, size in ((0, (138, 246), WIDTH), (1, (136,), HEIGHT))
            )
            for (left, right), (top, bottom) in product(pairwise(x_boundaries), pairwise(y_boundaries)):
                right, bottom = min(right + overlap, WIDTH), min(bottom + overlap, HEIGHT)
                path = Path("in" if is_dated else f"in/{month}", f"{rng.integers(1 << 30):x}.tif")
                path.parent.mkdir(parents=True, exist_ok=True)
                image_transform = transform @ Affine.translation(left, top)
                if crs == "EPSG:4326" and image_transform.c >= 180:
                    image_transform = Affine.translation(-360, 0) @ image_transform
                save_geotiff(path, pixels[top:bottom, left:right], image_transform, crs)
                if is_dated:
                    with rasterio.open(path, "r+") as raster:
                        raster.update_tags(TIFFTAG_DATETIME=f"2026:0{month}:01 10:{rng.integers(10, 60)}:00")
                acquisition.paths.append(path)
                acquisition.footprints.append(shapely.box(left, top, right, bottom))
            acquisitions.append(acquisition)
        site = shapely.affinity.affine_transform(
            shapely.box(-9, -9, WIDTH + 9, HEIGHT + 9), transform.to_shapely()
        )
        pyogrio.raw.write("aoi.gpkg", np.array([site.wkb], object), [], [], geometry_type="Polygon", crs=crs)
        return Scenario(acquisitions, crs, transform, rng)

    return make


def _sample_boundary(rng, coordinates, line, overlap):
    candidates = rng.permutation(np.arange(line - 10, line + 11))
    return int(
        next(
            boundary
            for boundary in candidates
            if np.abs(coordinates[:, None] - [boundary, boundary + overlap]).min() > 1
        )
    )


def read_outputs(directory):
    """The bytes of each file, and for a GeoPackage its rows."""
    outputs = {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*") if path.is_file()}
    if "detections.gpkg" in outputs:
        with closing(sqlite3.connect(Path(directory, "detections.gpkg"))) as database:
            outputs["detections.gpkg"] = database.execute("SELECT * FROM detections").fetchall()
    return outputs


def count_by_image(directory, format):
    """The number of objects that the output lists under each image's name."""
    directory = Path(directory)
    if format == "geojson":
        return {
            path.stem: len(json.loads(path.read_bytes())["features"]) for path in directory.glob("*.geojson")
        }
    if format == "yolo":
        return {path.stem: len(path.read_text().splitlines()) for path in directory.glob("*.txt")}
    if format == "dota":
        return {
            name: int((boxes.scores > 0).sum())
            for name, boxes in read_results(directory).group_by_scene().items()
        }
    document = json.loads((directory / "detections.json").read_text())
    image_ids = [annotation["image_id"] for annotation in document["annotations"]]
    return {Path(image["file_name"]).stem: image_ids.count(image["id"]) for image in document["images"]}


@pytest.mark.parametrize("seed", range(4))
def test_counts_do_not_depend_on_the_format(make_scenario, run_predict, seed):
    scenario = make_scenario(seed)
    expected = sorted(len(acquisition.centers) for acquisition in scenario.acquisitions)
    expected_by_image = {
        path.stem: int(shapely.contains_xy(footprint, *acquisition.centers.T).sum())
        for acquisition in scenario.acquisitions
        for path, footprint in zip(acquisition.paths, acquisition.footprints, strict=True)
    }
    tables = set()
    for format in ("gpkg", "geojson", FORMATS[2 + seed % 3]):
        options = ["--aoi", "aoi.gpkg"] if seed % 4 < 2 or format != "geojson" else []
        assert f"{sum(expected)} object(s) in 12" in run_predict(
            "in", "--out", format, "--format", format, *options
        )
        if options:
            tables.add(table := Path(format, "counts.csv").read_text("utf-8-sig"))
            rows = csv.DictReader(table.splitlines())
            assert sorted(int(row["count"]) for row in rows if row["class"] == "ship") == expected
        if format == "gpkg":
            assert pyogrio.read_info("gpkg/detections.gpkg")["features"] == sum(expected)
        elif format == "geojson":
            documents = (json.loads(path.read_bytes()) for path in Path(format).glob("*.geojson"))
            properties = [feature["properties"] for document in documents for feature in document["features"]]
            assert sum(not row.get("duplicate") for row in properties) == sum(expected)
        if format != "gpkg":
            assert count_by_image(format, format) == expected_by_image
    assert len(tables) == 1


@pytest.mark.parametrize("seed", range(4, 8))
def test_output_does_not_depend_on_input_order_or_partitioning(make_scenario, run_predict, seed):
    scenario = make_scenario(seed)
    options = ["--format", FORMATS[seed % 5], *["--aoi", "aoi.gpkg"] * (seed % 3 == 0)]
    expected = run_predict("in", "--out", "single_run", *options)
    paths = scenario.rng.permutation(scenario.paths)
    for part in np.split(paths, np.sort(scenario.rng.choice(range(1, len(paths)), 2, replace=False))):
        actual = run_predict(*part, "--out", "incremental", *options)
    assert read_outputs("incremental") == read_outputs("single_run")
    assert actual.split(" image(s)")[0] == expected.split(" image(s)")[0]


@pytest.mark.parametrize("seed", range(8, 12))
def test_damaged_input_changes_nothing(
    make_scenario, run_predict, save_geotiff, monkeypatch, log_messages, seed
):
    monkeypatch.setattr(planning, "BATCHES_PER_SHARD", 2)
    scenario = make_scenario(seed, acquisition_count=1)
    options, rng = ["--format", FORMATS[seed % 5]], scenario.rng
    run_predict("in", "--out", "expected", *options)
    # It overlaps the others, shows the same pixels there, and would move the origin of their mosaic.
    pixels = np.hstack([np.full((HEIGHT, 100, 3), 70, np.uint8), scenario.acquisitions[0].pixels[:, :30]])
    image_transform = scenario.transform @ Affine.translation(-100, 0)
    path = Path("in/damaged", scenario.paths[0].name)
    path.parent.mkdir()
    data = bytearray(
        save_geotiff(path, pixels, image_transform, scenario.crs, compress="deflate").read_bytes()
    )
    middle = len(data) // 2
    path.write_bytes([b"", data[:middle], data[:middle] + rng.bytes(300) + data[middle + 300 :]][seed % 3])

    commands = [["in"]] if seed % 4 < 2 else [scenario.paths[:3], [path, *scenario.paths[3:]]]
    for paths in commands[:-1]:
        run_predict(*paths, "--out", "actual", *options)
    with pytest.raises(UserError, match=r"^1 of"):
        run_predict(*commands[-1], "--out", "actual", *options)
    assert read_outputs("actual") == read_outputs("expected")
    assert sum(str(path) in message for message in log_messages) == 1


@pytest.mark.parametrize("seed", range(12, 14))
def test_disjoint_input_leaves_existing_outputs_unchanged(
    make_scenario, run_predict, save_geotiff, detector, seed
):
    scenario = make_scenario(seed)
    run_predict("in", "--out", "out")
    before = read_outputs("out")
    image_transform = scenario.transform @ Affine.translation(-500, 0)
    save_geotiff("0.tif", scenario.acquisitions[0].pixels[:80, :80], image_transform, scenario.crs)
    scenario.paths[seed % 12].unlink()
    run_predict("0.tif", "--out", "out", *["--min-score", "0.5"] * (seed % 2))
    after = read_outputs("out")
    assert after.pop("0.geojson") and after == before
    assert sum(detector.network.batch_sizes) == 1


@pytest.mark.parametrize("seed", [0, 2, 5, 7])
def test_neighbor_of_a_large_raster_changes_only_the_seam(make_scenario, run_predict, save_geotiff, seed):
    scenario = make_scenario(seed, acquisition_count=1)
    acquisition, rows = scenario.acquisitions[0], []
    for name, left, right in (("east", 138, WIDTH), ("west", 0, 138)):
        image_transform = scenario.transform @ Affine.translation(left, 0)
        save_geotiff(f"{name}.tif", acquisition.pixels[:, left:right], image_transform, scenario.crs)
        run_predict(f"{name}.tif", "--out", "out", "--format", "gpkg")
        rows.append({row[1:] for row in read_outputs("out")["detections.gpkg"]})
    assert len(rows[1]) == len(acquisition.centers)
    assert len(rows[0] & rows[1]) == np.count_nonzero(acquisition.centers[:, 0] > 170)


NAMES = [
    *("a.tif", "A.tif", "a.tiff", "x/a.tif", "y/a.tif", "x_a.tif", "a_mosaic.tif", "a.tif.tif", " a.tif"),
    *("a\nb.tif", "a%0Ab.tif", "caf\u00e9.tif", "cafe\u0301.tif", os.fsdecode(b"caf\xe9.tif"), "caf%E9.tif"),
    *("Task1_ship.tif", "classes.tif", "detections.tif", "pictures/a.tif", "readme.tif", "-1 [*].tif"),
    *("n" * 246 + "1.tif", os.fsdecode(b"\xe9" * 100 + b".tif"), "a\u2028.tif"),
]


@pytest.mark.parametrize("format", FORMATS)
def test_every_file_name_is_predicted(run_predict, render_boxes, save_geotiff, format):
    names = np.random.default_rng(FORMATS.index(format)).permutation(np.array(NAMES, object)).tolist()
    paths, (crs, transform) = [Path("in", name) for name in names], SITES[0]
    pixels = render_boxes(convert_boxes_to_corners([[30, 30, 26, 12, 0.5]]), 60, 60)
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(save_geotiff("new.tif", pixels, transform @ Affine.translation(60 * index, 0), crs), path)
    run_predict(*paths[:12], "--out", "incremental", "--format", format)
    run_predict(*paths[12:], "--out", "incremental", "--format", format)
    assert f"{len(NAMES)} object(s) in {len(NAMES)} image(s)" in run_predict(
        "in", "--out", "in", "--format", format
    )

    outputs = {name: data for name, data in read_outputs("in").items() if ".tif" not in Path(name).suffix}
    assert outputs == read_outputs("incremental")
    if format == "coco":
        document = json.loads(outputs["detections.json"])
        assert len({annotation["image_id"] for annotation in document["annotations"]}) == len(NAMES)
    elif format != "gpkg":
        assert list(count_by_image("incremental", format).values()) == [1] * len(NAMES)
