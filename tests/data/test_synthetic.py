import cv2
import numpy as np
import pytest
import shapely

from d2q.geometry.boxes import compute_signed_areas, convert_boxes_to_corners, convert_corners_to_boxes
from projects.Pretraining.scenes import scene as synthetic_scene
from projects.Pretraining.scenes import sensors
from projects.Pretraining.scenes.layout import Layout
from projects.Pretraining.scenes.scene import CATEGORY_SPECS, CLASS_NAMES, LabeledImage, generate_scene
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import SUPERSAMPLING_FACTOR, CategorySpec, ObjectTemplate
from projects.Pretraining.scenes.terrain import Terrain


@pytest.fixture(scope="module")
def scenes():
    return [generate_scene(seed, 448) for seed in range(24)]


@pytest.mark.parametrize("name", [name for name in CATEGORY_SPECS if name != "storage-tank"])
def test_template_fills_its_box(name):
    """Measure the extent of the drawn pixels in the box-local frame. A tank's wall may exceed its box."""
    rng, errors = SceneRandom(0), []
    for _ in range(6):
        template, angle = CATEGORY_SPECS[name].generate_template(rng), rng.uniform(0, 7)
        half_size = np.array([40, 40 / template.aspect_ratio])
        canvas = np.zeros((160 * SUPERSAMPLING_FACTOR,) * 2 + (4,), np.uint8)
        template.draw_on_canvas(canvas, [80.3, 79.6, *2 * half_size, angle])
        offsets = (np.argwhere(canvas.any(-1))[:, ::-1] + 0.5) / SUPERSAMPLING_FACTOR - (80.3, 79.6)
        local_points = offsets @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        errors.append([local_points.max(0) - half_size, -local_points.min(0) - half_size])
    assert np.abs(errors).max() < 1.5 and abs(np.mean(errors)) < 0.6


def test_scene_is_determined_by_seed(scenes):
    repeated = generate_scene(3, 448)
    assert np.array_equal(repeated.image, scenes[3].image) and np.array_equal(
        repeated.corners, scenes[3].corners
    )
    assert len({scene.image.tobytes() for scene in scenes}) == len(scenes)


def test_objects_are_in_bounds_and_rarely_overlap(scenes):
    overlapping = 0
    for scene in scenes:
        assert scene.image.shape == (448, 448, 3) and scene.image.dtype == np.uint8
        assert len(scene.labels) == len(scene.corners) and (compute_signed_areas(scene.corners) > 0).all()
        assert ((scene.corners.mean(1) >= 0) & (scene.corners.mean(1) <= 448)).all()
        boxes = shapely.polygons(scene.corners)
        overlap_fractions = shapely.area(shapely.intersection(boxes[:, None], boxes)) / shapely.area(boxes)
        overlapping += np.count_nonzero(overlap_fractions > 0.5) - len(boxes)
    assert overlapping < 0.01 * sum(len(scene.labels) for scene in scenes)


def test_scenes_vary_in_size_aspect_ratio_class_and_color(scenes):
    large = [generate_scene(seed, 1024) for seed in range(4)]
    corners = np.concatenate([scene.corners for scene in [*scenes, *large]])
    _, _, lengths, widths, _ = convert_corners_to_boxes(corners).T
    assert lengths.min() < 8 and lengths.max() > 200
    assert (lengths / widths).min() < 1.01 and (lengths / widths).max() > 8
    assert len(np.unique(np.concatenate([scene.labels for scene in scenes]))) > 0.8 * len(CLASS_NAMES)
    assert 2 < sum(np.ptp(scene.image, axis=2).max() == 0 for scene in scenes) < 14


@pytest.mark.parametrize(
    "sensor", [sensors.simulate_optical, sensors.simulate_radar, sensors.simulate_thermal]
)
def test_sensor_preserves_object_position(sensor):
    surface, shifts = np.full((96, 96, 4), (40, 40, 40, 0), np.uint8), []
    surface[38:58, 38:58] = 220, 220, 220, 0
    for seed in range(30):
        gray = sensor(SceneRandom(seed), surface, np.zeros((96, 96), bool))[24:72, 24:72].mean(-1)
        gray = cv2.blur(gray, (5, 5))
        is_object = np.abs(gray - gray[22:26, 22:26].mean()) < np.abs(gray - np.median(gray))
        shifts.append(np.argwhere(is_object).mean(0) - 23.5)
    assert np.abs(np.median(shifts, axis=0)).max() < 0.3


def test_some_ships_are_placed_along_shoreline():
    is_water = np.tile(np.arange(448) >= 200, (448, 1))
    terrain, shoreline_aligned_count = (
        Terrain(np.zeros((448, 448, 4), np.uint8), is_water, dominant_angle=0.5),
        0,
    )
    for seed in range(40):
        boxes = np.reshape(
            [box for _, box in Layout(SceneRandom(seed), terrain).place_group(CATEGORY_SPECS["barge"], 60)],
            (-1, 5),
        )
        x = convert_boxes_to_corners(boxes)[..., 0]
        assert (x > 199).all()
        shoreline_aligned_count += np.any((x.min(axis=1) < 205) & (np.abs(np.cos(boxes[:, 4])) < 0.01))
    assert 10 < shoreline_aligned_count < 30


def test_radar_scenes_label_only_recognizable_classes(monkeypatch):
    monkeypatch.setattr(synthetic_scene, "SENSOR_PROBABILITIES", {sensors.simulate_radar: 1})
    names = {CLASS_NAMES[label] for seed in range(12) for label in generate_scene(seed, 448).labels}
    assert "ship" in names and not {"car", "tennis-court", "jetty"} & names


def test_first_edge_of_a_label_is_the_drawn_front(monkeypatch):
    template = ObjectTemplate(2)
    template.add_rectangle(-1, 1, 1, (0, 0, 255))
    template.add_rectangle(0.5, 1, 1, (255, 0, 0))
    spec = CategorySpec(lambda _: template, (40, 40), "any", 4)
    monkeypatch.setattr(synthetic_scene, "_sample_groups", lambda *_: [(40, "car", spec)] * 4)
    monkeypatch.setattr(synthetic_scene, "SENSOR_PROBABILITIES", {lambda _, surface, __: surface[..., :3]: 1})
    scene = generate_scene(0, 448)
    x, y = (0.75 * scene.corners[:, :2].mean(1) + 0.25 * scene.corners.mean(1)).astype(int).T
    assert len(x) > 3 and np.mean((scene.image[y, x] == (255, 0, 0)).all(axis=1)) > 0.8


def test_real_ground_keeps_the_labels_of_uncovered_objects():
    centers = np.mgrid[16:448:64, 16:448:64].reshape(2, -1).T
    corners = convert_boxes_to_corners([[x, y, 8, 4, 0] for x, y in centers])
    label = CLASS_NAMES.index("animal")
    ground = LabeledImage("", np.full((448, 448, 3), 99, np.uint8), corners, np.full(len(corners), label))
    counts = [
        (generate_scene(seed, 448, ground).corners[:, None] == corners).all(axis=(2, 3)).sum()
        for seed in range(8)
    ]
    assert min(counts) < 25 < max(counts) <= len(corners)
