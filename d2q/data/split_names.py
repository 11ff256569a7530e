"""Split names in the names of directories, files and layers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
    "challenge": "test-challenge",
}
_WORD_PATTERN = re.compile(r"[A-Z]+(?![^\W\dA-Z_])|[A-Z]?[^\W\dA-Z_]+")
# Words for content or format, which may accompany a split alias.
_STOP_WORD_PATTERN = re.compile(
    r"(jpeg|all)?images?|imgs?|jpeg|labels?|txt|xml|json|annotations?|anns?|instances|gt|set|data(set)?|split"
    r"|tiles?|patches|chips|part|dev|v|ms|ss|obb|dota|coco|yolo|voc|"
)


@cache
def parse_split_name(name: str) -> str | None:
    """Return the split for names such as val, train2017 and instances_val; None for Val_Verde."""
    split, qualifiers = _tokenize_split_name(name)
    return None if qualifiers else split


def infer_sibling_splits(siblings: Iterable[str]) -> dict[str, str | None]:
    """Like `parse_split_name`, but accept ships_val beside ships_train, and test_inshore beside test."""
    parsed = {name: _tokenize_split_name(name) for name in siblings}
    groups = defaultdict(set)
    for split, qualifiers in parsed.values():
        groups[qualifiers].update([split] if split else [])
    return {
        name: split if not words or len(groups[words]) > 1 or re.split(r"[-_ ]", name)[0] in parsed else None
        for name, (split, words) in parsed.items()
    }


def parse_declared_split(fields: Mapping[str, Any]) -> str | None:
    """Return the split that an image record's `fields` declare. An unknown name is a split of that name."""
    name = str(fields.get("split") or fields.get("subset") or "")
    slug = re.sub(r"\W+", "-", name).strip("-").lower()
    return parse_split_name(name) or (None if slug in ("", "default") else slug)


def is_split_compatible(image_split: str | None, label_split: str | None) -> bool:
    """Whether labels of `label_split` can be for an image in a directory of `image_split`."""
    if image_split is None or label_split in (None, image_split):
        return True
    return image_split == "trainval" and label_split in ("train", "val")


def _tokenize_split_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the split in `name`, and the words that are neither split aliases nor stop words."""
    words = [re.sub(r"(?<=.)(set|split)$", "", word.lower()) for word in _WORD_PATTERN.findall(name)]
    qualifiers = tuple(
        word for word in words if word not in _SPLIT_ALIASES and not _STOP_WORD_PATTERN.fullmatch(word)
    )
    splits = {_SPLIT_ALIASES[word] for word in words if word in _SPLIT_ALIASES}
    if "test-challenge" in splits:
        return "test-challenge" if "test" in splits else None, qualifiers
    if splits == {"train", "val"}:
        return "trainval", qualifiers
    return splits.pop() if len(splits) == 1 else None, qualifiers
