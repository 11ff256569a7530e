import cv2
import numpy as np
import shapely

from d2q.demo import CLASS_NAMES, generate_dataset, generate_scene
from d2q.demo.scene import _SceneBuilder
from d2q.geometry.boxes import convert_boxes_to_corners, convert_corners_to_boxes


def read_files(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.*")}


def test_dataset_is_deterministic_and_has_no_duplicates(tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        generate_dataset(tmp_path / name, 2, 1, seed=seed, size=256)
    first = read_files(tmp_path / "first")
    assert {"train/images/train0001.png", "val/labelTxt/val0000.txt"} < set(first)
    assert first == read_files(tmp_path / "again")
    assert len({*first.values(), *read_files(tmp_path / "other").values()}) == 12


def test_objects_are_disjoint_in_bounds_and_cover_classes_sizes_and_angles():
    image, corners, names = generate_scene(np.random.default_rng(0), 1100, 900)
    _, _, lengths, _, angles = convert_corners_to_boxes(corners).T
    polygons = shapely.polygons(corners)
    assert image.shape == (900, 1100, 3)
    assert set(names) == set(CLASS_NAMES)
    assert 11.99 < lengths.min() < 20
    assert 90 < lengths.max() < 120.01
    assert np.histogram(angles, 6, (-np.pi / 2, np.pi / 2))[0].all()
    assert shapely.box(0, 0, 1100, 900).contains(polygons).all()
    assert shapely.union_all(polygons).area > 0.999 * shapely.area(polygons).sum()


def test_rendered_sprite_matches_its_box():
    builder = _SceneBuilder(np.random.default_rng(0), 100, 100)
    builder.image[:] = 0
    builder._composite_sprite(
        np.full((12, 40, 4), 255, np.uint8), convert_boxes_to_corners([50.3, 41.8, 40, 12, 0.6])[0], height=0
    )
    moments = cv2.moments(builder.image[..., 0] / 255)
    center = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    angle = np.arctan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2
    np.testing.assert_allclose([*center, angle, moments["m00"] / 480], [50.3, 41.8, 0.6, 1], atol=0.03)
