"""Model files (safetensors with a JSON header) and `.pth` checkpoints. Reading either executes no code."""

import hashlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from d2q.errors import UserError
from d2q.filesystem.atomic import write_atomically
from d2q.modeling.label_offset import LabelOffset
from d2q.serialization.metadata import (
    FORMAT_VERSION,
    HEADER_KEY,
    ModelMetadata,
    parse_header,
    parse_model_metadata,
    serialize_header,
)
from d2q.serialization.upgrade import upgrade_format
from d2q.weights import resolve_model_path

_METADATA_FIELDS = ("backbone", "network", "reference_outputs", "custom_code")


@dataclass(frozen=True)
class SavedModel:
    """A model file or a checkpoint, upgraded to the current format. `SavedModel()` stands for no file."""

    location: str = ""
    weights: dict[str, Tensor] = field(default_factory=dict)  # the meta-architecture's state dict
    is_model_file: bool = False
    checkpoint_format: int | None = None  # None if d2q did not write the file
    training_state: dict[str, Any] = field(default_factory=dict)  # "iteration", "seed", "trainer", ...
    # Detectors only.
    card: ModelMetadata | None = None
    data_config: dict[str, Any] | None = None  # `DataConfig` arguments
    backbone: dict[str, Any] | None = None  # its "kind" and its constructor arguments
    network: dict[str, Any] | None = None  # `OrientedDETR` arguments
    reference_outputs: list[list[float]] | None = None  # see `verification.compute_probe_outputs`
    custom_code: dict[str, Any] | None = None  # set if `backbone` and `network` do not rebuild the model

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], location: str | Path = "") -> Self:
        """Parse the result of `read_checkpoint`."""
        if "d2q_format" not in checkpoint:
            return cls(str(location), checkpoint["model"])
        state = upgrade_format(checkpoint, Path(location))
        weights, metadata, data_config = state.pop("model"), state.pop("description"), state.pop("data", None)
        is_model_file, checkpoint_format = state.pop("is_model_file", False), state.pop("d2q_format")
        card = parse_model_metadata(location, metadata) if "card" in metadata else None
        if card and is_model_file:
            weights = weights | LabelOffset(card.label_offset).state_dict(prefix="label_offset.")
            data_config = card.to_data_config() | {"queries": metadata.get("network", {}).get("last_queries")}
        fields = {name: metadata.get(name) for name in _METADATA_FIELDS}
        return cls(
            str(location), weights, is_model_file, checkpoint_format, state, card, data_config, **fields
        )

    @property
    def network_weights(self) -> dict[str, Tensor]:
        """The state dict of the meta-architecture's `network`."""
        keys = (key for key in self.weights if key.startswith("network."))
        return {key.removeprefix("network."): self.weights[key] for key in keys}

    def to_metadata(self) -> dict[str, Any]:
        """Return a detector's metadata, with the keys of a model file's header."""
        metadata = {name: value for name in _METADATA_FIELDS if (value := getattr(self, name)) is not None}
        return {"card": self.card.to_json(), **metadata} if self.card else metadata


def load_saved_model(path: Path) -> SavedModel:
    """Load a `.safetensors` model file or a PyTorch checkpoint, of any format version and either model."""
    path = resolve_model_path(path)
    return SavedModel.from_checkpoint(read_checkpoint(path), path)


def load_saved_detector(path: Path) -> SavedModel:
    """Like `load_saved_model`, but require a detector's metadata. Any suffix but `.pth` is a model file."""
    path = resolve_model_path(path)
    checkpoint = read_checkpoint(path) if path.suffix == ".pth" else _read_as_checkpoint(path, "detector")
    saved = SavedModel.from_checkpoint(checkpoint, path)
    if saved.card is None:
        raise UserError(f"{path} is not a checkpoint of a d2q detector")
    if not (saved.network or saved.custom_code):
        raise UserError(f"{path} does not describe its network; put its run's config.yaml beside it")
    return saved


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the stored entries of a checkpoint or a model file, with the state dict under "model"."""
    if not path.is_file():
        raise UserError(f"there is no checkpoint {path}")
    if path.suffix == ".safetensors":
        return _read_as_checkpoint(path, None)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        raise UserError(f"{path} is corrupt, or holds more than tensors and primitive values") from None
    if not isinstance(checkpoint, dict):
        raise UserError(f"{path} holds a {type(checkpoint).__name__}, and is not a checkpoint")
    if checkpoint.get("d2q_format", 0) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer d2q; upgrade d2q to open it")
    return checkpoint if "model" in checkpoint else {"model": checkpoint}


def write_model_file(path: Path, kind: str, metadata: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Save a model of `kind` ("detector" or "matcher") with the JSON `metadata` that rebuilds it."""
    weights = {name: weight.detach().cpu().contiguous().clone() for name, weight in weights.items()}
    header = serialize_header(kind, metadata)
    contents = save(weights, {HEADER_KEY: header, "sha256": _compute_model_digest(header, weights)})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(contents)


def read_model_file(path: Path, kind: str | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the metadata and weights that `write_model_file` saved. Verifies the checksum and any `kind`."""
    if not path.is_file():
        raise UserError(f"{path}: no such model file; training writes model.safetensors in its directory")
    try:
        with safe_open(path, framework="pt") as file:
            entries = file.metadata() or {}
            metadata = parse_header(path, entries.get(HEADER_KEY), kind)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise UserError(f"{path} is corrupt, or is not a model.safetensors file: {error}") from None
    if entries.get("sha256") != _compute_model_digest(entries[HEADER_KEY], weights):
        raise UserError(f"{path} is corrupt: its contents do not match their checksum")
    return metadata, weights


def _read_as_checkpoint(path: Path, kind: str | None) -> dict[str, Any]:
    metadata, weights = read_model_file(path, kind)
    weights = {f"network.{name}": weight for name, weight in weights.items()}
    return {"model": weights, "d2q_format": FORMAT_VERSION, "description": metadata, "is_model_file": True}


def _compute_model_digest(header: str, weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(weights):
        digest.update(weights[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
