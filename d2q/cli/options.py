"""Arguments and options that several commands share, and their parsers."""

import csv
import unicodedata
from pathlib import Path
from typing import Annotated, Any

import typer

from d2q.errors import UserError
from d2q.weights import resolve_model_path


def _parse_trusted_config(path: str) -> Any:
    from d2q.engine.trusted_config import TrustedConfig  # imports Detectron2

    return TrustedConfig(path)


TrustConfig = Annotated[
    Any,
    typer.Option(
        "--trust-config",
        metavar="FILE",
        parser=_parse_trusted_config,
        help="For a model with custom modules: run its config.yaml, and import the code that it names.",
    ),
]
DatasetPath = Annotated[Path, typer.Argument(help="A dataset: its directory, or a YOLO YAML.")]
OutputArgument = Annotated[Path, typer.Argument(metavar="out", help="A new or empty directory.")]
OutputOption = Annotated[Path, typer.Option("--out", help="The output directory.")]
JsonMetrics = Annotated[bool, typer.Option("--json", help="Print JSON, in percent.")]
Task = Annotated[int, typer.Option(min=1, max=2, help="1: oriented boxes. 2: axis-aligned boxes.")]
DotaVersion = Annotated[str | None, typer.Option(help="The DOTA version: 1.0, 1.5 or 2.0.")]
ClassField = Annotated[
    str | None, typer.Option(help="The vector layer's field or the XML tag that holds the class.")
]
Classes = Annotated[
    str | None, typer.Option(metavar="NAME,...", help="Use only these classes; other objects are background.")
]
IgnoreClasses = Annotated[
    str | None,
    typer.Option(metavar="NAME,...", help="Classes to treat as ignore regions."),
]
SingleClass = Annotated[str | None, typer.Option(metavar="NAME", help="Give every object this class.")]
BoxAngle = Annotated[
    str | None,
    typer.Option(
        help="The angle convention, for formats that define none: "
        "degrees-ccw, degrees-cw, radians-ccw or radians-cw."
    ),
]
Bands = Annotated[str | None, typer.Option(help="The bands to read, counted from 1, such as 3,2,1.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 ...; by default, a GPU if any.")]
MODEL_HELP = "`aerial` (the built-in model), a model.safetensors, a checkpoint, or an exported .onnx."
ModelPath = Annotated[Path, typer.Argument(help=MODEL_HELP, callback=resolve_model_path)]
ModelScales = Annotated[
    list[float] | None,
    typer.Option(metavar="S...", help="Inference scales, such as 0.5 1 1.5; by default, the model's."),
]
MinScore = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="The score threshold. By default, the model's for each class."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that d2q did not write, or that changed.")
]
LargeTiles = Annotated[
    bool, typer.Option("--large-tiles", help="Use larger tiles, which overlap less. Faster, less accurate.")
]
Flips = Annotated[bool, typer.Option("--flips", help="Average four flips of each tile. Slower.")]
Gsd = Annotated[
    float | None,
    typer.Option(metavar="METERS", help="Ground sample distance; overrides the georeferencing."),
]
ValueRange = Annotated[
    str | None,
    typer.Option(metavar="LOW,HIGH", help="The values mapped to 0 and 255, in images that are not 8-bit."),
]
MixedPrecision = Annotated[
    bool | None,
    typer.Option("--mixed-precision/--fp32", help="By default, mixed on a GPU and fp32 on a CPU."),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config overrides.")]
TileSize = Annotated[int, typer.Option(min=32, help="A tile's side, in px.")]
TileOverlap = Annotated[
    int | None, typer.Option(min=0, help="In px. By default 200 at size 1024, scaled linearly with --size.")
]
Scales = Annotated[list[float] | None, typer.Option(help="Such as --scales 0.5 1 1.5. By default 1.")]
# An option takes one value, so the rest of `--scales 0.5 1 1.5` arrives as arguments.
ExtraScales = Annotated[list[float] | None, typer.Argument(hidden=True, metavar="")]


def parse_class_options(
    classes: str | None, ignore_classes: str | None, single_class: str | None
) -> dict[str, Any]:
    """Return keyword arguments for `load_dataset`."""
    return {
        "class_names": parse_class_names(classes),
        "ignore_classes": parse_class_names(ignore_classes),
        "single_class": single_class,
    }


def parse_class_names(text: str | None) -> list[str]:
    """Parse a CSV row, so that a name with a comma can be given in double quotes."""
    names = (
        name.strip() for row in csv.reader((text or "").splitlines(), skipinitialspace=True) for name in row
    )
    return [unicodedata.normalize("NFC", name) for name in names if name]


def parse_bands(bands: str | None) -> list[int] | None:
    try:
        return [int(band) for band in bands.strip("[]").split(",")] if bands else None
    except ValueError:
        raise UserError(f"--bands must be comma-separated integers, such as 3,2,1; got {bands!r}") from None


def parse_value_range(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.strip("[]").split(","))
    except ValueError:
        raise UserError(f"--value-range must be two numbers, such as 0,2047; got {text!r}") from None
    return low, high


def merge_scale_arguments(scales: list[float] | None, extra_scales: list[float] | None) -> list[float] | None:
    if extra_scales and not scales:
        raise UserError(f"unexpected argument {extra_scales[0]:g}")
    return scales and [*scales, *(extra_scales or [])]


def parse_tiling_arguments(
    size: int, overlap: int | None, scales: list[float] | None, extra_scales: list[float] | None
) -> tuple[int, int, tuple[float, ...]]:
    overlap = size * 200 // 1024 if overlap is None else overlap
    return size, overlap, tuple(merge_scale_arguments(scales, extra_scales) or [1.0])
