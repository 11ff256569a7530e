"""KEY=VALUE overrides. `LazyConfig.apply_overrides` accepts mistyped keys, and cannot parse many paths."""

import difflib
import inspect
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from d2q.engine.config import escape_interpolation, resolve_target
from d2q.engine.sources import surveyed
from d2q.errors import UserError

type Override = str | tuple[str, Any]  # "KEY=VALUE", or a key and its Python value

# Their values are not parsed as YAML: a directory may be named `2024`, `no` or `[old], new`.
STRING_VALUED_KEYS = (
    "root",
    "test_root",
    "cache_dir",
    "output_dir",
    "init_checkpoint",
    "weights_path",
    "class_field",
    "single_class",
    "test_split",
    "version",
)


def apply_overrides(config: DictConfig, overrides: Sequence[Override]) -> DictConfig:
    """Modify and return `config`. Raises `UserError` for an unknown key or a value of the wrong type."""
    for override in overrides:
        key, value = parse_override(override)
        *path, name = key.split(".")
        node = config
        for part in path:
            node = node[_convert_key(node, part)] if _has_key(node, part) else _raise_unknown_key(config, key)
        if not _has_key(node, name) and name not in _list_target_parameters(node):
            _raise_unknown_key(config, key, node)
        index = _convert_key(node, name)
        old_value = OmegaConf.to_container(node, resolve=False)[index] if _has_key(node, name) else None  # type: ignore[index]
        node[index] = _coerce_value(old_value, value, key)
    return config


def parse_override(override: Override) -> tuple[str, Any]:
    """Return the dotted key and the config value."""
    if isinstance(override, str):
        key, separator, text = override.partition("=")
        if not separator:
            raise UserError(f"an override must be KEY=VALUE, such as train.max_iter=100, got {override!r}")
        return key, _parse_value(key, text, _is_string_valued(key))
    key, value = override
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _is_string_valued(key)):
        return key, escape_interpolation(os.fspath(value))
    if isinstance(value, np.generic | np.ndarray):  # as from a sweep over `np.logspace`
        return key, value.tolist()
    return key, list(value) if isinstance(value, tuple | ListConfig) else value


def _is_string_valued(key: str) -> bool:
    return key.rpartition(".")[2] in STRING_VALUED_KEYS


def _has_key(node: Any, name: str) -> bool:
    if isinstance(node, ListConfig):
        return name.isdigit() and int(name) < len(node)
    return isinstance(node, DictConfig) and name in node.keys()  # noqa: SIM118 (`in node` would resolve it)


def _convert_key(node: Any, name: str) -> Any:
    return int(name) if isinstance(node, ListConfig) else name


def _list_target_parameters(node: Any) -> list[str]:
    """List the keywords of the node's target, and of the `KWARGS_TARGET` to which it forwards `**kwargs`."""
    if not isinstance(node, DictConfig) or "_target_" not in node:
        return []
    target = resolve_target(node)
    return [
        name
        for function in [target, *([target.KWARGS_TARGET] if hasattr(target, "KWARGS_TARGET") else [])]
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]


def _iterate_keys(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, DictConfig) and resolve_target(node) is not surveyed:
        yield from (prefix + name for name in _list_target_parameters(node))
        for name, child in node.items_ex(resolve=False):
            yield f"{prefix}{name!s}"
            yield from _iterate_keys(child, f"{prefix}{name!s}.")


def _raise_unknown_key(config: DictConfig, key: str, parent: Any = None) -> Any:
    keys = sorted(set(_iterate_keys(config)))
    path, _, name = key.rpartition(".")
    same_name_keys = [candidate for candidate in keys if candidate.rpartition(".")[2] == name]
    parameters = _list_target_parameters(parent)
    if parameters and not same_name_keys and not difflib.get_close_matches(name, parameters):
        raise UserError(
            f"the config has no key {key}: its {path} is a {resolve_target(parent).__name__}, which takes "
            f"{', '.join(parameters)}"
            + (". base and fast take a timm model's name" if key == "model.backbone.name" else "")
        )
    (nearest,) = difflib.get_close_matches(key, same_name_keys or keys, n=1, cutoff=0)
    raise UserError(f"the config has no key {key}; did you mean {nearest}?")


def _parse_value(key: str, text: str, is_string: bool) -> Any:
    if text in ("None", "null"):
        return None
    if is_string:
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return escape_interpolation(text[1:-1] if is_quoted else text)
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    elif "," in text and text[0] not in "[{'\"$":
        text = f"[{text}]"
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UserError(f"cannot parse {text!r}, the value of {key}; a list is written [a,b]") from None


def _coerce_value(old_value: Any, value: Any, key: str) -> Any:
    """Convert `value` to the type of `old_value`, or raise `UserError`."""
    if value is None or (isinstance(value, str) and value.startswith("${")):
        return value
    if isinstance(old_value, list | tuple) and not isinstance(value, list):
        return [value]
    if isinstance(old_value, bool) and value not in (True, False):
        raise UserError(f"{key} must be true or false, got {value!r}")
    if isinstance(old_value, int | float) and not isinstance(value, int | float):
        raise UserError(f"{key} must be a number, got {value!r}")
    is_integer = isinstance(value, float) and value.is_integer() and not isinstance(old_value, float)
    return int(value) if is_integer else value
