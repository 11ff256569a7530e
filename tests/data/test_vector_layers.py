"""Vector label layers, and their pairing with georeferenced rasters."""

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.shutil
import shapely
from affine import Affine
from rasterio import warp

from d2q.data import load_dataset
from d2q.errors import UserError

BOX = np.array([[86, 27], [126, 57], [114, 73], [74, 43]], float)
OTHER_BOX, EAST_OFFSET = BOX - (60, 0), np.array([200, 0])
SUFFIXES = ["shp", "gpkg", "fgb", "geojson"]


@pytest.fixture
def write_layer(file_factory):
    """A function that writes polygons, in `file_factory.write_geotiff` pixels, with one list per field."""

    def write(name, polygons, crs="EPSG:4326", layer=None, **fields):
        map_rings = [
            warp.transform("EPSG:32633", crs, *(file_factory.UTM @ np.transpose(ring))) for ring in polygons
        ]
        shapes = shapely.to_wkb([shapely.Polygon(np.transpose(ring)) for ring in map_rings])
        columns = [
            np.array(values, object if isinstance(values[0], str) else None) for values in fields.values()
        ]
        options = dict(layer=layer, crs=crs, geometry_type="Polygon")
        pyogrio.raw.write(file_factory.make_path(name), shapes, columns, list(fields), **options)

    return write


def load_class_names(file_factory, root=None, **options):
    dataset = load_dataset(root or file_factory.root, **options)
    return {
        f"{split}/{scene.name}": sorted(dataset.class_names[label] for label in scene.labels)
        for split, scenes in dataset.splits.items()
        for scene in scenes
    }


def write_shifted_raster(file_factory, name, shift=200):
    file_factory.write_geotiff(name, transform=file_factory.UTM @ Affine.translation(shift, 0))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3035", "EPSG:32633"])
def test_every_vector_format_is_reprojected(file_factory, write_layer, suffix, crs):
    file_factory.write_geotiff("site.tif")
    write_layer(f"manual.{suffix}", [BOX], crs, fid=[7], Class=["Bückeburg"], difficult=[1])
    dataset = load_dataset(file_factory.root)
    (scene,) = dataset.splits["train"]
    assert shapely.hausdorff_distance(*shapely.polygons([scene.corners[0], BOX])) < 0.01
    assert (dataset.class_names, scene.difficult.tolist(), dataset.problems) == (("Bückeburg",), [True], ())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_layer_names_become_class_names(file_factory, write_layer, suffix):
    file_factory.write_geotiff("site.tif")
    write_shifted_raster(file_factory, "east.tif")
    for name, polygons in (("cars", [BOX, BOX + EAST_OFFSET]), ("boats", [OTHER_BOX])):
        write_layer(
            "all.gpkg" if suffix == "gpkg" else f"{name}.{suffix}",
            polygons,
            layer=name,
            area=[1.5] * len(polygons),
        )
    assert load_class_names(file_factory) == {"train/east": ["cars"], "train/site": ["boats", "cars"]}


def test_layers_on_different_images_share_the_default_class(file_factory, write_layer):
    file_factory.write_geotiff("a.tif")
    write_shifted_raster(file_factory, "b.tif")
    write_layer("west.shp", [BOX])
    write_layer("east.shp", [BOX + EAST_OFFSET])
    assert load_class_names(file_factory) == {"train/a": ["object"], "train/b": ["object"]}
    assert load_class_names(file_factory, class_field="layer") == {"train/a": ["west"], "train/b": ["east"]}


def test_footprint_overrides_file_name(file_factory, write_layer):
    file_factory.write_geotiff("a.tif")
    write_shifted_raster(file_factory, "b.tif")
    write_layer("b.geojson", [BOX], label=["car"])
    write_layer("a.geojson", [BOX + EAST_OFFSET], label=["bus"])
    assert load_class_names(file_factory) == {"train/a": ["car"], "train/b": ["bus"]}


@pytest.mark.parametrize(
    "paths", [("may.tif may.fgb", "june.tif june.fgb"), ("may/a.tif may/x.shp", "june/b.tif june/x.shp")]
)
def test_acquisitions_pair_by_name_or_directory(file_factory, write_layer, paths):
    for pair, polygon, name in zip(paths, (BOX, OTHER_BOX), ("car", "bus"), strict=True):
        file_factory.write_geotiff(pair.split()[0])
        write_layer(pair.split()[1], [polygon], label=[name])
    assert sorted(load_class_names(file_factory).values()) == [["bus"], ["car"]]


