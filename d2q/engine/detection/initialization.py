"""A detector's initial weights: from `train.init_checkpoint`, or the pretrained ones that ship with d2q."""

import logging
from collections import Counter, defaultdict
from itertools import combinations

from detectron2.utils import comm
from torch import Tensor

from d2q.data.raster.channels import get_channel_count
from d2q.engine.detection.architecture import QUERY_COUNT_KWARGS
from d2q.engine.detection.meta_arch import D2QDETR
from d2q.engine.sources import DataSource
from d2q.engine.training.checkpoints import load_weights_strict
from d2q.errors import UserError
from d2q.evaluation import score
from d2q.inference.detector import Detector
from d2q.inference.evaluation import find_unknown_classes, predict_scenes
from d2q.modeling import SmallConvNet, TimmBackbone
from d2q.modeling.convolutions import repeat_channels
from d2q.serialization.saved_model import SavedModel, load_saved_model
from d2q.weights import AERIAL_WEIGHTS_PATH, TINY_WEIGHTS_PATH

logger = logging.getLogger(__name__)

StateDict = dict[str, Tensor]

# Arguments that may differ from the pretrained model's. `translation_invariant` has no effect on that model:
# it has no encoder layers, and its backbone determines the neck's normalization.
_TRANSFERABLE_KWARGS = (*QUERY_COUNT_KWARGS, "dynamic", "query_decay", "channels", "translation_invariant")
_PRETRAINED_PATHS = {True: TINY_WEIGHTS_PATH, "aerial": AERIAL_WEIGHTS_PATH}


def load_pretrained_weights(model: D2QDETR, name: str | bool = True) -> None:
    """Load the weights that `train.shipped_start` names, if the architecture matches."""
    if name not in _PRETRAINED_PATHS:
        raise UserError(f'train.shipped_start must be true, false or "aerial", not {name!r}')
    saved = load_saved_model(_PRETRAINED_PATHS[name])
    if key := _find_architecture_mismatch(model, saved):
        logger.info("Initializing randomly, not from the pretrained model, which has another %s", key)
        return
    transfer_weights(model, saved)
    logger.info("Starting from the pretrained weights; train.shipped_start=false initializes randomly")


def transfer_weights(model: D2QDETR, saved: SavedModel) -> None:
    """Load weights for fine-tuning. Classes match by name; new classes and new heads are not loaded.

    If either network has custom code, only the weights with a matching key and shape are loaded.
    """
    initial_weights = {key: weight.clone() for key, weight in model.state_dict().items()}
    weights, saved_data = dict(saved.weights), saved.data_config or {}
    if not model.card.heading_classes:
        weights = {key: weight for key, weight in weights.items() if "heading_head" not in key}
    class_names, saved_names = list(model.card.class_names), saved_data.get("class_names", [])
    channel_counts = get_channel_count(saved_data.get("bands")), model.card.channel_count
    has_custom_code = bool(saved.custom_code) or "custom_code" in model.get_metadata()
    if has_custom_code:
        weights = _rename_wrapped_weights(weights, initial_weights)
    for key, initial in initial_weights.items():
        has_class_rows = (
            "class_head" in key
            and key in weights
            and weights[key].shape == (len(saved_names), *initial.shape[1:])
            and initial.shape[:1] == (len(class_names),)
        )
        if has_class_rows:
            for row, name in enumerate(class_names):
                if name in saved_names:
                    initial[row] = weights[key][saved_names.index(name)]
            weights[key] = initial
        elif key.startswith("network.backbone.") and key in weights:
            weights[key] = _adapt_input_channels(weights[key], initial, *channel_counts)
        elif "heading_head" in key:
            weights.setdefault(key, initial)
        elif "rcnn_head" in key and (key not in weights or saved_names != class_names):
            weights[key] = initial
    if not (model.label_offset.weight.requires_grad or model.network.rcnn_head):
        # A frozen offset would keep the value that was learned from another dataset's labels.
        weights["label_offset.weight"] = initial_weights["label_offset.weight"]
    weights = model.get_training_only_weights() | weights
    if has_custom_code:
        weights = _select_compatible_weights(weights, initial_weights, saved.location)
    load_weights_strict(model, weights, saved.location)


