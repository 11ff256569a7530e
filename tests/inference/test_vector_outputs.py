"""Vector outputs of many rasters, areas of interest, resuming, and the `ImageDetections` API."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from rasterio import Affine, warp

from d2q.data import load_dataset, read_image
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference import postprocessing
from d2q.inference.batch import planning
from d2q.results.readers import ResultReader

UTM = Affine(0.5, 0, 5e5, 0, -0.5, 5e6)
CENTERS = np.array(list(product(range(25, 600, 50), range(25, 400, 50))), float)
SHIP_CORNERS = convert_boxes_to_corners([[*center, 30, 12, index] for index, center in enumerate(CENTERS)])


@pytest.fixture
def scene_image(render_boxes):
    """600 x 400 px with 96 ships, on a textured background."""
    image = render_boxes(SHIP_CORNERS, 600, 400)
    texture = cv2.resize(np.random.default_rng(0).integers(0, 50, (25, 38), np.uint8), (600, 400))
    return np.where(image == 60, image + texture[..., None], image)


@pytest.fixture
def save_chips(save_geotiff, run_command):
    def save(image, directory, chip_size, stride, **profile):
        Path(directory).mkdir(parents=True, exist_ok=True)
        for x, y in product(
            range(0, 600 - chip_size + stride, stride), range(0, 400 - chip_size + stride, stride)
        ):
            chip = image[y : y + chip_size, x : x + chip_size]
            save_geotiff(f"{directory}/{x}_{y}.tif", chip, UTM @ Affine.translation(x, y), **profile)

    return save


def read_layer(path="out/detections.gpkg"):
    metadata, _, shapes, columns = pyogrio.raw.read(path)
    return metadata["crs"], shapely.from_wkb(shapes), dict(zip(metadata["fields"], columns, strict=True))


def assert_centers_match_ships(shapes):
    centers = np.column_stack(~UTM @ shapely.get_coordinates(shapely.centroid(shapes)).T)
    assert len(centers) == len(CENTERS)
    assert np.linalg.norm(centers[:, None] - CENTERS, axis=2).min(axis=0).max() < 1.5


@pytest.mark.parametrize(
    ("chip_size", "stride", "profile"), [(120, 120, {}), (170, 70, {}), (176, 112, {"compress": "jpeg"})]
)
def test_chips_give_the_same_objects_as_the_full_image(
    run_command, scene_image, save_chips, chip_size, stride, profile
):
    save_chips(scene_image, "chips", chip_size, stride, **profile)
    assert "96 object(s)" in run_command("predict model chips --out out --format gpkg").stdout
    crs, shapes, columns = read_layer()
    assert crs == "EPSG:32631" and "survey" not in columns
    assert_centers_match_ships(shapes)
    for shape, name in zip(shapes, columns["source_image"], strict=True):
        with rasterio.open(f"chips/{name}") as source:
            assert shapely.box(*source.bounds).intersects(shape.centroid)


def test_rasters_in_different_crs_are_deduplicated(run_command, scene_image, save_geotiff):
    save_geotiff("west.tif", scene_image[:, :372], UTM)
    transform, width, height = warp.calculate_default_transform(
        32631, 3857, 378, 400, 500111, 4999800, 500300, 5e6
    )
    east = np.zeros((3, height, width), np.uint8)
    grids = dict(src_transform=UTM, src_crs="EPSG:32631", dst_transform=transform, dst_crs="EPSG:3857")
    warp.reproject(scene_image.transpose(2, 0, 1), east, resampling=warp.Resampling.bilinear, **grids)
    save_geotiff("east.tif", east.transpose(1, 2, 0), transform, "EPSG:3857")
    run_command("predict model west.tif east.tif --out out --format gpkg")
    crs, shapes, _ = read_layer()
    assert crs == "EPSG:4326"
    assert_centers_match_ships(
        shapely.transform(shapes, lambda xy: np.transpose(warp.transform(4326, 32631, *xy.T)))
    )


@pytest.mark.parametrize("difference", ["brightness", "one ship", "date"])
def test_acquisitions_are_counted_separately(
    run_command, scene_image, save_geotiff, log_messages, difference
):
    later = scene_image.copy()
    if difference == "brightness":
        later = np.where(scene_image < 180, scene_image + 12, scene_image)
    if difference == "one ship":
        later[:50, :50] = 80
    for year, image in ((2020, scene_image), (2021, later)):
        Path(str(year)).mkdir()
        with rasterio.open(save_geotiff(f"{year}/site.tif", image, UTM), "r+") as file:
            file.update_tags(**{"TIFFTAG_DATETIME": f"{year}:05:01 10:00:00"} if difference == "date" else {})
    run_command("predict model 2020 2021 --out out --format gpkg")
    names, counts = np.unique(read_layer()[2]["survey"], return_counts=True)
    assert counts.tolist() == [96, 96 - (difference == "one ship")]
    assert names[0] == ("2020-05-01" if difference == "date" else "2020/site.tif")
    assert "--one-survey" in log_messages[0]
    run_command("predict model 2020 2021 --out merged --format gpkg --one-survey")
    assert len(read_layer("merged/detections.gpkg")[1]) in (95, 96)


def test_new_chips_are_appended_to_the_layer(run_command, scene_image, save_geotiff):
    for name, x in (("west", 0), ("east", 275)):
        save_geotiff(f"{name}.tif", scene_image[:, x : x + 325], UTM @ Affine.translation(x, 0))
        run_command(f"predict model {name}.tif --out out --format gpkg")
    assert_centers_match_ships(read_layer()[1])


def write_aoi(path, named_boxes):
    shapes = [shapely.box(*(UTM @ bounds[:2]), *(UTM @ bounds[2:])) for bounds in named_boxes.values()]
    names = [np.array(list(named_boxes), object)]
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), names, ["Name"], crs="EPSG:32631", geometry_type="Polygon"
    )


@pytest.mark.parametrize(
    ("aoi_path", "format"), [("a.gpkg", "gpkg"), ("a.shp", "geojson"), ("a.geojson", "dota")]
)
def test_aoi_restricts_tiles_and_writes_counts(
    run_command, detector, scene_image, save_geotiff, aoi_path, format
):
    save_geotiff("site.tif", scene_image, UTM)
    write_aoi(aoi_path, {"=1+1": (0, 0, 100, 100), "Köln": (50, 50, 100, 150), "edge": (-100, 0, 10, 10)})
    assert (
        "5 object(s)"
        in run_command(f"predict model site.tif --out out --format {format} --aoi {aoi_path}").stdout
    )
    assert sum(detector.network.batch_sizes) == 4  # of 35
    with Path("out/counts.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["class"] == "ship"]
    assert [(row["polygon"], row["count"]) for row in rows] == [("'=1+1", "4"), ("Köln", "2"), ("edge", "0")]
    areas_m2 = [[float(row[f"{key}_area_m2"]) for key in ("object", "polygon", "imaged")] for row in rows]
    np.testing.assert_allclose(areas_m2, [[360, 2500, 2500], [180, 1250, 1250], [0, 275, 25]], rtol=0.25)
    np.testing.assert_allclose(areas_m2[0][1], 2500 / 0.9996**2, atol=0.1)


def test_overlapping_chips_are_counted_once_per_polygon(run_command, scene_image, save_chips):
    save_chips(scene_image, "chips", 200, 100)
    write_aoi("a.gpkg", {"all": (0, 0, 600, 400)})
    run_command("predict model chips --out out --aoi a.gpkg")
    assert '"all","ship",96,' in Path("out/counts.csv").read_text()
    write_aoi("far.gpkg", {"far": (9000, 0, 9100, 100)})
    with pytest.raises(UserError, match="no image touches"):
        run_command("predict model chips --out other --aoi far.gpkg")


@pytest.mark.parametrize("inputs", ["site.tif", "chips"])
def test_interrupted_prediction_resumes(
    run_command, detector, scene_image, save_geotiff, save_chips, monkeypatch, inputs
):
    monkeypatch.setattr(planning, "BATCHES_PER_SHARD", 2)
    save_geotiff("site.tif", scene_image, UTM)
    save_chips(scene_image, "chips", 120, 120)
    run_command(f"predict model {inputs} --out uninterrupted")
    batch_sizes, run_network = detector.network.batch_sizes, type(detector.network).__call__
    total_tile_count = sum(batch_sizes)
    batch_sizes.clear()

    def exit_at_half(network, tiles):
        if sum(batch_sizes) > total_tile_count / 2:
            raise SystemExit
        return run_network(network, tiles)

    with monkeypatch.context() as patch:
        patch.setattr(type(detector.network), "__call__", exit_at_half)
        run_command(f"predict model {inputs} --out out")
    batch_sizes.clear()
    run_command(f"predict model {inputs} --out out")
    assert 0 < sum(batch_sizes) <= total_tile_count / 2 + 6
    actual, expected = (
        {path.name: path.read_bytes() for path in Path(directory).glob("*.geojson")}
        for directory in ("out", "uninterrupted")
    )
    assert actual == expected


def test_blockwise_merge_of_stored_tiles_matches_in_memory_merge(
    run_command, detector, scene_image, save_geotiff, monkeypatch
):
    reference = detector(save_geotiff("site.tif", scene_image, UTM), scales=[1, 0.5])
    monkeypatch.setattr(planning, "BATCHES_PER_SHARD", 2)
    monkeypatch.setattr(postprocessing, "BLOCK_SIZE_IN_TILES", 1)
    run_command("predict model site.tif --out out --format gpkg --scales 1 0.5")
    _, shapes, columns = read_layer()
    assert (
        len(shapes) == len(SHIP_CORNERS) and columns["score"].min() > 0.9
    )  # only multi-scale fusion exceeds 0.9
    actual, expected = shapely.get_coordinates(shapely.centroid(shapes)), reference.map_corners.mean(axis=1)
    np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected, axis=0), rtol=0, atol=1e-6)


def test_only_changed_jobs_are_predicted_again(run_command, detector, scene_image, save_geotiff):
    def count_tiles(arguments):
        detector.network.batch_sizes.clear()
        run_command(f"predict {arguments} a.tif b.tif --out out")
        return sum(detector.network.batch_sizes)

    save_geotiff("a.tif", scene_image[:120, :120], UTM)
    save_geotiff("b.tif", scene_image[:120, :200], UTM @ Affine.translation(1000, 0))
    assert (count_tiles("model"), count_tiles("model"), count_tiles("model --format coco")) == (3, 0, 0)
    save_geotiff("a.tif", scene_image[:120, 120:240], UTM)
    assert (count_tiles("model"), count_tiles("model --scales 1 --min-score 0.3")) == (1, 0)
    assert (count_tiles("model --min-score 0.5"), count_tiles("other-model --overwrite")) == (3, 3)


def test_edited_layer_loads_as_labels(run_command, scene_image, save_chips):
    save_chips(scene_image, "data/chips", 200, 100)
    run_command("predict model data/chips --out out --format gpkg")
    _, shapes, columns = read_layer()
    options = dict(crs="EPSG:32631", geometry_type="Polygon")
    pyogrio.raw.write(
        "data/fixed.gpkg", shapely.to_wkb(shapes), list(columns.values()), list(columns), **options
    )
    assert {len(item.labels) for item in load_dataset("data").splits["train"]} == {16}


def test_image_detections_draw_georeference_and_save(detector, run_command, scene_image, save_geotiff):
    detections = detector(save_geotiff("site.tif", scene_image, UTM))[:10]
    np.testing.assert_allclose(detections.map_corners[..., 0], 5e5 + detections.corners[..., 0] / 2)
    assert rasterio.CRS.from_wkt(detections.crs).to_epsg() == 32631
    Path("shown.png").write_bytes(detections._repr_png_())
    assert read_image("shown.png").shape == (533, 800, 3)
    for name in ("a.geojson", "a.gpkg", "a.json", "a.txt", "a.jpg"):
        detections.save(name)
    assert json.loads(Path("a.geojson").read_text()) == detections.__geo_interface__
    assert (
        len(read_layer("a.gpkg")[1])
        == len(np.loadtxt("a.txt"))
        == len(detections.__geo_interface__["features"])
        == 10
    )
    detections.save("results", "dota")
    for arguments in (["a.gpkg"], ["results", "dota"]):
        with pytest.raises(UserError, match="overwrite=True"):
            detections.save(*arguments)
    ungeoreferenced_detections = detector(scene_image)
    polygon = shapely.geometry.shape(ungeoreferenced_detections.__geo_interface__["features"][0]["geometry"])
    assert polygon.area == pytest.approx(360, rel=0.3)
    with pytest.raises(UserError, match="no georeferencing"):
        ungeoreferenced_detections.save("b.geojson")


def test_black_collar_does_not_hide_the_neighboring_raster(run_command, scene_image, save_geotiff):
    for name, collar in (("west", np.s_[:, 350:]), ("east", np.s_[:, :250])):
        image = scene_image.copy()
        image[collar] = 0
        save_geotiff(f"{name}.tif", image, UTM)
    run_command("predict model west.tif east.tif --out wow! --format gpkg")
    assert_centers_match_ships(read_layer(shutil.copy("wow!/detections.gpkg", "."))[1])


@pytest.mark.parametrize("is_dated", [True, False])
def test_disjoint_raster_joins_the_acquisition_of_its_date(run_command, scene_image, save_geotiff, is_dated):
    for month, x, brightness_offset in (("05", 0, 0), ("06", 0, 20), ("06", 300, 20)):
        directory = Path("all" if is_dated else month)
        directory.mkdir(exist_ok=True)
        image = np.where(scene_image < 180, scene_image + brightness_offset, scene_image)[:, x : x + 300]
        with rasterio.open(
            save_geotiff(directory / f"{x}-{month}.tif", image, UTM @ Affine.translation(x, 0)), "r+"
        ) as file:
            file.update_tags(**{"ACQUISITION_DATE": f"2024-{month}-01"} if is_dated else {})
    run_command("predict model . --out out --format gpkg")
    assert np.unique(read_layer()[2]["survey"], return_counts=True)[1].tolist() == [48, 96]


def test_truncated_chip_does_not_fail_other_chips(run_command, scene_image, save_chips):
    save_chips(scene_image, "chips", 200, 200)
    Path("chips/0_0.tif").write_bytes(Path("chips/0_0.tif").read_bytes()[:60_000])
    with pytest.raises(UserError, match="1 of 6"):
        run_command("predict model chips --out out --format gpkg")
    assert len(read_layer()[1]) == 80


def test_geopackage_digest_depends_only_on_rows(run_command, scene_image, save_geotiff):
    save_geotiff("site.tif", scene_image, UTM)
    run_command(command_line := "predict model site.tif --out out --format gpkg")
    with closing(sqlite3.connect("out/detections.gpkg")) as database:
        database.executescript("PRAGMA journal_mode=WAL; PRAGMA journal_mode=DELETE")
    run_command(command_line)
    with closing(sqlite3.connect("out/detections.gpkg")) as database:
        database.executescript("DELETE FROM detections WHERE fid = 1")
    with pytest.raises(UserError, match="has changed since"):
        run_command(command_line)


@pytest.mark.parametrize("crs", ["EPSG:3031", "EPSG:3413"])
def test_polar_geojson_boxes_keep_their_shape(run_command, scene_image, save_geotiff, crs):
    save_geotiff("pole.tif", scene_image[:150, :150], Affine(0.5, 0, -37, 0, -0.5, 38), crs)
    for format in ("geojson", "gpkg"):
        run_command(f"predict model pole.tif --out out --format {format}")
    actual, expected = read_layer("out/pole.geojson")[1], read_layer()[1]
    assert len(actual) == 9 and shapely.is_valid(actual).all()
    actual = shapely.transform(actual, lambda xy: np.transpose(warp.transform(4326, crs, *xy.T)))
    overlap_areas = shapely.area(shapely.intersection(shapely.make_valid(actual), expected))
    np.testing.assert_allclose([shapely.area(actual), overlap_areas], [shapely.area(expected)] * 2, rtol=0.01)


@pytest.mark.parametrize("format", ["geojson", "gpkg", "yolo"])
def test_result_reader_returns_all_objects_of_overlapping_chips(run_command, scene_image, save_chips, format):
    save_chips(scene_image, "chips", 400, 200)
    run_command(f"predict model chips --out out --format {format}")
    detections = ResultReader(Path("out")).read_detections(
        {path.stem: path for path in Path("chips").iterdir()}
    )
    assert list(map(len, detections.values())) == [64, 64]