def test_ambiguous_acquisitions_are_rejected(file_factory, write_layer):
    for year, polygon in ((2020, BOX), (2021, OTHER_BOX)):
        file_factory.write_geotiff(f"ortho_{year}.tif")
        write_layer(f"manual_{year}.shp", [polygon], label=["car"])
    with pytest.raises(UserError, match="cover the same area"):
        load_dataset(file_factory.root)


def test_one_layer_in_two_formats_counts_once(file_factory, write_layer):
    file_factory.write_geotiff("site.tif")
    write_layer("site.shp", [BOX], "EPSG:32633", label=["car"])
    write_layer("site.gpkg", [BOX], label=["car"])
    assert load_class_names(file_factory) == {"train/site": ["car"]}
    write_layer("site.shp", [BOX, OTHER_BOX], label=["car", "bus"])
    with pytest.raises(UserError, match="two versions of one layer"):
        load_dataset(file_factory.root)
    assert load_class_names(file_factory, file_factory.root / "site.shp") == {"train/site": ["bus", "car"]}


def test_image_field_restricts_feature_to_one_image(file_factory, write_layer):
    file_factory.write_geotiff("train_images/1.tif")
    write_shifted_raster(file_factory, "train_images/2.tif", 10)
    write_layer("xView_train.geojson", [BOX, OTHER_BOX], image_id=["1.tif", "2.tif"], type_id=[18, 19])
    assert load_class_names(file_factory, class_field="type_id") == {"train/1": ["18"], "train/2": ["19"]}


def test_split_field_is_used_and_conflicts_are_rejected(file_factory, write_layer):
    file_factory.write_geotiff("a.tif")
    write_shifted_raster(file_factory, "b.tif")
    write_layer("x.gpkg", [BOX, BOX + EAST_OFFSET], label=["car"] * 2, split=["train", "validation"])
    assert list(load_class_names(file_factory)) == ["train/a", "val/b"]
    write_layer("val.shp", [OTHER_BOX], label=["bus"])
    with pytest.raises(UserError, match="train and val"):
        load_dataset(file_factory.root)


@pytest.mark.parametrize(
    "location", [("x.gpkg", "Labelled region"), ("a.region.shp", None), ("a.region.fgb", None)]
)
def test_region_is_read_from_separate_layer(file_factory, write_layer, location):
    file_factory.write_geotiff("a.tif")
    write_layer("x.gpkg", [BOX], layer="x", label=["car"])
    write_layer(location[0], [[[0, 0], [150, 0], [150, 90], [0, 90]]], layer=location[1])
    (scene,) = load_dataset(file_factory.root).splits["train"]
    assert (len(scene.labels), scene.region.bounds) == (1, pytest.approx((0, 0, 150, 90), abs=0.01))


def test_point_layers_and_tables_are_skipped(file_factory, write_layer, count_diagnostics):
    file_factory.write_geotiff("a.tif")
    write_layer("x.gpkg", [BOX], layer="x", label=["car"])
    point = shapely.to_wkb([shapely.Point(15, 36)])
    pyogrio.raw.write(
        file_factory.make_path("x.gpkg"), point, [], [], layer="pins", crs="EPSG:4326", geometry_type="Point"
    )
    pyogrio.raw.write(
        file_factory.make_path("x.gpkg"), None, [np.array(["x"], object)], ["qml"], layer="layer_styles"
    )
    assert (load_class_names(file_factory), count_diagnostics(load_dataset(file_factory.root))) == (
        {"train/a": ["car"]},
        {"other-shape": 1},
    )


@pytest.mark.parametrize(
    ("corrupt_name", "message"), [("x.dbf", "its .dbf file is missing"), ("x.shp", "not a shapefile")]
)
def test_corrupt_shapefile_is_rejected(file_factory, write_layer, corrupt_name, message):
    file_factory.write_geotiff("a.tif")
    write_layer("x.shp", [BOX], label=["car"])
    file_factory.make_path(corrupt_name).unlink()
    if corrupt_name == "x.shp":
        file_factory.write_text(corrupt_name, "<OGRVRTDataSource/>")
    with pytest.raises(UserError, match=message):
        load_dataset(file_factory.root)