def evaluate_initial_model(saved: SavedModel, data: DataSource, device: str) -> None:
    """Log the metrics of `saved` before fine-tuning, on the scenes of the run's final evaluation."""
    location, scenes, dataset = saved.location, data.evaluation_scenes, data.dataset
    if saved.custom_code:
        logger.info("%s has custom code; `d2q eval --trust-config` evaluates it before training", location)
        return
    detector = Detector.load(location, device)
    if not find_unknown_classes(detector.class_names, dataset.class_names, scenes)[1]:
        logger.info("%s has none of the dataset's classes, so it is not evaluated before training", location)
        return
    try:
        local_detections = predict_scenes(detector, scenes[comm.get_rank() :: comm.get_world_size()])
    except UserError as error:  # for example, it requires other bands or another resolution
        local_detections = {}
        logger.warning("%s cannot be evaluated before training: %s", location, error)
    detections = {name: shard[name] for shard in comm.gather(local_detections) for name in shard}
    if len(detections) == len(scenes):
        mean = score(detections, scenes, dataset.class_names, dataset.protocol).mean
        message = "Before training, %s scores mAP %.2f, AP75 %.2f and AP50:95 %.2f on %s"
        logger.info(message, location, mean.ap, mean.ap75, mean.ap50_95, "+".join(data.evaluation_splits))


def _find_architecture_mismatch(model: D2QDETR, saved: SavedModel) -> str | None:
    """Return the first config key that differs. Equal weight shapes do not imply an equal architecture."""
    backbone = model.network.backbone
    if isinstance(backbone, TimmBackbone):
        return "model.backbone"
    sections = {"model": (model.network.init_kwargs, saved.network or {})}
    if isinstance(backbone, SmallConvNet):
        sections["model.backbone"] = backbone.init_kwargs, saved.backbone or {}
    keys = (
        f"{section}.{key}"
        for section, (kwargs, saved_kwargs) in sections.items()
        for key, value in kwargs.items()
        if key not in _TRANSFERABLE_KWARGS and value != saved_kwargs.get(key, value)
    )
    return next(keys, None)


def _rename_wrapped_weights(weights: StateDict, initial_weights: StateDict) -> StateDict:
    """Remap the keys of wrapped modules: `neck.projections.0` loads into `neck.inner.projections.0`."""
    new_keys = defaultdict(set)
    for key in initial_weights.keys() - weights.keys():
        parts = key.split(".")
        for start, end in combinations(range(1, len(parts)), 2):
            old_key = ".".join(parts[:start] + parts[end:])
            if old_key in weights and old_key not in initial_weights:
                new_keys[old_key].add(key)
    candidate_counts = Counter(key for keys in new_keys.values() for key in keys)
    renames = {
        old_key: min(keys)
        for old_key, keys in new_keys.items()
        if len(keys) == 1 and candidate_counts[min(keys)] == 1
    }
    return {renames.get(key, key): weight for key, weight in weights.items()}


def _select_compatible_weights(weights: StateDict, initial_weights: StateDict, location: str) -> StateDict:
    """Return `initial_weights`, updated with the `weights` that have the same key and shape."""
    compatible = {
        key: weights[key]
        for key, weight in initial_weights.items()
        if key in weights and weights[key].shape == weight.shape
    }
    if new_keys := [key for key in initial_weights if key not in compatible]:
        module_names = dict.fromkeys(".".join(key.split(".")[:-1][:3]) for key in new_keys)
        message = "%d of the model's %d weights load from %s; these modules have newly initialized ones: %s"
        logger.info(message, len(compatible), len(initial_weights), location, ", ".join(module_names))
    return initial_weights | compatible


def _adapt_input_channels(weight: Tensor, initial: Tensor, old_count: int, new_count: int) -> Tensor:
    """Convert an input layer's `weight` from `old_count` to `new_count` channels. Others are unchanged."""
    is_input_layer = (
        weight.shape != initial.shape and weight.numel() * new_count == initial.numel() * old_count
    )
    if old_count == new_count or not is_input_layer:
        return weight
    if weight.dim() == 4:
        return repeat_channels(weight, new_count, dim=1)
    return repeat_channels(weight.unflatten(1, (-1, old_count)), new_count, dim=2).flatten(1)  # `GaborStem`
