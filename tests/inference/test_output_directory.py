"""The output directory: overwrite protection, incremental results, and reading results back."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from d2q.data import load_dataset
from d2q.data.formats.dota import format_dota_labels
from d2q.data.raster.geotiff import write_geotiff
from d2q.errors import UserError
from d2q.evaluation import read_results
from d2q.filesystem.output_directory import OutputDirectory
from d2q.results import writers


def read_all_files(directory="out"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_output_files(directory="out"):
    return {path.name: data for path, data in read_all_files(directory).items() if ".d2q" not in path.parts}


@pytest.mark.parametrize(
    ("format", "name", "text"),
    [
        ("dota", "Task1_ship.txt", "a 0.5 1 1 9 1 9 9 1 9\n"),
        ("dota", "Task1_plane.txt", "a 0.5 1 1 9 1 9 9 1 9\n"),
        ("coco", "detections.json", "[]"),
        ("yolo", "classes.yaml", "names: [a]"),
        ("yolo", "map.txt", ""),
        ("gpkg", "detections.gpkg", "a layer"),
        ("geojson", "pictures/map.jpg", "a photograph"),
    ],
)
def test_unrecorded_file_raises_before_inference(predict_samples, detector, format, name, text):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text(text)
    before, arguments = read_all_files(), f"images/map.tif --out out --format {format} --draw"
    with pytest.raises(UserError, match=f"{name}.*--overwrite"):
        predict_samples(arguments)
    assert read_all_files() == before and not detector.network.batch_sizes
    predict_samples(f"{arguments} --overwrite")
    assert read_output_files().get(Path(name).name) != text.encode()


@pytest.mark.parametrize(("format", "name"), [("dota", "Task1_ship.txt"), ("geojson", "map.geojson")])
def test_modified_output_needs_overwrite(predict_samples, format, name):
    predict_samples(arguments := f"images/map.tif --out out --format {format}")
    original = read_output_files()
    Path("out", name).write_bytes(original[name].replace(b"0.", b"0.0", 1))
    corrected = read_output_files()
    with pytest.raises(UserError, match="has changed since"):
        predict_samples(arguments)
    assert read_output_files() == corrected
    predict_samples(f"{arguments} --overwrite")
    assert read_output_files() == original


@pytest.mark.parametrize("format", ["dota", "coco", "yolo"])
def test_new_images_are_appended(predict_samples, format):
    predict_samples(f"images --out single_run --format {format}")
    for image in ("images/map.tif", "images/a_nested"):
        predict_samples(f"{image} --out out --format {format}")
    assert read_output_files().keys() == read_output_files("single_run").keys()
    if format == "coco":
        assert len(COCO("out/detections.json").anns) == 4
    elif format == "dota":
        actual, expected = (read_results(Path(name)).scene_indices.tolist() for name in ("out", "single_run"))
        assert actual == expected


def test_deleted_outputs_are_not_restored(predict_samples):
    predict_samples("images/map.tif --out out --format dota")
    for path in Path("out").glob("Task1*"):
        path.unlink()
    predict_samples("images/a_nested --out out --format dota")
    assert read_results(Path("out")).scene_names == ("plain.v2",)


def test_different_model_must_replace_all_results(predict_samples, detector, make_detector):
    predict_samples("images --out out --format dota --draw")
    before, detector.network = read_output_files(), make_detector(class_names=("boat", "van")).network
    with pytest.raises(UserError, match="another model"):
        predict_samples("images/map.tif --out out --format dota", "other-model")
    assert read_output_files() == before
    predict_samples("images --out out --format dota", "other-model")
    assert sorted(read_output_files()) == ["Task1_boat.txt", "Task1_van.txt"]


def test_write_failure_preserves_previous_outputs(predict_samples, monkeypatch):
    predict_samples("images --out out --format dota")
    before = read_output_files()

    def raise_disk_full(results, directory):
        (directory / "Task1_ship.txt").write_text("half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(writers, "write_results", raise_disk_full)
        predict_samples("images --out out --format dota --min-score 0.9")
    assert read_output_files() == before and not list(Path("out").rglob("partial*"))
    predict_samples("images --out out --format dota --min-score 0.9")
    assert read_output_files() != before


def test_truncated_geotiff_write_raises_user_error(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, limits[1]))
        with pytest.raises(UserError, match="disk may be full"):
            write_geotiff(
                tmp_path / "a.tif", (300, 300), [((0, 0), pixels)], None, (), count=3, dtype="uint8"
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("format", ["dota", "coco", "geojson", "gpkg"])
def test_non_utf8_file_name_is_percent_encoded(predict_samples, format):
    Path("images/map.tif").rename(os.fsdecode(b"images/caf\xe9.tif"))
    shutil.rmtree("images/a_nested")
    assert "2 object(s)" in predict_samples(f"images --out out --format {format}").stdout
    assert any(b"caf%E9" in name.encode() + data for name, data in read_output_files().items())


def test_skipped_files_are_logged(predict_samples, log_messages):
    for name in ("ortho.ecw", "README.md", "map.tfw.txt"):
        Path("images", name).write_text("x")
    predict_samples("images --out out")
    assert [message.rpartition(": ")[2] for message in log_messages] == ["images/ortho.ecw"]


@pytest.fixture
def labeled_dataset(predict_samples, sample_boxes):
    Path("data/val/labelTxt").mkdir(parents=True)
    shutil.copytree("images", "data/val/images", ignore=shutil.ignore_patterns("a_nested"))
    Path("data/val/labelTxt/map.txt").write_text(format_dota_labels(sample_boxes, ["ship", "../car"]))


@pytest.mark.parametrize("format", ["dota", "geojson", "gpkg", "coco", "yolo"])
def test_score_command_reads_every_format(predict_samples, labeled_dataset, run_command, format):
    predict_samples(f"data/val/images --out out --format {format}")
    metrics = json.loads(run_command("score out data --json").stdout)
    assert (metrics["classes"], metrics["AP75"]) == ({"../car": 100, "ship": 100}, 100)


def test_coco_ids_match_the_converted_dataset(predict_samples, labeled_dataset, run_command):
    shutil.copy("images/a_nested/plain.v2.png", "data/val/images/a.png")
    Path("data/val/labelTxt/a.txt").write_text("1 1 9 1 9 9 1 9 aircraft")
    run_command("convert data coco --to coco")
    ground_truth = COCO("coco/val/annotations.json")
    for data in ("data", "coco"):
        predict_samples(f"{data}/val/images/map.tif --out results-{data} --format coco")
        for item in ground_truth.loadRes(f"results-{data}/coco_results.json").anns.values():
            (label,) = ground_truth.loadAnns(
                ground_truth.getAnnIds([item["image_id"]], [item["category_id"]])
            )
            assert item["bbox"] == pytest.approx(label["bbox"], abs=3)


def test_only_modified_outputs_are_loaded_as_labels(predict_samples):
    predict_samples("images/map.tif --out images/results --draw")
    assert not any(scene.is_labeled for scenes in load_dataset("images").splits.values() for scene in scenes)
    layer = json.loads(Path("images/results/map.geojson").read_text())
    Path("images/results/map.geojson").write_text(json.dumps(layer | {"features": layer["features"][:1]}))
    assert [len(scene.labels) for scene in load_dataset("images").splits["train"]] == [1]


def test_unmodified_yolo_output_is_not_a_background_label(predict_samples):
    shutil.copy("images/a_nested/plain.v2.png", "images/a.png")
    shutil.rmtree("images/a_nested")
    predict_samples("images/map.tif --out labels --format yolo")
    Path("labels/a.txt").write_text("0 .1 .1 .5 .1 .5 .3 .1 .3")
    assert [scene.name for scene in load_dataset(".").splits["train"]] == ["a"]


def test_output_of_another_command_needs_overwrite(tmp_path):
    def write_counts(command, overwrite=False):
        with (
            OutputDirectory(tmp_path, command, overwrite) as directory,
            directory.stage_outputs() as staging_directory,
        ):
            (staging_directory / "counts.csv").write_text(command)

    write_counts("predict")
    with pytest.raises(UserError, match="is a result of `d2q predict`"):
        write_counts("change")
    assert (tmp_path / "counts.csv").read_text() == "predict"
    write_counts("change", overwrite=True)
    write_counts("change")
    with pytest.raises(UserError, match="is a result of `d2q change`"):
        write_counts("predict")
