"""Atomic checkpoint writing and strict weight loading."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from d2q.errors import UserError
from d2q.filesystem.atomic import write_atomically
from d2q.serialization.metadata import FORMAT_VERSION
from d2q.serialization.saved_model import SavedModel, load_saved_model, read_checkpoint

FINAL_CHECKPOINT_NAME = "model_final"


class AtomicCheckpointer(DetectionCheckpointer):
    """Writes Detectron2's checkpoint files to a temporary path, then renames them."""

    def save(self, name: str, **extra_state: Any) -> None:
        if not self.save_to_disk:
            return
        weights, path = self.model.state_dict(), Path(self.save_dir, f"{name}.pth")
        if keys := [key for key, weight in weights.items() if not weight.isfinite().all()]:
            raise UserError(f"{keys[0]} is not finite, so {path.name} was not saved; lower optimizer.lr")
        checkpoint = {
            "model": weights,
            "d2q_format": FORMAT_VERSION,
            "description": self.model.get_metadata(),
        }
        states = {key: checkpointable.state_dict() for key, checkpointable in self.checkpointables.items()}
        _write_checkpoint(path, checkpoint | extra_state | states)

    def prune_checkpoints(self, max_to_keep: int | None) -> None:
        if self.save_to_disk and max_to_keep:
            last_name = Path(self.get_checkpoint_file()).name
            for path in sorted(Path(self.save_dir).glob("model_[0-9]*.pth"))[:-max_to_keep]:
                if path.name != last_name:
                    path.unlink()


def find_last_checkpoint(directory: Path) -> Path | None:
    marker = directory / "last_checkpoint"
    return directory / marker.read_text().strip() if marker.is_file() else None


def load_checkpoint(location: str | Path) -> SavedModel:
    """`load_saved_model` for any path or URL that Detectron2's `PathManager` resolves."""
    path = Path(PathManager.get_local_path(str(location))).expanduser()
    if path.suffix == ".pkl" and path.is_file():  # only `DetectionCheckpointer` reads model zoo files
        return SavedModel(str(location))
    return replace(load_saved_model(path), location=str(location))


def update_checkpoint_metadata(directory: Path, metadata: dict[str, Any] | None) -> None:
    """Replace the model metadata in the last checkpoint of `directory`."""
    if path := find_last_checkpoint(directory):
        checkpoint = read_checkpoint(path)
        if checkpoint.get("description") != metadata:
            _write_checkpoint(path, checkpoint | {"description": metadata})


def load_weights_strict(model: nn.Module, weights: dict[str, Tensor], location: str | Path) -> None:
    """Load the state dict `weights`. Raises `UserError` for a missing, unexpected or resized key."""
    shapes = {key: list(weight.shape) for key, weight in model.state_dict().items()}
    resized_keys = [key for key in shapes if key in weights and list(weights[key].shape) != shapes[key]]
    # `load_state_dict` finds the missing keys, because its pre-hooks supply those that older formats lack.
    missing_keys, unexpected_keys = model.load_state_dict(
        {key: weight for key, weight in weights.items() if key not in resized_keys}, strict=False
    )
    errors = [f"{key} is missing" for key in missing_keys if key not in resized_keys]
    errors += [f"{key} is unexpected" for key in unexpected_keys]
    errors += [f"{key} has shape {list(weights[key].shape)}, expected {shapes[key]}" for key in resized_keys]
    if errors:
        raise UserError(
            f"{location} does not match the config's model: {errors[0]} ({len(errors)} differences). "
            "Use the config.yaml of the run that wrote it."
        )


def _write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # writing to a file, torch.save would replace ENOSPC with a RuntimeError
    torch.save(checkpoint, buffer)
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
        with write_atomically(path.with_name("last_checkpoint")) as temporary_path:
            temporary_path.write_text(path.name)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. The previous checkpoint is intact."
        ) from None
