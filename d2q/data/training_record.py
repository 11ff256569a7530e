"""A model's record of its training images, which is used to exclude them from later evaluation."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import shapely

from d2q.data.holdout import HOLD_OUT_FRACTION, HOLD_OUT_HINT, HoldOutError, create_holdout_split
from d2q.data.raster.digests import compute_image_digest
from d2q.data.raster.reader import read_image_size
from d2q.data.spatial_overlap import subtract_spatial_overlap
from d2q.data.structures import Dataset, Scene
from d2q.errors import UserError

logger = logging.getLogger(__name__)

_MAX_FILLED_HOLE_AREA, _MAX_FILLED_HOLE_FRACTION = 64**2, 0.005  # px²; fraction of the image area
_MIN_NEW_HOLDOUT_OBJECTS = 5

type _Regions = dict[str, shapely.Geometry | None]  # by image digest; None is the whole image


@dataclass(frozen=True, repr=False)
class TrainingRecord:
    """Each field is a list of image digests, separated by semicolons. It has no names or map coordinates.

    Where only a part of an image was used, its digest is followed by a space and that part as WKT, in px.
    """

    trained_images: str = ""
    held_out_images: str = ""

    def add_run(self, trained: Sequence[Scene], held_out: Sequence[Scene]) -> "TrainingRecord":
        """Return the record after another run. `held_out` is empty if the dataset had a val split."""
        trained_entries = [*_parse_regions(self.trained_images).items(), *map(_build_entry, trained)]
        held_out_images = _format_entries(map(_build_entry, held_out))
        return TrainingRecord(_format_entries(trained_entries), held_out_images or self.held_out_images)

    def find_training_scenes(self, scenes: Iterable[Scene]) -> list[Scene]:
        """Return the `scenes` whose image was trained on, each with the trained area as its `region`."""
        return _find_recorded(self.trained_images, scenes)

    def find_held_out(self, scenes: Iterable[Scene]) -> list[Scene]:
        return _find_recorded(self.held_out_images, scenes)


def count_objects(scenes: Iterable[Scene]) -> int:
    return sum(len(scene.labels) for scene in scenes)


def has_unseen_objects(scenes: Sequence[Scene], record: TrainingRecord) -> bool:
    return count_objects(subtract_spatial_overlap(scenes, record.find_training_scenes(scenes))) > 0


def hold_out_unseen(
    scenes: Sequence[Scene], record: TrainingRecord, infer_tiles: bool = True
) -> tuple[list[Scene], list[Scene]]:
    """As `create_holdout_split`, for a run whose initial model has the training `record`.

    The validation scenes are those that the model had held out, and a fraction of the new ones.
    """
    if not (trained := record.find_training_scenes(scenes)):
        return create_holdout_split(scenes, infer_tiles=infer_tiles)
    unseen = subtract_spatial_overlap(scenes, trained)
    new_training = subtract_spatial_overlap(unseen, record.find_held_out(unseen))
    new_count = count_objects(new_training)
    if new_count and (
        new_count == count_objects(unseen) or HOLD_OUT_FRACTION * new_count >= _MIN_NEW_HOLDOUT_OBJECTS
    ):
        with suppress(HoldOutError):
            new_training, _ = create_holdout_split(new_training, is_quiet=True)
    held_out = subtract_spatial_overlap(unseen, new_training)
    if not count_objects(held_out):
        raise HoldOutError(f"too few objects are unseen by the initial model {HOLD_OUT_HINT}")
    message = (
        "No validation split: holding out %d scene(s), with %d of %d objects, unseen by the initial model"
    )
    logger.info(message, len(held_out), count_objects(held_out), count_objects(scenes))
    return subtract_spatial_overlap(scenes, held_out), held_out


def select_unseen_scenes(
    dataset: Dataset, splits: Sequence[str], record: TrainingRecord, include_training_scenes: bool = False
) -> tuple[list[Scene], str]:
    """Return the scenes of `splits` minus the areas in `record`, and a note on the overlap, or "".

    Nothing is removed, and a warning is logged, if `include_training_scenes` is set, if the splits are DOTA's
    official ones, or if no objects would remain.
    """
    scenes = [scene for split in splits for scene in dataset.get_split(split)]
    if not (object_count := count_objects(scenes)):
        return scenes, ""
    trained = record.find_training_scenes(
        scene for split in dataset.splits.values() for scene in split if scene.is_labeled
    )
    unseen = subtract_spatial_overlap(scenes, trained)
    if (unseen_count := count_objects(unseen)) == object_count:
        return scenes, ""
    seen_count = object_count - unseen_count
    note = f"the model was trained on regions that contain {seen_count:,} of {object_count:,} objects"
    is_official = dataset.protocol != "custom" and "train" not in splits
    if unseen_count and not include_training_scenes and not is_official:
        note += f", so only the other {unseen_count:,} are evaluated"
        logger.info("%s", note.capitalize())
        return unseen, note
    note += ", so these metrics overstate its accuracy on new images"
    logger.warning("%s", note)
    return scenes, note


def _find_recorded(entries: str, scenes: Iterable[Scene]) -> list[Scene]:
    regions, matches = _parse_regions(entries), []
    for scene in scenes if regions else ():
        with suppress(UserError, OSError):  # a missing or damaged image is an error only where it is used
            if (digest := compute_image_digest(scene.image_path)) in regions:
                matches.append(replace(scene, region=regions[digest]))
    return matches


def _build_entry(scene: Scene) -> tuple[str, shapely.Geometry | None]:
    digest = compute_image_digest(scene.image_path)
    if scene.region is None:
        return digest, None
    image_box = shapely.box(0, 0, *read_image_size(scene.image_path))
    # Each object of an ignored class makes a small hole, and thousands of rings would bloat the record.
    max_area = min(_MAX_FILLED_HOLE_AREA, _MAX_FILLED_HOLE_FRACTION * image_box.area)
    excluded = shapely.get_parts(image_box - scene.region)
    excluded = excluded[shapely.area(excluded) > max_area]
    return digest, image_box - shapely.union_all(excluded) if len(excluded) else None


def _format_entries(entries: Iterable[tuple[str, shapely.Geometry | None]]) -> str:
    regions_by_digest = defaultdict(list)
    for digest, region in entries:
        regions_by_digest[digest].append(region)
    return ";".join(
        digest
        if any(region is None for region in regions)
        else f"{digest} {shapely.to_wkt(shapely.union_all(regions, grid_size=0.01), rounding_precision=2)}"
        for digest, regions in sorted(regions_by_digest.items())
    )


def _parse_regions(entries: str) -> _Regions:
    fields = (entry.partition(" ") for entry in entries.split(";") if entry)
    return {digest: shapely.from_wkt(wkt) if wkt else None for digest, _, wkt in fields}
