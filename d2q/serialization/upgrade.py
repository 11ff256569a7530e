"""Compatibility with the model files and checkpoints of formats 1 and 2."""

from pathlib import Path
from typing import Any

import yaml

from d2q.modeling.label_offset import LabelOffset

# The implied values of the `OrientedDETR` arguments that later formats introduced.
_FORMAT_1_NETWORK_DEFAULTS = dict(own_axes=False, separable_fpn=False, translation_invariant=False)
# Keys of a format 1 model config that are not constructor arguments, or whose values are lazy calls.
_EXCLUDED_KEYS = ("_target_", "card", "criterion", "backbone", "input_format", "input_size", "checkpointing")
_BACKBONE_KINDS = {"d2q.modeling.SmallConvNet": "small", "d2q.modeling.TimmBackbone": "timm"}


def upgrade_format(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a copy of `checkpoint`, read from `path`, with the entries that its format does not store."""
    checkpoint, metadata = dict(checkpoint), dict(checkpoint.get("description") or {})
    # Formats 1 and 2 kept training scenes that overlap the evaluation split. Hook state indexes them.
    checkpoint.setdefault("selection", {"exclude_shared_ground": False})
    if "data" in checkpoint:
        checkpoint["data"] = {"stretches": []} | checkpoint["data"]
        # There is no metadata in format 1, nor in format 2 with a custom backbone.
        metadata = metadata or _reconstruct_metadata(checkpoint, read_run_config(path))
        # Format 1 recorded a GSD, but trained at each image's native resolution.
        checkpoint["resamples_images"] = checkpoint["d2q_format"] > 1
    if "network" in metadata:
        metadata["network"] = _FORMAT_1_NETWORK_DEFAULTS | metadata["network"]
    return checkpoint | {"description": metadata}


def apply_format_defaults(model_config: Any, checkpoint_format: int | None, has_small_backbone: bool) -> None:
    """Revert a current recipe's `model_config`, in place, to its architecture at `checkpoint_format`."""
    if checkpoint_format == 1 and model_config.get("own_axes"):
        model_config.update(_FORMAT_1_NETWORK_DEFAULTS, fpn=has_small_backbone, sampling_points=4)
        if has_small_backbone:
            model_config.heads = 4
            model_config.backbone.update(norm="group", symmetric=False)
    elif checkpoint_format == 2 and model_config.get("translation_invariant"):
        model_config.translation_invariant = False


def read_run_config(model_path: Path) -> dict[str, Any] | None:
    """Parse the `config.yaml` in the directory of `model_path`, if there is one. It executes no code."""
    try:
        config = yaml.safe_load((model_path.parent / "config.yaml").read_bytes())
    except (FileNotFoundError, yaml.YAMLError):
        return None
    return config if isinstance(config, dict) and {"model", "data"} <= config.keys() else None


def _reconstruct_metadata(checkpoint: dict[str, Any], run_config: dict[str, Any] | None) -> dict[str, Any]:
    data = checkpoint["data"]
    tiling = dict(size=data["tile_size"], overlap=data["overlap"], scales=data["scales"])
    card = dict(class_names=data["class_names"], tiling=tiling, bands=data["bands"], gsd=data["gsd"] or None)
    card["radiometry"] = dict(value_range=data.get("value_range"), stretches=data["stretches"])
    if (offset_weight := checkpoint["model"].get("label_offset.weight")) is not None:
        label_offset = LabelOffset()
        label_offset.load_state_dict({"weight": offset_weight})
        card["label_offset"] = label_offset.compute_offset().tolist()
    if run_config is None or "backbone" not in (model := run_config["model"]):
        return {"card": card}
    if (kind := _BACKBONE_KINDS.get(backbone_name := model["backbone"]["_target_"])) is None:
        custom_code = dict(names=[backbone_name], difference="the backbone is from outside d2q and timm")
        return {"card": card, "custom_code": custom_code}
    backbone, network = (
        {key: value for key, value in node.items() if key not in _EXCLUDED_KEYS}
        for node in (model["backbone"], model)
    )
    if kind == "timm":
        default_norm = "frozen" if backbone.pop("pretrained", True) else "group"
        backbone.update(norm=backbone.get("norm") or default_norm, input_size=data["tile_size"])
    if isinstance(network.get("last_queries"), dict):
        network["last_queries"] = data["queries"]
    return {"card": card, "backbone": {"kind": kind, **backbone}, "network": network}
