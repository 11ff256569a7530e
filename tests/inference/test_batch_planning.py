"""Acquisitions, seams, sparse mosaics, and what a later command does to an earlier one's results."""

import csv
import json
import shutil
import tracemalloc
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from rasterio import Affine
from rasterio.control import GroundControlPoint

from d2q.data.raster.reader import open_raster
from d2q.data.tiling.grid import Tiling, compute_window_region_mask
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.batch import layout, planning

UTM = Affine(0.5, 0, 5e5, 0, -0.5, 5e6)
CENTERS = [(30, 30), (100, 60), (160, 30)]


@pytest.fixture
def save_raster(run_predict, render_boxes, save_geotiff):
    """Save columns `left` to `right` of a 200 x 100 px scene with 3 ships, `x` px east of the origin."""
    ships = render_boxes(convert_boxes_to_corners([[*center, 30, 12, 0.2] for center in CENTERS]), 200, 100)
    texture = cv2.resize(np.random.default_rng(0).integers(0, 50, (7, 13), np.uint8), (200, 100))

    def save(path, x=0, left=0, right=200, time=None, brightness=0, **profile):
        Path(path).parent.mkdir(exist_ok=True)
        pixels = np.where(ships == 60, ships + texture[..., None] + brightness, ships)[:, left:right]
        save_geotiff(path, pixels, profile.pop("transform", UTM @ Affine.translation(x + left, 0)), **profile)
        if time:
            with rasterio.open(path, "r+") as raster:
                raster.update_tags(ACQUISITION_DATE=time)
        return path

    return save


def read_columns():
    metadata, _, _, columns = pyogrio.raw.read("out/detections.gpkg")
    return dict(zip(metadata["fields"], columns, strict=True))


def read_acquisitions():
    columns, acquisitions = read_columns(), defaultdict(set)
    for index, image in enumerate(columns["source_image"]):
        acquisitions[columns["survey"][index] if "survey" in columns else ""].add(Path(image).stem)
    return {name: "".join(sorted(images)) for name, images in acquisitions.items()}


def save_aoi(**bounds):
    shapes = [shapely.box(*(UTM @ values[:2]), *(UTM @ values[2:])).wkb for values in bounds.values()]
    columns = [np.array(list(bounds), object)]
    pyogrio.raw.write(
        "aoi.gpkg", np.array(shapes, object), columns, ["name"], crs="EPSG:32631", geometry_type="Polygon"
    )


def read_ship_counts():
    with Path("out/counts.csv").open(encoding="utf-8-sig") as file:
        return [row for row in csv.DictReader(file) if row["class"] == "ship"]


@pytest.mark.parametrize(
    ("rasters", "expected"),
    [
        ([(0, "06-01"), (1, "05-02"), (0, "05-01")], {"05-01": "bc", "06-01": "a"}),
        ([(0, "06-01"), (1, "05-30"), (0, "05-01")], {"05-01": "c", "05-30": "ab"}),
        ([(0, "05-01"), (0, "06-01"), (1, "05-02"), (1, "06-02")], {"05-01": "ac", "06-01": "bd"}),
        (
            [(0, "01-01"), (0, "05-01"), (1, "05-01"), (1, "09-01")],
            {"01-01": "a", "05-01": "bc", "09-01": "d"},
        ),
        ([(0, "05-01T23:59:58"), (0, "05-03T00:00:03")], {"05-01": "a", "05-03": "b"}),
        ([(0, "05-01T23:59:58"), (0, "05-02T00:00:03"), (0, "06-01")], {"05-01": "ab", "06-01": "c"}),
        ([(0, "05-01T23:00Z"), (0, "05-02T09:00:05.5+10:00"), (0, "06-01")], {"05-01": "ab", "06-01": "c"}),
    ],
)
def test_dated_raster_joins_the_nearest_acquisition(save_raster, run_predict, rasters, expected):
    """Rasters of one site show the same pixels. Each is shifted, to be the `source_image` of a ship."""
    for index, (site, time) in enumerate(rasters):
        left, right = [(0, 140), (60, 200)][index % 2]
        save_raster(f"in/{'abcd'[index]}.tif", 1000 * site, left, right, f"2026-{time}")
    run_predict("in", "--out", "out", "--format", "gpkg")
    assert read_acquisitions() == {f"2026-{date}": images for date, images in expected.items()}


