"""Running an exported detector with ONNX Runtime. It does not import PyTorch."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from d2q.errors import UserError
from d2q.inference.backends.interface import TileOutputs
from d2q.serialization.metadata import load_onnx_model, require_packages
from d2q.threads import get_cpu_count

logger = logging.getLogger(__name__)

_CUDA_PROVIDER = "CUDAExecutionProvider"
_GPU_BATCH_PIXELS = 4 << 20


class OnnxNetwork:
    """A `TileNetwork` from a file that `d2q export` wrote. `device` defaults to a GPU, if any."""

    def __init__(self, path: Path, device: str | None = None) -> None:
        require_packages("onnxruntime")
        import onnxruntime

        has_gpu = _CUDA_PROVIDER in onnxruntime.get_available_providers()
        device_type, _, index = (device or ("cuda" if has_gpu else "cpu")).partition(":")
        if device_type not in ("cpu", "cuda") or (index and not index.isdecimal()):
            raise UserError(f"invalid device {device!r} for an ONNX model; use cpu, cuda or cuda:N")
        if device_type == "cuda" and not has_gpu:
            raise UserError(
                f"this ONNX Runtime has no device {device}; a GPU needs `pip install onnxruntime-gpu`"
            )
        gpu_providers = [(_CUDA_PROVIDER, {"device_id": int(index or 0)})] if device_type == "cuda" else []
        options = onnxruntime.SessionOptions()
        # By default it ignores the CPU affinity, and its idle threads spin while the reader needs the cores.
        options.intra_op_num_threads = get_cpu_count()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session, self.card = load_onnx_model(path, options, gpu_providers)
        self.session.disable_fallback()  # or else a failed run would move the session to the CPU
        is_on_gpu = _CUDA_PROVIDER in self.session.get_providers()
        if gpu_providers and not is_on_gpu:
            cause = f"ONNX Runtime cannot start its {_CUDA_PROVIDER}; check the GPU, CUDA and cuDNN"
            if device:
                raise UserError(f"device {device!r} is not available: {cause}, or use --device cpu")
            logger.warning("running on the CPU: %s", cause)

        # A dynamic axis has a name in place of a size. Files of formats 1 and 2 have none.
        batch_axis, height_axis, _, _ = self.session.get_inputs()[0].shape
        self.is_translation_invariant = isinstance(height_axis, str)
        # On a CPU, single tiles are fastest, because their feature maps stay in the cache.
        self._runs_whole_batches = is_on_gpu and isinstance(batch_axis, str)
        batch_pixels = _GPU_BATCH_PIXELS if self._runs_whole_batches else 0
        self.batch_size = max(1, batch_pixels // self.card.tiling.size**2)

    def __call__(self, tiles: NDArray[np.uint8]) -> TileOutputs:
        batches = [tiles] if self._runs_whole_batches else tiles[:, None]
        outputs = [self.session.run(None, {"tiles": batch}) for batch in batches]
        return TileOutputs(*map(np.concatenate, zip(*outputs, strict=True)))
