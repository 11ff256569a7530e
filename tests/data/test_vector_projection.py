"""Vector labels on rasters at the antimeridian, at a pole, and with pixels that are not square."""

import json

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from rasterio import Affine

from d2q.data.formats.vector import read_layers
from d2q.data.formats.vector_projection import GeoreferencedExtent, VectorLayer
from d2q.data.raster.georeference import Georeference
from d2q.geometry import compute_polygon_iou
from d2q.geometry.boxes import convert_boxes_to_corners

BOXES = convert_boxes_to_corners(
    [[20 + 40 * (index % 5), 20 + 40 * (index // 5), 24, 10, 0.4 * index] for index in range(25)]
)


def save_layer(path, shapes):
    """Write `shapes`, in longitude and latitude, and read the layer back."""
    if path.suffix == ".gpkg":
        pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], geometry_type="Unknown", crs="EPSG:4326")
    else:
        features = [dict(type="Feature", geometry=shape.__geo_interface__) for shape in shapes]
        path.write_text(json.dumps(dict(type="FeatureCollection", features=features)))
    return read_layers(path)[0]


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32760", Affine(1, 0, 819350, 0, -1, 8118100)),
        ("EPSG:3031", Affine(1, 0, -110, 0, -1, 120)),
        ("EPSG:3857", Affine(1, 0, 20037400, 0, -1, 0)),
        ("EPSG:4326", Affine(1e-5, 0, 179.999, 0, -1e-5, 0)),
    ],
)
def test_labels_on_both_sides_of_the_antimeridian_are_read(tmp_path, crs, transform):
    transformer = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    longitudes, latitudes = transformer.transform(*(transform @ BOXES.T))
    degrees = np.transpose([(longitudes + 180) % 360 - 180, latitudes])
    features = save_layer(tmp_path / "a.geojson", [*shapely.polygons(degrees), shapely.box(5, 5, 5.1, 5.1)])
    indices, boxes = VectorLayer(features).project_boxes(
        GeoreferencedExtent(Georeference(transform, crs), (200, 200))
    )
    assert indices.tolist() == list(range(25))
    np.testing.assert_allclose(boxes, BOXES, atol=1e-3)


def test_minimum_area_rectangle_is_fitted_in_ground_coordinates(tmp_path):
    transform = Affine(1e-5, 0, 9, 0, -1e-5, 60)
    expected = BOXES * (2, 1)  # a degree of longitude is half as long here
    polygons = shapely.polygons(np.transpose(transform @ expected.T))
    features = save_layer(tmp_path / "a.geojson", shapely.segmentize(polygons, 1e-4))
    _, boxes = VectorLayer(features).project_boxes(
        GeoreferencedExtent(Georeference(transform, "EPSG:4326"), (400, 200))
    )
    assert compute_polygon_iou(boxes, expected).min() > 0.99


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg"])
def test_polygons_of_a_geometry_collection_are_read(tmp_path, name):
    polygon, line = shapely.box(0, 0, 1, 1), shapely.LineString([(0, 0), (5, 5)])
    collections = [shapely.GeometryCollection([polygon, line]), shapely.GeometryCollection([line])]
    features = save_layer(tmp_path / name, collections)
    assert len(features) == 1 and features.get_geometry(0).equals(polygon)
    assert [diagnostic.kind for diagnostic in features.diagnostics] == ["other-shape"]
