"""A grid of crops with their labels drawn, for checking that the labels were parsed correctly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

import numpy as np

from d2q.data.formats.regions import rasterize_region
from d2q.data.raster.backends import Window
from d2q.data.raster.channels import Image, convert_to_rgb
from d2q.data.raster.reader import open_raster, read_image_size
from d2q.data.structures import Scene
from d2q.data.tiling.grid import compute_visible_fractions
from d2q.geometry.boxes import FloatArray
from d2q.threads import map_in_threads
from d2q.visualization import draw_boxes, make_image_grid, paste_image, render_text_label

PANEL_SIZE = 480  # px
_COLUMN_COUNT, _MAX_PANELS = 4, 20
_CONTEXT_FACTOR = 6  # the ratio of a window's size to the length of the object at its center


def draw_contact_sheet(
    scenes: Sequence[Scene],
    class_names: Sequence[str],
    bands: Sequence[int] | None = None,
    heading_classes: Sequence[str] = (),
) -> Image:
    """Return an RGB grid `[H, W, 3]` of crops, in which every class appears before any repeats."""
    crops = list(islice(_select_windows(scenes, len(class_names)), _MAX_PANELS))
    panels = map_in_threads(
        lambda crop: _draw_panel(*crop, class_names, bands, heading_classes), crops, "Drawing"
    )
    return make_image_grid(panels, min(len(panels), _COLUMN_COUNT), PANEL_SIZE)


def _select_windows(scenes: Sequence[Scene], class_count: int) -> Iterator[tuple[Scene, Window]]:
    """Yield windows around objects not yet visible, round-robin by class, then scenes without objects."""
    shuffled = [scenes[index] for index in np.random.default_rng(0).permutation(len(scenes)).tolist()]
    by_class: list[list[tuple[Scene, FloatArray]]] = [[] for _ in range(class_count)]
    for scene in shuffled:
        for label, index in zip(*np.unique(scene.labels, return_index=True), strict=True):
            by_class[label].append((scene, scene.corners[index]))
    windows: dict[Scene, list[Window]] = defaultdict(list)
    for scene, box in (item for group in zip_longest(*by_class) for item in group if item):
        (x, y), length = box.mean(axis=0), np.ptp(box, axis=0).max()
        if not any(0 <= x - left < w and 0 <= y - top < h for left, top, w, h in windows[scene]):
            windows[scene].append(_compute_window(scene, _CONTEXT_FACTOR * length, box.mean(axis=0)))
            yield scene, windows[scene][-1]
    for scene in shuffled:
        if not len(scene.labels):
            yield scene, _compute_window(scene, 4 * PANEL_SIZE)


def _compute_window(scene: Scene, window_size: float, center: FloatArray | None = None) -> Window:
    size = np.array(read_image_size(scene.image_path))
    shape = np.minimum(size, int(np.clip(window_size, PANEL_SIZE, 8 * PANEL_SIZE)))
    origin = np.clip((size / 2 if center is None else center) - shape / 2, 0, size - shape)
    return Window(*origin.astype(int).tolist(), *shape.tolist())


def _draw_panel(
    scene: Scene,
    window: Window,
    class_names: Sequence[str],
    bands: Sequence[int] | None,
    heading_classes: Sequence[str],
) -> Image:
    (x, y, width, height), shape = window, np.array(window[2:])
    with open_raster(scene.image_path, bands) as raster:
        pixels = convert_to_rgb(raster.read(*window))
    if scene.region is not None:
        pixels = np.where(rasterize_region(scene.region, x, y, width, height)[..., None], pixels, pixels // 3)
    panel_shape = np.maximum(np.round(shape * PANEL_SIZE / shape.max()), 1).astype(int)
    pixels = open_raster(pixels).read(0, 0, width, height, tuple(panel_shape))
    visible = scene.select_objects(
        compute_visible_fractions(scene.corners, (x, y, x + width, y + height)) > 0
    )
    corners = (visible.corners - (x, y)) * panel_shape / shape
    panel = draw_boxes(pixels, corners, visible.labels, class_names, heading_classes=heading_classes)
    caption = render_text_label(scene.name, 12, (255, 255, 255))
    paste_image(panel, caption, 0, len(panel) - len(caption))
    return panel
