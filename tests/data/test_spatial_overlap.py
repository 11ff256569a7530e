"""Training and evaluation pixels are disjoint for file copies, tiles and overlapping rasters."""

import hashlib
import itertools
import json
import shutil
from dataclasses import asdict

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from rasterio import warp

from d2q.data import Dataset, Scene, create_holdout_split
from d2q.data.formats.regions import rasterize_region
from d2q.data.raster.digests import compute_image_digest
from d2q.data.raster.reader import read_image_size
from d2q.data.spatial_overlap import subtract_spatial_overlap
from d2q.data.splits import SplitSelection
from d2q.data.tiling.provenance import infer_tile_provenance
from d2q.data.training_record import TrainingRecord, count_objects, hold_out_unseen, select_unseen_scenes
from d2q.demo import generate_scene
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners

SIZE, STRIDE = 128, 64
CELLS = list(itertools.product(range(3), repeat=2))
ROBOFLOW_SUFFIX = "_png.rf." + "0123456789abcdef" * 2
NAME_PATTERNS = {
    "sahi": "{source}_7_{x}_{y}_{right}_{bottom}",
    "isaid": "{source}_{y}_{bottom}_{x}_{right}",
    "mmrotate": "{source}__128__{x}___{y}",
    "x and y": "{source}_x{x}_y{y}",
    "y and x": "{source}-{y}-{x}",
    "row and column": "{source}_r{row}c{column}",
}


def build_scene(path):
    """Build a scene with a car every 32 px."""
    width, height = read_image_size(path)
    centers = np.mgrid[16:width:32, 16:height:32].reshape(2, -1).T
    corners = convert_boxes_to_corners(np.column_stack([centers, np.full((len(centers), 3), (14, 8, 0.3))]))
    return Scene(path.stem, path, corners, np.zeros(len(centers), np.int64), np.zeros(len(centers), bool))


def get_mask(scene):
    width, height = read_image_size(scene.image)
    return (
        np.ones((height, width), bool)
        if scene.region is None
        else rasterize_region(scene.region, 0, 0, width, height)
    )


@pytest.fixture(scope="module")
def source_images():
    return [generate_scene(np.random.default_rng(seed), 256, 256)[0][:256, :256] for seed in range(3)]


@pytest.fixture
def write_tiles(file_factory, source_images):
    """Returns each JPEG tile's scene, by its source index, x and y."""

    def write(pattern, source_index, source=None, directory="train"):
        tiles = {}
        for column, row in CELLS:
            x, y = STRIDE * column, STRIDE * row
            fields = dict(x=x, y=y, right=x + SIZE, bottom=y + SIZE, row=row, column=column)
            name = pattern.format(source=source or f"site{'abc'[source_index]}", **fields)
            path = file_factory.make_path(f"{directory}/{name}.jpg")
            cv2.imwrite(path, source_images[source_index][y : y + SIZE, x : x + SIZE])
            tiles[source_index, x, y] = build_scene(path)
        return tiles

    return write


def compute_coverage(tiles, scenes):
    """`[source, y, x]`: the source pixels that `scenes`, which are among `tiles`, use."""
    positions, coverage = {tile.name: key for key, tile in tiles.items()}, np.zeros((3, 256, 256), bool)
    for scene in scenes:
        source_index, x, y = positions[scene.name]
        coverage[source_index, y : y + SIZE, x : x + SIZE] |= get_mask(scene)
    return coverage


@pytest.mark.parametrize("source_count", [1, 3])
@pytest.mark.parametrize("pattern", NAME_PATTERNS.values(), ids=NAME_PATTERNS)
def test_holdout_of_overlapping_tiles_is_disjoint_from_training(write_tiles, pattern, source_count):
    tiles = {key: tile for index in range(source_count) for key, tile in write_tiles(pattern, index).items()}
    train_mask, validation = (
        compute_coverage(tiles, split) for split in create_holdout_split(list(tiles.values()))
    )
    assert (
        not (train_mask & validation).any()
        and validation.any()
        and (train_mask | validation)[:source_count].mean() > 0.95
    )


@pytest.mark.parametrize("pattern", NAME_PATTERNS.values(), ids=NAME_PATTERNS)
def test_evaluation_tile_is_subtracted_from_neighbors(write_tiles, pattern):
    tiles = write_tiles(pattern, 0) | write_tiles(pattern, 1)
    evaluation_scene = tiles[0, 64, 0]
    remaining = subtract_spatial_overlap(
        [tile for tile in tiles.values() if tile is not evaluation_scene], [evaluation_scene]
    )
    train_mask, validation = compute_coverage(tiles, remaining), compute_coverage(tiles, [evaluation_scene])
    assert not (train_mask & validation).any() and (train_mask | validation)[:2].mean() > 0.99


