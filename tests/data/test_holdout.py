import itertools
import shutil

import numpy as np
import pytest
import shapely
from affine import Affine
from rasterio import warp

from d2q.data import create_holdout_split, load_dataset
from d2q.data.formats.dota import format_dota_labels
from d2q.data.formats.regions import rasterize_region
from d2q.data.tiling.grid import Tiling, compute_in_region_mask
from d2q.data.tiling.names import parse_tile_name
from d2q.data.tools.check import inspect_dataset
from d2q.data.tools.split import write_tiles
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners

SIZE = (1200, 600)


def get_names(scenes):
    return {scene.name for scene in scenes}


def load_training_scenes(root):
    return load_dataset(root).splits["train"]


@pytest.fixture
def large_scene_root(file_factory):
    x, y = np.mgrid[30:1200:50, 30:600:50].reshape(2, -1)
    boxes = np.column_stack([x, y, np.full((len(x), 2), (36, 14)), np.arange(len(x))])
    file_factory.write_dota(
        "big", format_dota_labels(convert_boxes_to_corners(boxes), ["car"] * len(x)), size=SIZE
    )
    return file_factory.root


def test_scene_holdout_is_seeded_and_keeps_every_class_in_training(file_factory):
    for index in range(20):
        file_factory.write_dota(str(index), f"1 1 9 1 9 9 1 9 {'car' if index else 'rare'}", size=(16, 16))
    scenes = load_training_scenes(file_factory.root)
    splits = [create_holdout_split(scenes, seed=seed) for seed in range(20)]
    for train, validation in splits:
        assert (
            len(validation) == 3
            and get_names(train) == get_names(scenes) - get_names(validation)
            and "0" in get_names(train)
        )
    assert (
        get_names(create_holdout_split(scenes[::-1])[1]) == get_names(splits[0][1]) != get_names(splits[1][1])
    )


def test_tiles_and_copies_are_assigned_to_one_split(file_factory):
    for index in range(4):
        for stem in (f"t__{index}__64__0___0", f"t__{index}__64__32___0", f"c{index}", f"c{index} copy"):
            file_factory.write_dota(stem, size=(64, 64))
        shutil.copy(
            file_factory.root / f"train/images/c{index}.png",
            file_factory.root / f"train/images/c{index} copy.png",
        )
    for seed in range(10):
        first, second = sorted(
            get_names(create_holdout_split(load_training_scenes(file_factory.root), seed=seed)[1])
        )
        assert second in (f"{first} copy", first.replace("__0___0", "__32___0"))


@pytest.mark.parametrize("seed", range(3))
def test_block_splits_are_disjoint_and_truncate_no_object(large_scene_root, seed):
    (scene,) = load_training_scenes(large_scene_root)
    (train,), (validation,) = create_holdout_split([scene], seed=seed)
    assert not (
        rasterize_region(train.region, 0, 0, *SIZE) & rasterize_region(validation.region, 0, 0, *SIZE)
    ).any()
    assert len(train.labels) + len(validation.labels) == len(scene.labels)
    assert len(validation.labels) / len(scene.labels) == pytest.approx(0.15, abs=0.04)
    assert compute_in_region_mask(train, SIZE).all() and compute_in_region_mask(validation, SIZE).all()


def test_blocks_are_inside_labeled_region(file_factory, large_scene_root):
    file_factory.write_text("train/images/big.region.wkt", shapely.box(0, 0, 605, 600).wkt)
    for (scene,) in create_holdout_split(load_training_scenes(large_scene_root)):
        assert (
            scene.region.bounds[2] <= 605 and len(scene.labels) and compute_in_region_mask(scene, SIZE).all()
        )


def test_splits_of_overlapping_tiles_are_disjoint(large_scene_root, tmp_path):
    write_tiles(load_dataset(large_scene_root), tmp_path / "tiles", Tiling(400, 150))
    masks = np.zeros((2, *SIZE[::-1]), bool)
    for mask, split in zip(
        masks, create_holdout_split(load_training_scenes(tmp_path / "tiles")), strict=True
    ):
        for scene in split:
            tile = parse_tile_name(scene.name)
            mask[tile.y : tile.y + 400, tile.x : tile.x + 400] |= rasterize_region(
                scene.region, 0, 0, 400, 400
            )
    assert not masks.all(axis=0).any() and masks[1].any() and masks.any(axis=0).mean() > 0.98


