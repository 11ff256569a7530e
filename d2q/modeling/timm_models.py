"""Creating timm models, with weights that are random, downloaded or read from a local file."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from d2q.errors import UserError
from d2q.runtime.devices import is_out_of_memory


def get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` of the model `name`, or None if it has none."""
    import timm

    # A name with a source, such as hf-hub:, would let a model file trigger network access.
    if ":" in name or not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        raise UserError(f"timm has no model named {name!r}; timm.list_models() lists them")
    return timm.get_pretrained_cfg(name)


def list_feature_strides(name: str, **options: Any) -> list[int]:
    import timm

    with torch.device("meta"):
        return timm.create_model(name, features_only=True, **options).feature_info.reduction()  # type: ignore


def create_timm_model(name: str, pretrained: bool, weights_path: str | None, **options: Any) -> Any:
    """Call `timm.create_model` with `options`. `weights_path` takes precedence over `pretrained`."""
    import timm

    if weights_path:
        return _create_from_file(name, Path(weights_path).expanduser(), options)
    pretrained_config = get_pretrained_config(name)
    if pretrained and not (pretrained_config and pretrained_config.has_weights):
        raise UserError(f"timm has no pretrained weights for {name}; set model.backbone.pretrained=false")
    try:
        return timm.create_model(name, pretrained, **options)
    except Exception as error:  # the hub client, its HTTP library and safetensors share no base class
        if not pretrained or is_out_of_memory(error):
            raise
        hint = (
            "Delete the corrupt download from the Hugging Face cache ($HF_HOME or ~/.cache/huggingface)"
            if isinstance(error, SafetensorError)
            else "Download them once while online"
        )
        raise UserError(
            f"cannot load {name}'s pretrained weights ({_summarize_error(error)}). {hint}, or set "
            "model.backbone.weights_path=FILE or model.backbone.pretrained=false."
        ) from None


def _create_from_file(name: str, path: Path, options: dict[str, Any]) -> Any:
    """Load through timm, which converts the publishers' keys and adapts the input and position embeddings."""
    import timm

    if not path.is_file():
        raise UserError(f"model.backbone.weights_path is {path}, which is not a file")
    with torch.random.fork_rng([]):
        initial_weights = timm.create_model(name, **options).state_dict()
    try:
        overlay = {"state_dict": timm.models.load_state_dict(str(path), weights_only=True)}
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # from safetensors, the unpickler or a model's key conversion
        if is_out_of_memory(error):
            raise
        raise UserError(f"cannot load {path} into {name}: {_summarize_error(error)}") from None
    # Without a classifier, timm ignores missing keys. Such a weight keeps its random initial value.
    if missing_keys := [
        key
        for key, weight in model.named_parameters()
        if weight.dim() > 1 and weight.min() < weight.max() and weight.equal(initial_weights[key])
    ]:
        raise UserError(
            f"{path} lacks {len(missing_keys)} of the weights of {name}, such as {missing_keys[0]}; "
            "set model.backbone.name to the model that the file holds"
        )
    return model


def _summarize_error(error: Exception) -> str:
    """Return the first line, and the second if the first only introduces it."""
    first_line, *other_lines = str(error).strip().splitlines() or [type(error).__name__]
    return (
        f"{first_line} {other_lines[0].strip()}" if first_line.endswith(":") and other_lines else first_line
    )
