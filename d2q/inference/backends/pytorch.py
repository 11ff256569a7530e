"""Running the detector on tiles with PyTorch."""

import logging
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from d2q.inference.backends.cpu_layers import replace_cpu_layers
from d2q.inference.backends.interface import TileOutputs
from d2q.modeling import OrientedDETR
from d2q.ops import native
from d2q.runtime.compilation import CompiledFunction, NamedTensors, TensorFunction
from d2q.runtime.devices import autocast, choose_device, configure_malloc, get_amp_dtype
from d2q.serialization.metadata import ModelMetadata

logger = logging.getLogger(__name__)

# Pixels per batch: enough to saturate a GPU, and few enough for a CPU's caches.
BATCH_PIXELS = {"cuda": 8 << 20, "cpu": 1 << 19}


class TorchNetwork:
    """A `TileNetwork` that modifies `network` in place. It defaults to mixed precision only on a GPU."""

    def __init__(
        self,
        network: OrientedDETR,
        card: ModelMetadata,
        device: str | None = None,
        mixed_precision: bool | None = None,
        compiled: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self.card, self.device = card, choose_device(device)
        if self.device.type == "cuda" and self.device.index is None:  # the current device is per thread
            self.device = torch.device("cuda", torch.cuda.current_device())
        use_amp = self.device.type == "cuda" if mixed_precision is None else mixed_precision
        self.dtype = get_amp_dtype(self.device) if use_amp else None
        self.batch_size = max(1, BATCH_PIXELS.get(self.device.type, 0) // card.tiling.size**2)
        self.is_translation_invariant = network.scale_queries_with_area(card.tiling.size)
        if self.device.type == "cpu":
            configure_malloc()
        native.load_extension_or_warn()
        network.fuse_batch_norms()
        for module in network.modules():
            if isinstance(module, torch.nn.Sequential):
                for previous, layer in pairwise(module):
                    # Elsewhere, as in a custom module, another layer may read the ReLU's input too.
                    if isinstance(layer, torch.nn.ReLU) and isinstance(previous, torch.nn.Linear):
                        layer.inplace = True
            elif self.dtype and isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                module.to(self.dtype)  # once, instead of by autocast on every call
        self.network = network.eval().requires_grad_(False).to(self.device)
        if self.device.type == "cpu" and not self.dtype and not compiled:
            replace_cpu_layers(network)
        blocks = network.get_compilable_modules() if compiled else []
        uses_graphs = cuda_graphs and self.device.type == "cuda"
        self.compiled_forward = (
            CompiledFunction(self._run_forward, network, blocks, uses_graphs)
            if blocks or uses_graphs
            else None
        )
        self.is_verified = False

    def __call__(self, tiles: NDArray[np.uint8]) -> TileOutputs:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        batch = torch.from_numpy(tiles).to(self.device)
        if self.compiled_forward:  # pad to a static batch size, to avoid recompilation
            batch_size = self.batch_size * self.card.tiling.size**2 // (tiles.shape[1] * tiles.shape[2])
            batch = torch.cat([batch, batch[:1].expand(max(0, batch_size - len(batch)), -1, -1, -1)])
            self._verify_compiled_forward(self.compiled_forward, batch)
        outputs = (self.compiled_forward or self._run_forward)(tiles=batch)
        return TileOutputs(*(output[: len(tiles)].cpu().numpy() for output in outputs))

    def _verify_compiled_forward(self, compiled_forward: CompiledFunction, batch: Tensor) -> None:
        def compute_outputs(forward: TensorFunction) -> NamedTensors:
            corners, scores, *_ = forward(tiles=batch)
            # Sorted, because boxes of equal score may come in any order.
            return {"the scores": scores.clone(), "the corners": corners.flatten(1).sort().values}

        if not self.is_verified and (mismatch := compiled_forward.find_mismatch(compute_outputs, self.dtype)):
            logger.warning("falling back to eager inference, because the compiled model failed: %s", mismatch)
            self.compiled_forward = None
        self.is_verified = True

    def _run_forward(self, tiles: Tensor) -> tuple[Tensor, ...]:
        # cuDNN would otherwise round fp32 convolutions to TF32, and a GPU would not agree with a CPU.
        no_tf32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with torch.inference_mode(), autocast(self.device, self.dtype), no_tf32:
            return self.network(tiles)