def test_augmented_tiles_overlapping_evaluation_tile_are_dropped(write_tiles):
    tiles = write_tiles(NAME_PATTERNS["sahi"] + ROBOFLOW_SUFFIX, 0)
    evaluation_scene = tiles.pop((0, 0, 0))
    expected = [tile for (_, x, y), tile in tiles.items() if max(x, y) == SIZE]
    assert subtract_spatial_overlap(list(tiles.values()), [evaluation_scene]) == expected


def test_different_images_with_equal_names_do_not_overlap(write_tiles):
    train, val = (
        list(write_tiles(NAME_PATTERNS["mmrotate"], index, "1", split).values())
        for index, split in enumerate(["train", "val"])
    )
    assert subtract_spatial_overlap(train, val) == train


@pytest.mark.parametrize("pattern", ["cam_1_2_2023_{}", "flight_3_{}", "2024-05-{}"])
def test_numbered_photos_are_not_tiles(file_factory, source_images, pattern):
    paths = [file_factory.make_path(f"{pattern.format(1200 + index)}.png") for index in range(3)]
    for path, pixels in zip(paths, source_images, strict=True):
        cv2.imwrite(path, pixels)
    assert not any(origin.is_derived for origin in infer_tile_provenance(list(map(build_scene, paths))))


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326"])
def test_evaluation_raster_is_subtracted_except_for_nodata(file_factory, crs):
    train = build_scene(file_factory.write_geotiff("a.tif", file_factory.generate_noise(320, 320)))
    basis_points = [file_factory.UTM @ point for point in [(96, 64), (97, 64), (96, 65)]]
    axes = warp.transform("EPSG:32633", crs, *zip(*basis_points, strict=True))
    transform = Affine(*(value for axis in axes for value in (axis[1] - axis[0], axis[2] - axis[0], axis[0])))
    pixels = file_factory.generate_noise(128, 96).clip(1)
    pixels[:, 64:] = 0
    evaluation_scene = build_scene(
        file_factory.write_geotiff("b.tif", pixels, crs=crs, transform=transform, nodata=0)
    )
    (remaining,) = subtract_spatial_overlap([train], [evaluation_scene])
    mask = get_mask(remaining)
    assert not mask[64:160, 96:160].any() and (~mask).sum() < 1.15 * 96 * 64
    assert len(remaining.labels) == 100 - 6


def test_digest_depends_on_pixels_but_not_on_name_or_overviews(file_factory):
    pixels = file_factory.generate_noise(300, 300)
    original, png = file_factory.write_geotiff("a.tif", pixels), file_factory.write_image("a.png", 400, 400)
    recompressed = file_factory.write_geotiff("b.tif", pixels, compress="deflate", tiled=True)
    with rasterio.open(recompressed, "r+") as raster:
        raster.build_overviews([2])
    assert compute_image_digest(recompressed) == compute_image_digest(original)
    assert compute_image_digest(shutil.copy(png, file_factory.make_path("copy.png"))) == compute_image_digest(
        png
    )
    mostly_empty = np.zeros((2, 900, 900, 3), np.uint8)
    mostly_empty[1, 100, 100] = 1
    others = [
        file_factory.write_geotiff(f"empty{index}.tif", image) for index, image in enumerate(mostly_empty)
    ]
    others += [file_factory.write_geotiff("c.tif", pixels[::-1]), file_factory.write_image("b.png", 400, 400)]
    assert len(set(map(compute_image_digest, [original, png, *others]))) == 6


def test_stored_digests_are_stable(file_factory):
    """Model files hold digests, so these values must never change."""
    pixels = (np.arange(300 * 300 * 3) % 251).astype(np.uint8).reshape(300, 300, 3)
    raster, png = (
        file_factory.write_geotiff("a.tif", pixels),
        file_factory.write_text("a.png", data := b"\x89PNG" + pixels.tobytes()),
    )
    raster_sample = b"300x300" + pixels[22:278, 22:278].tobytes()
    starts = [0, 33890, 67781, 101672, 135563, 169454, 203345, 237236]
    png_sample = b"270004" + b"".join(data[start : start + 32768] for start in starts)
    for path, sample in [(raster, raster_sample), (png, png_sample)]:
        assert compute_image_digest(path) == hashlib.sha256(sample).hexdigest()[:16]


