"""Merging of per-tile result files, from any detector, into per-scene result files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from d2q.data.tiling.names import parse_tile_name
from d2q.errors import UserError
from d2q.filesystem.output_directory import OutputDirectory
from d2q.geometry.nms import compute_nms_mask
from d2q.results.dota import DotaResults, read_results, write_results


def merge_tile_results(tiles: DotaResults, iou_threshold: float) -> DotaResults:
    """Map boxes to scene pixels by their tile's name, then apply NMS by scene and class, as in the devkit."""
    scene_to_index: dict[str, int] = {}
    tile_scene_indices, tile_transforms = [], []
    for name in tiles.scene_names:
        if (tile := parse_tile_name(name)) is None:
            raise UserError(f"{name!r} is not a tile's name, such as P0003__1024__824___0, so needs no merge")
        tile_scene_indices.append(scene_to_index.setdefault(tile.scene, len(scene_to_index)))
        tile_transforms.append((tile.x, tile.y, tile.scale))
    transforms = np.array(tile_transforms).reshape(-1, 1, 3)[tiles.scene_indices]
    scenes = np.array(tile_scene_indices, np.int64)[tiles.scene_indices]
    corners = tiles.detections.corners + transforms[..., :2]
    corners /= transforms[..., 2:]
    detections = replace(tiles.detections, corners=corners)

    groups = detections.labels * len(scene_to_index) + scenes
    is_kept = compute_nms_mask(detections.corners, detections.scores, iou_threshold, groups=groups)
    return DotaResults(detections[is_kept], scenes[is_kept], tuple(scene_to_index))


def merge_result_files(
    source: Path, output_directory: Path, iou_threshold: float, task: int = 1, overwrite: bool = False
) -> tuple[DotaResults, DotaResults]:
    """Merge the directory or zip `source`, and return the tile results and the merged results."""
    tiles = read_results(source, task)
    if output_directory.exists() and output_directory.samefile(source):
        raise UserError(f"the tile results in {output_directory} would be overwritten; choose another OUT")
    with OutputDirectory(output_directory, "merge", overwrite) as outputs:
        outputs.check_replaceable(previous_files := outputs.find_files(f"Task{task}_*.txt"))
        merged = merge_tile_results(tiles, iou_threshold)
        with outputs.stage_outputs(previous_files) as staging_directory:
            write_results(merged, staging_directory, task)
    return tiles, merged
