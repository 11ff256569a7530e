"""Finding and loading configs, in a checkout or in an installed package."""

import copy
import logging
import sys
from pathlib import Path
from typing import Any

from detectron2.config import LazyConfig
from detectron2.utils.registry import locate
from omegaconf import MISSING, DictConfig

from d2q.errors import UserError

logging.getLogger("iopath").setLevel(logging.CRITICAL)  # it logs a harmless traceback on opening a file

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
PROJECT_NAMES = ("D2QDETR", "D2Former")
_ESCAPED_MISSING_VALUE = r"\?\?\?"
_REQUIRED_KEYS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")
# Import paths in the config.yaml of release 0.2.0's pretraining runs.
_MOVED_TARGETS = {
    "d2q.data.tiles.tiling.Tiling": "d2q.data.tiling.grid.Tiling",
    "d2q.engine.synthetic.SyntheticCrops": "projects.Pretraining.datasets.SyntheticCrops",
    "d2q.engine.synthetic.SyntheticScenes": "projects.Pretraining.datasets.SyntheticScenes",
    "d2q.inference.model_card.ModelCard": "d2q.serialization.metadata.ModelMetadata",
}


def _get_config_directories() -> dict[str, Path]:
    """Return the directory for each prefix of a built-in config's name."""
    if (installed := _PACKAGE_DIRECTORY / "configs").is_dir():
        return {"": installed} | {f"{name}/": installed / name for name in PROJECT_NAMES}
    checkout = _PACKAGE_DIRECTORY.parent
    return {"": checkout / "configs"} | {
        f"{name}/": checkout / "projects" / name / "configs" for name in PROJECT_NAMES
    }


def list_builtin_configs() -> dict[str, Path]:
    """Return the complete built-in configs by name, such as "tiny" and "D2QDETR/r50_dota10"."""
    return {
        prefix + path.stem: path
        for prefix, directory in _get_config_directories().items()
        for path in sorted(directory.glob("[!_]*.py"))
    }


def get_config(name: str) -> DictConfig:
    """Load a built-in config or config fragment, such as "base.py" or "common/train.py"."""
    name = name.removesuffix(".py")
    path = list_builtin_configs().get(name, _get_config_directories()[""] / f"{name}.py")
    return LazyConfig.load(str(path))


def load_config(name_or_path: str | DictConfig) -> DictConfig:
    """Load a complete config from a file, or a built-in one by name, with or without its project prefix.

    A config that is already loaded is copied.
    """
    if isinstance(name_or_path, DictConfig):
        return _complete_config(copy.deepcopy(name_or_path), "config", None)
    builtin_paths = list_builtin_configs()
    paths = {name.rpartition("/")[2]: path for name, path in reversed(builtin_paths.items())} | builtin_paths
    path = Path(name_or_path) if Path(name_or_path).is_file() else paths.get(name_or_path.removesuffix(".py"))
    if path is None or path.suffix not in (".py", ".yaml", ".yml"):
        raise UserError(f"{name_or_path} is not a config file, nor one of: {', '.join(builtin_paths)}")
    is_user_script = path.suffix == ".py" and path not in builtin_paths.values()
    import_path = str(path.resolve().parent) if is_user_script else None
    _add_import_path(import_path)
    return _complete_config(LazyConfig.load(str(path)), str(path), import_path)


def _complete_config(config: DictConfig, name: str, import_path: str | None) -> DictConfig:
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in config]:
        raise UserError(f"{name} is not a complete config: it lacks {', '.join(missing_keys)}")
    _migrate_targets(config)
    # An override can only set a key that exists.
    defaults: dict[str, Any] = dict(
        minutes=None,
        score_start=False,
        hooks=[],
        writers=[],
        import_path=import_path and escape_interpolation(import_path),
    )
    for key, default in defaults.items():
        config.train.setdefault(key, default)
    _add_import_path(config.train.import_path)  # a run's config.yaml names modules from this directory
    return config


def _migrate_targets(node: DictConfig) -> None:
    for key, value in node.items_ex(resolve=False):
        if isinstance(value, DictConfig):
            _migrate_targets(value)
        elif key == "_target_" and isinstance(value, str) and value in _MOVED_TARGETS:
            node[key] = _MOVED_TARGETS[value]


def _add_import_path(directory: str | None) -> None:
    if directory and directory not in sys.path:
        sys.path.append(directory)


def resolve_target(node: Any) -> Any:
    """Return the callable of a `LazyCall` node, importing it if it is a name. None for any other node."""
    target = getattr(node, "_target_", None)
    return locate(target) if isinstance(target, str) else target


def escape_interpolation(text: str) -> str:
    """Escape OmegaConf's `${`, so that `text` is a literal config value."""
    return text.replace("${", r"\${")


def escape_class_name(name: str) -> str:
    """Also escape `???`, OmegaConf's missing value, for which it has no escape sequence."""
    return _ESCAPED_MISSING_VALUE if name == MISSING else escape_interpolation(name)


def unescape_class_name(value: object) -> str:
    return MISSING if value == _ESCAPED_MISSING_VALUE else str(value)
