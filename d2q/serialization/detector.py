"""Saving and loading a detector's network and model metadata."""

import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from d2q.errors import UserError
from d2q.modeling import OrientedDETR, SmallConvNet, TimmBackbone
from d2q.serialization import verification
from d2q.serialization.metadata import ModelMetadata
from d2q.serialization.saved_model import SavedModel, load_saved_detector, write_model_file

# The allowlist of classes that a model file can instantiate.
BACKBONE_CLASSES: dict[str, Any] = {"timm": TimmBackbone, "small": SmallConvNet}


def build_detector_metadata(
    network: OrientedDETR, card: ModelMetadata, builder_names: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the metadata that rebuilds `network`, verified by comparing modules and outputs with a rebuild.

    On a mismatch, `custom_code` records the difference and the names of the external code, which include
    `builder_names`, such as a subclass of `D2QDETR`. Only a trusted config can then load the weights.
    """
    kind = next((kind for kind, cls in BACKBONE_CLASSES.items() if type(network.backbone) is cls), None)
    outputs = verification.compute_probe_outputs(network, card)
    metadata = {
        "card": card.to_json(),
        "backbone": {"kind": kind, **network.backbone.init_kwargs} if kind else {"kind": "custom"},
        "network": network.init_kwargs,
        "reference_outputs": outputs[: verification.REFERENCE_ROW_COUNT].tolist(),
    }
    external_names = verification.find_external_code(network)
    difference = (
        _find_rebuild_difference(network, outputs, json.loads(json.dumps(metadata)))
        if kind
        else f"the backbone is a {type(network.backbone).__name__}"
    )
    if difference or external_names:
        metadata["custom_code"] = {
            "names": list(dict.fromkeys([*builder_names, *external_names])),
            "difference": difference or "a part of d2q was replaced",
        }
    return metadata


def save_detector(
    path: Path, network: OrientedDETR, card: ModelMetadata, builder_names: Sequence[str] = ()
) -> None:
    metadata = build_detector_metadata(network, card, builder_names)
    write_model_file(path, "detector", metadata, network.state_dict())


def load_detector(
    path: Path, trusted_config: Callable[[Path], OrientedDETR] | None = None
) -> tuple[OrientedDETR, ModelMetadata]:
    """Load the network, in evaluation mode on the CPU, and its metadata from a model file or a checkpoint.

    Without `trusted_config`, no code outside d2q and its dependencies is imported.
    """
    saved = load_saved_detector(path)
    assert saved.card is not None
    if trusted_config:
        network = trusted_config(path)
        check_reference_outputs(network, saved)
        return network.eval(), saved.card
    if saved.custom_code:
        config_path = path.with_name("config.yaml")
        argument = shlex.quote(str(config_path)) if config_path.is_file() else "RUN/config.yaml"
        raise UserError(
            f"{path} {format_custom_code(saved.to_metadata())}, which a model file never imports. "
            f"If you trust that code, add --trust-config {argument}"
        )
    try:
        network = _build_network(saved.to_metadata())
        network.load_state_dict(saved.network_weights)
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{path} describes a model that this d2q and timm cannot build: {error}") from None
    return network, saved.card


def format_custom_code(metadata: dict[str, Any]) -> str:
    """Return "needs custom code (...)", to follow the model's name in a message."""
    names, difference = metadata["custom_code"]["names"], metadata["custom_code"]["difference"]
    return f"needs custom code ({', '.join(names) + ': ' if names else ''}{difference})"


def check_reference_outputs(network: OrientedDETR, saved: SavedModel) -> None:
    """Raise `UserError` unless `network` reproduces `saved.reference_outputs`, if there are any."""
    if saved.reference_outputs is None or saved.card is None:
        return
    outputs, tolerance = (
        verification.compute_probe_outputs(network, saved.card),
        verification.CROSS_DEVICE_TOLERANCE,
    )
    if not verification.are_outputs_equal(saved.reference_outputs, outputs, tolerance):
        cause = f", which {format_custom_code(saved.to_metadata())}" if saved.custom_code else ""
        raise UserError(
            f"the config's network does not reproduce the outputs recorded in {saved.location}{cause}. "
            "Use the config and the version of the code that trained it."
        )


def _build_network(metadata: dict[str, Any]) -> OrientedDETR:
    backbone_kwargs = dict(metadata["backbone"])
    kind = backbone_kwargs.pop("kind")
    backbone = BACKBONE_CLASSES[kind](**backbone_kwargs | ({"pretrained": False} if kind == "timm" else {}))
    class_count, has_heading = (
        len(metadata["card"]["class_names"]),
        bool(metadata["card"].get("heading_classes")),
    )
    return OrientedDETR(backbone, class_count, has_heading, **metadata["network"]).eval()


def _find_rebuild_difference(
    network: OrientedDETR, outputs: NDArray[np.float64], metadata: dict[str, Any]
) -> str | None:
    with torch.random.fork_rng([]):
        rebuilt = _build_network(metadata)
    if difference := verification.find_structure_difference(network, rebuilt):
        return difference
    shapes, rebuilt_shapes = (
        {(key, weight.shape) for key, weight in module.state_dict().items()} for module in (network, rebuilt)
    )
    if mismatches := shapes ^ rebuilt_shapes:
        return f"the weight {min(mismatches)[0]} was added, removed or resized"
    rebuilt.load_state_dict(network.state_dict())
    rebuilt.to(next(network.parameters()).device)
    rebuilt_outputs = verification.compute_probe_outputs(rebuilt, ModelMetadata.from_json(metadata["card"]))
    if not verification.are_outputs_equal(outputs, rebuilt_outputs, verification.SAME_DEVICE_TOLERANCE):
        return "the built-in network computes different outputs from its weights"
    return None