def test_single_object_raises_user_error(file_factory):
    file_factory.write_dota("a")
    with pytest.raises(UserError, match=r"too few objects.*data\.test_split=train"):
        create_holdout_split(load_training_scenes(file_factory.root))


@pytest.fixture
def write_raster(file_factory):
    """Writes a 400 px raster, offset by `x`, `y` px on a common grid, with a car every 50 px."""

    def write(x, y, split="train", crs="EPSG:32633"):
        transform = file_factory.UTM @ Affine.translation(x, y)
        if crs != "EPSG:32633":
            east, north = warp.transform(
                "EPSG:32633",
                crs,
                *zip(*(transform @ point for point in [(0, 0), (1, 0), (0, 1)]), strict=True),
            )
            transform = Affine(
                *(
                    value
                    for axis in (east, north)
                    for value in (axis[1] - axis[0], axis[2] - axis[0], axis[0])
                )
            )
        file_factory.write_geotiff(
            f"{split}/images/{x}_{y}.tif", file_factory.generate_noise(400, 400), transform=transform, crs=crs
        )
        centers = np.mgrid[25:400:50, 25:400:50].reshape(2, -1).T
        boxes = convert_boxes_to_corners(np.column_stack([centers, np.full((64, 3), (20, 10, 0.3))]))
        file_factory.write_text(f"{split}/labelTxt/{x}_{y}.txt", format_dota_labels(boxes, ["car"] * 64))

    return write


def compute_coverage(scenes):
    """Return the mask of the common grid that `scenes` cover, and their objects' centers on it."""
    coverage, object_centers = np.zeros((800, 20_000), bool), set()
    for scene in scenes:
        x, y = map(int, scene.name.split("_"))
        coverage[y : y + 400, x : x + 400] |= (
            True if scene.region is None else rasterize_region(scene.region, 0, 0, 400, 400)
        )
        object_centers |= set(map(tuple, (scene.corners.mean(axis=1) + np.array([x, y])).round().tolist()))
    return coverage, object_centers


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:3857"])
def test_overlapping_rasters_are_split_spatially(file_factory, write_raster, crs):
    for x, y in itertools.product((0, 200, 400), repeat=2):
        write_raster(x, y, crs=crs if x == 200 else "EPSG:32633")
    (train_mask, train_objects), (validation_mask, validation_objects) = map(
        compute_coverage, create_holdout_split(load_training_scenes(file_factory.root))
    )
    assert not (train_mask & validation_mask).any() and not train_objects & validation_objects
    assert len(train_objects | validation_objects) == 256 and 20 < len(validation_objects) < 60


def test_disjoint_raster_groups_are_held_out_without_regions(file_factory, write_raster):
    for x in range(0, 16_000, 2000):
        write_raster(x, 0)
        write_raster(x + 200, 0)
    train, validation = create_holdout_split(load_training_scenes(file_factory.root))
    assert len(validation) == 2 and not (compute_coverage(train)[0] & compute_coverage(validation)[0]).any()
    assert all(scene.region is None for scene in validation)


def test_check_reports_spatial_overlap_between_splits(file_factory, write_raster, tmp_path):
    for x, split in [(0, "train"), (200, "train"), (500, "val"), (600, "val"), (5000, "test")]:
        write_raster(x, 0, split)
    diagnostics = inspect_dataset(load_dataset(file_factory.root), Tiling(), tmp_path / "sheet.jpg")[
        "problems"
    ]
    ((kind, location),) = ((diagnostic["kind"], diagnostic["where"]) for diagnostic in diagnostics)
    assert kind == "shared-ground" and "500_0.tif overlaps" in location and location.endswith("200_0.tif")


def test_single_object_scenes_fall_back_to_scene_holdout(file_factory):
    for index, width in enumerate([200, 200, 200, 1100]):
        file_factory.write_dota(str(index), size=(width, 100))
    train, (validation,) = create_holdout_split(load_training_scenes(file_factory.root))
    assert len(train) == 3 and validation.region is None
