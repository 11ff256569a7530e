"""Output directories that release 0.1.0 wrote in format 2 still open, resume and take further images.

The fixture is from `ColorBlobNetwork` in `RECORDED_WORKING_DIRECTORY`, with `COMMANDS`.
"""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pyogrio.raw
import pytest
import shapely

from d2q.errors import UserError

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "released" / "2" / "predict"
RECORDED_WORKING_DIRECTORY = "/tmp/sample"
COMMANDS = {
    "default": "images/chip.tif images/plain.png --draw",
    "chips": "images/west.tif images/east.tif",
    "gpkg": "images/west.tif images/east.tif --format gpkg --aoi aoi.geojson",
    "coco": "images/chip.tif --format coco --min-score 0.5",
    "yolo": "images/chip.tif --format yolo",
    "interrupted-scene": "images/chip.tif images/scene.tif",
    "interrupted-mosaic": "images/west.tif images/east.tif --format gpkg",
}
INTERRUPTED_JOBS = {
    "interrupted-scene": ("geojson", "scene", ["scene.tif"]),
    "interrupted-mosaic": ("gpkg", "east_mosaic", ["east.tif", "west.tif"]),
}


def compute_digest(*values):
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


def relocate_manifest(name):
    """Rewrite the keys, which hold the inputs' paths and file times, as if the copy had been predicted."""
    states = json.loads((FIXTURE_DIRECTORY / "file_states.json").read_text())
    read_options = dict(bands=None, value_range=None, flips=False)
    settings = (read_options, None), 0.5 if name == "coco" else None, (1.0,), None, False
    with closing(sqlite3.connect(f"{name}/.d2q/record.sqlite")) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        rows = database.execute("SELECT maker, format, name, sources FROM results").fetchall()
        jobs = [(*row[:3], [Path(path).name for path in json.loads(row[3])]) for row in rows]
        if name in INTERRUPTED_JOBS:
            jobs.append((compute_digest(hashlib.sha256(b"model").hexdigest(), None), *INTERRUPTED_JOBS[name]))
        for model_digest, format, job_name, file_names in jobs:
            paths = [Path("images", file_name).resolve() for file_name in file_names]
            old = [
                (f"{RECORDED_WORKING_DIRECTORY}/images/{path.name}", [tuple(*states[path.name])])
                for path in paths
            ]
            new = [(str(p), [(p.stat().st_size, p.stat().st_mtime_ns, p.stat().st_ctime_ns)]) for p in paths]
            keys = [
                compute_digest("0.1.0", model_digest, settings, format, job_name, files)
                for files in (new, old)
            ]
            updates = (f"UPDATE {table} SET key = ? WHERE key = ?" for table in ("results", "parts"))
            assert sum(database.execute(update, keys).rowcount for update in updates) == 1
        database.execute(
            "UPDATE results SET sources = replace(sources, ?, ?)",
            (RECORDED_WORKING_DIRECTORY, str(Path.cwd())),
        )


@pytest.fixture
def run_on_fixture(run_command, detector, make_detector, tmp_path):
    """Returns the output and the number of tiles predicted."""
    detector.network = make_detector().network
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)

    for name in COMMANDS:
        relocate_manifest(name)

    def run(name, arguments=None):
        detector.network.batch_sizes.clear()
        output = run_command(f"predict model {arguments or COMMANDS[name]} --out {name}").stdout
        return output, sum(detector.network.batch_sizes)

    return run


def read_outputs(directory):
    paths = (path for path in Path(directory).rglob("*.*") if ".d2q" not in path.parts)
    return {path.name: read_polygons(path) if path.suffix == ".gpkg" else path.read_bytes() for path in paths}


def read_polygons(path):
    """Normalized, because the test network's first corner depends on OpenCV's version."""
    polygons = shapely.normalize(shapely.from_wkb(pyogrio.raw.read(path)[2]))
    return shapely.to_wkt(polygons, rounding_precision=2).tolist()


@pytest.mark.parametrize("name", ["default", "gpkg", "coco", "yolo"])
def test_finished_directory_needs_no_prediction(run_on_fixture, name):
    expected = read_outputs(name)
    assert run_on_fixture(name)[1] == 0
    actual = read_outputs(name)
    if name == "gpkg":  # the objects of a mosaic are now in the order of their images
        assert sorted(actual["detections.gpkg"]) == sorted(expected["detections.gpkg"])
        assert b'"site","ship",10,' in actual["counts.csv"]
    else:
        assert actual == expected


@pytest.mark.parametrize("name", INTERRUPTED_JOBS)
def test_interrupted_directory_resumes(run_on_fixture, name):
    assert run_on_fixture(name)[1] == 70 - 48
    run_on_fixture("uninterrupted", COMMANDS[name])
    actual, expected = read_outputs(name), read_outputs("uninterrupted")
    if name == "interrupted-scene":  # release 0.1.0 wrote this file, with rings that start at another corner
        for outputs, directory in ((actual, name), (expected, "uninterrupted")):
            _, _, geometries, columns = pyogrio.raw.read(f"{directory}/chip.geojson")
            polygons = shapely.normalize(shapely.from_wkb(geometries))
            outputs["chip.geojson"] = polygons.tolist(), [column.tolist() for column in columns]
    assert actual == expected


@pytest.mark.parametrize(
    ("name", "options", "expected_count"),
    [
        ("default", "", 2 + 15),
        ("chips", "", 18 + 15),
        ("gpkg", "--format gpkg --aoi aoi.geojson", 10 + 10),
        ("gpkg", "--format gpkg --aoi aoi.geojson --min-score 1", 10),
        ("coco", "--format coco", 2 + 15),
        ("yolo", "--format yolo", 2 + 15),
    ],
)
def test_new_image_keeps_earlier_results(run_on_fixture, name, options, expected_count):
    before = read_outputs(name)
    if name != "gpkg":
        Path("images/chip.tif").unlink()
    output, tile_count = run_on_fixture(name, f"images/scene.tif {options}")
    assert f" {expected_count} object(s)" in f" {output.splitlines()[-1]}" and tile_count <= 70
    after = read_outputs(name)
    shared_files = {"detections.gpkg", "counts.csv", "detections.json", "coco_results.json"}
    assert all(after[file_name] == before[file_name] for file_name in before.keys() - shared_files)


def test_chips_that_are_requested_again_become_a_mosaic(run_on_fixture):
    assert "15 object(s)" in run_on_fixture("chips")[0]  # format 2 counted 3 of them in both chips


def test_layer_is_preserved_when_its_source_image_is_missing(run_on_fixture):
    Path("images/west.tif").unlink()
    before = read_outputs("gpkg")
    with pytest.raises(UserError, match="is missing or has changed"):
        run_on_fixture("gpkg", "images/scene.tif --format gpkg --aoi aoi.geojson")
    assert read_outputs("gpkg") == before
