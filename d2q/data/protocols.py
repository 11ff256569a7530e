"""Evaluation protocols: a benchmark's classes, treatment of difficult objects and AP method."""

import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from d2q.data import dota
from d2q.errors import UserError


@dataclass(frozen=True)
class EvaluationProtocol:
    name: str
    class_names: tuple[str, ...] | None  # averaged even without objects; None for those with objects
    ignores_difficult: bool
    ap_method: str
    scene_counts: dict[str, int] = field(default_factory=dict)  # of the official splits


PROTOCOLS = {
    name: EvaluationProtocol(name, classes, name == "dota-v1.0", "voc07", dota.SCENE_COUNTS[name])
    for name, classes in dota.CLASSES.items()
} | {
    "custom": EvaluationProtocol("custom", None, ignores_difficult=True, ap_method="area"),
    "voc07": EvaluationProtocol("voc07", None, ignores_difficult=True, ap_method="voc07"),
}


def get_protocol(name: str) -> EvaluationProtocol:
    if not isinstance(name, str) or name not in PROTOCOLS:
        raise UserError(f"protocol must be one of {', '.join(PROTOCOLS)}, got {name!r}")
    return PROTOCOLS[name]


@lru_cache(maxsize=32)
def build_label_map(names: tuple[str, ...], target_names: tuple[str, ...]) -> NDArray[np.int64]:
    """Return each name's index in `target_names`, or -1. Fallback: ignore case and separators."""
    exact = {name: label for label, name in enumerate(target_names)}
    normalized = {_normalize_class_name(name): label for label, name in enumerate(target_names)}
    labels = [exact.get(name, normalized.get(_normalize_class_name(name), -1)) for name in names]
    return np.array(labels, np.int64)


def _normalize_class_name(name: str) -> str:
    return dota.normalize_spelling(unicodedata.normalize("NFC", name))
