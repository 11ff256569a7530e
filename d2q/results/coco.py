"""COCO results, with each box's corners as its `segmentation`."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from d2q.data import load_labels
from d2q.data.filesystem import parse_scene_stem
from d2q.data.formats.coco import CocoIds, CocoImage, build_coco_document
from d2q.data.formats.errors import ParseError, wrap_parse_errors
from d2q.data.parsers import read_json
from d2q.data.protocols import build_label_map
from d2q.data.split_names import parse_split_name
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.results.parsing import build_detections

logger = logging.getLogger(__name__)

COCO_DATASET_FILE_NAME, COCO_RESULTS_FILE_NAME = "detections.json", "coco_results.json"
_RESULT_KEYS = ("image_id", "category_id", "bbox", "segmentation", "score")


def read_coco(path: Path) -> dict[str, Detections]:
    """Read a COCO dataset file with scores. The detections are in image px, keyed by scene name."""
    if not isinstance(document := read_json(path), dict):
        raise UserError(f"{path} lists no images or categories; pass the {COCO_DATASET_FILE_NAME} beside it")
    with wrap_parse_errors(path.__str__):
        class_names = {category["id"]: str(category["name"]) for category in document["categories"]}
        heading_classes = [str(item["name"]) for item in document["categories"] if item.get("has_heading")]
        annotations: dict[object, list[dict[str, Any]]] = {image["id"]: [] for image in document["images"]}
        for item in document["annotations"]:
            annotations[item["image_id"]].append(item)
        stems = [parse_scene_stem(image["file_name"]) for image in document["images"]]
        if repeated := [stem for stem, count in Counter(stems).items() if count > 1]:
            raise ParseError(f"several images have the stem {repeated[0]!r}, by which results are matched")
        return {
            stem: build_detections(
                [np.reshape(item["segmentation"], (4, 2)) for item in items],
                [item["score"] for item in items],
                [class_names[item["category_id"]] for item in items],
                heading_classes,
            )
            for stem, items in zip(stems, annotations.values(), strict=True)
        }


def write_coco(
    directory: Path,
    images: Sequence[CocoImage],
    class_names: Sequence[str],
    image_path: Path | None,
    heading_classes: Collection[str] = (),
) -> None:
    """Write a dataset file, and the list for pycocotools' `loadRes`. `image_path` is one of the images."""
    ids = _assign_coco_ids([image.file_name for image in images], class_names, image_path)
    document = build_coco_document(images, class_names, ids)
    for category in document["categories"]:
        category |= {"has_heading": True} if category["name"] in heading_classes else {}
    results = [{key: item[key] for key in _RESULT_KEYS} for item in document["annotations"]]
    for name, content in ((COCO_DATASET_FILE_NAME, document), (COCO_RESULTS_FILE_NAME, results)):
        (directory / name).write_text(json.dumps(content), encoding="utf-8")


def _assign_coco_ids(file_names: list[str], class_names: Sequence[str], image_path: Path | None) -> CocoIds:
    """Reuse the ids of the dataset that contains `image_path`, and assign unused ids to the rest."""
    dataset_ids = (image_path and _load_dataset_ids(image_path)) or CocoIds({}, {})
    matches = build_label_map(tuple(class_names), tuple(dataset_ids.classes)).tolist()
    class_ids = [list(dataset_ids.classes.values())[match] if match >= 0 else None for match in matches]
    stems = [parse_scene_stem(name) for name in file_names]
    stem_counts = Counter(stems)  # two images must not get one id
    image_ids = [dataset_ids.images.get(stem) if stem_counts[stem] == 1 else None for stem in stems]
    return CocoIds(
        _fill_missing_ids(file_names, image_ids, dataset_ids.images),
        _fill_missing_ids(class_names, class_ids, dataset_ids.classes),
    )


def _fill_missing_ids(names: Sequence[str], ids: list[int | None], used: dict[str, int]) -> dict[str, int]:
    new_ids = itertools.count(max((id_ for id_ in used.values() if isinstance(id_, int)), default=0) + 1)
    return {name: next(new_ids) if id_ is None else id_ for name, id_ in zip(names, ids, strict=True)}


def _load_dataset_ids(image: Path) -> CocoIds | None:
    """Return the ids from the COCO file that lists `image`, or those that `d2q convert` gives its split."""
    root = image.absolute().parent
    while root.name.lower() in ("images", "jpegimages") or parse_split_name(root.name):
        root = root.parent
    if root == image.absolute().parent:
        return None
    try:
        dataset = load_labels(root, continue_on_error=True)
    except (UserError, OSError):
        return None
    name = parse_scene_stem(image.name)
    paths_by_split = {split: [scene.image for scene in scenes] for split, scenes in dataset.splits.items()}
    image_split = next((split for split, paths in paths_by_split.items() if image.absolute() in paths), None)
    if image_split is None:
        return None

    def is_other_split(path: Path) -> bool:  # image ids may restart at 1 in each split
        return image_split not in map(parse_split_name, (path.stem, *path.relative_to(root).parts[:-1]))

    for path in sorted(dataset.label_files, key=is_other_split) if dataset.formats == ("coco",) else ():
        document = read_json(path)
        images = {parse_scene_stem(str(item["file_name"])): item["id"] for item in document["images"]}
        if name in images:
            logger.info("The COCO ids are those of %s", path)
            return CocoIds(images, {str(item["name"]): item["id"] for item in document["categories"]})
    logger.info("The COCO ids are those that `d2q convert` gives %s", root)
    return CocoIds.from_names((scene.name for scene in dataset.splits[image_split]), dataset.class_names)