def test_timestamp_disambiguates_acquisitions_of_one_date(save_raster, run_predict):
    for name, x, time, brightness in (("a", 0, "09:00", 0), ("b", 0, "15:00", 30), ("c", 1000, "14:50", 30)):
        save_raster(f"in/{name}.tif", x, time=f"2026-05-01 {time}", brightness=brightness)
    run_predict("in", "--out", "out", "--format", "gpkg")
    assert read_acquisitions() == {"a.tif": "a", "b.tif": "bc"}


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("1970:01:02 01:00:05", 90005),
        ("19700102010005", 90005),
        ("1970-01-02T01:00:05.25Z", 90005),
        ("1970-01-02T03:00+0200", 90000),
        ("1970-01-02", None),
        ("1970-01-02 25:61:00", None),
    ],
)
@pytest.mark.parametrize("has_sidecar", [False, True])
def test_acquisition_timestamp(save_raster, tag, expected, has_sidecar):
    save_raster("a.tif", time=None if has_sidecar else tag)
    if has_sidecar:
        item = f'<MDI key="ACQUISITION_DATE">{tag}</MDI>'
        Path("a.tif.aux.xml").write_text(f"<PAMDataset><Metadata>{item}</Metadata></PAMDataset>")
    with open_raster("a.tif") as raster:
        assert (raster.metadata.acquisition_date, raster.metadata.timestamp) == ("1970-01-02", expected)


def test_undated_raster_does_not_merge_two_acquisitions(save_raster, run_predict):
    save_raster("in/a.tif")
    save_raster("in/b.tif", time="2026-05-01")
    save_raster("in/c.tif", time="2026-06-01")
    assert "6 object(s)" in run_predict("in", "--out", "out")


@pytest.mark.parametrize(("dtype", "scale"), [("uint16", 40), ("float32", 1 / 255)])
@pytest.mark.parametrize(("brightness", "expected"), [(0, 3), (20, 4)])
def test_high_bit_depth_overlap_is_compared_in_its_own_units(
    save_raster, run_predict, dtype, scale, brightness, expected
):
    for path in (save_raster("a.tif", right=140), save_raster("b.tif", left=60, brightness=brightness)):
        with rasterio.open(path) as raster:
            pixels, profile = raster.read() + 0.5 * (path == "b.tif"), raster.profile | dict(dtype=dtype)
        with rasterio.open(path, "w", **profile) as raster:
            raster.write((pixels * scale).astype(dtype))
    output = run_predict("a.tif", "b.tif", "--out", "out", "--value-range", f"0,{255 * scale}")
    assert f"{expected} object(s)" in output


def test_large_stack_of_rasters_is_predicted_without_comparisons(save_raster, run_predict, monkeypatch):
    monkeypatch.setattr(layout, "MAX_STACK_SIZE", 3)
    monkeypatch.setattr("d2q.inference.batch.comparison.OverlapComparator.compare_pair", None)
    for index in range(4):
        save_raster(f"in/{index}.tif", brightness=10 * index)
    assert "12 object(s)" in run_predict("in", "--out", "out", "--format", "yolo")
    assert "3 object(s)" in run_predict("in", "--out", "out", "--format", "yolo", "--one-survey")


@pytest.mark.parametrize("options", [["--scales", "0.5"], ["--bands", "2,1,3"], ["--min-score", "0.99"]])
@pytest.mark.parametrize("x", [200, 1000])
def test_earlier_results_keep_their_settings(save_raster, run_predict, detector, options, x):
    run_predict(save_raster("a.tif"), "--out", "out", "--format", "gpkg", *options)
    before = read_columns()
    run_predict(save_raster("b.tif", x), "--out", "out", "--format", "gpkg")
    after = read_columns()
    assert sum(detector.network.batch_sizes) == 2 and len(after["score"]) == len(before["score"]) + 3
    for name, values in before.items():
        assert after[name][after["source_image"] == "a.tif"].tolist() == values.tolist()


def test_chip_with_new_settings_is_removed_from_its_mosaic(save_raster, run_predict, log_messages):
    save_raster("in/a.tif", right=105), save_raster("in/b.tif", left=105)
    run_predict("in", "--out", "out")
    before = Path("out/a.geojson").read_bytes()
    assert "2 object(s)" in run_predict("in/b.tif", "--out", "out", "--min-score", "0.99")
    assert Path("out/a.geojson").read_bytes() == before
    assert "name both in one command" in log_messages[-1]


