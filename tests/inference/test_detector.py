import threading

import cv2
import numpy as np
import pytest
from rasterio import Affine

from d2q.errors import UserError
from d2q.geometry import compute_polygon_iou
from d2q.geometry.boxes import convert_boxes_to_corners


def generate_box_grid(width, height, spacing=53, box_length=34, box_width=12, seed=0):
    """Boxes at random angles, on a grid whose offset from the tile boundaries varies."""
    x, y = np.meshgrid(
        np.arange(spacing / 2, width - spacing / 2, spacing),
        np.arange(spacing / 2, height - spacing / 2, spacing),
    )
    angles = np.random.default_rng(seed).uniform(0, np.pi, x.size)
    return convert_boxes_to_corners(
        [
            (*center, box_length, box_width, angle)
            for *center, angle in zip(x.flat, y.flat, angles, strict=True)
        ]
    )


def assert_detected_once(actual, expected, labels=0, min_iou=0.7):
    assert len(actual) == len(expected)
    nearest = np.linalg.norm(expected.mean(1)[:, None] - actual.corners.mean(1), axis=2).argmin(1)
    assert compute_polygon_iou(expected, actual.corners[nearest]).min() > min_iou
    assert (actual.labels[nearest] == labels).all()


@pytest.mark.parametrize("scales", [None, (1.5,), (0.75, 1, 1.25)])
@pytest.mark.parametrize("seed", [0, 1])
def test_objects_on_tile_boundaries_are_detected_once_and_complete(make_detector, render_boxes, scales, seed):
    expected = generate_box_grid(700, 500, box_length=28, seed=seed)
    labels = np.arange(len(expected)) % 2
    detector = make_detector()
    actual = detector(render_boxes(expected, 700, 500, labels), scales=scales)
    assert_detected_once(actual, expected, labels)
    assert actual.class_names == ("ship", "car")
    assert (np.diff(actual.scores) <= 0).all()
    assert set(detector.network.batch_sizes[:-1]) == {3}


@pytest.mark.parametrize("max_full_read_size", [4096, 500])
def test_coarser_scale_detects_an_object_larger_than_a_tile(
    make_detector, render_boxes, monkeypatch, max_full_read_size
):
    monkeypatch.setattr("d2q.inference.tile_reader._MAX_FULL_READ_SIZE", max_full_read_size)
    expected = convert_boxes_to_corners([[200, 190, 260, 60, 0.5], [60, 330, 30, 14, 1]])
    assert_detected_once(make_detector(scales=(1, 0.2))(render_boxes(expected, 400, 400)), expected)


def test_adjacent_diagonal_boxes_survive_nms(make_detector, render_boxes):
    expected = convert_boxes_to_corners(
        [[112 + 8 * step, 112 - 8 * step, 44, 8, np.pi / 4] for step in (0, 1)]
    )
    assert_detected_once(make_detector()(render_boxes(expected, 288, 288)), expected)


@pytest.mark.parametrize(("width", "height"), [(300, 200), (100, 60)])
def test_tile_over_the_query_limit_is_subdivided(make_detector, render_boxes, width, height):
    expected = generate_box_grid(width, height, spacing=13, box_length=8, box_width=6)
    actual = make_detector(query_count=24)(render_boxes(expected, width, height))
    assert len(actual) > 24
    assert_detected_once(actual, expected, min_iou=0.5)
    np.testing.assert_allclose(actual.points, actual.corners)


def test_max_subdivision_depth_logs_a_warning(make_detector, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "d2q.inference.postprocessing.logger.warning", lambda *arguments: warnings.append(arguments[0])
    )
    detector = make_detector(query_count=1)
    detector(np.full((128, 128, 3), (255, 0, 0), np.uint8))
    assert sum(detector.network.batch_sizes) == 1 + 4 + 16 + 64
    assert len(warnings) == 1


@pytest.mark.parametrize("shape", [(1, 1), (3, 400), (128, 128, 3)])
def test_blank_image_of_any_shape_has_no_detections(make_detector, shape):
    assert make_detector(scales=(0.1, 1))(np.zeros(shape, np.uint8)).corners.shape == (0, 4, 2)


def test_min_score_filters_detections(make_detector, render_boxes):
    image = render_boxes(generate_box_grid(100, 100), 100, 100)
    assert [len(make_detector()(image, min_score=score)) for score in (0.79, 0.81)] == [1, 0]


def test_nodata_tiles_are_skipped(make_detector, render_boxes, save_geotiff, tmp_path):
    expected = generate_box_grid(120, 128)
    image = render_boxes(expected, 1000, 128)
    image[:, 120:] = 255  # the fake network detects white as objects of both classes
    detector = make_detector()
    actual = detector(save_geotiff(tmp_path / "a.tif", image, Affine(1, 0, 5e5, 0, -1, 5e6), nodata=255))
    assert_detected_once(actual, expected)
    assert sum(detector.network.batch_sizes) == 2


def test_all_nodata_image_runs_no_batch(make_detector):
    detector = make_detector()
    assert len(detector(np.full((300, 300), np.nan))) == 0
    assert not detector.network.batch_sizes


def test_image_is_resampled_to_the_model_gsd(make_detector, render_boxes, save_geotiff, tmp_path):
    expected = generate_box_grid(512, 512, spacing=120, box_length=80, box_width=40)
    image = render_boxes(expected, 512, 512)
    path = save_geotiff(tmp_path / "a.tif", image, Affine(0.25, 0, 5e5, 0, -0.25, 5e6))
    for source, gsd in [(path, None), (image, 0.25)]:
        detector = make_detector(gsd=1.0)
        assert_detected_once(detector(source, gsd=gsd), expected)
        assert detector.network.batch_sizes == [1]
    with pytest.raises(UserError, match="trained at"):
        make_detector(gsd=0.01)(path)


def test_images_share_batches_and_read_errors_are_deferred(make_detector, render_boxes, tmp_path):
    for name, count in [("a", 1), ("c", 2), ("d", 0)]:
        cv2.imwrite(
            tmp_path / f"{name}.png", render_boxes(generate_box_grid(128, 128)[:count], 128, 128)[..., ::-1]
        )
    (tmp_path / "b.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    detector = make_detector()
    a, b, c, d = detector.scan(sorted(tmp_path.iterdir()))
    assert [len(task.detections()) for task in (a, c, d)] == [1, 2, 0]
    assert detector.network.batch_sizes == [3]
    with pytest.raises(UserError, match=r"b\.png"):
        b.detections()


def test_closing_the_generator_stops_the_reader_threads(make_detector):
    tasks = make_detector().scan([np.zeros((500, 500), np.uint8)] * 50)
    next(tasks)
    tasks.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("d2q-reader")]


@pytest.mark.parametrize("options", [{"min_score": 30}, {"scales": [0]}, {"scales": [1024]}, {"gsd": -1}])
def test_invalid_arguments_raise_user_error(make_detector, options):
    with pytest.raises(UserError):
        make_detector()(np.zeros((9, 9), np.uint8), **options)
