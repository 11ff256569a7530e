"""The large-scale jitter phase and the final no-augmentation phase."""

import cv2
import numpy as np
import pytest

from d2q.data import Scene
from d2q.data.tiling.sampling import CropTarget, build_centered_crop
from d2q.engine import D2QDETR, TrainingMapper
from d2q.engine.augmentations import build_identity_crop


@pytest.fixture
def augmentation_matrix(monkeypatch):
    """Records each training step's scene axes `[N, 2, 2]`."""
    compute_losses, steps = D2QDETR.compute_loss_sums, []

    def record_axes(self, batch):
        per_image = zip(batch["augmentation_matrix"], batch["counts"], strict=True)
        steps.append(np.concatenate([axes[:count] for axes, count in per_image]))
        return compute_losses(self, batch)

    monkeypatch.setattr(D2QDETR, "compute_loss_sums", record_axes)
    return steps


@pytest.mark.parametrize(
    ("overrides", "unaugmented_step_count"),
    [
        (["train.plain_finish=0.25", "dataloader.train.num_workers=1"], 3),
        (
            [
                "train.plain_finish=1",
                "data.largest_tile=320",
                "data.crop_size=320",
                "dataloader.train.total_batch_size=1",
            ],
            3,
        ),
        (["train.plain_finish=0"], 0),
    ],
    ids=["fraction", "limited to one epoch", "disabled"],
)
def test_only_the_final_steps_are_unaugmented(
    make_job, tmp_path, augmentation_matrix, overrides, unaugmented_step_count
):
    make_job(tmp_path, *overrides).launch_workers()
    is_unaugmented = [np.allclose(axes, np.eye(2)) for axes in augmentation_matrix]
    assert is_unaugmented == [False] * (12 - unaugmented_step_count) + [True] * unaugmented_step_count


@pytest.mark.parametrize(
    ("override", "jitter_steps"),
    [
        ("dataloader.train.num_workers=1", [3, 4, 5, 6, 7, 8]),
        ("train.wide_zoom=1", []),
        ("dataloader.train.mapper.placement.zoom=1", []),
    ],
)
def test_scale_jitter_widens_from_the_fourth_epoch_to_the_last_quarter(
    make_job, tmp_path, augmentation_matrix, override, jitter_steps
):
    one_step_per_epoch = [
        "data.largest_tile=320",
        "data.crop_size=320",
        "dataloader.train.total_batch_size=3",
    ]
    make_job(tmp_path, *one_step_per_epoch, override).launch_workers()
    max_scales = [np.exp(np.abs(np.log(np.linalg.norm(axes, axis=-1))).max()) for axes in augmentation_matrix]
    assert np.flatnonzero(np.array(max_scales) > 1.251).tolist() == jitter_steps and max(max_scales) <= 2


def test_identity_crop_does_not_interpolate():
    pixels = np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype=np.uint8)
    crop = build_centered_crop(CropTarget(np.array([140.3, 90.6]), 21), Scene("a", None), (300, 200), 1, 64)
    image = (
        TrainingMapper(None, build_identity_crop)([crop._replace(pixels=pixels)])["image"]
        .permute(1, 2, 0)
        .numpy()
    )
    x, y = cv2.minMaxLoc(cv2.matchTemplate(pixels, image, cv2.TM_SQDIFF))[2]
    np.testing.assert_array_equal(image, pixels[y : y + 64, x : x + 64])
