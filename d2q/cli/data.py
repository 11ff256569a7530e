"""The commands `check`, `convert` and `split`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from d2q.cli import formatting, options
from d2q.errors import UserError


def check_dataset(
    data: Annotated[Path, typer.Argument(help="A dataset, or a submission zip.")],
    extra_scales: options.ExtraScales = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every problem.")] = False,
    sheet_path: Annotated[
        Path | None, typer.Option("--sheet", help="The contact sheet. By default, in the cache.")
    ] = None,
    image_directory: Annotated[
        Path | None, typer.Option("--images", help="For a zip: the directory of the test images.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=32, help="Also count the tiles of this size, in px, as in `d2q split`.")
    ] = None,
    overlap: options.TileOverlap = None,
    scales: options.Scales = None,
    bands: options.Bands = None,
    version: options.DotaVersion = None,
    class_field: options.ClassField = None,
    box_angle: options.BoxAngle = None,
    classes: options.Classes = None,
    ignore_classes: options.IgnoreClasses = None,
    single_class: options.SingleClass = None,
) -> None:
    """Count and draw a dataset's labels and list its problems, or check a submission."""
    from d2q.data.filesystem import build_cache_path, find_images

    if data.suffix.lower() == ".zip" and not data.is_dir():
        from d2q.evaluation.submission import check_submission

        scene_names = {path.stem for path in find_images(image_directory)} if image_directory else None
        if image_directory and not scene_names:
            raise UserError(f"--images {image_directory} contains no images")
        report = check_submission(data, version, scene_names)
        format_report = formatting.format_submission_report
    else:
        from d2q.data import load_dataset
        from d2q.data.tiling.grid import Tiling
        from d2q.data.tools.check import inspect_dataset

        # Training derives its tiling from the data and its config, so there is no default to report.
        tiling = None
        if size or overlap is not None or scales or extra_scales:
            tiling = Tiling(*options.parse_tiling_arguments(size or 1024, overlap, scales, extra_scales))
        selection = options.parse_class_options(classes, ignore_classes, single_class)
        dataset = load_dataset(
            data, version, class_field, box_angle, images_required=None, continue_on_error=True, **selection
        )
        sheet_path = sheet_path or Path(f"{build_cache_path('sheets', data)}.jpg")
        report = inspect_dataset(dataset, tiling, sheet_path, options.parse_bands(bands))
        format_report = formatting.format_dataset_report
    print(json.dumps(report, indent=2) if as_json else format_report(report))
    if not report["ok"]:
        raise typer.Exit(1)


def convert_dataset(
    data: options.DatasetPath,
    output_directory: options.OutputArgument,
    to: Annotated[Literal["dota", "yolo", "coco"], typer.Option(help="The format to write.")],
    link: Annotated[bool, typer.Option("--link", help="Link to the images instead of copying them.")] = False,
    version: options.DotaVersion = None,
    class_field: options.ClassField = None,
    box_angle: options.BoxAngle = None,
    classes: options.Classes = None,
    ignore_classes: options.IgnoreClasses = None,
    single_class: options.SingleClass = None,
) -> None:
    """Write a dataset in another label format."""
    from d2q.data import load_dataset
    from d2q.data.filesystem import check_output_directory
    from d2q.data.tools.convert import write_dataset

    check_output_directory(output_directory, data)
    class_options = options.parse_class_options(classes, ignore_classes, single_class)
    dataset = load_dataset(data, version, class_field, box_angle, images_required=None, **class_options)
    write_dataset(dataset, output_directory, to, link)
    scenes = [scene for scenes in dataset.splits.values() for scene in scenes]
    object_count = sum(len(scene.labels) for scene in scenes)
    print(f"Wrote {object_count:,} objects of {len(scenes):,} scenes to {output_directory}")


def split_dataset(
    data: options.DatasetPath,
    output_directory: options.OutputArgument,
    extra_scales: options.ExtraScales = None,
    size: options.TileSize = 1024,
    overlap: options.TileOverlap = None,
    scales: options.Scales = None,
    bands: options.Bands = None,
    version: options.DotaVersion = None,
    class_field: options.ClassField = None,
    box_angle: options.BoxAngle = None,
    classes: options.Classes = None,
    ignore_classes: options.IgnoreClasses = None,
    single_class: options.SingleClass = None,
) -> None:
    """Split scenes into PNG tiles with DOTA labels, for other tools."""
    from d2q.data import load_dataset
    from d2q.data.filesystem import check_output_directory
    from d2q.data.tiling.grid import Tiling
    from d2q.data.tools.split import write_tiles

    tiling = Tiling(*options.parse_tiling_arguments(size, overlap, scales, extra_scales))
    check_output_directory(output_directory, data)
    class_options = options.parse_class_options(classes, ignore_classes, single_class)
    dataset = load_dataset(data, version, class_field, box_angle, **class_options)
    tile_count = write_tiles(dataset, output_directory, tiling, options.parse_bands(bands))
    scene_count = sum(map(len, dataset.splits.values()))
    print(f"{scene_count:,} scenes became {tile_count:,} tiles, in {output_directory}")
