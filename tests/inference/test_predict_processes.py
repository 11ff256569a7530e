"""`d2q predict` in subprocesses: on several ranks, and when it is killed."""

import json
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import rasterio

from d2q.demo import generate_scene

MODEL_PATH = Path(__file__).parents[1] / "released" / "1" / "demo.safetensors"


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """An image that spans three shards, and two chips."""
    directory, scene = (
        tmp_path_factory.mktemp("images"),
        generate_scene(np.random.default_rng(0), 600, 600)[0],
    )
    profile = dict(crs="EPSG:32631", transform=rasterio.Affine(0.3, 0, 5e5, 0, -0.3, 5e6), dtype="uint8")
    for name, pixels in dict(a=np.tile(scene, (4, 5, 1))[:, :2600], b=scene[:300], c=scene[300:]).items():
        with rasterio.open(
            directory / f"{name}.tif", "w", "GTiff", *pixels.shape[1::-1], 3, **profile
        ) as file:
            file.write(pixels.transpose(2, 0, 1))
    return directory


@pytest.fixture(scope="module")
def build_arguments(image_directory):
    return lambda output_directory, *options: [
        "-m",
        "d2q",
        "predict",
        MODEL_PATH,
        image_directory,
        "--out",
        output_directory,
        "--device",
        "cpu",
        *options,
    ]


def read_geojson_files(output_directory):
    return {path.name: path.read_bytes() for path in output_directory.glob("*.geojson")}


@pytest.fixture(scope="module")
def single_process_outputs(build_arguments, tmp_path_factory):
    subprocess.run(
        [sys.executable, *build_arguments(output_directory := tmp_path_factory.mktemp("single_process"))],
        check=True,
    )
    assert len(json.loads(read_geojson_files(output_directory)["a.geojson"])["features"]) > 500
    return read_geojson_files(output_directory)


def count_saved_ranges(output_directory):
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"file:{output_directory}/.d2q/record.sqlite?mode=ro", uri=True)) as database,
    ):
        return database.execute("SELECT count(*) FROM parts").fetchone()[0]
    return 0


def test_killed_run_resumes_on_two_ranks_with_identical_output(
    build_arguments, single_process_outputs, tmp_path
):
    with subprocess.Popen([sys.executable, *build_arguments(tmp_path)]) as process:
        while process.poll() is None and not count_saved_ranges(tmp_path):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not read_geojson_files(tmp_path)
    result = subprocess.run(
        [sys.executable, *build_arguments(tmp_path, "--num-gpus", "2")], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.count("in 3 image(s)")) == (0, 1), result.stderr
    assert read_geojson_files(tmp_path) == single_process_outputs


def test_torchrun_reports_a_user_error_once(build_arguments, tmp_path):
    (tmp_path / "b.geojson").write_text("labels")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    result = subprocess.run([*launcher, *build_arguments(tmp_path)], capture_output=True, text=True)
    assert result.returncode and result.stderr.count("would be overwritten") == 1


def test_sigterm_removes_the_staging_directory(tmp_path, image_directory):
    (tmp_path / "data").mkdir()
    for name in "abcdefgh":
        (tmp_path / "data" / f"{name}.tif").symlink_to(image_directory / "a.tif")
    command = [sys.executable, "-m", "d2q", "split", tmp_path / "data", tmp_path / "out", "--overlap", "900"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(tmp_path.glob("out/.partial-*/*/images/*")):
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM and not list((tmp_path / "out").iterdir())


def test_prediction_does_not_import_dynamo_or_scipy(image_directory):
    code = "import sys, d2q; d2q.Detector.load(sys.argv[1], 'cpu')(sys.argv[2]); "
    code += (
        "import d2q.inference.batch.runner; print('torch._dynamo' in sys.modules or 'scipy' in sys.modules)"
    )
    assert (
        subprocess.check_output(
            [sys.executable, "-c", code, MODEL_PATH, image_directory / "b.tif"], text=True
        )
        == "False\n"
    )
