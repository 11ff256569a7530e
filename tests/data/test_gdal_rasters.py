"""Raster formats and sidecar files, with GDAL as the reference."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from d2q.data import load_dataset, read_image
from d2q.data.cache import SceneCache
from d2q.data.filesystem import find_images
from d2q.data.raster.reader import open_raster
from d2q.data.tools.convert import write_dataset
from d2q.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.mark.parametrize(
    ("name", "driver", "options"),
    [
        ("a.jp2", "JP2OpenJPEG", dict(reversible=True, quality=100)),
        ("a.ntf", "NITF", dict(icords="N")),
        ("a.img", "HFA", {}),
        ("a.dat", "ENVI", {}),
        ("a.vrt", "VRT", {}),
        ("a.bil", "EHdr", {}),
    ],
)
def test_gdal_formats_keep_pixels_and_georeference(file_factory, tmp_path, name, driver, options):
    pixels = file_factory.generate_noise()
    rasterio.shutil.copy(
        file_factory.write_geotiff("../source.tif", pixels),
        file_factory.make_path(name),
        driver=driver,
        **options,
    )
    file_factory.write_text("a.txt", "1 1 9 1 9 9 1 9 car")
    assert find_images(file_factory.root) == [file_factory.root / name]
    write_dataset(dataset := load_dataset(file_factory.root), tmp_path / "out", "dota")
    assert dataset.problems == ()
    for path in (file_factory.root / name, tmp_path / "out/train/images/a.tif"):
        np.testing.assert_array_equal(read_image(path), pixels)
        with open_raster(path) as raster:
            np.testing.assert_allclose(
                raster.georeference.transform_to_map(np.array([200, 100]), "EPSG:32633"),
                file_factory.UTM @ (200, 100),
                atol=1,
            )


def test_equally_sized_tiff_pages_are_read_as_bands(file_factory):
    pages = [Image.fromarray(file_factory.generate_noise()[..., 0]) for _ in range(5)]
    pages[0].save(
        path := file_factory.make_path("images/train/a.tiff"), save_all=True, append_images=pages[1:]
    )
    np.testing.assert_array_equal(read_image(path, [5, 2, 4, 1]), np.dstack([pages[n] for n in (4, 1, 3, 0)]))
    file_factory.write_text("labels/train/a.txt", "")
    file_factory.write_text("data.yaml", "train: images/train\nchannels: 5\nnames: [car]")
    assert load_dataset(file_factory.root).bands == (1, 2, 3, 4, 5)
    pages[0].save(path, save_all=True, append_images=[pages[1].resize((20, 10))])
    np.testing.assert_array_equal(read_image(path), np.dstack([pages[0]] * 3))


def test_ovr_file_is_used_only_for_downsampled_reads(file_factory):
    path = file_factory.write_geotiff("a.tif", np.full((100, 200, 3), 10, np.uint8))
    file_factory.write_geotiff("a.tif.ovr", np.tile(np.arange(100, dtype=np.uint8)[:, None], (50, 1, 3)))
    with open_raster(path) as raster, rasterio.open(path) as dataset:
        expected = dataset.read(window=((0, 100), (100, 200)), out_shape=(3, 50, 50)).transpose(1, 2, 0)
        np.testing.assert_array_equal(raster.read(100, 0, 100, 100, (50, 50)), expected)
        assert expected.min() == 50 and (raster.read(0, 0, 200, 100, (150, 75)) == 10).all()


def test_band_descriptions_override_color_interpretation(file_factory):
    pixels = np.dstack([file_factory.generate_noise(), file_factory.generate_noise()[..., :2]])
    with rasterio.open(path := file_factory.write_geotiff("a.tif", pixels), "r+") as file:
        file.descriptions = ("Coastal", "Blue", "Green", "Red", "NIR")
    np.testing.assert_array_equal(read_image(path), pixels[..., [3, 2, 1]])


def compute_nonlinear_lon_lat(x, y):
    return 9 + 1e-5 * x + 2e-8 * y * y, 50 - 1e-5 * y


def test_gcp_transform_round_trips(file_factory):
    points = [
        GroundControlPoint(y, x, *compute_nonlinear_lon_lat(x, y))
        for x in (0, 70, 140, 200)
        for y in (0, 50, 100)
    ]
    pixels = np.array([[33.0, 77.0], [190, 20]])
    with open_raster(
        file_factory.write_geotiff("a.tif", transform=None, gcps=points, crs="EPSG:4326")
    ) as raster:
        np.testing.assert_allclose(
            lon_lat := raster.georeference.transform_to_map(pixels),
            np.transpose(compute_nonlinear_lon_lat(*pixels.T)),
            atol=1e-8,
        )
        np.testing.assert_allclose(raster.georeference.transform_to_pixels(lon_lat), pixels, atol=0.2)


@pytest.mark.parametrize("uses_sidecar", [False, True])
def test_rpc_transform_round_trips(file_factory, uses_sidecar):
    one, longitude, latitude = np.eye(20)[:3].tolist()
    offsets = dict(height_off=0, lat_off=50, long_off=9, line_off=49.5, samp_off=99.5)
    scales = dict(height_scale=1, lat_scale=-0.001, long_scale=0.002, line_scale=50, samp_scale=100)
    terms = dict(line_num_coeff=latitude, samp_num_coeff=longitude, line_den_coeff=one, samp_den_coeff=one)
    options = dict(profile="baseline", rpb="yes") if uses_sidecar else {}
    path = file_factory.write_geotiff(
        "a.tif", transform=None, crs=None, rpcs=RPC(**offsets, **scales, **terms), **options
    )
    assert file_factory.make_path("a.RPB").exists() == uses_sidecar
    with open_raster(path) as raster:
        np.testing.assert_allclose(
            raster.georeference.transform_to_map(np.array([[100, 50], [200, 100]])),
            [[9, 50], [9.002, 49.999]],
            rtol=1e-9,
        )
        np.testing.assert_allclose(
            raster.georeference.transform_to_pixels(np.array([[9.001, 50]])), [[150, 50]], atol=0.01
        )


@pytest.mark.parametrize(
    "crs", ["EPSG:32633", "urn:ogc:def:crs:EPSG::32633", "+proj=utm +zone=33 +datum=WGS84"]
)
def test_sidecar_crs_accepts_code_urn_and_proj_string(file_factory, crs):
    file_factory.write_text("a.wld", "0,5\n0\n0\n-0,5\n500000\n4000000\n")
    file_factory.write_text("a.jpg.aux.xml", f"<PAMDataset><SRS>{crs}</SRS></PAMDataset>")
    with open_raster(file_factory.write_image("a.jpg")) as raster:
        assert raster.gsd == pytest.approx(0.5 / 0.9996)


@pytest.mark.parametrize(("name", "text"), [("a.pgw", "0.5 0 0"), ("a.png.aux.xml", "<PAMDataset><SRS>")])
def test_malformed_sidecar_is_named_in_error(file_factory, name, text):
    file_factory.write_text(name, text)
    with pytest.raises(UserError, match=name), open_raster(file_factory.write_image("a.png")) as raster:
        assert raster.georeference


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_applies_to_pixels_and_georeference(file_factory, suffix, orientation):
    image = Image.new("L", (6, 4))
    image.putpixel((4, 1), 255)
    exif = image.getexif()
    exif[274] = orientation
    image.save(path := file_factory.make_path(f"a.{suffix}"), exif=exif)
    file_factory.write_text("a.wld", "2\n0\n0\n-2\n100\n500\n")
    with open_raster(path) as raster, rasterio.open(path) as dataset:
        point = np.argwhere(read_image(path)[..., 0])[0, ::-1] + 0.5
        np.testing.assert_allclose(
            raster.georeference.transform_to_map(point), dataset.xy(*np.argwhere(dataset.read(1))[0])
        )


def test_mask_sidecar_applies_to_png(file_factory):
    mask = np.broadcast_to(np.arange(200) < 80, (100, 200))
    file_factory.write_geotiff("a.png.msk", mask * np.uint8(255))
    with open_raster(file_factory.write_image("a.png")) as raster:
        np.testing.assert_array_equal(raster.read_valid_mask(0, 0, 200, 100), mask)


def build_vrt(*sources, band_attributes=""):
    elements = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename><SourceBand>1</SourceBand>'
        f'<SrcRect xOff="0" yOff="0" xSize="200" ySize="100"/>'
        f'<DstRect xOff="{200 * index}" yOff="0" xSize="200" ySize="100"/></SimpleSource>'
        for index, name in enumerate(sources)
    )
    size = f'rasterXSize="{200 * len(sources)}" rasterYSize="100"'
    band_element = f'<VRTRasterBand dataType="Byte" band="1" {band_attributes}>{elements}</VRTRasterBand>'
    return f"<VRTDataset {size}>{band_element}</VRTDataset>"


def test_vrt_source_change_invalidates_cache(file_factory):
    tiles = [file_factory.generate_noise()[..., 0] for _ in range(3)]
    file_factory.write_geotiff("tiles/a & b.tif", tiles[0])
    file_factory.write_geotiff("tiles/c.tif", tiles[1])
    file_factory.write_text("tiles/inner.vrt", build_vrt("c.tif"))
    path = file_factory.write_text("all.vrt", build_vrt("tiles/a &amp; b.tif", "tiles/inner.vrt"))
    np.testing.assert_array_equal(SceneCache().open(path)[:, :][..., 0], np.hstack(tiles[:2]))
    file_factory.write_geotiff("tiles/c.tif", tiles[2], compress="deflate")
    np.testing.assert_array_equal(SceneCache().open(path)[:, :][..., 0], np.hstack(tiles[::2]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_vrt("/vsizip/a.zip/a.tif"), "only local files"),
        (build_vrt("missing.tif"), "not a file"),
        (build_vrt("GTIFF_DIR:1:a.tif"), "not a file"),
        (build_vrt("a.vrt"), "nested more than 4"),
        (build_vrt("a.tif", band_attributes='SUBCLASS="VRTDerivedRasterBand"'), "pixel functions"),
        (
            build_vrt("a.tif").replace(
                "<SimpleSource>", "<PixelFunctionType>sum</PixelFunctionType><SimpleSource>"
            ),
            "PixelF",
        ),
        (
            build_vrt("a.tif").replace("<SimpleSource>", '<SimpleSource SourceFilename="b.tif">'),
            "mosaics of simple sources",
        ),
    ],
)
def test_unsupported_vrt_is_rejected(file_factory, text, message):
    file_factory.write_geotiff("a.tif")
    with pytest.raises(UserError, match=message):
        read_image(file_factory.write_text("a.vrt", text))
