"""The public `Matcher` API, and saving and loading of D²Former model files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from d2q.data.raster.reader import ImageLike, Raster, open_raster
from d2q.data.raster.resampling import SquareGrid
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray
from d2q.keypoints import homographies as hg
from d2q.keypoints.alignment.aligner import align_rasters
from d2q.keypoints.alignment.result import Alignment
from d2q.keypoints.alignment.views import View
from d2q.keypoints.features import Extractor, LearnedExtractor, match_across_scales
from d2q.keypoints.network import D2Former
from d2q.runtime.devices import choose_device
from d2q.serialization.detector import format_custom_code
from d2q.serialization.saved_model import read_model_file, write_model_file
from d2q.serialization.verification import find_external_code, find_structure_difference
from d2q.weights import MATCHER_WEIGHTS_PATH

MAX_SINGLE_PASS_SIZE = 2048  # px


def save_matcher(path: Path, network: D2Former) -> None:
    """Save `network`. If `init_kwargs` do not rebuild it, record `custom_code`, which prevents loading."""
    settings: dict[str, Any] = {"keypoint_network": network.init_kwargs}
    with torch.random.fork_rng([]):
        difference = find_structure_difference(network, D2Former(**network.init_kwargs))
    if (names := find_external_code(network)) or difference:
        settings["custom_code"] = {"names": names, "difference": difference or "a part of d2q was replaced"}
    write_model_file(path, "matcher", settings, network.state_dict())


def load_matcher(path: Path) -> D2Former:
    """Load a D²Former on the CPU, in evaluation mode."""
    settings, weights = read_model_file(path, "matcher")
    if "custom_code" in settings:
        raise UserError(f"{path} {format_custom_code(settings)}; use train_net.py with its run's config")
    try:
        network = D2Former(**settings["keypoint_network"])
        network.load_state_dict(weights)
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{path} describes a model that this d2q cannot build: {error}") from None
    return network.eval()


class Matcher:
    """Image matcher. `Matcher.load()("before.tif", "after.tif")` returns an `Alignment`."""

    def __init__(self, extractor: Extractor) -> None:
        self.extractor = extractor

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] = MATCHER_WEIGHTS_PATH, device: str | None = None
    ) -> "Matcher":
        """Load a D²Former model file, by default the pretrained one."""
        return cls(LearnedExtractor(load_matcher(Path(path)).to(choose_device(device))))

    def __call__(
        self, image_a: ImageLike, image_b: ImageLike, bands: Sequence[int] | None = None
    ) -> Alignment:
        """Align two images (paths or arrays) of any size. `bands` are 1-based; the first three are used."""
        with open_raster(image_a, bands) as raster_a, open_raster(image_b, bands) as raster_b:
            # If both are georeferenced, square grids remove any relative flip or anisotropic scale.
            is_georeferenced = compute_georeference_homography(raster_a, raster_b) is not None
            grids = [
                raster.square_grid if is_georeferenced else SquareGrid(raster.size)
                for raster in (raster_a, raster_b)
            ]
            resampled = raster_a.resample(grids[0]), raster_b.resample(grids[1])
            estimate = align_rasters(self.extractor, *resampled, compute_georeference_homography(*resampled))
        if estimate is None:
            no_points = np.zeros((0, 2))
            return Alignment(None, no_points, no_points, np.zeros(0, bool), image_a, image_b, bands)
        to_a, to_b = (
            hg.build_translation(-0.5) @ np.reshape(~grid.transform, (3, 3)) @ hg.build_translation(0.5)
            for grid in grids
        )
        homography = to_b @ estimate.homography @ np.linalg.inv(to_a)
        points = (
            hg.project_points(to_a, estimate.source_points),
            hg.project_points(to_b, estimate.target_points),
        )
        return Alignment(homography / homography[2, 2], *points, estimate.inliers, image_a, image_b, bands)

    def matches(self, image_a: ImageLike, image_b: ImageLike) -> tuple[FloatArray, FloatArray]:
        """Return the points in A and in B, both `[M, 2]` px, of the mutual matches by descending similarity.

        There is no geometric verification, so this suits non-planar scenes. Images are downscaled to at most
        2048 px.
        """
        views = []
        for image in (image_a, image_b):
            with open_raster(image) as raster:
                views.append(View.read(raster, MAX_SINGLE_PASS_SIZE / max(raster.size)))
        matched = match_across_scales(self.extractor, views[0].gray, views[1].gray)[:2]
        is_inside = views[0].compute_interior_mask(matched[0]) & views[1].compute_interior_mask(matched[1])
        points_a, points_b = (
            hg.project_points(np.linalg.inv(view.raster_to_view), points[is_inside])
            for view, points in zip(views, matched, strict=True)
        )
        return points_a, points_b


def compute_georeference_homography(raster_a: Raster, raster_b: Raster) -> FloatArray | None:
    """Return the homography `[3, 3]` from A to B that their georeferences imply, or None if unavailable."""
    source, target = raster_a.georeference, raster_b.georeference
    if not (source and source.crs and target and target.crs):
        return None
    # Fit on the smaller footprint, where a homography best approximates the reprojection.
    if raster_a.gsd and raster_b.gsd and raster_a.gsd * raster_a.width > raster_b.gsd * raster_b.width:
        inverse = compute_georeference_homography(raster_b, raster_a)
        return None if inverse is None else np.linalg.inv(inverse)
    corners = hg.compute_image_corners(raster_a.size)
    try:
        projected = target.transform_to_pixels(source.transform_to_map(corners + 0.5), source.crs) - 0.5
    except UserError:
        return None
    if not np.isfinite(projected).all():
        return None
    # Use an exact fit, since the robust estimators reject a reflection.
    homography = cv2.findHomography(corners, projected)[0]
    return None if homography is None else np.asarray(homography, np.float64)