@pytest.fixture
def write_scenes(file_factory):
    return lambda indices, size=96: [
        build_scene(file_factory.write_image(f"{index}.png", size, size)) for index in indices
    ]


def build_selection(
    splits, train_splits=("train",), evaluation_splits=("val",), excludes_spatial_overlap=True
):
    dataset = Dataset(("car",), splits)
    return SplitSelection(
        dataset, train_splits, evaluation_splits, False, ("car",), TrainingRecord(), excludes_spatial_overlap
    )


def test_copy_of_evaluation_image_is_excluded_from_training(file_factory, write_scenes):
    train = write_scenes(range(3))
    val = [build_scene(shutil.copy(train[0].image, file_factory.make_path("copy.png")))]
    splits = {"train": train, "val": val, "trainval": train + val}
    assert [scene.name for scene in build_selection(splits).training_collection.scenes] == ["1", "2"]
    assert build_selection(splits).evaluation_scenes_and_note == (val, "")
    for train_splits in [("train", "val"), ("trainval",)]:
        assert len(build_selection(splits, train_splits).training_collection.scenes) == 4
        assert "overstate" in build_selection(splits, train_splits).evaluation_scenes_and_note[1]
    with pytest.raises(UserError, match="exclude_shared_ground=false"):
        _ = build_selection({"train": train[:1], "val": val}).training_collection
    assert len(build_selection(splits, excludes_spatial_overlap=False).training_collection.scenes) == 3


@pytest.mark.parametrize("new_count", [0, 1, 10])
def test_holdout_is_disjoint_from_all_previous_training_sets(write_scenes, new_count):
    scenes, record, trained_names, validation_names = write_scenes(range(12)), TrainingRecord(), set(), set()
    for _ in range(3):
        train, validation = hold_out_unseen(scenes, record)
        record = record.add_run(train, validation)
        trained_names |= {scene.name for scene in train}
        previous_validation_names, validation_names = validation_names, {scene.name for scene in validation}
        assert previous_validation_names <= validation_names
        assert (
            validation_names
            and not validation_names & trained_names
            and len(train) + len(validation) == len(scenes)
        )
        assert len(validation) < 0.2 * len(scenes)
        assert select_unseen_scenes(Dataset(("car",), {"train": scenes}), ["train"], record)[0] == [
            scene for scene in scenes if scene.name in validation_names
        ]
        scenes = scenes + write_scenes(range(len(scenes), len(scenes) + new_count))


def test_holdout_blocks_persist_when_labeled_region_grows(file_factory):
    scene = build_scene(file_factory.write_geotiff("secret-site.tif", file_factory.generate_noise(640, 320)))
    (first_train,), (first_validation,) = create_holdout_split(
        [Scene(**vars(scene) | {"region": shapely.box(0, 0, 320, 320)})]
    )
    record = TrainingRecord().add_run([first_train], [first_validation])
    text = json.dumps(asdict(record))
    assert "secret" not in text and "500000" not in text
    (train,), (validation,) = hold_out_unseen([scene], record)
    assert not (get_mask(validation) & (get_mask(first_train) | get_mask(train))).any()
    assert get_mask(validation)[get_mask(first_validation)].mean() > 0.98
    assert get_mask(train)[:, 320:].mean() > 0.7 and count_objects([train, validation]) == 200


def test_ignored_objects_do_not_enlarge_the_record(write_scenes):
    (scene,) = write_scenes([0], 320)
    region = shapely.box(0, 0, 320, 320) - shapely.union_all(shapely.polygons(scene.corners))
    assert len(TrainingRecord().add_run([Scene(**vars(scene) | {"region": region})], []).trained_images) == 16


@pytest.mark.parametrize(
    ("protocol", "include_training_scenes", "trained_count", "expected_count"),
    [("custom", False, 1, 2), ("custom", True, 1, 3), ("custom", False, 3, 3), ("dota-v1.0", False, 1, 3)],
)
def test_training_scenes_are_evaluated_only_with_warning(
    write_scenes, protocol, include_training_scenes, trained_count, expected_count
):
    scenes = write_scenes(range(3))
    record = TrainingRecord().add_run(scenes[:trained_count], [])
    actual, leakage_warning = select_unseen_scenes(
        Dataset(("car",), {"val": scenes}, protocol), ["val"], record, include_training_scenes
    )
    assert actual == scenes[-expected_count:] and ("overstate" in leakage_warning) == (expected_count == 3)
