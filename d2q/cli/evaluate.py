"""The commands `eval`, `score` and `merge`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from d2q.cli import options
from d2q.errors import UserError

Protocol = Annotated[
    Literal["dota-v1.0", "dota-v1.5", "dota-v2.0", "voc07", "custom"] | None,
    typer.Option(help="voc07: 11-point AP. custom: area AP. By default, inferred from the labels."),
]
Heading = Annotated[
    str | None,
    typer.Option(
        metavar="true|false|NAME,...",
        help="The classes whose boxes have the front edge first. By default, inferred from the files.",
    ),
]


def _parse_heading(text: str | None) -> bool | list[str] | None:
    if text is not None and text.lower() in ("true", "false"):
        return text.lower() == "true"
    return None if text is None else options.parse_class_options(text, None, None)["class_names"]


def evaluate_model(
    model: options.ModelPath,
    data: options.DatasetPath,
    extra_scales: options.ExtraScales = None,
    split: Annotated[
        str | None, typer.Option(help="By default val, else test, else all; without training regions.")
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The output directory. By default, one in the cache.")
    ] = None,
    as_json: options.JsonMetrics = False,
    overwrite: options.Overwrite = False,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a model or dataset class. Repeatable.")
    ] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="Drop boxes with a lower score.")] = 0.01,
    scales: options.ModelScales = None,
    flips: options.Flips = False,
    large_tiles: options.LargeTiles = False,
    gsd: options.Gsd = None,
    bands: options.Bands = None,
    value_range: options.ValueRange = None,
    protocol: Protocol = None,
    heading: Heading = None,
    version: options.DotaVersion = None,
    class_field: options.ClassField = None,
    box_angle: options.BoxAngle = None,
    classes: options.Classes = None,
    ignore_classes: options.IgnoreClasses = None,
    single_class: options.SingleClass = None,
    device: options.Device = None,
    mixed_precision: options.MixedPrecision = None,
    trusted_config: options.TrustConfig = None,
) -> None:
    """Score a model on labeled images, and write a report."""
    from d2q.data import load_dataset
    from d2q.data.filesystem import build_cache_path
    from d2q.filesystem.output_directory import OutputDirectory
    from d2q.inference.detector import Detector
    from d2q.inference.evaluation import OUTPUT_FILE_PATTERNS, evaluate_detector
    from d2q.progress import console

    if malformed := [pair for pair in rename or [] if not all(pair.partition("="))]:
        raise UserError(f"--rename takes OLD=NEW, such as car=small-vehicle; got {malformed[0]!r}")
    class_name_map = dict(pair.split("=", 1) for pair in rename or [])
    scales = options.merge_scale_arguments(scales, extra_scales)
    if output_directory is None:
        overwrite, output_directory = True, build_cache_path("evaluations", data, model)
    class_options = options.parse_class_options(classes, ignore_classes, single_class)
    dataset = load_dataset(data, version, class_field, box_angle, **class_options)
    detector = Detector.load(
        model,
        device,
        mixed_precision,
        options.parse_bands(bands),
        value_range=options.parse_value_range(value_range),
        flips=flips,
        large_tiles=large_tiles,
        trusted_config=trusted_config,
    )
    if single_class:
        class_name_map = dict.fromkeys(detector.class_names, dataset.class_names[0]) | class_name_map
    with OutputDirectory(output_directory, "eval", overwrite) as outputs:
        outputs.check_replaceable(previous_files := outputs.find_files(*OUTPUT_FILE_PATTERNS))
        evaluation = evaluate_detector(
            detector,
            dataset,
            split,
            class_name_map,
            min_score,
            scales,
            gsd,
            protocol,
            _parse_heading(heading),
        )
        data_description = f"the {evaluation.split} split of {data}" if len(dataset.splits) > 1 else str(data)
        with outputs.stage_outputs(previous_files) as staging_directory:
            subtitle = f"{model}, on {data_description}"
            evaluation.write_outputs(staging_directory, subtitle, model.with_name("metrics.json"))
    assert evaluation.metrics
    print(json.dumps(evaluation.metrics.to_json(), indent=2) if as_json else evaluation.metrics.table())
    report_path = output_directory / "report.html"
    console.print(f"Scored {len(evaluation.scenes):,} scene(s) of {data_description}. See {report_path}")


def score_results(
    results: Annotated[Path, typer.Argument(help="Output of `d2q predict`, or a zip of Task1_<class>.txt.")],
    labels: Annotated[Path, typer.Argument(help="A directory of label files, or a dataset.")],
    protocol: Protocol = None,
    ap: Annotated[
        Literal["voc07", "area"] | None,
        typer.Option(help="By default, voc07 (11-point) for DOTA and area for custom."),
    ] = None,
    task: options.Task = 1,
    split: Annotated[
        str | None, typer.Option(help="A dataset's split. By default, the one that the results are on.")
    ] = None,
    class_field: options.ClassField = None,
    box_angle: options.BoxAngle = None,
    classes: options.Classes = None,
    ignore_classes: options.IgnoreClasses = None,
    single_class: options.SingleClass = None,
    heading: Heading = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report to this file.")] = None,
    as_json: options.JsonMetrics = False,
) -> None:
    """Score result files as the DOTA devkit does."""
    from d2q.evaluation.file_evaluation import evaluate_result_files

    class_options = options.parse_class_options(classes, ignore_classes, single_class)
    metrics = evaluate_result_files(
        results,
        labels,
        protocol,
        ap,
        task,
        split,
        class_field,
        box_angle,
        report,
        _parse_heading(heading),
        **class_options,
    )
    print(json.dumps(metrics.to_json(), indent=2) if as_json else metrics.table())


def merge_results(
    tile_results: Annotated[Path, typer.Argument(help="A directory or zip of per-tile Task1_<class>.txt.")],
    output_directory: Annotated[Path, typer.Argument(metavar="out", help="The directory for the results.")],
    iou: Annotated[float, typer.Option(min=0, max=1, help="The IoU threshold of NMS.")] = 0.3,
    task: options.Task = 1,
    overwrite: options.Overwrite = False,
) -> None:
    """Merge per-tile results into per-scene results."""
    from d2q.evaluation.tile_merging import merge_result_files

    tiles, merged = merge_result_files(tile_results, output_directory, iou, task, overwrite)
    print(
        f"{len(tiles.detections):,} detections on {len(tiles.scene_names):,} tiles became "
        f"{len(merged.detections):,} on {len(merged.scene_names):,} scenes, in {output_directory}"
    )
