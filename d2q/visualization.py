"""Drawing of oriented boxes, text labels and image grids."""

import colorsys
from collections.abc import Collection, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from d2q.geometry.boxes import (
    FloatArray,
    compute_axis_aligned_bounds,
    compute_signed_areas,
    convert_to_corner_array,
)

Image = NDArray[np.uint8]

MAX_TEXT_LABELS = 40  # more would occlude the objects; the legend still lists every class
_FRACTIONAL_BITS = 4  # the `shift` argument of OpenCV's drawing functions
_TEXT_COLOR = (20, 20, 20)


def get_class_color(label: int) -> tuple[int, int, int]:
    """Return a bright RGB color. Golden-ratio hue steps keep any number of classes distinguishable."""
    hue = np.array(colorsys.hsv_to_rgb((0.15 + 0.618034 * label) % 1, 1, 1))
    # Desaturated until the luma is high enough for dark text.
    saturation = min(0.9 if label % 10 < 5 else 0.6, 0.45 / (1 - hue @ (0.299, 0.587, 0.114)))
    red, green, blue = np.round(255 * (1 - saturation * (1 - hue))).astype(int).tolist()
    return red, green, blue


def draw_boxes(
    image: Image,
    corners: ArrayLike,
    labels: ArrayLike,
    class_names: Sequence[str],
    scores: ArrayLike | None = None,
    points: ArrayLike | None = None,
    legend: bool = True,
    text_labels: bool = True,
    colors: Sequence[tuple[int, int, int]] | None = None,
    heading_classes: Collection[str] = (),
) -> Image:
    """Return a copy of RGB `image` `[H, W, 3]` with boxes drawn on it. Line width scales with box size.

    Args:
        corners: Boxes `[N, 4, 2]`, in px.
        labels: Indices `[N]` into `class_names` and `colors`.
        scores: `[N]`, shown in the text labels.
        points: Point sets `[N, K, 2]`, in px.
        text_labels: Whether to label the boxes, if there are at most `MAX_TEXT_LABELS` and there is space.
        heading_classes: The classes whose boxes get an arrowhead on their first edge, the front.
    """
    canvas = np.array(image, order="C")
    boxes, classes = convert_to_corner_array(corners), np.asarray(labels, np.int64)
    if not len(boxes):
        return canvas
    median_side = np.median(np.sqrt(np.abs(compute_signed_areas(boxes))))
    thickness = int(np.clip(median_side / 14, 1, max(2, max(canvas.shape) // 800)))
    radius = (thickness + 1) << _FRACTIONAL_BITS
    unique_labels, counts = np.unique(classes, return_counts=True)
    get_color = colors.__getitem__ if colors else get_class_color
    for label in unique_labels.tolist():
        color = get_color(label)
        polygons = list(_convert_to_fixed_point(boxes[classes == label]))
        cv2.polylines(canvas, polygons, True, color, thickness, cv2.LINE_AA, _FRACTIONAL_BITS)
        if heading_classes and class_names[label] in heading_classes:
            arrowheads = list(_convert_to_fixed_point(_build_arrowheads(boxes[classes == label])))
            cv2.polylines(canvas, arrowheads, False, color, thickness, cv2.LINE_AA, _FRACTIONAL_BITS)
        if points is not None:
            for point in (
                _convert_to_fixed_point(np.asarray(points)[classes == label]).reshape(-1, 2).tolist()
            ):
                cv2.circle(canvas, point, radius, color, cv2.FILLED, cv2.LINE_AA, _FRACTIONAL_BITS)
    font_size = int(np.clip(max(canvas.shape) / 70, 11, 64))
    legend_entries = [
        render_text_label(f"{class_names[label]}: {count}", font_size, get_color(label))
        for label, count in zip(unique_labels.tolist(), counts, strict=True)
        if legend
    ]
    right = bottom = 0
    for text_image in legend_entries:
        paste_image(canvas, text_image, 0, bottom)
        right, bottom = max(right, text_image.shape[1]), bottom + len(text_image)
    if text_labels and len(boxes) <= MAX_TEXT_LABELS:
        suffixes = [""] * len(boxes) if scores is None else [f" {score:.2f}" for score in np.asarray(scores)]
        texts = [class_names[label] + suffix for label, suffix in zip(classes, suffixes, strict=True)]
        box_bounds = compute_axis_aligned_bounds(np.nan_to_num(boxes))
        occupied_bounds = np.vstack([box_bounds, (0, 0, right, bottom)])
        _draw_text_labels(
            canvas, occupied_bounds, texts, classes, min(font_size, max(11, int(median_side / 2)))
        )
    return canvas


def make_image_grid(images: Sequence[Image], column_count: int, max_size: int) -> Image:
    """Arrange RGB `images` `[H, W, 3]` in a grid of square cells of at most `max_size` px."""
    cell_size, gap = min(max_size, max(max(image.shape[:2]) for image in images)), 4
    row_count = -(-len(images) // column_count)
    height, width = row_count * (cell_size + gap) - gap, column_count * (cell_size + gap) - gap
    grid = np.full((height, width, 3), 255, np.uint8)
    for index, image in enumerate(images):
        scale, (row, column) = cell_size / max(image.shape[:2]), divmod(index, column_count)
        resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        paste_image(grid, np.asarray(resized, np.uint8), column * (cell_size + gap), row * (cell_size + gap))
    return grid


def _build_arrowheads(boxes: FloatArray) -> FloatArray:
    """Return polylines `[N, 3, 2]` inside `boxes`, from each side to the midpoint of the front edge."""
    left, right = (boxes[:, front] * 0.65 + boxes[:, back] * 0.35 for front, back in ((0, 3), (1, 2)))
    return np.stack([left, boxes[:, :2].mean(axis=1), right], axis=1)


def _convert_to_fixed_point(points: FloatArray) -> NDArray[np.int32]:
    # OpenCV's integer coordinates are pixel centers, not pixel corners.
    return np.round((np.nan_to_num(points).clip(-1e6, 1e6) - 0.5) * (1 << _FRACTIONAL_BITS)).astype(np.int32)


def _draw_text_labels(
    canvas: Image, occupied_bounds: FloatArray, texts: list[str], labels: NDArray[np.int64], font_size: int
) -> None:
    """Draw text labels that overlap nothing in `occupied_bounds` `[M, 4]`, whose first rows are the boxes."""
    for index, (text, label) in enumerate(zip(texts, labels.tolist(), strict=True)):
        text_image = render_text_label(text, font_size, get_class_color(label))
        height, width = text_image.shape[:2]
        left, top, _, bottom = occupied_bounds[index]
        x, y = max(0, min(left, canvas.shape[1] - width)), top - height if top >= height else bottom
        low, high = occupied_bounds[:, :2], occupied_bounds[:, 2:]
        overlaps = (low < (x + width, y + height)).all(axis=1) & (high > (x, y)).all(axis=1)
        overlaps[index] = False
        if not overlaps.any():
            paste_image(canvas, text_image, int(x), int(y))
            occupied_bounds = np.vstack([occupied_bounds, (x, y, x + width, y + height)])


def render_text_label(text: str, font_size: int, color: tuple[int, int, int]) -> Image:
    """Render dark `text` of `font_size` px on a background of `color`, as RGB `[H, W, 3]`."""
    font = _load_font(font_size)
    size = int(font.getlength(text)) + font_size // 2, round(font_size * 1.3)
    text_image = Pillow.new("RGB", size, color)
    ImageDraw.Draw(text_image).text((font_size // 4, 0), text, _TEXT_COLOR, font)
    return np.asarray(text_image)


def paste_image(canvas: Image, patch: Image, x: int, y: int) -> None:
    """Copy `patch` into `canvas` with its top-left corner at (`x`, `y`) px, cropping it to fit."""
    target = canvas[max(y, 0) :, max(x, 0) :][: patch.shape[0], : patch.shape[1]]
    target[:] = patch[: target.shape[0], : target.shape[1]]


@cache
def _load_font(font_size: int) -> ImageFont.FreeTypeFont:
    """Load DejaVu Sans from Matplotlib without importing it. Pillow's font lacks Greek and Cyrillic."""
    package = find_spec("matplotlib")
    assert package and package.origin
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", font_size)
