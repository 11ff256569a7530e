"""Prediction on URLs. Every request, also for credentials, can reach only this file's loopback server."""

import json
import logging
import os
import pickle
import re
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from rasterio import Affine

from d2q.data.raster import remote
from d2q.data.raster.reader import open_raster, read_image
from d2q.data.raster.urls import RasterUrl
from d2q.errors import UserError
from d2q.geometry.boxes import convert_boxes_to_corners

TRANSFORM = Affine(0.5, 0, 5e5, 0, -0.5, 5e6)
SIZE, BLOCK_SIZE = 1280, 128
SECRET = "hunter2"
QUERY = f"?expires=1&sig=a/{SECRET}"


class RangeHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        server.requests.append((path, self.headers))
        content = server.files.get(path)
        if content is None or query != server.required_query.removeprefix("?"):
            self.send_response(404 if content is None else 403)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(match[1]), min(int(match[2]) + 1, len(content))) if match else (0, len(content))
        self.send_response(206 if match else 200)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        if match:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(content)}")
        self.end_headers()
        if self.command == "GET":
            if server.should_drop(stop):
                stop, self.close_connection = (start + stop) // 2, True
            server.byte_counts.append(stop - start)
            with suppress(ConnectionError):
                self.wfile.write(content[start:stop])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler)
    server.files, server.requests, server.byte_counts, server.required_query = {}, [], [], ""
    server.should_drop, server.url = lambda stop: False, f"http://127.0.0.1:{server.server_port}"
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "CPL_AWS_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    environment = dict(
        AWS_S3_ENDPOINT=f"127.0.0.1:{server.server_port}",
        AWS_HTTPS="NO",
        AWS_VIRTUAL_HOSTING="FALSE",
        AWS_ACCESS_KEY_ID="test-key",
        AWS_SECRET_ACCESS_KEY="test-secret",
        AWS_CONFIG_FILE=str(tmp_path / "missing"),
        CPL_AWS_CREDENTIALS_FILE=str(tmp_path / "missing"),
        CPL_AWS_EC2_API_ROOT_URL=server.url,
        AWS_EC2_METADATA_DISABLED="true",
    )
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def publish_scene(server, render_boxes, tmp_path):
    """Write a COG with a grid of ships on noise to `scene.tif`, and serve it."""

    def publish(dtype="uint8", seed=0, has_mask=False, boxes=None, **profile):
        boxes = boxes or [[x, y, 30, 12, 0.5] for x in range(70, SIZE, 190) for y in range(70, SIZE, 190)]
        image = render_boxes(convert_boxes_to_corners(boxes), SIZE, SIZE)
        image -= np.minimum(image, np.random.default_rng(seed).integers(0, 40, image.shape, np.uint8))
        profile = dict(blocksize=BLOCK_SIZE, compress="deflate", level=1) | profile
        path = tmp_path / "scene.tif"
        with rasterio.open(
            path, "w", "COG", SIZE, SIZE, 3, "EPSG:32631", TRANSFORM, dtype, **profile
        ) as file:
            file.write(image.transpose(2, 0, 1).astype(dtype))
            if has_mask:
                file.write_mask(np.tile(np.arange(SIZE) > 400, (SIZE, 1)))
        server.files["/bucket/scene.tif"] = path.read_bytes()
        return f"{server.url}/bucket/scene.tif"

    return publish


def write_area(bounds):
    to_lon_lat = pyproj.Transformer.from_crs(32631, 4326, always_xy=True).transform
    ring = [to_lon_lat(*(TRANSFORM @ point)) for point in shapely.box(*bounds).exterior.coords]
    feature = dict(type="Feature", properties={}, geometry=dict(type="Polygon", coordinates=[ring]))
    Path("area.geojson").write_text(json.dumps(dict(type="FeatureCollection", features=[feature])))


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_url_gives_the_local_result(server, publish_scene, run_predict, detector):
    url = publish_scene()
    assert "49 object(s)" in run_predict("scene.tif", "--out", "local")
    for name, source in ("http", url), ("s3", "s3://bucket/scene.tif"):
        run_predict(source, "--out", name)
        assert Path(name, "scene.geojson").read_bytes() == Path("local/scene.geojson").read_bytes()
    assert {path for path, _ in server.requests} == {
        "/bucket/scene.tif"
    }  # no sidecar, listing or credentials
    assert "test-key" in server.requests[-1][1]["Authorization"]
    np.testing.assert_array_equal(detector(url).map_corners, detector("scene.tif").map_corners)


def test_changed_file_is_predicted_again(publish_scene, run_predict):
    url = publish_scene(compress="none")
    run_predict(url, "--out", "out")
    assert "done earlier" in run_predict(url, "--out", "out")
    publish_scene(compress="none", seed=1)
    assert "done earlier" not in run_predict(url, "--out", "out")


