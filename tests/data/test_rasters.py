import http.server
import struct
import threading
import zlib

import cv2
import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image, ImageOps

from d2q.data import read_image
from d2q.data.cache import SceneCache
from d2q.data.filesystem import find_images
from d2q.data.raster.reader import open_raster, read_image_size
from d2q.data.raster.writers import encode_png
from d2q.errors import UserError


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [("png", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")]
    + [("tif", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")]
    + [("bmp", "P"), ("bmp", "RGB"), ("jpg", "L"), ("jpg", "RGB"), ("jpg", "CMYK"), ("webp", "RGB")],
)
def test_decoded_pixels_match_pillow(file_factory, suffix, mode):
    path = file_factory.make_path(f"a.{suffix}")
    Image.fromarray(file_factory.generate_noise()).convert(mode).save(path)
    with Image.open(path) as image:
        np.testing.assert_allclose(read_image(path), image.convert("RGB"), atol=2 * (suffix == "jpg"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_orientation_is_applied(file_factory, suffix, orientation):
    image = Image.fromarray(file_factory.generate_noise(6, 4)[..., 0])
    exif = image.getexif()
    exif[274] = orientation
    image.save(
        path := file_factory.make_path(f"a.{suffix}"),
        exif=exif,
        **({"quality": 100} if suffix == "jpg" else {}),
    )
    expected = ImageOps.exif_transpose(image)
    np.testing.assert_allclose(read_image(path)[..., 0], expected, atol=2)
    assert read_image_size(path) == expected.size


def test_high_bit_depth_stretch_is_consistent_across_readers(file_factory):
    ramp = np.linspace(1, 2047, 20_000).reshape(100, 200).astype(np.uint16)
    pixels = np.dstack([ramp, ramp[::-1], ramp[:, ::-1]])
    actual = read_image(file_factory.write_geotiff("a.tif", pixels))
    low, high = np.percentile(ramp, [0.5, 99.5])
    np.testing.assert_allclose(actual, np.clip((pixels - low) / (high - low) * 255, 0, 255), atol=0.51)
    file_factory.write_text("b.png", cv2.imencode(".png", pixels[..., ::-1])[1].tobytes())
    for source in (pixels, file_factory.root / "b.png"):
        np.testing.assert_array_equal(read_image(source), actual)
    np.testing.assert_array_equal(SceneCache().open(file_factory.root / "a.tif")[:, :], actual)
    with open_raster(file_factory.root / "a.tif") as raster:
        np.testing.assert_array_equal(raster.read(150, -5, 90, 30), actual[:25, 150:])
        assert raster.read_valid_mask(0, 0, 9, 9) is None


@pytest.mark.parametrize(
    ("dtype", "fill", "nodata"),
    [("uint16", 65535, 65535), ("float32", np.nan, None), ("float32", -3.4e38, -3.4e38)],
)
def test_nodata_is_excluded_from_stretch(file_factory, dtype, fill, nodata):
    data = np.linspace(100, 900, 5000).reshape(50, 100).astype(dtype)
    path = file_factory.write_geotiff("a.tif", np.vstack([data, np.full_like(data, fill)]), nodata=nodata)
    with open_raster(path) as raster:
        pixels, valid = raster.read(0, 0, 100, 100), raster.read_valid_mask(0, 0, 100, 100)
    np.testing.assert_array_equal(pixels[:50], read_image(data))
    assert valid[:50].all() and not valid[50:].any() and not pixels[50:].any()


def test_stretch_uses_data_outside_sampled_patches(file_factory):
    pixels = np.zeros((20, 6000), np.uint16)
    pixels[:, 200:300] = np.arange(1000, 1100)
    assert np.ptp(read_image(file_factory.write_geotiff("a.tif", pixels, nodata=0))[:, 200:300]) == 255


@pytest.mark.parametrize("internal", [True, False])
def test_valid_mask_is_read_from_mask_band_and_alpha(file_factory, internal):
    mask = np.broadcast_to(np.arange(200) < 80, (100, 200))
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal),
        rasterio.open(file_factory.write_geotiff("a.tif"), "r+") as file,
    ):
        file.write_mask(mask)
    Image.fromarray(np.dstack([file_factory.generate_noise(), mask * np.uint8(255)])).save(
        file_factory.make_path("b.png")
    )
    for name in ("a.tif", "b.png"):
        with open_raster(file_factory.root / name) as raster:
            np.testing.assert_array_equal(raster.read_valid_mask(0, 0, 200, 100), mask)


def test_band_selection_and_validation(file_factory):
    pixels = np.dstack([file_factory.generate_noise(), file_factory.generate_noise()])
    path = file_factory.write_geotiff("a.tif", pixels)
    np.testing.assert_array_equal(read_image(path), pixels[..., :3])
    np.testing.assert_array_equal(read_image(path, [5, 3, 1]), pixels[..., [4, 2, 0]])
    np.testing.assert_array_equal(read_image(path, [4]), pixels[..., [3, 3, 3]])
    for bands, message in (([7], "has 6 band"), ([0, 1, 2], "counted from 1"), ([1.5], "must be integers")):
        with pytest.raises(UserError, match=message):
            read_image(path, bands)


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif", "webp"])
@pytest.mark.parametrize("fraction", [0, 0.0003, 0.5, 0.97])
def test_truncated_image_is_named_in_error(file_factory, suffix, fraction):
    data = (
        file_factory.write_geotiff("a.tif", compress="lzw")
        if suffix == "tif"
        else file_factory.write_image(f"a.{suffix}")
    ).read_bytes()
    with pytest.raises(UserError, match=rf"truncated\.{suffix}"):
        read_image(file_factory.write_text(f"truncated.{suffix}", data[: int(len(data) * fraction)]))


def test_pixel_count_limits_are_enforced(file_factory):
    def write_png_with_size(side):
        data = bytearray(file_factory.write_image("a.png").read_bytes())
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        return file_factory.write_text("a.png", bytes(data))

    assert read_image_size(write_png_with_size(20_000)) == (20_000, 20_000)
    with pytest.raises(UserError, match="exceeds the limit"):
        read_image_size(write_png_with_size(40_000))
    options = dict(dtype="uint8", transform=file_factory.UTM, tiled=True, sparse_ok=True)
    rasterio.open(path := file_factory.make_path("a.tif"), "w", "GTiff", 40_000, 40_000, 1, **options).close()
    with open_raster(path) as raster:
        assert raster.read(39_990, 39_000, 64, 64).shape == (64, 10, 3)
    with pytest.raises(UserError, match="exceeds the limit"):
        read_image(path)


def test_sidecar_georeference_matches_gdal(file_factory):
    path = file_factory.write_image("a.png")
    file_factory.write_text("a.pgw", "0.5\n0.1\n0.2\n-0.5\n500000\n4000000\n")
    file_factory.write_text(
        "a.png.aux.xml", f"<PAMDataset><SRS>{rasterio.CRS.from_epsg(32633).to_wkt()}</SRS></PAMDataset>"
    )
    with open_raster(path) as raster, rasterio.open(path) as dataset:
        assert (
            raster.georeference.transform.almost_equals(dataset.transform)
            and dataset.crs == raster.georeference.crs
        )


def test_gsd_accounts_for_projection_scale(file_factory):
    at_60_north = Affine(1, 0, 0, 0, -1, 8_399_738)
    with open_raster(file_factory.write_geotiff("a.tif", crs="EPSG:3857", transform=at_60_north)) as raster:
        assert raster.gsd == pytest.approx(0.5, rel=0.005)


@pytest.fixture
def server():
    """Yields the URL of a local HTTP server, and the list of requests that it receives."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.requestline)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield f"/vsicurl/http://127.0.0.1:{http_server.server_port}/x.tif", requests
        http_server.shutdown()


@pytest.mark.parametrize("url_location", ["a.tif", "a.tif.ovr", "a.tif.msk", "a.tif.aux.xml", "tag"])
def test_reading_makes_no_http_request(file_factory, server, url_location):
    url, requests = server
    path = file_factory.write_geotiff("a.tif")
    source = f"<SimpleSource><SourceFilename>{url}</SourceFilename></SimpleSource>"
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}">{source}</VRTRasterBand>' for band in (1, 2, 3)
    )
    if url_location == "tag":
        with rasterio.open(path, "r+") as file:
            file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=url)
    elif url_location.endswith("xml"):
        item = f'<MDI key="OVERVIEW_FILE">{url}</MDI>'
        file_factory.write_text(
            url_location, f'<PAMDataset><Metadata domain="OVERVIEWS">{item}</Metadata></PAMDataset>'
        )
    else:
        file_factory.write_text(
            url_location, f'<VRTDataset rasterXSize="100" rasterYSize="50">{bands}</VRTDataset>'
        )
    try:
        with open_raster(path) as raster:
            raster.read(0, 0, 200, 100, (20, 10))
            raster.read_valid_mask(0, 0, 200, 100, (20, 10))
    except UserError:
        assert url_location in ("a.tif", "a.tif.msk", "tag")
    assert requests == []


def test_find_images_skips_hidden_and_non_image_files(file_factory):
    for name in ("b/c.TIFF", "a.Jpg", "._a.jpg", ".cache/d.png", "e.txt"):
        file_factory.write_text(name, "")
    assert find_images(file_factory.root) == [file_factory.root / "a.Jpg", file_factory.root / "b/c.TIFF"]


@pytest.mark.parametrize("size", [(1, 1), (37, 21)])
def test_encoded_png_round_trips(file_factory, size):
    pixels = file_factory.generate_noise(*size)
    with Image.open(file_factory.write_text("a.png", encode_png(pixels))) as image:
        np.testing.assert_array_equal(image, pixels)


@pytest.mark.parametrize(("name", "signature", "bands"), [("a.ppm", b"P6", 3), ("a.PGM", b"P5", 1)])
def test_ppm_and_pgm_are_decoded(file_factory, name, signature, bands):
    pixels = file_factory.generate_noise(5, 4)[..., :bands]
    path = file_factory.write_text(name, signature + b"\n# a comment\n5 4\n255\n" + pixels.tobytes())
    assert find_images(file_factory.root) == [path]
    np.testing.assert_array_equal(read_image(path), np.broadcast_to(pixels, (4, 5, 3)))
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(UserError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (b"RIFF\x10\n\0\0AVI LIST", "a video"),
        (b"\0\0\0\x18ftypmp42", "a video"),
        (b"\x1a\x45\xdf\xa3\x01", "a video"),
        (b"G".ljust(188, b"\xff") * 6, "a video"),
        (b"RIFF\x10\0\0\0WAVEfmt ", "an audio file"),
        (b"\0\0\0\x18ftypheic", "a HEIF or AVIF image"),
        (b"GIF89a", "a GIF image"),
        (b"PK\x03\x04", "a compressed archive"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_file_type_is_detected_by_signature(tmp_path, content, description):
    (tmp_path / "a.webp").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.webp: not an image that d2q reads; it is {description}"):
        open_raster(tmp_path / "a.webp")
