"""Generate a labeled synthetic scene from a seed."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from d2q.data.tiling.grid import Image
from d2q.geometry.boxes import FloatArray, convert_boxes_to_corners
from projects.Pretraining.scenes import clutter, procedural_classes, sensors, structures, vehicles
from projects.Pretraining.scenes.layout import Layout, SceneObject
from projects.Pretraining.scenes.scene_random import SceneRandom
from projects.Pretraining.scenes.templates import SUPERSAMPLING_FACTOR, CategorySpec
from projects.Pretraining.scenes.terrain import generate_terrain

CATEGORY_SPECS = vehicles.CATEGORY_SPECS | structures.CATEGORY_SPECS | procedural_classes.CATEGORY_SPECS
_MERGED_CATEGORIES = {
    "car": ("pickup", "van"),
    "truck": ("bus", "tank-truck", "trailer"),
    "ship": ("motorboat", "sailboat", "container-ship", "bulk-carrier", "oil-tanker", "warship", "barge"),
    "plane": ("airliner", "turboprop", "light-plane", "fighter"),
}
_CATEGORY_CLASSES = {name: name for name in CATEGORY_SPECS} | {
    category: name for name, categories in _MERGED_CATEGORIES.items() for category in categories
}
CLASS_NAMES = tuple(dict.fromkeys(_CATEGORY_CLASSES.values()))
HEADING_CLASSES = ("car", "truck", "ship", "plane", "helicopter")
NO_HEADING_OFFSET = len(CLASS_NAMES)  # added to the label of a real object, whose front is unknown
LABEL_MARGIN = 1.0  # px per side. Annotators draw around an object's blurred edge.
SENSOR_PROBABILITIES = {
    sensors.simulate_optical: 0.85,
    sensors.simulate_radar: 0.1,
    sensors.simulate_thermal: 0.05,
}
MAX_LENGTH_FRACTION = 0.4  # of the scene's side
# Relative sampling weights. Cars are by far the most common class in real datasets.
_CATEGORY_WEIGHTS = {
    name: 0.2 if name in procedural_classes.CATEGORY_SPECS else 1.0 for name in CATEGORY_SPECS
}
_CATEGORY_WEIGHTS |= {"car": 4, "truck": 2, "motorboat": 2, "storage-tank": 3, "tennis-court": 1.5}
# The maximum number of unlabeled groups in a scene of 448 px.
_CLUTTER_GROUP_COUNTS = (clutter.BUILDING_SPEC, 7), (clutter.SHED_SPEC, 3), (clutter.DEBRIS_SPEC, 8)


class LabeledImage(NamedTuple):
    name: str
    image: Image  # [H, W, 3], RGB
    corners: FloatArray  # [N, 4, 2], with the front edge first
    labels: NDArray[np.int64]  # [N], indices into CLASS_NAMES


def generate_scene(seed: int | str, size: int, ground: LabeledImage | None = None) -> LabeledImage:
    """Generate a square scene of `size` px. The result depends only on the arguments.

    `ground` is a real image of that size to draw on. Its objects keep their labels unless they are covered.
    """
    rng = SceneRandom(seed)
    (sensor,) = rng.choices(list(SENSOR_PROBABILITIES), list(SENSOR_PROBABILITIES.values()))
    sensor = sensors.simulate_optical if ground else sensor
    has_water = rng.sample_bernoulli(0.9 if sensor is sensors.simulate_radar else 0.3)
    water_fraction = min(1, rng.uniform(0.4, 1.15)) if has_water else 0
    terrain = generate_terrain(rng, size, water_fraction, ground.image if ground else None)
    # Radar blur merges dense objects, and real ground has objects already.
    density = 0.6 if ground or sensor is sensors.simulate_radar else 1
    groups = _sample_groups(rng, size, water_fraction, density)
    if sensor is sensors.simulate_radar:
        groups = [
            (length, name if _is_visible_on_radar(name, spec) else "", spec) for length, name, spec in groups
        ]
    layout, labels = Layout(rng, terrain), []
    if ground:
        for polygon in ground.corners.astype(np.int32):
            cv2.fillConvexPoly(layout.occupancy_mask, polygon, (1,))
    objects: list[SceneObject] = []
    clutter_objects: list[SceneObject] = []
    for length, name, spec in sorted(groups, key=lambda group: -group[0]):
        placed = layout.place_group(spec, length)
        (objects if name else clutter_objects).extend(placed)
        labels += [CLASS_NAMES.index(_CATEGORY_CLASSES[name])] * len(placed) if name else []
    trees: list[SceneObject] = []
    for _ in range(0 if ground else rng.randint(0, 4)):
        length = rng.sample_log_uniform(*clutter.TREE_SPEC.length_range)
        trees += layout.place_group(clutter.TREE_SPEC, length, allow_overlap=True)

    canvas = cv2.resize(terrain.surface, (size * SUPERSAMPLING_FACTOR,) * 2, interpolation=cv2.INTER_NEAREST)
    backgrounds = [SceneObject(template.background, box) for template, box in objects if template.background]
    for template, box in [*layout.parking_areas, *backgrounds, *clutter_objects, *objects, *trees]:
        template.draw_on_canvas(canvas, box)
    surface = np.asarray(cv2.resize(canvas, (size, size), interpolation=cv2.INTER_AREA), np.uint8)
    boxes = np.reshape([box for _, box in objects], (-1, 5))
    boxes[:, 2:4] += 2 * LABEL_MARGIN
    corners = np.roll(convert_boxes_to_corners(boxes), -1, axis=1)  # a template's front is at u = 1
    if ground:
        x, y = ground.corners.mean(axis=1).astype(int).clip(0, size - 1).T
        is_visible = (surface[y, x, :3] == ground.image[y, x]).all(axis=1)
        corners = np.concatenate([corners, ground.corners[is_visible]])
        labels += ground.labels[is_visible].tolist()
    image = sensor(rng, surface, terrain.is_water)
    return LabeledImage(f"synthetic-{seed}", image, corners, np.array(labels, np.int64))


def _sample_groups(
    rng: SceneRandom, size: int, water_fraction: float, density: float
) -> list[tuple[float, str, CategorySpec]]:
    """Sample (length in px, category, spec) for each object group. Clutter has an empty category."""
    area = density * (size / 448) ** 2
    priors = {"land": 1 - water_fraction, "water": 3 * water_fraction, "any": 1 - water_fraction / 2}
    weights = [
        weight * priors[CATEGORY_SPECS[name].surface_type] for name, weight in _CATEGORY_WEIGHTS.items()
    ]
    names = rng.choices(list(CATEGORY_SPECS), weights, k=round(area * rng.uniform(9, 20)))
    groups = [(name, CATEGORY_SPECS[name]) for name in names]
    for spec, max_count in _CLUTTER_GROUP_COUNTS:
        groups += [("", spec)] * round(area * max_count * rng.random() * (1 - 0.85 * water_fraction))
    return [(_sample_length(rng, spec, MAX_LENGTH_FRACTION * size), name, spec) for name, spec in groups]


def _is_visible_on_radar(name: str, spec: CategorySpec) -> bool:
    """Return whether the class is recognizable in a radar image. Other classes become clutter."""
    is_vessel = spec.surface_type == "water" and name != "jetty"
    return is_vessel or name in ("airliner", "fighter", "storage-tank")


def _sample_length(rng: SceneRandom, spec: CategorySpec, max_length: float) -> float:
    """Sample a length in px, biased towards small objects, which are harder to detect."""
    low, high = (min(length, max_length) for length in spec.length_range)
    return low * (high / low) ** rng.triangular(0, 1, 0.2)