@pytest.mark.parametrize(
    ("bounds", "profile"),
    [
        ((400, 400, 500, 500), {}),
        ((390, 390, 880, 880), dict(has_mask=True)),
        ((390, 390, 700, 700), dict(dtype="uint16", nodata=0)),
    ],
)
def test_aoi_limits_the_fetched_bytes(server, publish_scene, run_predict, bounds, profile):
    url = publish_scene(**profile)
    write_area(bounds)
    for name, source in ("local", "scene.tif"), ("remote", url):
        options = "--aoi area.geojson --scales 1 0.4 --value-range 0,255 --draw"
        run_predict(source, "--out", name, *options.split())
    assert (
        Path("remote/counts.csv").read_text().split(",")[:8]
        == Path("local/counts.csv").read_text().split(",")[:8]
    )
    indices = range(bounds[0] // BLOCK_SIZE, bounds[2] // BLOCK_SIZE + 1)
    with rasterio.open("scene.tif") as dataset:
        touched_bytes = sum(dataset.block_size(1, row, column) for row in indices for column in indices)
    assert touched_bytes <= sum(server.byte_counts) <= 2 * touched_bytes


def test_object_far_larger_than_its_polygon_is_detected_whole(server, publish_scene, run_predict):
    url = publish_scene(boxes=[[570, 570, 700, 60, 0.3]])
    write_area((550, 550, 590, 590))
    for name, source in ("local", "scene.tif"), ("remote", url):
        run_predict(source, "--out", name, "--aoi", "area.geojson", "--scales", "0.1")
    (expected,), (actual,) = (
        json.loads(Path(name, "scene.geojson").read_text())["features"] for name in ("local", "remote")
    )
    assert actual["geometry"] == expected["geometry"]
    assert sum(server.byte_counts) < 0.7 * len(server.files["/bucket/scene.tif"])


def test_region_reads_the_files_pixels(publish_scene, tmp_path):
    url, expected = publish_scene(), read_image(tmp_path / "scene.tif")
    with open_raster(pickle.loads(pickle.dumps(RasterUrl(url, shapely.box(300, 200, 700, 500))))) as raster:
        valid, actual = raster.read_valid_mask(50, 70, 1000, 900), raster.read(50, 70, 1000, 900)
    assert valid[130:430, 250:650].all()
    assert not valid.all()
    np.testing.assert_array_equal(actual, expected[70:970, 50:1050] * valid[..., None])


def test_contrast_stretch_samples_only_the_region(server, publish_scene, tmp_path):
    url = publish_scene(dtype="uint16")
    with open_raster(RasterUrl(url, shapely.box(300, 200, 600, 500))) as raster:
        actual = raster.band_percentiles
    with rasterio.open(tmp_path / "scene.tif") as dataset:
        crop = dataset.read(window=((200, 500), (300, 600))).transpose(1, 2, 0)
    assert actual == open_raster(crop).band_percentiles
    assert sum(server.byte_counts) < len(server.files["/bucket/scene.tif"]) / 5


@pytest.mark.parametrize("compression", ["deflate", "jpeg", "none"])
def test_dropped_connection_is_retried(server, publish_scene, tmp_path, log_messages, compression):
    url, drops = publish_scene(compress=compression), [True]
    server.should_drop = lambda stop: stop > 1 << 15 and drops and drops.pop()
    np.testing.assert_array_equal(read_image(RasterUrl(url)), read_image(tmp_path / "scene.tif"))
    assert not drops


def test_signed_url_resumes_and_stays_secret(server, publish_scene, run_predict, detector, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    url = publish_scene(overviews="none")
    run_predict("scene.tif", "--out", "local")
    tile_count = sum(detector.network.batch_sizes)
    server.required_query = QUERY
    server.should_drop = lambda stop: stop > len(server.files["/bucket/scene.tif"]) * 0.7
    with pytest.raises(UserError, match="1 of 1 image"):
        run_predict(url + QUERY, "--out", "out")
    server.required_query, server.should_drop = QUERY + "-new", lambda stop: False
    with pytest.raises(UserError, match="1 of 2 image"):  # expired, beside an image that succeeds
        run_predict(
            url + QUERY, Path(__file__).parents[1] / "released/2/predict/images/plain.png", "--out", "out"
        )
    output = run_predict(url + server.required_query, "--out", "out", "--draw")
    assert 0 < sum(detector.network.batch_sizes) < tile_count
    assert Path("out/scene.geojson").read_bytes() == Path("local/scene.geojson").read_bytes()

    for format in "gpkg", "coco", "dota", "yolo":
        output += run_predict(url + server.required_query, "--out", "out", "--format", format)
    with pytest.raises(UserError, match="403") as error:
        detector(url + QUERY)
    assert SECRET not in f"{error.value} {error.value.__context__} {RasterUrl(url + QUERY)!r}"
    assert {path for path, _ in server.requests} == {"/bucket/scene.tif"}  # not even a .ovr
    assert SECRET not in output + caplog.text + "".join(capfd.readouterr())
    assert not [path for path, data in read_tree("out").items() if SECRET.encode() in bytes(path) + data]


def test_only_named_urls_are_requested(server, publish_scene, run_predict, detector, save_geotiff):
    url = publish_scene()
    vrt = (
        '<VRTDataset rasterXSize="9" rasterYSize="9"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>/vsicurl/{url}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    run_predict(url, "--out", "out", "--draw")
    server.requests.clear()
    Path("local.vrt").write_text(vrt)
    for read in lambda: detector("local.vrt"), lambda: open_raster(url), lambda: detector(f"/vsicurl/{url}"):
        with pytest.raises(UserError):
            read()
    save_geotiff("other.tif", np.ones((50, 50, 3), np.uint8), Affine.translation(9000, 0) @ TRANSFORM)
    assert "49 object(s) in 2 image(s)" in run_predict("other.tif", "--out", "out")
    assert not server.requests

    server.files["/vrt.tif"] = vrt.encode()
    with pytest.raises(UserError, match="cannot read a GeoTIFF"):
        detector(f"{server.url}/vrt.tif")
    assert {path for path, _ in server.requests} == {"/vrt.tif"}


def test_invalid_urls(server, run_predict):
    for url in f"{server.url}/directory/", server.url.replace("http", "gopher") + "/scene.tif":
        with pytest.raises(UserError, match="URL of one GeoTIFF") as error:
            run_predict(url + QUERY, "--out", "out")
        assert SECRET not in str(error.value)
    with pytest.raises(UserError, match="different queries"):
        run_predict(f"{server.url}/get?id=1", f"{server.url}/get?id=2", "--out", "out")
    assert not server.requests
