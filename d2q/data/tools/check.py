"""Dataset statistics and diagnostics for `d2q check`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from d2q.data.diagnostics import (
    DIAGNOSTIC_DESCRIPTIONS,
    FATAL_DIAGNOSTIC_KINDS,
    Diagnostic,
    DiagnosticCollector,
)
from d2q.data.footprints import find_overlapping_scenes
from d2q.data.raster.backends import Size
from d2q.data.raster.channels import validate_bands
from d2q.data.raster.files import find_duplicate_files
from d2q.data.raster.reader import verify_image
from d2q.data.structures import Dataset, Scene
from d2q.data.tiling.grid import Tiling, assign_objects_to_tiles, diagnose_unassigned_objects
from d2q.data.tools.contact_sheet import draw_contact_sheet
from d2q.errors import UserError
from d2q.filesystem.atomic import write_atomically
from d2q.geometry.boxes import are_axis_aligned
from d2q.progress import track_progress
from d2q.threads import map_in_threads


def inspect_dataset(
    dataset: Dataset, tiling: Tiling | None, sheet_path: Path, bands: Sequence[int] | None = None
) -> dict[str, Any]:
    """Decode every image, write the contact sheet, and return a JSON-serializable report.

    Without a `tiling`, the entries about tiles are None.
    """
    bands = validate_bands(bands) or dataset.bands
    all_scenes = [scene for scenes in dataset.splits.values() for scene in scenes]
    images = list(dict.fromkeys(scene.image for scene in all_scenes if scene.image))
    if sheet_path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise UserError(f"--sheet must be a .jpg or .png file, got {sheet_path}")
    if sheet_path.exists() and any(image.exists() and sheet_path.samefile(image) for image in images):
        raise UserError(f"--sheet {sheet_path} is one of the dataset's images; choose another path")
    collector = DiagnosticCollector(continue_on_error=True)
    decoded = map_in_threads(lambda image: _check_image(image, bands, collector), images, "Decoding images")
    sizes = {image: size for image, size in zip(images, decoded, strict=True) if size}
    diagnostics = [*dataset.problems, *_diagnose_missing_labels(dataset), *sorted(collector)]
    diagnostics += _diagnose_duplicate_images(dataset, sizes) + _diagnose_overlapping_footprints(
        dataset, sizes
    )
    diagnostics = list(dict.fromkeys(diagnostics))
    splits = {
        name: _summarize_split(scenes, dataset.class_names, sizes, tiling, diagnostics)
        for name, scenes in dataset.splits.items()
    }
    if readable := [scene for scene in all_scenes if scene.image in sizes]:
        pixels = draw_contact_sheet(readable, dataset.class_names, bands, dataset.heading_classes)
        with write_atomically(sheet_path) as temporary_path:
            Image.fromarray(pixels).save(temporary_path, quality=90)
    return {
        "ok": not any(diagnostic.kind in FATAL_DIAGNOSTIC_KINDS for diagnostic in diagnostics),
        "formats": list(dataset.formats),
        "protocol": dataset.protocol,
        "classes": list(dataset.class_names),
        "heading_classes": list(dataset.heading_classes),
        "tiling": asdict(tiling) if tiling else None,
        "splits": splits,
        "subsets": {name: len(scenes) for name, scenes in dataset.subsets.items()},
        "problems": [
            {"kind": kind, "what": DIAGNOSTIC_DESCRIPTIONS[kind], "where": location, "count": count}
            for kind, location, count in diagnostics
        ],
        "contact_sheet": str(sheet_path) if readable else None,
    }


def _diagnose_missing_labels(dataset: Dataset) -> list[Diagnostic]:
    scenes = [scene for scenes in dataset.splits.values() for scene in scenes]
    if not any(scene.is_labeled for scene in scenes):
        has_fatal_error = any(diagnostic.kind in FATAL_DIAGNOSTIC_KINDS for diagnostic in dataset.problems)
        return [] if has_fatal_error else [Diagnostic("no-labels", "docs/data.md lists the formats")]
    if not any(scene.image for scene in scenes):
        return [Diagnostic("unpaired-labels", str(dataset.label_files[0].parent))]
    if "val" in dataset.splits and not any(len(scene.labels) for scene in dataset.splits["val"]):
        return [Diagnostic("empty-validation", str(dataset.splits["val"][0].image or "val"))]
    return []


def _check_image(image: Path, bands: Sequence[int] | None, collector: DiagnosticCollector) -> Size | None:
    with collector.capture_errors("unreadable-image"):
        return verify_image(image, bands)
    return None


def _diagnose_duplicate_images(dataset: Dataset, readable: dict[Path, Size]) -> list[Diagnostic]:
    """Find images outside the training split that are byte-identical to one in it."""
    canonical_paths = find_duplicate_files(readable)
    train_image_paths = [scene.image for scene in dataset.splits.get("train", [])]
    train_images = {canonical_paths[image]: image for image in train_image_paths if image in canonical_paths}
    return [
        Diagnostic("shared-scene", f"{image} is a copy of {train_images[canonical_paths[image]]}")
        for name, scenes in dataset.splits.items()
        if name not in ("train", "trainval")
        for image in (scene.image for scene in scenes)
        if image in canonical_paths and train_images.get(canonical_paths[image], image) != image
    ]


def _diagnose_overlapping_footprints(dataset: Dataset, readable: dict[Path, Size]) -> list[Diagnostic]:
    """Find images outside the training split whose footprint overlaps that of one in it."""
    names = ["train", *(name for name in dataset.splits if name not in ("train", "trainval"))]
    scenes = [scene for name in names for scene in dataset.splits.get(name, []) if scene.image in readable]
    train_count = sum(scene.image in readable for scene in dataset.splits.get("train", []))
    overlaps = {
        scenes[index].image: scenes[train_index].image
        for train_index, index in find_overlapping_scenes(scenes)
        if train_index < train_count <= index and scenes[index].image != scenes[train_index].image
    }
    return [Diagnostic("shared-ground", f"{image} overlaps {other}") for image, other in overlaps.items()]


def _summarize_split(
    scenes: list[Scene],
    class_names: Sequence[str],
    sizes: dict[Path, Size],
    tiling: Tiling | None,
    diagnostics: list[Diagnostic],
) -> dict[str, Any]:
    empty = Scene("", None)
    corners = np.concatenate([empty.corners, *(scene.corners for scene in scenes)])
    labels = np.concatenate([empty.labels, *(scene.labels for scene in scenes)])
    class_counts = np.bincount(labels, minlength=len(class_names)).tolist()
    edges = corners[:, 1:3] - corners[:, :2]
    readable = [scene for scene in scenes if scene.image in sizes]
    diagnostics += [Diagnostic("missing-image", scene.name) for scene in scenes if scene.image is None]
    assignments = []
    if tiling:
        assignments = [
            assign_objects_to_tiles(scene, sizes[scene.image_path], tiling)
            for scene in track_progress(readable, "Counting tiles")
        ]
        diagnostics += diagnose_unassigned_objects(readable, assignments)
    tile_object_counts = [len(indices) for assignment in assignments for indices in assignment.object_indices]
    return {
        "scenes": len(scenes),
        "labelled": any(scene.is_labeled for scene in scenes),
        "background_scenes": sum(scene.is_labeled and not len(scene.labels) for scene in scenes),
        "scenes_with_region": sum(scene.region is not None for scene in scenes),
        "objects": len(labels),
        "difficult": int(sum(scene.difficult.sum() for scene in scenes)),
        "upright": int(are_axis_aligned(corners).sum()),
        "classes": dict(zip(class_names, class_counts, strict=True)),
        "image_width": _summarize_distribution([sizes[scene.image_path][0] for scene in readable]),
        "image_height": _summarize_distribution([sizes[scene.image_path][1] for scene in readable]),
        "gsd": _summarize_distribution([scene.gsd for scene in scenes if scene.gsd]),
        "object_length": _summarize_distribution(np.hypot(edges[..., 0], edges[..., 1]).max(axis=1)),
        "tiles": sum(len(assignment.windows) for assignment in assignments) if tiling else None,
        "objects_per_tile": _summarize_distribution(tile_object_counts),
    }


def _summarize_distribution(values: ArrayLike) -> dict[str, float] | None:
    if not np.size(values):
        return None
    quantiles = np.quantile(np.asarray(values), [0, 0.5, 1]).round(3).tolist()
    return dict(zip(("min", "median", "max"), quantiles, strict=True))
