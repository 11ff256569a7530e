"""The base class of trainable models: a Detectron2 meta-architecture with the trainer's extra methods."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.utils import comm
from torch import Tensor, distributed, nn

from d2q.data.tiling.grid import Image

BatchedInputs = list[dict[str, Any]]
Batch = dict[str, Tensor]


class MetaArch(nn.Module, ABC):
    """Takes `list[dict]`. Returns a dict of losses in training mode, and one dict per input otherwise."""

    @abstractmethod
    def collate_inputs(self, inputs: BatchedInputs) -> Batch:
        """Collate training inputs into CPU tensors `[B, ...]`, including `images`, padded to few shapes.

        It runs in data loader workers, so it must not use the GPU.
        """

    @abstractmethod
    def compute_loss_sums(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Return the losses summed over the batch and their scalar normalizer, with no host-device sync.

        Unlike means, sums accumulate exactly across ranks and micro-batches.
        """

    @abstractmethod
    def inference(self, inputs: BatchedInputs) -> BatchedInputs: ...

    @abstractmethod
    def save_model_file(self, path: Path) -> None: ...

    def restore_saved_model(self, saved: dict[str, Any]) -> None:
        """Load a file written by `save_model_file`, as returned by `read_checkpoint`."""
        self.load_state_dict(saved["model"])

    def get_metadata(self) -> dict[str, Any] | None:
        """Return the metadata that makes a checkpoint loadable as a model file."""
        return None

    def draw_samples(self, batch: Batch) -> Iterator[Image]:
        """Yield the batch's images `[H, W, 3]` with their ground truth drawn on them."""
        return iter(())

    def get_compilable_modules(self) -> list[nn.Module]:
        """Return the submodules that benefit from `torch.compile`."""
        return []

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def move_to_device(self, batch: Batch) -> Batch:
        if self.device.type != "cuda":
            return {name: tensor.to(self.device) for name, tensor in batch.items()}
        return {
            name: tensor.pin_memory().to(self.device, non_blocking=True) for name, tensor in batch.items()
        }

    def forward(self, inputs: BatchedInputs) -> dict[str, Tensor] | BatchedInputs:
        if not self.training:
            return self.inference(inputs)
        loss_sums, normalizer = self.compute_loss_sums(self.move_to_device(self.collate_inputs(inputs)))
        if (world_size := comm.get_world_size()) > 1:
            distributed.all_reduce(normalizer)
        return {name: loss * world_size / normalizer.clamp(min=1) for name, loss in loss_sums.items()}
