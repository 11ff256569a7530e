"""Infers each scene's source image, and its position in that image, from tiling tools' file names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from affine import Affine
from numpy.typing import NDArray

from d2q.data.raster.reader import read_image, read_image_size
from d2q.data.structures import Scene
from d2q.data.tiling.names import parse_source_scene_name, parse_tile_name, strip_roboflow_suffix

_BOUNDS_NAME = re.compile(r"(.+)_(\d+)_(\d+)_(\d+)_(\d+)", re.ASCII)
_BOUNDS_ORDERS = ((2, 3, 4, 5), (4, 2, 5, 3))  # the groups of left, top, right and bottom: SAHI, iSAID
_GRID_NAME = re.compile(r"(.+?)[_-]+(?:x|y|r|c|row|col)?(\d+)[_-]*?(?:[_-]|x|y|r|c|row|col)(\d+)", re.ASCII)
_MAX_SAMPLED_PAIRS = 4
_MAX_TILE_SIDE = 2048  # px; larger images are not decoded to look for an overlap
_MIN_OVERLAP = 8  # px
_MIN_CORRELATION = 0.5  # of gradients; unrelated images give about 0, and JPEG copies 0.7 or more


class TileProvenance(NamedTuple):
    source: str
    transform: Affine  # from the scene's pixels to the source's
    is_derived: bool = True  # false if the scene is the source itself
    is_augmented: bool = False  # possibly flipped or rotated, so `transform` only gives its bounds


def infer_tile_provenance(scenes: Sequence[Scene], infer_tiles: bool = True) -> list[TileProvenance]:
    """Return each scene's provenance. Without `infer_tiles`, only `parse_tile_name`'s names are tiles."""
    provenances = list(map(_parse_provenance, scenes))
    candidates = {
        index: scene
        for index, scene in enumerate(scenes)
        if infer_tiles and scene.image and not parse_tile_name(strip_roboflow_suffix(scene.name))
    }
    for infer_provenances in (_infer_bounds_provenance, _infer_grid_provenance):
        for index, provenance in list(infer_provenances(candidates)):
            provenances[index] = provenance
            del candidates[index]
    return provenances


def is_overlap_correlated(first: Scene, second: Scene, transform: Affine) -> bool | None:
    """Return whether two images match where they overlap, or None if either is uniform there.

    `transform` maps the pixel coordinates of `second` to those of `first`.
    """
    first_pixels, second_pixels = _read_gray(first), _read_gray(second)
    size = first_pixels.shape[::-1]
    # Pixel centers are at integers in OpenCV.
    opencv_transform = Affine.translation(-0.5, -0.5) @ transform @ Affine.translation(0.5, 0.5)
    matrix = np.reshape(opencv_transform[:6], (2, 3))
    warped = cv2.warpAffine(second_pixels, matrix, size, borderValue=(np.nan,))
    correlation = _correlate_gradients(first_pixels, warped)
    return None if np.isnan(correlation) else correlation > _MIN_CORRELATION


def _parse_provenance(scene: Scene) -> TileProvenance:
    stem = strip_roboflow_suffix(scene.name)
    is_augmented = stem != scene.name
    if tile := parse_tile_name(stem):
        transform = Affine.scale(1 / tile.scale) @ Affine.translation(tile.x, tile.y)
        if is_augmented and tile.window_size:
            transform @= Affine.scale(*np.divide(tile.window_size, read_image_size(scene.image_path)))
        return TileProvenance(tile.scene, transform, is_augmented=is_augmented)
    source = parse_source_scene_name(scene.name)
    return TileProvenance(source, Affine.identity(), source != scene.name, is_augmented)


def _infer_bounds_provenance(scenes: dict[int, Scene]) -> Iterator[tuple[int, TileProvenance]]:
    """Parse names that end in pixel bounds, which must match the image size, unlike dates or coordinates.

    Some names match both SAHI's order and iSAID's, so each source uses the order that matches more tiles.
    """
    provenances_by_source: dict[str, tuple[dict[int, TileProvenance], ...]] = defaultdict(lambda: ({}, {}))
    for index, scene in scenes.items():
        if not (match := _BOUNDS_NAME.fullmatch(stem := strip_roboflow_suffix(scene.name))):
            continue
        source = match[1]
        is_augmented = stem != scene.name
        (width, height) = read_image_size(scene.image_path)
        for provenances, groups in zip(provenances_by_source[source], _BOUNDS_ORDERS, strict=True):
            left, top, right, bottom = map(int, match.group(*groups))
            is_resized_square = is_augmented and right - left == bottom - top > 0
            if (right - left, bottom - top) == (width, height) or is_resized_square:
                transform = Affine((right - left) / width, 0, left, 0, (bottom - top) / height, top)
                provenances[index] = TileProvenance(source, transform, is_augmented=is_augmented)
    for alternatives in provenances_by_source.values():
        yield from max(alternatives, key=len).items()


def _infer_grid_provenance(scenes: dict[int, Scene]) -> Iterator[tuple[int, TileProvenance]]:
    """Parse names like `site_512_256` or `site_r2_c1`, if sampled neighbors have overlapping content.

    The measured shift determines which field is x, and whether its unit is pixels or tiles.
    """
    grids: dict[str, dict[tuple[int, int], int]] = defaultdict(dict)
    for index, scene in scenes.items():
        if match := _GRID_NAME.fullmatch(scene.name):
            grids[match[1]][int(match[2]), int(match[3])] = index
    neighbors = (
        (scenes[grid[first]], scenes[grid[second]], field, second[field] - first[field])
        for _, grid in sorted(grids.items())
        for field in (1, 0)
        for first, second in pairwise(sorted(grid, key=lambda cell: (cell[1 - field], cell[field])))
        if first[1 - field] == second[1 - field]
    )
    for first_scene, second_scene, field, difference in islice(neighbors, _MAX_SAMPLED_PAIRS):
        if shift := _find_shift(first_scene, second_scene):
            axis, distance = shift
            for source, grid in grids.items():
                for cell, index in grid.items():
                    position = np.multiply(cell if field == axis else cell[::-1], distance / difference)
                    yield index, TileProvenance(source, Affine.translation(*position.tolist()))
            return


def _find_shift(first: Scene, second: Scene) -> tuple[int, int] | None:
    """The axis (0 is x) and the distance in px by which `second` is offset, if it overlaps `first`."""
    if max(*read_image_size(first.image_path), *read_image_size(second.image_path)) > _MAX_TILE_SIDE:
        return None
    images = _read_gray(first), _read_gray(second)
    for axis, (first_pixels, second_pixels) in enumerate([images, (images[0].T, images[1].T)]):
        min_side = min(*first_pixels.shape, *second_pixels.shape)
        if len(first_pixels) != len(second_pixels) or min_side <= _MIN_OVERLAP:
            continue
        gradients, edge = np.diff(first_pixels, axis=0), np.diff(second_pixels[:, :_MIN_OVERLAP], axis=0)
        distance = int(cv2.matchTemplate(gradients, edge, cv2.TM_CCOEFF_NORMED).argmax())
        width = min(first_pixels.shape[1] - distance, second_pixels.shape[1])
        overlaps = first_pixels[:, distance : distance + width], second_pixels[:, :width]
        if distance and _correlate_gradients(*overlaps) > _MIN_CORRELATION:
            return axis, distance
    return None


def _correlate_gradients(first: NDArray[np.float32], second: NDArray[Any]) -> float:
    """The lower correlation of the two axes' gradients, ignoring NaN pixels. NaN if an image is uniform.

    Both axes, because a straight road across two adjacent tiles correlates along one.
    """
    correlations = []
    for axis in (0, 1):
        gradients = np.stack([np.diff(pixels, axis=axis).ravel() for pixels in (first, second)], dtype=float)
        gradients = gradients[:, ~np.isnan(gradients).any(axis=0)]
        norm = np.prod(np.linalg.norm(gradients, axis=1))
        correlations.append(gradients[0] @ gradients[1] / norm if norm else np.nan)
    return float(np.min(correlations))


def _read_gray(scene: Scene) -> NDArray[np.float32]:
    return read_image(scene.image_path).mean(axis=2, dtype=np.float32)
