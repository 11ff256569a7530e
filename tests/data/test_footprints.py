"""Valid-data regions and geographic overlap of rasters."""

import numpy as np
import pytest
import rasterio
import shapely
from rasterio import Affine
from rasterio.control import GroundControlPoint

from d2q.data.footprints import compute_common_frame_transforms, find_overlapping_scenes, trace_valid_region
from d2q.data.raster.reader import open_raster
from d2q.data.structures import Scene

UTM = Affine(0.5, 0, 5e5, 0, -0.5, 5e6)


def save_scene(path, crs, transform=None, pixels=None, **profile):
    pixels = np.full((100, 100), 9, np.uint8) if pixels is None else pixels
    with rasterio.open(
        path, "w", "GTiff", *pixels.shape[::-1], 1, crs, transform, "uint8", **profile
    ) as file:
        file.write(pixels, 1)
    return Scene(path.stem, path)


def write_vrt(path, size, sources):
    """Each source is a file name, a source and a destination rectangle (x, y, width, height)."""
    rectangle = 'xOff="{}" yOff="{}" xSize="{}" ySize="{}"'.format
    elements = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename><SourceBand>1</SourceBand>'
        f"<SrcRect {rectangle(*source)}/><DstRect {rectangle(*target)}/></SimpleSource>"
        for name, source, target in sources
    )
    band = f'<VRTRasterBand dataType="Byte" band="1">{elements}</VRTRasterBand>'
    path.write_text(f'<VRTDataset rasterXSize="{size[0]}" rasterYSize="{size[1]}">{band}</VRTDataset>')
    return path


def test_vrt_gaps_are_not_valid(tmp_path):
    save_scene(tmp_path / "a.tif", "EPSG:32631", UTM)
    full_extent = (0, 0, 100, 100)
    inner = [("a.tif", full_extent, full_extent), ("a.tif", full_extent, (200, 20, 50, 50))]
    outer = [("inner.vrt", (50, 0, 200, 100), (2000, 10, 400, 200))]
    for path, area in (
        (write_vrt(tmp_path / "inner.vrt", (250, 100), inner), 12_500),
        (write_vrt(tmp_path / "outer.vrt", (2400, 300), outer), 30_000),
    ):
        with open_raster(path) as raster:
            expected = raster.read(0, 0, *raster.size)[..., 0] > 0
            np.testing.assert_array_equal(raster.read_valid_mask(0, 0, *raster.size), expected)
            assert trace_valid_region(raster, shapely.box(0, 0, *raster.size)).area == area


def test_valid_region_excludes_nodata_except_isolated_pixels(tmp_path):
    pixels = np.tril(np.full((100, 100), 9, np.uint8))
    pixels[60:80, 10:30] = pixels[90, 5:50:4] = 0
    with open_raster(save_scene(tmp_path / "a.tif", "EPSG:32631", UTM, pixels, nodata=0).image) as raster:
        region = trace_valid_region(raster, shapely.box(0, 0, 100, 100))
    assert region.area == 5050 - 400 and region.contains(shapely.Point(5.5, 90.5))


def test_overlap_across_the_antimeridian(tmp_path):
    # 180° E, 17° S is at (819452, 8117998) in zone 60 and at (180548, 8117998) in zone 1.
    scenes = [
        save_scene(tmp_path / "zone60.tif", "EPSG:32760", Affine(1, 0, 819402, 0, -1, 8118048)),
        save_scene(tmp_path / "far.tif", "EPSG:4326", Affine(1e-5, 0, 30, 0, -1e-5, -16.9995)),
        save_scene(tmp_path / "zone1.tif", "EPSG:32701", Affine(1, 0, 180558, 0, 1, 8117948)),
        save_scene(tmp_path / "east.tif", "EPSG:4326", Affine(1e-5, 0, 179.9995, 0, -1e-5, -16.9995)),
        save_scene(tmp_path / "west.tif", "EPSG:4326", Affine(1e-5, 0, -180, 0, -1e-5, -16.9995)),
    ]
    assert set(find_overlapping_scenes(scenes)) == {(0, 2), (0, 3), (0, 4), (2, 3), (2, 4), (3, 4)}
    assert find_overlapping_scenes(scenes[3:]) == [(0, 1)]
    east, west = compute_common_frame_transforms(scenes[3:])
    assert ~east @ west @ (0, 0) == pytest.approx((50, 0), abs=1e-3)


def test_overlap_at_pole_ignores_unusable_georeferencing(tmp_path):
    collinear = [GroundControlPoint(n, n, n, n) for n in range(3)]
    scenes = [
        save_scene(tmp_path / "gcps.tif", "EPSG:4326", gcps=collinear),
        save_scene(tmp_path / "pole.tif", "EPSG:3031", Affine(1, 0, -50, 0, -1, 50)),
        save_scene(tmp_path / "inside.tif", "EPSG:5042", Affine(0.1, 0, 2000005, 0, -0.1, 2000015)),
        save_scene(tmp_path / "beside.tif", "EPSG:3031", Affine(1, 0, 50, 0, -1, 50)),
    ]
    assert find_overlapping_scenes(scenes) == [(1, 2)]
