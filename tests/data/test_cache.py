"""The scene cache: file layout, invalidation, and sharing between processes and machines."""

import multiprocessing
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from d2q.data import cache as cache_module
from d2q.data import read_image
from d2q.data.cache import CachedImage, SceneCache
from d2q.errors import UserError


def create_pixels(height, width, channel_count=3, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, channel_count), dtype=np.uint8)


@pytest.mark.parametrize("shape", [(1, 1, 3), (70, 64, 3), (130, 201, 5), (9, 640, 2)])
def test_windows_equal_array_slices(tmp_path, shape):
    pixels, rng = create_pixels(*shape), np.random.default_rng(0)
    CachedImage.write(tmp_path / "image.npy", shape, (pixels[top : top + 7] for top in range(0, shape[0], 7)))
    image = CachedImage.open(tmp_path / "image.npy")
    for _ in range(50):
        top, left = rng.integers(shape[:2])
        window = np.s_[top : top + rng.integers(1, 200), left : left + rng.integers(1, 300)]
        np.testing.assert_array_equal(image[window], pixels[window])


@pytest.mark.parametrize("reduction", [2, 8])
def test_reduction_equals_block_means(tmp_path, reduction):
    cv2.imwrite(str(tmp_path / "scene.png"), create_pixels(1101, 203))
    height, width = 1101 // reduction, 203 // reduction
    blocks = read_image(tmp_path / "scene.png")[: height * reduction, : width * reduction]
    expected = blocks.reshape(height, reduction, width, reduction, 3).mean(axis=(1, 3))
    actual = SceneCache(tmp_path / "cache").open(tmp_path / "scene.png", reduction)[:, :]
    np.testing.assert_allclose(actual, expected, atol=1.5)


def get_disk_read_bytes():
    return int(Path("/proc/self/io").read_text().partition("\nread_bytes:")[2].split()[0])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's I/O accounting")
def test_cold_crop_read_amplification_is_bounded(tmp_path):
    image = CachedImage.write(tmp_path / "image.npy", (1000, 4000, 3), [create_pixels(1000, 4000)])
    with image.path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    initial_read_bytes = get_disk_read_bytes()
    crop = image[401:593, 1203:1395]
    if not (byte_count := get_disk_read_bytes() - initial_read_bytes):
        pytest.skip("the file system keeps its files in memory")
    assert crop.size <= byte_count <= 2 * crop.size


def test_copies_at_one_path_share_an_entry(tmp_path, monkeypatch):
    path, original = tmp_path / "scene.png", tmp_path / "original.png"
    cv2.imwrite(str(original), create_pixels(40, 90))
    shutil.copy(original, path)
    first_machine = SceneCache(tmp_path / "cache")
    first_machine.populate([path])
    entry_inode, first_signature = (
        first_machine.open(path).path.stat().st_ino,
        cache_module.get_stat_signature(path),
    )

    path.unlink()
    shutil.copy(original, path)
    os.utime(path, (1, 1))
    assert cache_module.get_stat_signature(path) != first_signature
    monkeypatch.setattr(cache_module, "open_raster", None)  # decoding again would fail
    image = SceneCache(tmp_path / "cache").open(path)
    assert image.path.stat().st_ino == entry_inode
    np.testing.assert_array_equal(image[:, :], read_image(original))


def test_deleted_entry_is_decoded_again(tmp_path):
    cv2.imwrite(str(tmp_path / "scene.png"), create_pixels(40, 90))
    cache = SceneCache(tmp_path / "cache")
    expected = cache.open(tmp_path / "scene.png", 2)[:, :]
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(cache.open(tmp_path / "scene.png", 2)[:, :], expected)


def test_change_with_equal_size_and_mtime_invalidates_entry(file_factory, tmp_path):
    cache, path = SceneCache(tmp_path / "cache"), file_factory.write_image("a.bmp")
    cache.populate([path])
    original, stat = cache.open(path)[:, :], path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        os.utime(file_factory.write_image("a.bmp"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    actual = SceneCache(tmp_path / "cache").open(path)[:, :]
    assert (actual == read_image(path)).all() and (actual != original).any()
    assert len(list(tmp_path.glob("cache/**/*.npy"))) == 1
    assert list(file_factory.root.iterdir()) == [path]


def test_truncated_entry_is_decoded_again(file_factory, tmp_path):
    cache, path = SceneCache(tmp_path / "cache"), file_factory.write_image("a.png")
    cache.populate([path])
    (entry,) = tmp_path.glob("cache/**/*.npy")
    entry.with_name(".0.partial.npy").write_bytes(b"half")
    entry.write_bytes(entry.read_bytes()[:1000])
    np.testing.assert_array_equal(cache.open(path)[:, :], read_image(path))
    assert list(entry.parent.glob("*.npy")) == [entry]


def test_concurrent_processes_populate_one_cache(file_factory, tmp_path):
    cache, paths = (
        SceneCache(tmp_path / "cache"),
        [file_factory.write_image(f"{index}.png") for index in range(20)],
    )
    processes = [
        multiprocessing.get_context("spawn").Process(target=cache.populate, args=(paths,)) for _ in range(2)
    ]
    for method_name in ("start", "join"):
        for process in processes:
            getattr(process, method_name)()
    assert [process.exitcode for process in processes] == [0, 0]
    assert len(list(tmp_path.glob("cache/**/*.npy"))) == 20
    assert all((cache.open(path)[:, :] == read_image(path)).all() for path in paths)


def test_insufficient_disk_space_raises_before_decoding(file_factory, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match=r"data\.cache_dir"):
        SceneCache(tmp_path / "cache").populate(
            [file_factory.write_image("a.png"), file_factory.write_image("b.png")]
        )
    assert not list(tmp_path.glob("cache/**/*.npy"))