def test_one_survey_option_persists_when_an_image_is_added(save_raster, run_predict):
    run_predict(save_raster("a.tif"), save_raster("b.tif", brightness=30), "--out", "out", "--one-survey")
    assert "6 object(s)" in run_predict(save_raster("c.tif", 1000), "--out", "out")
    assert "9 object(s)" in run_predict("a.tif", "b.tif", "--out", "out")


@pytest.mark.parametrize("format", ["gpkg", "geojson", "coco"])
def test_results_persist_after_their_images_are_deleted(save_raster, save_geotiff, run_predict, format):
    save_aoi(site=(0, 0, 3000, 100))
    options = "--out", "out", "--format", format, "--aoi", "aoi.gpkg"
    corners = [(0, 0), (200, 0), (0, 100), (200, 100)]
    gcps = [GroundControlPoint(y, x, *(UTM @ (x + 2000, y))) for x, y in corners]
    save_raster("in/a.tif", right=140), save_raster("in/b.tif", left=60)
    save_raster("in/c.tif", transform=None, gcps=gcps)
    run_predict("in", *options)
    shutil.rmtree("in")
    assert "9 object(s) in 4 image(s) (3 done earlier)" in run_predict(save_raster("d.tif", 1000), *options)
    (row,) = read_ship_counts()
    assert (row["count"], float(row["imaged_area_m2"])) == ("9", pytest.approx(3 * 5000, rel=0.002))


@pytest.mark.parametrize("new_path", ["renamed.tif", "moved/a.tif"])
def test_moved_image_is_not_counted_twice(save_raster, run_predict, new_path):
    run_predict(save_raster("a.tif"), "--out", "out")
    Path("moved").mkdir()
    Path("a.tif").rename(new_path)
    with pytest.raises(UserError, match=r"a\.tif, which is missing.*--overwrite"):
        run_predict(new_path, "--out", "out")
    assert "3 object(s) in 1 image(s)" in run_predict(new_path, "--out", "out", "--overwrite")
    assert [path.stem for path in Path("out").glob("*.geojson")] == [Path(new_path).stem]


def test_image_that_becomes_unreadable_keeps_its_results(save_raster, run_predict):
    save_raster("in/a.tif"), save_raster("in/b.tif", 1000)
    run_predict("in", "--out", "out", "--format", "gpkg")
    Path("in/a.tif").write_bytes(Path("in/a.tif").read_bytes()[:30_000])
    with pytest.raises(UserError, match="1 of 2"):
        run_predict("in", "--out", "out", "--format", "gpkg")
    assert len(read_columns()["score"]) == 6


def test_counts_cover_the_images_of_other_formats(save_raster, run_predict):
    save_aoi(site=(0, 0, 200, 100))
    run_predict(save_raster("a.tif", right=105), "--out", "out", "--aoi", "aoi.gpkg", "--format", "gpkg")
    run_predict(save_raster("b.tif", left=105), "--out", "out", "--aoi", "aoi.gpkg")
    assert [row["count"] for row in read_ship_counts()] == ["3"]


def test_edited_file_of_another_image_is_kept(save_raster, run_predict):
    run_predict(save_raster("may/a.tif"), "--out", "out", "--draw")
    Path("out/a.geojson").write_text("edited")
    run_predict(save_raster("b.tif", 1000), "--out", "out")
    assert Path("out/a.geojson").read_text() == "edited"
    with pytest.raises(UserError, match="has changed since"):  # it would have to be renamed
        run_predict(save_raster("june/a.tif", 2000), "--out", "out")
    run_predict("june/a.tif", "--out", "out", "--overwrite")
    expected = {"may_a.geojson", "june_a.geojson", "b.geojson"}
    assert {path.name for path in Path("out").glob("*.geojson")} == expected


def test_every_chip_of_a_mosaic_is_drawn(save_raster, run_predict):
    run_predict(save_raster("a.tif", right=105), "--out", "out", "--format", "gpkg", "--points")
    before = Path("out/pictures/a.jpg").read_bytes()
    run_predict(save_raster("b.tif", left=105), "--out", "out", "--format", "gpkg", "--draw")
    assert sorted(path.name for path in Path("out/pictures").iterdir()) == ["a.jpg", "b.jpg"]
    assert Path("out/pictures/a.jpg").read_bytes() != before


