"""The commands `export` and `info`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from d2q.cli.formatting import format_table
from d2q.cli.options import ModelPath, TrustConfig


def export_model(
    model: Annotated[Path, typer.Argument(help="A model.safetensors, or a checkpoint.")],
    output_path: Annotated[Path, typer.Argument(metavar="out", help="The .onnx file to write.")],
    fp16: Annotated[
        bool, typer.Option("--fp16", help="Half-precision layers for a GPU. Coordinates stay in fp32.")
    ] = False,
    trusted_config: TrustConfig = None,
) -> None:
    """Write a detector as ONNX, with standard operators only."""
    from d2q.inference.onnx_export import export_onnx

    export_onnx(model, output_path, trusted_config, fp16)
    print(output_path)


def print_model_info(
    model: ModelPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a model's input requirements and validation metrics."""
    from d2q.serialization.metadata import read_model_metadata

    metadata = read_model_metadata(model)
    print(json.dumps(metadata, indent=2) if as_json else "\n".join(_format_model_info(metadata)))


def _format_model_info(metadata: dict[str, Any]) -> list[str]:
    from d2q.evaluation.thresholds import format_min_score

    if (card := metadata.get("card")) is None:
        return ["An image matcher, for `d2q match`.", *(f"{key}: {metadata[key]}" for key in metadata)]
    tiling, radiometry, metrics = card["tiling"], card["radiometry"], card["validation"] or {}
    backbone = metadata.get("backbone", {})
    fields = {
        "Backbone": backbone.get("name") or backbone.get("kind") or "not recorded",
        "Bands": ", ".join(map(str, card["bands"] or ["red, green and blue"])),
        "Resolution": f"{card['gsd']:.3g} m a pixel" if card["gsd"] else "images are used as they are",
        "Values that are not 8-bit": radiometry["value_range"]
        or ("as in training" if radiometry["stretches"] else "stretched by each image's own range"),
        "Tiles": f"{tiling['size']} px, overlap {tiling['overlap']}, scales {list(tiling['scales'])}",
        "Queries": card["queries"] or "not recorded",
        "Label offset": "x {:+.2f} px, y {:+.2f} px".format(*card["label_offset"]),
        "Validation": "mAP {mAP:.2f}, AP75 {AP75:.2f}, AP50:95 ".format(**metrics)
        + f"{metrics['AP50:95']:.2f}"
        if metrics
        else "no scores are recorded",
    }
    if trained_images := card["training_record"]["trained_images"]:
        fields["Trained on"] = f"{trained_images.count(';') + 1:,} image(s), recorded as digests"
    if "mAP_interval" in metrics:
        low, high = metrics["mAP_interval"]
        fields["Validation"] += (
            f" ({metrics['objects']:,} objects; mAP {low:.0f} to {high:.0f} at 95% confidence)"
        )
    if custom_code := metadata.get("custom_code"):
        names = ", ".join(custom_code["names"]) or custom_code["difference"]
        fields["Custom code"] = f"{names}; loading needs --trust-config"
    if card["heading_classes"]:
        fields["Headings"] = ", ".join(card["heading_classes"])
    if size_ranges := card["size_ranges"]:
        fields["Lengths"] = ", ".join(
            f"{name} {low:g} to {high:g} m" for name, (low, high) in size_ranges.items()
        )
    rows = [["class", "min. score", "AP"]]
    for name, min_score in zip(card["class_names"], card["min_scores"], strict=True):
        ap = metrics.get("classes", {}).get(name)
        rows.append([name, format_min_score(min_score), "-" if ap is None else f"{ap:.2f}"])
    return [*(f"{name}: {value}" for name, value in fields.items()), "", *format_table(rows)]
