"""The model metadata and the versioned JSON header of a saved model. This does not import PyTorch."""

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from d2q.data.raster.channels import get_channel_count
from d2q.data.raster.radiometry import PER_IMAGE_RADIOMETRY, Radiometry
from d2q.data.tiling.grid import Tiling
from d2q.data.training_record import TrainingRecord
from d2q.errors import UserError
from d2q.evaluation.thresholds import DEFAULT_MIN_SCORE
from d2q.weights import resolve_model_path

FORMAT_VERSION = 3
HEADER_KEY = "d2q"
EVALUATION_MIN_SCORE = 0.01  # low-confidence detections contribute to AP


@dataclass(frozen=True)
class ModelMetadata:
    """A detector's preprocessing and postprocessing settings. The field names are stored JSON keys."""

    class_names: tuple[str, ...]
    tiling: Tiling
    bands: tuple[int, ...] | None = None  # 1-based; None selects the reader's default
    gsd: float | None = None  # meters per pixel, to which georeferenced images are resampled
    radiometry: Radiometry = PER_IMAGE_RADIOMETRY
    queries: int | None = None  # the maximum number of detections per tile
    label_offset: tuple[float, float] = (0.0, 0.0)  # px, from the objects to their training labels
    min_scores: tuple[float, ...] | None = None  # per-class thresholds, calibrated on validation data
    validation: dict[str, Any] | None = field(default=None, hash=False)  # `DetectionMetrics.to_json()`
    training_record: TrainingRecord = field(default_factory=TrainingRecord)
    heading_classes: tuple[str, ...] = ()  # the classes whose boxes have the front edge first
    # By class name, the minimum and maximum length of a box's long side, in meters. Others are unbounded.
    size_ranges: dict[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    shrinks_tiles: bool = True  # whether a small image may get a smaller tile, which changes scores slightly

    def __post_init__(self) -> None:
        for name in ("class_names", "bands", "label_offset", "min_scores", "heading_classes"):
            if (values := getattr(self, name)) is not None:  # a list or a ListConfig is not hashable
                object.__setattr__(self, name, tuple(values))
        size_ranges = {name: (float(low), float(high)) for name, (low, high) in self.size_ranges.items()}
        if not all(0 <= low < high for low, high in size_ranges.values()):
            raise UserError(f"size_ranges must be (min, max) with 0 <= min < max, got {size_ranges}")
        object.__setattr__(self, "size_ranges", size_ranges)

    @property
    def channel_count(self) -> int:
        return get_channel_count(self.bands)

    @property
    def uses_gsd(self) -> bool:
        """Whether an image's resolution affects its detections."""
        return bool(self.gsd or self.size_ranges)

    def resolve_min_scores(self, min_score: float | None) -> NDArray[np.float64]:
        """Return score thresholds `[num_classes]`: `min_score`, or the calibrated ones if it is None."""
        default = self.min_scores or DEFAULT_MIN_SCORE
        return np.full(len(self.class_names), default if min_score is None else min_score, np.float64)

    @property
    def min_scores_by_class(self) -> dict[str, float]:
        """The default score threshold of each class."""
        return dict(zip(self.class_names, self.resolve_min_scores(None).tolist(), strict=True))

    def to_data_config(self) -> dict[str, Any]:
        """Return the `DataConfig` arguments that reproduce this metadata, as YAML-serializable values."""
        return dict(
            class_names=list(self.class_names),
            tile_size=self.tiling.size,
            overlap=self.tiling.overlap,
            scales=list(self.tiling.scales),
            queries=self.queries,
            gsd=self.gsd or 0.0,
            bands=self.bands and list(self.bands),
            value_range=self.radiometry.value_range and list(self.radiometry.value_range),
            stretches=[[list(band) for band in stretch] for stretch in self.radiometry.stretches],
            heading_classes=list(self.heading_classes),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, card: dict[str, Any]) -> "ModelMetadata":
        tiling, radiometry = Tiling(**card["tiling"]), Radiometry(**card.get("radiometry", {}))
        training_record = TrainingRecord(**card.get("training_record", {}))
        card = {"shrinks_tiles": False} | card  # formats 1 and 2 keep their detections
        return replace(cls(**card), tiling=tiling, radiometry=radiometry, training_record=training_record)


def serialize_header(kind: str, metadata: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT_VERSION, "kind": kind, **metadata})


def parse_header(path: Path, header: str | None, expected_kind: str | None) -> dict[str, Any]:
    """Invert `serialize_header`. Raises `UserError` for a newer format or another kind of model."""
    if header is None:
        raise UserError(f"{path} was not written by d2q")
    try:
        metadata = json.loads(header)
        is_newer, kind = metadata.pop("format") > FORMAT_VERSION, metadata.pop("kind", None)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is corrupt: its header cannot be parsed") from None
    if is_newer:
        raise UserError(f"{path} was written by a newer d2q; upgrade d2q to open it")
    if expected_kind and kind != expected_kind:
        raise UserError(f"{path} holds a {kind}, but a {expected_kind} is required")
    return metadata


def parse_model_metadata(path: str | Path, metadata: dict[str, Any]) -> ModelMetadata:
    try:
        return ModelMetadata.from_json(metadata["card"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is corrupt: its model metadata cannot be parsed ({error})") from None


def require_packages(*names: str) -> None:
    if missing_names := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UserError(f"ONNX models need `pip install {' '.join(missing_names)}`")


def load_onnx_model(
    path: Path, session_options: Any = None, gpu_providers: Sequence[Any] = ()
) -> tuple[Any, ModelMetadata]:
    """Return the `onnxruntime.InferenceSession` and the model metadata of an exported detector."""
    require_packages("onnxruntime")
    import onnxruntime

    contents = path.read_bytes()
    try:
        session = onnxruntime.InferenceSession(
            contents, session_options, [*gpu_providers, "CPUExecutionProvider"]
        )
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise UserError(f"{path} is corrupt, or is not an ONNX model: {error}") from None
    header = session.get_modelmeta().custom_metadata_map.get(HEADER_KEY)
    return session, parse_model_metadata(path, parse_header(path, header, "detector"))


def read_model_metadata(path: Path) -> dict[str, Any]:
    """Return a saved model's metadata as JSON values, with a detector's default score thresholds resolved."""
    metadata = _read_raw_metadata(resolve_model_path(path))
    metadata.pop("reference_outputs", None)
    if "card" not in metadata:
        return metadata
    card = parse_model_metadata(path, metadata)
    return metadata | {"card": card.to_json() | {"min_scores": card.resolve_min_scores(None).tolist()}}


def _read_raw_metadata(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path}: no such model file")
    if path.suffix == ".pth":
        from d2q.serialization.saved_model import load_saved_detector  # PyTorch is slow to import

        return load_saved_detector(path).to_metadata()
    if path.suffix.lower() == ".onnx":
        return {"card": load_onnx_model(path)[1].to_json()}
    try:
        with safe_open(path, framework="np") as file:
            return parse_header(path, (file.metadata() or {}).get(HEADER_KEY), None)
    except SafetensorError as error:
        raise UserError(f"{path} is corrupt, or is not a model.safetensors file: {error}") from None