@pytest.mark.parametrize("format", ["gpkg", "dota"])
@pytest.mark.parametrize(
    "profile",
    [
        dict(crs="EPSG:4326"),  # with UTM coordinates
        dict(crs='LOCAL_CS["site",UNIT["metre",1]]'),
        dict(transform=Affine(0.5, 0, 1e12, 0, -0.5, 1e12)),
        dict(transform=Affine(0.5, 0, float("nan"), 0, -0.5, 0)),
        dict(transform=None, gcps=[GroundControlPoint(n, n, 5e5 + n, 5e6) for n in range(3)]),
        dict(crs="+proj=longlat +a=3396190 +b=3376200", transform=Affine(1e-5, 0, 10, 0, -1e-5, 10)),
    ],
)
def test_unusable_georeferencing_stops_no_other_image(
    save_raster, run_predict, log_messages, profile, format
):
    save_raster("in/0.tif", **profile), save_raster("in/a.tif", right=105), save_raster("in/b.tif", left=105)
    if format == "dota":
        assert "6 object(s)" in run_predict("in", "--out", "out", "--format", format)
        return
    with pytest.raises(UserError, match="1 of 3"):
        run_predict("in", "--out", "out", "--format", format)
    assert sum("in/0.tif: " in message for message in log_messages) == 1
    assert "3 object(s) in 2 image(s) (2 done" in run_predict("in/a.tif", "--out", "out", "--format", format)


def test_hidden_image_is_reported(save_raster, run_predict, log_messages):
    save_raster("in/a.tif"), save_raster("in/.b.tif", 1000), save_raster("in/._a.tif")
    run_predict("in", "--out", "out")
    assert [message.rpartition(": ")[2] for message in log_messages] == ["in/.b.tif"]


def test_seam_merges_an_object_truncated_by_nodata_collars(save_raster, run_predict, monkeypatch):
    monkeypatch.setattr(planning, "MAX_CHIP_SIZE", 0)
    monkeypatch.setattr(planning, "_MAX_SEAM_FRACTION", 1)
    for path, collar in (
        (save_raster("a.tif", right=140), np.s_[108:]),
        (save_raster("b.tif", left=60), np.s_[:48]),
    ):
        with rasterio.open(path, "r+") as raster:
            pixels = raster.read()
            pixels[..., collar] = 0
            raster.write(pixels)
    run_predict("a.tif", "b.tif", "--out", "out", "--format", "gpkg")
    assert read_columns()["length_m"] == pytest.approx([15] * 3, abs=1)


@pytest.mark.parametrize("max_chip_size", [0, 2048])
def test_truncated_box_in_an_aoi_is_not_counted(save_raster, run_predict, monkeypatch, max_chip_size):
    monkeypatch.setattr(planning, "MAX_CHIP_SIZE", max_chip_size)
    save_aoi(east=(105, 0, 200, 100))
    run_predict(
        save_raster("a.tif", right=105), save_raster("b.tif", left=105), "--out", "out", "--aoi", "aoi.gpkg"
    )
    assert [row["count"] for row in read_ship_counts()] == ["1"]
    assert len(json.loads(Path("out/b.geojson").read_text())["features"]) == 1


@pytest.mark.parametrize("seed", range(10))
def test_sparse_windows_equal_the_filtered_grid(seed):
    rng = np.random.default_rng(seed)
    tiling, starts = Tiling(64, int(rng.integers(0, 40)), (1, 0.4)), rng.integers(0, 12, (6, 2)) * 32
    bounds = np.hstack([starts, starts + rng.integers(1, 5, (6, 2)) * 32])
    windows = tiling.compute_windows(*(size := bounds[:, 2:].max(axis=0)))
    expected = windows[compute_window_region_mask(windows, shapely.union_all(shapely.box(*bounds.T)))]
    np.testing.assert_array_equal(planning.list_windows(tiling, size, bounds), expected)


def test_memory_scales_with_the_imaged_area_of_a_sparse_mosaic(run_predict):
    """Its bounding box has 5 million tiles, which take over 100 MB to list."""
    profile = dict(width=2000, height=2000, count=3, dtype="uint8", crs="EPSG:32631", nodata=0)
    Path("in").mkdir()
    for index in range(90):
        transform = UTM @ Affine.translation(2000 * index, 1990 * index)
        rasterio.open(f"in/{index}.tif", "w", transform=transform, sparse_ok=True, **profile).close()
    save_aoi(start=(0, 0, 100, 100))
    tracemalloc.start()
    try:
        assert "in 1 image(s)" in run_predict("in", "--out", "out", "--aoi", "aoi.gpkg")
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
