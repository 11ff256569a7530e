"""Optimizer parameter groups: per-parameter learning rates and weight decay."""

from collections import defaultdict
from typing import Any

from torch import nn

from d2q.modeling import SmallConvNet
from d2q.modeling.convolutions import C4Conv2d, GaborStem
from d2q.modeling.layers import ZeroInitLinear

# Relative to Muon's LR. Layers that predict sampling offsets and box deltas are sensitive to update noise.
ADAMW_LR_FACTOR, OFFSET_LR_FACTOR = 0.5, 0.1


def parameter_groups(model: nn.Module, lr: float, backbone_lr_factor: float = 1.0) -> list[dict[str, Any]]:
    """Build at most four groups, so that a fused optimizer launches few kernels.

    Normalization parameters and biases have no weight decay.
    """
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[_is_in_backbone(name), parameter.dim() > 1].append(parameter)
    return [
        {"params": parameters, "lr": lr * (backbone_lr_factor if in_backbone else 1)}
        | ({} if has_weight_decay else {"weight_decay": 0.0})
        for (in_backbone, has_weight_decay), parameters in sorted(groups.items())
    ]


def muon_groups(
    model: nn.Module, lr: float, backbone_lr_factor: float = 1.0, decoder_lr_factor: float = 1.0
) -> list[dict[str, Any]]:
    """Build groups for `Muon`: hidden matrices use Muon at `lr`, and the rest AdamW at a lower LR.

    A backbone other than `SmallConvNet` may be pretrained, so it uses only AdamW.
    """
    groups, is_external_backbone = defaultdict(list), False
    for path, module in model.named_modules():
        in_backbone = _is_in_backbone(path)
        if path.endswith("backbone"):
            is_external_backbone = not isinstance(module, SmallConvNet)
        for weight in module.parameters(recurse=False):
            if not weight.requires_grad:
                continue
            is_external = in_backbone and is_external_backbone
            orthogonal, lr_factor = (False, 1.0) if is_external else _select_update_rule(path, module, weight)
            lr_factor *= backbone_lr_factor if in_backbone else 1
            lr_factor *= decoder_lr_factor if orthogonal and "decoder.layers" in path else 1
            groups[orthogonal, lr_factor, weight.dim() > 1].append(weight)
    return [
        {"params": parameters, "lr": lr * lr_factor, "orthogonal": orthogonal}
        | ({} if has_weight_decay else {"weight_decay": 0.0})
        for (orthogonal, lr_factor, has_weight_decay), parameters in groups.items()
    ]


def _is_in_backbone(path: str) -> bool:
    """A ViT's feature pyramid is not pretrained, so it is trained like the neck."""
    return "backbone" in path.split(".") and ".backbone.pyramid." not in f".{path}."


def _select_update_rule(path: str, layer: nn.Module, weight: nn.Parameter) -> tuple[bool, float]:
    """Return whether `weight` uses Muon's update, and its LR relative to Muon's."""
    if weight.dim() > 1 and isinstance(layer, ZeroInitLinear):
        predicts_offsets = {"queries", "heading_head"}.isdisjoint(path.split("."))
        return False, OFFSET_LR_FACTOR if predicts_offsets else ADAMW_LR_FACTOR
    is_dense = isinstance(layer, nn.Linear | nn.Conv2d | C4Conv2d) and getattr(layer, "groups", 1) == 1
    is_hidden = not isinstance(layer, GaborStem) and "class_head" not in path
    return (True, 1.0) if weight.dim() > 1 and is_dense and is_hidden else (False, ADAMW_LR_FACTOR)
