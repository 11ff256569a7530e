"""Conversion of a dataset to the DOTA, YOLO-OBB or COCO format."""

import json
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
import yaml
from numpy.typing import NDArray

from d2q.data.filesystem import stage_directory
from d2q.data.formats.coco import CocoImage, build_coco_document
from d2q.data.formats.dota import CLASS_NAMES_FILE_NAME, escape_class_name, format_dota_labels
from d2q.data.formats.regions import get_region_path
from d2q.data.formats.yolo import format_yolo_labels
from d2q.data.raster.files import find_text_sidecars, get_mask_path
from d2q.data.raster.reader import open_raster, read_image_size
from d2q.data.structures import Dataset, Scene
from d2q.errors import UserError
from d2q.geometry.boxes import (
    FloatArray,
    compute_axis_aligned_bounds,
    compute_enclosing_box,
    orient_clockwise,
)
from d2q.geometry.headings import compute_front_vectors, roll_front_edge_first
from d2q.progress import track_progress

logger = logging.getLogger(__name__)

_COPIED_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")  # other images become TIFFs
_YOLO_BOUNDS_TOLERANCE = 0.0099  # Ultralytics drops a whole image if a box lies further outside it


def write_dataset(dataset: Dataset, root: Path, label_format: str, link: bool = False) -> None:
    """Write `dataset` under `root` as "dota", "yolo" or "coco". With `link`, images are symlinked."""
    if label_format not in _WRITERS:
        raise UserError(f"label_format must be one of {', '.join(_WRITERS)}, got {label_format!r}")
    with stage_directory(root) as staging_directory:
        names = dataset.class_names
        if label_format == "dota":
            names = escape_class_names(names, staging_directory)
        for split, scenes in dataset.splits.items():
            if labeled := [scene for scene in scenes if scene.is_labeled]:
                _WRITERS[label_format](labeled, names, staging_directory, split)
            images = staging_directory / (f"images/{split}" if label_format == "yolo" else f"{split}/images")
            with_images = [scene for scene in scenes if scene.image]
            for scene in track_progress(with_images, f"Copying {split} images"):
                _export_image(scene, images, link)
        if label_format == "yolo":
            _write_yaml(dataset, staging_directory / "data.yaml")
    log_heading_option(dataset)


def log_heading_option(dataset: Dataset) -> None:
    """Exported labels keep each front edge first, but do not record which classes have one."""
    if dataset.heading_classes:
        names = ",".join(dataset.heading_classes)
        logger.info("The boxes keep their front edge first; to train on it, set data.heading=[%s]", names)


def escape_class_names(class_names: Sequence[str], root: Path) -> tuple[str, ...]:
    """Return names without whitespace, for DOTA files. Changed names are saved in `root` for restoring."""
    escaped_names = tuple(map(escape_class_name, class_names))
    renames = dict(zip(class_names, escaped_names, strict=True))
    if colliding := [name for name, escaped in renames.items() if escaped_names.count(escaped) > 1]:
        raise UserError(f"classes {colliding[0]!r} and {colliding[1]!r} collide in DOTA's format; rename one")
    if changed := {name: escaped for name, escaped in renames.items() if name != escaped}:
        (root / CLASS_NAMES_FILE_NAME).write_text("".join(f"{name}\n" for name in changed), encoding="utf-8")
        pairs = ", ".join(f"{name!r} to {escaped}" for name, escaped in changed.items())
        logger.warning("other tools split DOTA's lines at spaces, so class names were changed: %s", pairs)
    return escaped_names


def _write_dota(scenes: list[Scene], class_names: tuple[str, ...], root: Path, split: str) -> None:
    directory = root / split / "labelTxt"
    directory.mkdir(parents=True)
    for scene in track_progress(scenes, f"Writing {split} labels"):
        names = [class_names[label] for label in scene.labels.tolist()]
        text = format_dota_labels(scene.corners, names, scene.difficult.tolist(), scene.gsd)
        (directory / f"{scene.name}.txt").write_text(text, encoding="utf-8")


def _write_yolo(scenes: list[Scene], class_names: tuple[str, ...], root: Path, split: str) -> None:
    directory, clipped_count = root / "labels" / split, 0
    directory.mkdir(parents=True)
    for scene in track_progress(scenes, f"Writing {split} labels"):
        size = read_image_size(scene.image_path)
        if (is_outside := _find_out_of_bounds_boxes(scene.corners, size)).any():
            clipped_count += int(is_outside.sum())
            scene = _clip_boxes_to_image(scene, is_outside, size)
        text = format_yolo_labels(scene.corners, scene.labels.tolist(), size)
        (directory / f"{scene.name}.txt").write_text(text, encoding="utf-8")
    if clipped_count:
        logger.warning(
            "clipped %d boxes of %s to their images, as Ultralytics requires", clipped_count, split
        )


