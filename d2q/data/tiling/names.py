"""Tile file names: `scene__scale__x___y` (DOTA devkit) and `scene__side__x___y` (mmrotate, Ultralytics)."""

import re
from typing import NamedTuple

_TILE_NAME_PATTERN = re.compile(r"(.+)__(\d+(?:\.\d+)?)__(\d+)___(\d+)", re.ASCII)
MIN_WINDOW_SIZE = 32  # px; a smaller second field is a scale factor


class TileName(NamedTuple):
    """A tile's `point` is at `(point + (x, y)) / scale` in the scene."""

    scene: str
    x: int
    y: int
    scale: float
    window_size: int | None  # in scene pixels; None in the devkit's names


def parse_tile_name(stem: str) -> TileName | None:
    """Return None if `stem` is not a tile name. The scene name may contain double underscores."""
    match = _TILE_NAME_PATTERN.fullmatch(stem)
    if not match or not float(match[2]):
        return None
    scene, scale_or_side, x, y = match[1], float(match[2]), int(match[3]), int(match[4])
    if scale_or_side < MIN_WINDOW_SIZE:
        return TileName(scene, x, y, scale_or_side, None)
    return TileName(scene, x, y, 1.0, int(scale_or_side))


def format_tile_name(scene: str, x: int, y: int, side: int) -> str:
    """Return mmrotate's and Ultralytics's name for the window of `side` px at (`x`, `y`)."""
    return f"{scene}__{side}__{x}___{y}"


def strip_roboflow_suffix(stem: str) -> str:
    """Remove the suffix that Roboflow adds to its resized or augmented copies, if present."""
    return re.sub(r"(_png|_jpe?g|_tiff?)?\.rf\.[0-9a-f]{32}$", "", stem)


def parse_source_scene_name(stem: str) -> str:
    """Return the source scene's name for a tile or a Roboflow copy, and otherwise `stem`."""
    stem = re.sub(r"\.rf\.[0-9a-f]{32}$", "", stem)
    tile = parse_tile_name(re.sub(r"_(png|jpe?g|tiff?)$", "", stem))
    return tile.scene if tile else stem
