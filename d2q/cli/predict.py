"""The `predict` command."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from d2q.cli import options
from d2q.cli.logging_setup import configure_logging
from d2q.errors import UserError
from d2q.weights import resolve_model_path

if TYPE_CHECKING:
    from d2q.distributed import DistributedContext
    from d2q.inference.batch.inputs import PredictionOptions

_NUMBER_PATTERN = re.compile(r"\d+\.?\d*|\.\d+")


def predict_images(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    images: Annotated[
        list[str], typer.Argument(help="Images of any size, directories of them, and https:// or s3:// URLs.")
    ],
    output_directory: Annotated[Path, typer.Option("--out", help="The output directory. A rerun resumes.")],
    format: Annotated[
        Literal["dota", "geojson", "gpkg", "coco", "yolo"] | None,
        typer.Option(help="By default, geojson for georeferenced images and dota for others."),
    ] = None,
    classes: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Keep only these of the model's classes.")
    ] = None,
    min_score: options.MinScore = None,
    aoi: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A vector layer: predict in its polygons, and count by each."),
    ] = None,
    one_survey: Annotated[
        bool,
        typer.Option("--one-survey", help="Merge overlapping rasters even if their dates or pixels differ."),
    ] = False,
    draw: Annotated[bool, typer.Option("--draw", help="Also write images with the boxes.")] = False,
    points: Annotated[bool, typer.Option("--points", help="Draw, with each box's points too.")] = False,
    overwrite: options.Overwrite = False,
    gsd: options.Gsd = None,
    scales: options.ModelScales = None,
    flips: options.Flips = False,
    large_tiles: options.LargeTiles = False,
    bands: Annotated[str | None, typer.Option(help="Such as 5,3,2, from 1; overrides the model's.")] = None,
    value_range: options.ValueRange = None,
    device: options.Device = None,
    num_gpus: Annotated[int, typer.Option(min=1, help="The number of processes, one per GPU.")] = 1,
    mixed_precision: options.MixedPrecision = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Use torch.compile, which is faster for long jobs on a GPU.")
    ] = False,
    cuda_graphs: Annotated[
        bool, typer.Option("--cuda-graphs", help="Replay the network as a CUDA graph.")
    ] = False,
    trusted_config: options.TrustConfig = None,
) -> None:
    """Detect objects in images, and write them as a vector layer or as label files."""
    from d2q.distributed import is_under_torchrun, launch_ranks
    from d2q.inference.batch.inputs import PredictionOptions

    (model_path, *paths), scales = _split_paths_and_scales([model, *images], scales)
    prediction_options = PredictionOptions(
        output_directory=output_directory,
        format=format,
        classes=None if classes is None else options.parse_class_names(classes),
        min_score=min_score,
        scales=scales,
        gsd=gsd,
        bands=options.parse_bands(bands),
        value_range=options.parse_value_range(value_range),
        flips=flips,
        mixed_precision=mixed_precision,
        draw=draw,
        points=points,
        aoi=aoi,
        one_survey=one_survey,
        overwrite=overwrite,
    )
    runtime_options = dict(
        device=device,
        compiled=compiled,
        cuda_graphs=cuda_graphs,
        large_tiles=large_tiles,
        trusted_config=trusted_config,
    )
    uses_gpus = (num_gpus > 1 or is_under_torchrun()) and _uses_gpus(device)
    model_path = resolve_model_path(model_path)
    worker = partial(_predict_on_rank, model_path, runtime_options, paths, prediction_options, uses_gpus)
    launch_ranks(worker, uses_gpus, num_gpus, backend="gloo")


def _uses_gpus(device: str | None) -> bool:
    from d2q.runtime.devices import choose_device

    if (resolved := choose_device(device)).index is not None:
        raise UserError(f"--device {device} is one GPU; for several ranks, set CUDA_VISIBLE_DEVICES")
    return resolved.type == "cuda"


def _predict_on_rank(
    model: Path,
    runtime_options: dict[str, Any],
    paths: list[Path],
    prediction_options: "PredictionOptions",
    uses_gpus: bool,
    context: "DistributedContext",
) -> None:
    from d2q.filesystem.output_directory import compute_file_digest
    from d2q.inference.batch.catalog import LoadedModel
    from d2q.inference.batch.runner import predict_files
    from d2q.inference.detector import Detector

    if context.world_size > 1 and not context.rank:
        configure_logging()
    if uses_gpus:
        runtime_options["device"] = f"cuda:{context.local_rank}"
    detector = Detector.load(
        model,
        mixed_precision=prediction_options.mixed_precision,
        bands=prediction_options.bands,
        value_range=prediction_options.value_range,
        flips=prediction_options.flips,
        classes=prediction_options.classes,
        **runtime_options,
    )
    loaded_model = LoadedModel(detector, compute_file_digest(model))
    if (summary := predict_files(loaded_model, paths, prediction_options, context)) is None:
        return
    if summary.image_count:
        for name, count in summary.object_counts.most_common():
            print(f"{count:>9,}  {name}")
        reused = f" ({summary.reused_count:,} done earlier)" if summary.reused_count else ""
        print(
            f"{summary.object_counts.total():,} object(s) in {summary.image_count:,} image(s){reused}, "
            f"written to {prediction_options.output_directory}",
            flush=True,
        )
    if summary.failed_count:
        raise UserError(f"{summary.failed_count:,} of {summary.requested_count:,} image(s) failed; see above")


def _split_paths_and_scales(
    arguments: list[str], scales: list[float] | None
) -> tuple[list[Path], list[float] | None]:
    """An option takes one value, so the 1 and 1.5 of `--scales 0.5 1 1.5` are parsed as paths."""
    from d2q.data.raster.urls import parse_path_or_url

    scale_arguments = [argument for argument in arguments if scales and _NUMBER_PATTERN.fullmatch(argument)]
    paths = [parse_path_or_url(argument) for argument in arguments if argument not in scale_arguments]
    for argument in scale_arguments:
        if Path(argument).exists():
            raise UserError(
                f"{argument} could be a scale or a path; write --scales {argument} or ./{argument}"
            )
    if len(paths) < 2:
        raise UserError("expected a model, then at least one image or directory")
    return paths, [*scales, *map(float, scale_arguments)] if scales else None
