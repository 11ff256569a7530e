"""The names of images and acquisitions in the output. They depend on the set of inputs, not on its order."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from d2q.data.filesystem import normalize_scene_name
from d2q.filesystem.atomic import compute_digest
from d2q.inference.batch.inputs import InputImage

_MAX_NAME_BYTES = 255 - len(".geojson")


def assign_output_names(images: Iterable[InputImage]) -> dict[str, str]:
    """A unique name for each identity: its stem, extended by directories and suffix if others share it."""
    groups = defaultdict(list)
    for image in {image.identity: image for image in images}.values():
        groups[_get_collision_key(normalize_scene_name(image.path.stem))].append(image)
    names, fallbacks = {}, {}
    for group in groups.values():
        if len(group) == 1:
            names[group[0].identity] = normalize_scene_name(group[0].path.stem)
            continue
        for image, path in zip(group, compute_relative_paths(group), strict=True):
            name = path.replace("/", "_")
            names[image.identity] = name.removesuffix(PurePosixPath(path).suffix)
            fallbacks[image.identity] = name, f"{name}-{compute_digest(image.identity)[:8]}"
    for level in range(2):
        counts = Counter(map(_get_collision_key, names.values()))
        for identity, candidates in fallbacks.items():
            if counts[_get_collision_key(names[identity])] > 1:
                names[identity] = candidates[level]
    return names


def compute_relative_paths(images: Sequence[InputImage]) -> list[str]:
    """From the deepest directory that holds all the `images`."""
    paths = [Path(image.absolute_path) for image in images]
    depth = len(Path(os.path.commonpath({path.parent for path in paths})).parts) if paths else 0
    return [normalize_scene_name("/".join(path.parts[depth:])) for path in paths]


def assign_acquisition_names(images: Sequence[InputImage], acquisitions: Sequence[int]) -> dict[int, str]:
    """Each acquisition's first date if no other has the same, and otherwise the path of its first image."""
    names, dates = dict[int, str](), dict[int, str]()
    for image, acquisition, path in zip(images, acquisitions, compute_relative_paths(images), strict=True):
        names.setdefault(acquisition, path)
        if image.date:
            dates[acquisition] = min(image.date, dates.get(acquisition, image.date))
    counts = Counter(dates.values())
    return names | {acquisition: date for acquisition, date in dates.items() if counts[date] == 1}


def build_file_name(name: str, suffix: str) -> str:
    """`name` and `suffix`, within file systems' length limit, and unlike the name of a DOTA result file."""
    name = "_" + name if re.fullmatch(r"task[12]_.*\.txt", name + suffix, re.IGNORECASE | re.DOTALL) else name
    if len(name.encode()) > _MAX_NAME_BYTES:
        name = f"{name.encode()[: _MAX_NAME_BYTES - 9].decode(errors='ignore')}-{compute_digest(name)[:8]}"
    return name + suffix


def escape_dota_name(name: str) -> str:
    """Percent-encode the whitespace that would end a line, or that a reader would strip."""
    return re.sub(r"\A\s|\s\Z|[^\S ]", lambda match: quote(match[0]), name)


def _get_collision_key(name: str) -> str:
    return build_file_name(escape_dota_name(name), ".txt").casefold()