@pytest.mark.parametrize("has_prj", [True, False])
def test_world_file_requires_crs(file_factory, write_layer, has_prj):
    file_factory.write_image("a.png")
    file_factory.write_text("a.pgw", "\ufeff0.5\r\n0\r\n0\r\n-0.5\r\n500000.25\r\n3999999.75\r\n")
    write_layer("a.geojson", [BOX], label=["car"])
    if has_prj:
        file_factory.write_text("a.prj", rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
        np.testing.assert_allclose(
            load_dataset(file_factory.root).splits["train"][0].corners.mean(axis=1), [[100, 50]], atol=0.01
        )
    else:
        with pytest.raises(UserError, match=r"a\.png has no coordinate system"):
            load_dataset(file_factory.root)


def test_per_image_layer_extends_to_neighbor_but_not_to_other_acquisition(file_factory, write_layer):
    file_factory.write_geotiff("may.tif")
    file_factory.write_geotiff("june.tif")
    write_shifted_raster(file_factory, "neighbor.tif")
    write_layer("may.geojson", [BOX, BOX + EAST_OFFSET], label=["car", "bus"])
    assert load_class_names(file_factory) == {"train/may": ["car"], "train/neighbor": ["bus"]}


@pytest.mark.parametrize(
    ("name", "fields"), [("site.shp", {"owner": ["x"]}), ("tiles.gpkg", {"location": ["a.tif"]})]
)
def test_boundary_and_tile_index_layers_are_skipped(
    file_factory, write_layer, count_diagnostics, name, fields
):
    file_factory.write_geotiff("a.tif")
    write_layer("manual.shp", [BOX], label=["car"])
    write_layer(name, [[[0, 0], [200, 0], [200, 100], [0, 100]]], **fields)
    assert (load_class_names(file_factory), count_diagnostics(load_dataset(file_factory.root))) == (
        {"train/a": ["car"]},
        {"other-layer": 1},
    )


def test_layers_with_several_text_fields_require_class_field(file_factory, write_layer):
    file_factory.write_geotiff("a.tif")
    for name, polygon in (("first", BOX), ("second", OTHER_BOX)):
        write_layer(f"{name}.shp", [polygon], type=["car"], note=["x"])
    with pytest.raises(UserError, match="class field is ambiguous"):
        load_dataset(file_factory.root)


@pytest.mark.parametrize("suffix", ["gpkg", "geojson"])
def test_distant_multipolygon_parts_are_separate_objects(file_factory, suffix):
    file_factory.write_geotiff("a.tif")
    parts = [
        shapely.Polygon(np.transpose(file_factory.UTM @ ring.T))
        for ring in (OTHER_BOX / 2, OTHER_BOX / 2 + (120, 40))
    ]
    options = dict(crs="EPSG:32633", geometry_type="MultiPolygon")
    pyogrio.raw.write(
        file_factory.make_path(f"x.{suffix}"),
        shapely.to_wkb([shapely.MultiPolygon(parts)]),
        [],
        [],
        **options,
    )
    (scene,) = load_dataset(file_factory.root).splits["train"]
    assert shapely.area(shapely.polygons(scene.corners)) == pytest.approx([250, 250])


def test_raster_geopackage_is_reported_and_skipped(file_factory, write_layer, count_diagnostics):
    rasterio.shutil.copy(
        file_factory.write_geotiff("a.tif"), file_factory.make_path("basemap.gpkg"), driver="GPKG"
    )
    write_layer("a.shp", [BOX], label=["car"])
    assert count_diagnostics(load_dataset(file_factory.root)) == {"unknown-file": 1}


def test_region_bounds_only_layers_that_share_an_image(file_factory, write_layer, count_diagnostics):
    for name, shift in (("a", 0), ("b", 200), ("c", 400)):
        write_shifted_raster(file_factory, f"{name}.tif", shift)
    write_layer("new.gpkg", [BOX, BOX + EAST_OFFSET], layer="new", label=["car"] * 2)
    write_layer("new.gpkg", [[[0, 0], [150, 0], [150, 90], [0, 90]]], layer="labelled-region")
    write_layer("old.gpkg", [BOX + 2 * EAST_OFFSET], label=["car"])
    dataset = load_dataset(file_factory.root)
    areas = [scene.region and scene.region.area for scene in dataset.splits["train"]]
    assert (areas[0], dataset.splits["train"][1].region.is_empty, areas[2]) == (
        pytest.approx(13500),
        True,
        None,
    )
    assert count_diagnostics(dataset) == {"outside-region": 1}


def test_duplicate_across_layers_keeps_the_box_without_score(file_factory, write_layer, count_diagnostics):
    file_factory.write_geotiff("may.tif")
    write_layer("labels.gpkg", [BOX], label=["car"])
    write_layer("detections.gpkg", [BOX + 2, OTHER_BOX], label=["car"] * 2, score=[0.9, 0.8])
    dataset = load_dataset(file_factory.root)
    centers = dataset.splits["train"][0].corners.mean(axis=1)
    np.testing.assert_allclose(centers, [BOX.mean(axis=0), OTHER_BOX.mean(axis=0)], atol=0.01)
    assert count_diagnostics(dataset) == {"repeated-feature": 1}


def test_class_conflict_across_layers_is_rejected(file_factory, write_layer):
    file_factory.write_geotiff("may.tif")
    write_layer("first.gpkg", [BOX], label=["car"])
    write_layer("second.gpkg", [OTHER_BOX, BOX + 2], label=["car", "bus"])
    with pytest.raises(UserError, match=r"'car' in .*first.* 'bus' in .*second\.gpkg \(polygon 2\)"):
        load_dataset(file_factory.root)
    assert load_class_names(file_factory, single_class="vehicle") == {"train/may": ["vehicle"] * 2}


@pytest.mark.parametrize("has_layer_per_class", [True, False])
def test_nested_objects_of_two_classes_are_both_kept(file_factory, write_layer, has_layer_per_class):
    file_factory.write_geotiff("may.tif")
    for name, shift in (("field", 0), ("track", 2)):
        if has_layer_per_class:
            write_layer(f"{name}.gpkg", [BOX + shift])
        else:
            write_layer(f"round{shift}.gpkg", [BOX + shift / 2, BOX + 2], label=["field", "track"])
    assert load_class_names(file_factory) == {"train/may": ["field", "track"]}


@pytest.mark.parametrize("field", ["image", "source_raster"])
def test_feature_pairs_by_declared_image_path(file_factory, write_layer, field):
    for date in ("may", "june"):
        file_factory.write_geotiff(f"{date}/ortho.tif")
    fields = {"image_id": [1, 2], "kind": ["car", "bus"]}
    write_layer("x.geojson", [BOX, OTHER_BOX], **fields, **{field: ["D:\\may\\ortho.tif", "june/ortho.tif"]})
    assert load_class_names(file_factory) == {"train/may_ortho": ["car"], "train/june_ortho": ["bus"]}
    write_layer("x.geojson", [BOX, OTHER_BOX], **fields, **{field: ["ortho.tif"] * 2})
    with pytest.raises(UserError, match="matches both"):
        load_dataset(file_factory.root)


def test_layer_pairs_by_directory_name(file_factory, write_layer):
    for date, name in (("may", "car"), ("june", "bus")):
        file_factory.write_geotiff(f"images_{date}/a.tif")
        write_layer(f"labels_{date}/a.geojson", [BOX], label=[name])
    assert load_class_names(file_factory) == {"train/images_may_a": ["car"], "train/images_june_a": ["bus"]}


def test_raster_inside_another_acquisition_is_rejected(file_factory, write_layer):
    file_factory.write_geotiff("north.tif")
    file_factory.write_geotiff("may.tif", file_factory.generate_noise(400, 100))
    write_layer("labels.gpkg", [BOX], label=["car"])
    write_layer("detections.gpkg", [OTHER_BOX], label=["car"])
    with pytest.raises(UserError, match="cover the same area"):
        load_dataset(file_factory.root)


@pytest.mark.parametrize("encoding", ["UTF-8", "GBK"])
def test_shapefile_without_cpg_must_be_utf8(file_factory, encoding):
    file_factory.write_geotiff("a.tif")
    shapes = shapely.to_wkb([shapely.Polygon(np.transpose(file_factory.UTM @ BOX.T))])
    options = dict(crs="EPSG:32633", geometry_type="Polygon", encoding=encoding)
    pyogrio.raw.write(
        file_factory.make_path("x.shp"), shapes, [np.array(["货车"], object)], ["class"], **options
    )
    file_factory.make_path("x.cpg").unlink()
    if encoding == "GBK":
        with pytest.raises(UserError, match=r"x\.cpg is missing"):
            load_dataset(file_factory.root)
        file_factory.write_text("x.cpg", "GBK")
    assert load_class_names(file_factory) == {"train/a": ["货车"]}
