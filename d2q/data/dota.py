"""Classes, split sizes and naming conventions of DOTA (Xia et al., CVPR 2018; Ding et al., TPAMI 2021)."""

import re
from collections.abc import Iterable

from d2q.errors import UserError

_V1_0_CLASSES = (
    "plane",
    "baseball-diamond",
    "bridge",
    "ground-track-field",
    "small-vehicle",
    "large-vehicle",
    "ship",
    "tennis-court",
    "basketball-court",
    "storage-tank",
    "soccer-ball-field",
    "roundabout",
    "harbor",
    "swimming-pool",
    "helicopter",
)
CLASSES: dict[str, tuple[str, ...]] = {
    "dota-v1.0": _V1_0_CLASSES,
    "dota-v1.5": (*_V1_0_CLASSES, "container-crane"),
    "dota-v2.0": (*_V1_0_CLASSES, "container-crane", "airport", "helipad"),
}
HEADING_CLASSES = frozenset({"plane", "helicopter", "ship", "small-vehicle", "large-vehicle"})
SCENE_COUNTS = {
    "dota-v1.0": {"train": 1411, "val": 458, "test": 937},
    "dota-v1.5": {"train": 1411, "val": 458, "test": 937},
    "dota-v2.0": {"train": 1830, "val": 593, "test": 2792, "test-challenge": 6053},
}


def parse_version(version: str | float) -> str:
    """Return the key of `CLASSES` for any of 1.5, "1.5", "v1.5" and "dota-v1.5"."""
    number = str(version).lower().removeprefix("dota").lstrip("-_v")
    for name in CLASSES:
        if name in (f"dota-v{number}", f"dota-v{number}.0"):
            return name
    raise UserError(f"the DOTA version must be 1.0, 1.5 or 2.0, got {version!r}")


def parse_directory_version(directory_name: str) -> str | None:
    """Return the version in a directory name such as labelTxt-v1.5 or DOTA-v2.0_train."""
    match = re.search(r"(?:dota|labeltxt)[-_ ]?v?(1\.0|1\.5|2\.0)", directory_name.lower())
    return f"dota-v{match[1]}" if match else None


def is_scene_name(name: str) -> bool:
    """Whether `name` has DOTA's form, such as P0003. Other datasets may share DOTA's class names."""
    return bool(re.fullmatch(r"P\d+", name))


def normalize_spelling(name: str) -> str:
    """Spell a class name as DOTA does: Ultralytics' "storage tank" becomes "storage-tank"."""
    return re.sub(r"[ _]", "-", name.lower())


def find_earliest_version(names: Iterable[str]) -> str | None:
    """Return the first version whose classes include all of `names`."""
    required = set(names)
    return next((version for version, classes in CLASSES.items() if required <= set(classes)), None)
