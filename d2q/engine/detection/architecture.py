"""Matching a config's `model` section to a saved model or to the data."""

from typing import Any

from detectron2.config import LazyCall
from omegaconf import DictConfig

from d2q.engine.config import resolve_target
from d2q.engine.sources import build_data_reference
from d2q.modeling import SmallConvNet, TimmBackbone
from d2q.serialization.detector import BACKBONE_CLASSES
from d2q.serialization.saved_model import SavedModel
from d2q.serialization.upgrade import apply_format_defaults

QUERY_COUNT_KWARGS = ("first_queries", "last_queries", "training_queries")


def apply_saved_architecture(model: DictConfig, saved: SavedModel) -> None:
    """Set `model` to a model file's architecture, and skip the backbone weights that `saved` replaces.

    The config keeps its architecture for a `.pth` checkpoint, for custom code and for a custom backbone.
    """
    if saved.is_model_file and saved.backbone and saved.network and not saved.custom_code:
        if _has_builtin_backbone(model):
            _apply_backbone_config(model, saved.backbone)
        # With two-stage query selection, no weight depends on the query counts.
        skipped_keys = QUERY_COUNT_KWARGS if saved.network["two_stage"] else ()
        has_rcnn_head = saved.network["rcnn_head"] or model.get("rcnn_head", False)
        model.update({key: value for key, value in saved.network.items() if key not in skipped_keys})
        model.rcnn_head = has_rcnn_head
    elif saved.backbone and "channels" in saved.backbone:
        set_input_channels(model, saved.backbone["channels"])
    backbone = model.get("backbone")
    apply_format_defaults(model, saved.checkpoint_format, resolve_target(backbone) is SmallConvNet)
    if saved.checkpoint_format and resolve_target(backbone) is TimmBackbone:
        if backbone.get("pretrained") or backbone.get("weights_path"):
            backbone.update(pretrained=False, norm=backbone.get("norm") or "frozen")
        backbone.pop("weights_path", None)


def set_input_channels(model: DictConfig, channel_count: int) -> None:
    if _has_builtin_backbone(model) and channel_count != model.backbone.get("channels", 3):
        model.backbone.channels = channel_count


def uses_absolute_positions(model: DictConfig) -> bool:
    has_position_embedding = model.get("encoder_layers") and not model.get("translation_invariant")
    return bool(has_position_embedding or not model.get("own_axes"))


def _has_builtin_backbone(model: DictConfig) -> bool:
    return resolve_target(model.get("backbone")) in BACKBONE_CLASSES.values()


def _apply_backbone_config(model: DictConfig, backbone: dict[str, Any]) -> None:
    backbone_class = BACKBONE_CLASSES[backbone["kind"]]
    if resolve_target(model.backbone) is not backbone_class or backbone_class is SmallConvNet:
        model.backbone = LazyCall(backbone_class)()
    model.backbone.update({key: backbone[key] for key in backbone if key not in ("kind", "input_size")})
    if "input_size" in backbone:
        model.backbone.update(pretrained=False, input_size=build_data_reference("tile_size"))
