"""Evaluation during training, `d2q eval` and `d2q predict` produce the same detections."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from affine import Affine
from detectron2.config import instantiate

from d2q import Detector
from d2q.data.formats.dota import format_dota_labels
from d2q.data.tiling.grid import Tiling
from d2q.demo import generate_scene
from d2q.demo.sprites import CATEGORY_SPECS, Sprite
from d2q.engine.launch import TrainingJob
from d2q.evaluation import read_results
from d2q.geometry.boxes import convert_boxes_to_corners
from d2q.inference.image_task import Tile
from d2q.serialization.detector import load_detector, save_detector

RELEASED_MODEL = Path(__file__).parents[1] / "released" / "1" / "demo.safetensors"


def save_scene(root, name, pixels, corners, names, gsd=0.3, **profile):
    """Write a GeoTIFF and its labels. Scenes in one directory have disjoint footprints."""
    for directory in ("images", "labelTxt"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    transform = Affine(gsd, 0, 500_000, 0, -gsd, 4_000_000 + 5000 * len(list((root / "images").iterdir())))
    shape = (*pixels.shape[1::-1], 3)
    with rasterio.open(
        root / "images" / f"{name}.tif",
        "w",
        "GTiff",
        *shape,
        "EPSG:32633",
        transform,
        pixels.dtype,
        **profile,
    ) as file:
        file.write(pixels.transpose(2, 0, 1))
    (root / "labelTxt" / f"{name}.txt").write_text(format_dota_labels(corners, names))


def generate_parking_lot(rng):
    image, boxes = np.full((250, 250, 3), 100, np.uint8), []
    for x, y in np.mgrid[4:230:27, 4:240:17].reshape(2, -1).T:
        CATEGORY_SPECS["car"].draw_sprite(sprite := Sprite(18, 8), rng)
        car = sprite.downsample_pixels()
        image[y : y + 8, x : x + 18] = car[..., :3] + (255 - car[..., 3:]) * (100 / 255)
        boxes.append([x + 9, y + 4, 18, 8, 0])
    return image, convert_boxes_to_corners(boxes), ["car"] * len(boxes)


def test_detections_match_with_mixed_gsd_nodata_retiling_and_multiple_scales(
    tmp_path, d2q_command, monkeypatch
):
    rng, root, model = np.random.default_rng(0), tmp_path / "data", tmp_path / "model.safetensors"
    save_scene(root / "val", "park", *generate_parking_lot(rng))
    image, corners, names = generate_scene(rng, 400, 300)
    low_resolution = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    save_scene(root / "val", "coarse", low_resolution, corners / 2, names, gsd=0.6)
    uint16_image = image.astype(np.uint16) * 8
    uint16_image[:, 260:] = 9
    save_scene(root / "val", "uint16", uint16_image, corners, names, nodata=9)
    network, card = load_detector(RELEASED_MODEL)
    save_detector(model, network, replace(card, gsd=0.3, tiling=Tiling(256, 64, (1, 0.6))))

    subdivided_tiles, subdivide_tile = [], Tile.subdivide_tile
    monkeypatch.setattr(
        Tile, "subdivide_tile", lambda tile: subdivided_tiles.append(tile) or subdivide_tile(tile)
    )
    overrides = [f"data.root={root}", f"train.init_checkpoint={model}", f"train.output_dir={tmp_path}"]
    TrainingJob("tiny", overrides, eval_only=True).launch_workers()
    assert subdivided_tiles
    evaluation = d2q_command("eval", model, root, "--out", tmp_path / "evaluated", "--json")
    options = ["--out", tmp_path / "predicted", "--format", "dota", "--min-score", "0.01"]
    predicted = d2q_command("predict", model, root / "val" / "images", *options)
    assert "Resampling" in predicted.stderr and "from 0.6 m pixels to the model's 0.3 m" in predicted.stderr

    result_paths = ("eval/Task1.zip", "evaluated/Task1.zip", "predicted")
    expected, *actual_results = (read_results(tmp_path / path).group_by_scene() for path in result_paths)
    assert len(expected["park"]) > 110 and len(expected["coarse"]) and len(expected["uint16"])
    for actual in actual_results:
        for name, detections in expected.items():
            np.testing.assert_allclose(actual[name].corners, detections.corners, atol=0.02)
            np.testing.assert_allclose(actual[name].scores, detections.scores, atol=1e-4)
    assert json.loads(evaluation.stdout)["mAP"] == pytest.approx(
        json.loads((tmp_path / "eval/scores.json").read_text())["mAP"]
    )
    assert f"{model}, on the val split of {root}" in (tmp_path / "eval" / "report.html").read_text()


@pytest.fixture
def make_resolution_job(tmp_path, make_job):
    """Build a job on scenes that are tagged with `gsds` and resized by `scales`."""

    def build_job(gsds, scales, config=None):
        rng = np.random.default_rng(0)
        for index, (gsd, scale) in enumerate(zip(gsds, scales, strict=True)):
            image, corners, names = generate_scene(rng, 320, 320)
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            save_scene(tmp_path / "data" / "train", f"s{index}", image, corners * scale, names, gsd)
        overrides = [f"data.root={tmp_path / 'data'}", "data.test_split=train", "data.version=null"]
        return TrainingJob(config, overrides) if config else make_job(tmp_path / "run", *overrides)

    return build_job


@pytest.mark.parametrize(
    ("gsds", "scales", "config", "expected"),
    [
        ([0.3, 0.3, 1.2], [1, 1, 0.25], None, 0.3),
        ([0.3, 0.3, 1.2], [1, 1, 1], None, None),
        ([0.3, 0.3, 0.3], [1, 1, 0.25], None, 0.3),
        ([0.3, 0.3, 1.2], [1, 1, 0.25], "ablation_5_dynamic", None),
    ],
    ids=["lower variance", "higher variance", "single gsd", "paper config"],
)
def test_scenes_are_resampled_if_it_reduces_object_size_variance(
    make_resolution_job, gsds, scales, config, expected
):
    card = instantiate(make_resolution_job(gsds, scales, config).config.data).card
    assert card.gsd == (expected and pytest.approx(expected, rel=0.001))


@pytest.mark.parametrize("crop_size", [128, None])
def test_low_resolution_scene_is_upsampled_for_training(make_resolution_job, crop_size):
    config = make_resolution_job([0.3, 0.3, 1.2], [1, 1, 0.25]).config
    config.data.crop_size = crop_size
    tiles = instantiate(config.dataloader.train.dataset).tiles
    sides = {(tile.scene.name, tile.window[2]) for tile in map(tiles.__getitem__, range(len(tiles)))}
    assert sides == {("s0", 128), ("s1", 128), ("s2", 32)}


def test_contrast_stretch_is_saved_and_shared_by_training_and_prediction(make_job, tmp_path, monkeypatch):
    image, corners, names = generate_scene(np.random.default_rng(0), 256, 256)
    for index, pixels in enumerate([image, image.astype(np.uint16) * 8, image.astype(np.float32) / 255]):
        save_scene(tmp_path / "data" / "train", f"s{index}", pixels, corners, names)
    training_job = make_job(
        tmp_path / "run", f"data.root={tmp_path / 'data'}", "data.test_split=train", "train.max_iter=1"
    )
    training_job.launch_workers()
    detector = Detector.load(tmp_path / "run" / "model.safetensors")
    low, high = np.percentile(image[..., 0], (0.5, 99.5))
    first_band_ranges = sorted(stretch[0] for stretch in detector.card.radiometry.stretches)
    np.testing.assert_allclose(first_band_ranges, [(low / 255, high / 255), (8 * low, 8 * high)], rtol=1e-5)
    cached = instantiate(training_job.config.data).cache.open(tmp_path / "data/train/images/s1.tif")[:, :]
    tile_pixels, record = [], Tile.record_detections
    monkeypatch.setattr(
        Tile,
        "record_detections",
        lambda tile, detections: tile_pixels.append(tile.pixels) or record(tile, detections),
    )
    detector(image[:128, :128].astype(np.uint16) * 8)
    assert np.array_equal(tile_pixels[0], cached[:128, :128])


def test_evaluation_takes_flips_and_scales_from_the_config(tmp_path):
    image, corners, names = generate_scene(np.random.default_rng(0), 256, 256)
    save_scene(tmp_path / "data" / "val", "scene", image, corners, names)
    paths = [f"data.root={tmp_path / 'data'}", f"train.init_checkpoint={RELEASED_MODEL}"]
    options = ["dataloader.test.mapper.flips=true", "data.scales=0.8", f"train.output_dir={tmp_path}"]
    TrainingJob("tiny", [*paths, *options], eval_only=True).launch_workers()
    actual = np.sort(read_results(tmp_path / "eval/Task1.zip").group_by_scene()["scene"].scores)[::-1][:5]
    expected, without_flips = (
        Detector.load(RELEASED_MODEL, flips=flips)(image, 0.01, [0.8]).scores[:5] for flips in (True, False)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert not np.allclose(actual, without_flips, atol=1e-3)


def test_cached_detector_is_invalidated_when_weights_are_loaded(make_job, tmp_path):
    config = make_job(tmp_path).config
    model, inputs = instantiate(config.model).eval(), next(iter(instantiate(config.dataloader.test)))[:1]
    inputs[0]["min_score"] = 0
    initial_score = model(inputs)[0]["instances"].scores.max()
    model.load_state_dict(
        {key: weight + 2 * ("class_head.bias" in key) for key, weight in model.state_dict().items()}
    )
    assert model(inputs)[0]["instances"].scores.max() > 2 * initial_score
