"""Loading a detector on the backend that its file type requires."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from d2q.inference.backends.interface import TileNetwork

if TYPE_CHECKING:
    from d2q.modeling import OrientedDETR

# Builds the network of a model file or checkpoint. `d2q.engine.trusted_config.TrustedConfig` implements it.
type NetworkBuilder = Callable[[Path], OrientedDETR]


def load_network(
    path: Path,
    device: str | None = None,
    mixed_precision: bool | None = None,
    compiled: bool = False,
    cuda_graphs: bool = False,
    trusted_config: NetworkBuilder | None = None,
) -> TileNetwork:
    """Load an `.onnx` file on ONNX Runtime, and a model file or checkpoint on PyTorch."""
    if path.suffix.lower() == ".onnx":
        from d2q.inference.backends.onnx_runtime import OnnxNetwork

        return OnnxNetwork(path, device)
    from d2q.inference.backends.pytorch import TorchNetwork
    from d2q.serialization.detector import load_detector

    return TorchNetwork(*load_detector(path, trusted_config), device, mixed_precision, compiled, cuda_graphs)