def _find_out_of_bounds_boxes(corners: FloatArray, size: tuple[int, int]) -> NDArray[np.bool_]:
    low, high = np.hsplit(compute_axis_aligned_bounds(corners / size), 2)
    is_center_outside = np.abs((low + high) / 2 - 0.5) > 0.5 + _YOLO_BOUNDS_TOLERANCE
    return (is_center_outside | (high - low > 1 + _YOLO_BOUNDS_TOLERANCE)).any(axis=1)


def _clip_boxes_to_image(scene: Scene, is_outside: NDArray[np.bool_], size: tuple[int, int]) -> Scene:
    """Refit the boxes in `is_outside` `[N]` to their intersection with the image; drop empty ones."""
    corners, is_visible = scene.corners.copy(), np.ones(len(is_outside), bool)
    for index in np.flatnonzero(is_outside):
        intersection = shapely.clip_by_rect(shapely.MultiPoint(corners[index]).convex_hull, 0, 0, *size)
        is_visible[index] = intersection.area > 0
        if is_visible[index]:
            corners[index] = compute_enclosing_box(shapely.get_coordinates(intersection)).clip(0, size)
    front_vectors = compute_front_vectors(scene.corners[is_outside])
    corners[is_outside] = roll_front_edge_first(orient_clockwise(corners[is_outside]), front_vectors)
    return replace(scene, corners=corners).select_objects(is_visible)


def _write_coco(scenes: list[Scene], class_names: tuple[str, ...], root: Path, split: str) -> None:
    images = []
    for scene in track_progress(scenes, f"Writing {split} labels"):
        name, size = _get_output_file_name(scene), read_image_size(scene.image_path)
        images.append(CocoImage(name, size, scene.corners, scene.labels, scene.difficult))
    (root / split).mkdir()
    text = json.dumps(build_coco_document(images, class_names))
    (root / split / "annotations.json").write_text(text, encoding="utf-8")


_WRITERS: dict[str, Callable[[list[Scene], tuple[str, ...], Path, str], None]] = {
    "dota": _write_dota,
    "yolo": _write_yolo,
    "coco": _write_coco,
}


def _write_yaml(dataset: Dataset, path: Path) -> None:
    """Write `data.yaml`, in which Ultralytics requires both `train` and `val`."""
    entries: dict[str, object] = {"train": None, "val": "images/train" if "train" in dataset.splits else None}
    entries |= {split: f"images/{split}" for split in dataset.splits}
    entries |= {"channels": len(dataset.bands)} if dataset.bands else {}
    entries["names"] = dict(enumerate(dataset.class_names))
    path.write_text(yaml.safe_dump(entries, allow_unicode=True, sort_keys=False), encoding="utf-8")
    if total := sum(scene.difficult.sum() for scenes in dataset.splits.values() for scene in scenes):
        logger.warning("YOLO has no difficult flag: %d difficult objects became ordinary ones", total)
    if entries["val"] == "images/train":
        logger.warning("there is no val split, so Ultralytics will validate on the training images")


def _get_output_file_name(scene: Scene) -> str:
    suffix = scene.image_path.suffix.lower()
    return scene.name + (suffix if suffix in _COPIED_SUFFIXES else ".tif")


def _export_image(scene: Scene, directory: Path, link: bool) -> None:
    """Copy or link the image with its sidecars, and write its labeled region."""
    source, target = scene.image_path, directory / _get_output_file_name(scene)
    directory.mkdir(parents=True, exist_ok=True)
    if target.exists():
        raise UserError(f"two scenes would both be written as {target.name}; rename one")
    if source.suffix.lower() in _COPIED_SUFFIXES:
        copies = {target: source, get_mask_path(target): get_mask_path(source)}
        for suffix, sidecar in find_text_sidecars(source).items():
            copies[directory / f"{scene.name}{suffix}"] = sidecar
        for target_path, source_path in copies.items():
            if source_path.is_file() and link:
                target_path.symlink_to(source_path.resolve())
            elif source_path.is_file():
                shutil.copyfile(source_path, target_path)
    else:
        _write_as_tiff(source, target)
    if scene.region is not None:
        get_region_path(target).write_text(scene.region.wkt, encoding="utf-8")


def _write_as_tiff(source: Path, target: Path) -> None:
    """Write every band, with its original data type and values."""
    from d2q.data.raster.geotiff import write_geotiff  # GDAL is slow to import

    with open_raster(source) as raster:
        band_count = raster.band_count
    with open_raster(source, range(1, band_count + 1)) as raster:
        dtype = raster.read_raw_window(raster.first_pixel_window)[0].dtype
        blocks = ((strip[:2], raster.read_raw_window(strip)[0]) for strip in raster.iterate_strips())
        write_geotiff(
            target,
            raster.size,
            blocks,
            raster.georeference,
            raster.metadata.color_interpretation,
            count=band_count,
            dtype=dtype,
            nodata=raster.metadata.nodata,
        )
