"""Writing a detector as one self-contained ONNX file."""

import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from d2q.errors import UserError
from d2q.filesystem.atomic import write_atomically
from d2q.inference.backends.interface import TILE_SIZE_MULTIPLE
from d2q.inference.backends.loader import NetworkBuilder
from d2q.inference.backends.onnx_runtime import OnnxNetwork
from d2q.modeling import OrientedDETR
from d2q.serialization import verification
from d2q.serialization.detector import load_detector
from d2q.serialization.metadata import HEADER_KEY, ModelMetadata, require_packages, serialize_header
from d2q.weights import resolve_model_path

FP16_TOLERANCE = verification.Tolerance(score=0.05, corner=1.0, min_match_fraction=0.5)


def export_onnx(
    model_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    trusted_config: NetworkBuilder | None = None,
    fp16: bool = False,
) -> None:
    """Export a graph from uint8 tiles `[batch, height, width, channels]` to `TileOutputs`, with the metadata.

    The height and width are dynamic if the network is translation-invariant. `fp16` stores and runs the
    convolutions and linear layers in half precision. `output_path` is written only if ONNX Runtime reproduces
    the network's outputs from it, on the traced input shape and on another one.
    """
    model_path, output_path = resolve_model_path(model_path), Path(output_path)
    if output_path.suffix.lower() != ".onnx":
        raise UserError(f"{output_path} must end in .onnx")
    require_packages("onnx", "onnxruntime")
    from d2q.inference.backends.onnx_fp16 import convert_to_fp16
    from d2q.inference.backends.onnx_tracing import trace_onnx_model

    network, card = load_detector(model_path, trusted_config)
    has_dynamic_size = network.scale_queries_with_area(card.tiling.size)
    batches = _build_probe_batches(card, has_dynamic_size)
    expected_outputs = [_run_network(network, tiles) for tiles in batches]
    network.fuse_batch_norms()
    try:
        model = trace_onnx_model(
            network.requires_grad_(False), torch.from_numpy(batches[0]), has_dynamic_size
        )
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export the network of {model_path}: {cause}") from None
    if fp16:
        convert_to_fp16(model.graph)
    model.metadata_props.add(key=HEADER_KEY, value=serialize_header("detector", {"card": card.to_json()}))

    tolerance = FP16_TOLERANCE if fp16 else verification.CROSS_DEVICE_TOLERANCE
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
        exported = OnnxNetwork(temporary_path, "cpu")
        for tiles, expected in zip(batches, expected_outputs, strict=True):
            if mismatch := _find_mismatch(exported, tiles, expected, tolerance):
                raise UserError(
                    f"{output_path} was not written: on probe tiles of shape {tiles.shape}, the exported "
                    f"graph does not reproduce the detections of {model_path} ({mismatch})"
                )


def _build_probe_batches(card: ModelMetadata, has_dynamic_size: bool) -> list[NDArray[np.uint8]]:
    """The batch to trace, and one that differs from it along every dynamic axis."""
    tile = verification.build_probe_tile(card)
    pair = np.concatenate([tile[:, ::-1], tile[:, :, ::-1]])
    if has_dynamic_size:
        padding = (0, 0), (0, 2 * TILE_SIZE_MULTIPLE), (0, TILE_SIZE_MULTIPLE), (0, 0)
        pair = np.pad(pair[:, :256, :256], padding, "wrap")
    return [tile, pair]


def _run_network(network: OrientedDETR, tiles: NDArray[np.uint8]) -> list[np.ndarray]:
    with torch.no_grad():
        return [output.numpy() for output in network(torch.from_numpy(tiles))]


def _find_mismatch(
    exported: OnnxNetwork,
    tiles: NDArray[np.uint8],
    expected_outputs: list[np.ndarray],
    tolerance: verification.Tolerance,
) -> str | None:
    try:
        actual_outputs = exported.session.run(None, {"tiles": tiles})
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        return str(error).strip().partition("\n")[0]
    if actual_outputs[0].shape != expected_outputs[0].shape:
        return f"corners has shape {actual_outputs[0].shape}, not {expected_outputs[0].shape}"
    for index in range(len(tiles)):
        expected, actual = (
            verification.stack_outputs([output[index:] for output in outputs])
            for outputs in (expected_outputs, actual_outputs)
        )
        if not verification.are_outputs_equal(expected, actual, tolerance):
            return f"the boxes or scores of tile {index} differ"
    return None
