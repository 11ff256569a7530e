"""A config's `data` section: the selection of scenes, and the model metadata estimated from them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from detectron2.config import LazyCall
from omegaconf import ListConfig, OmegaConf

from d2q.data import Dataset, Scene, dota, load_dataset
from d2q.data.cache import SceneCache
from d2q.data.class_selection import exclude_classes, merge_classes, select_classes, select_heading_classes
from d2q.data.protocols import get_protocol
from d2q.data.splits import SplitSelection, select_evaluation_split
from d2q.data.tiling.sampling import TileIndex
from d2q.data.training_record import TrainingRecord
from d2q.engine.config import unescape_class_name
from d2q.engine.detection.catalogs import load_catalog
from d2q.errors import UserError
from d2q.serialization.metadata import ModelMetadata
from d2q.serialization.metadata_estimation import DataConfig, build_default_metadata, estimate_metadata

_DATA_ATTRIBUTE_PATHS = dict(card="card", tile_size="card.tiling.size", queries="card.queries", cache="cache")
_dataset_read_cache: ContextVar[dict[Hashable, Any]] = ContextVar("dataset_read_cache")


@contextmanager
def cache_dataset_reads() -> Iterator[None]:
    """Share parsed datasets among the `DataSource` instances that separate config nodes create."""
    token = _dataset_read_cache.set({})
    try:
        yield
    finally:
        _dataset_read_cache.reset(token)


def _call_cached[Result](function: Callable[..., Result], *arguments: Hashable) -> Result:
    cache, key = _dataset_read_cache.get({}), (function, arguments)
    if key not in cache:
        cache[key] = function(*arguments)
    return cache[key]


@dataclass(frozen=True)
class DataSource(DataConfig):
    """The dataset at `root`, or the `DatasetCatalog` sets that the dataloader names, loaded lazily."""

    root: str | None = None
    version: str | None = None
    class_field: str | None = None
    box_angle: str | None = None
    ignore_classes: Sequence[str] | None = None
    single_class: str | None = None
    heading: bool | Sequence[str] | None = None  # of the labels; None detects it
    protocol: str | None = None  # of evaluation; None is the dataset's
    train_splits: Sequence[str] = ("train",)
    test_split: str | None = None
    train_names: Sequence[str] | None = None
    test_names: Sequence[str] | None = None
    needs_validation: bool = False
    cache_dir: str | None = None
    exclude_shared_ground: bool = True
    # The `TrainingRecord` of the checkpoint that is fine-tuned or evaluated, set by the `Task`.
    trained_images: str = ""
    held_out_images: str = ""
    heading_classes: Sequence[str] | None = None  # of the model, set by the `Task`

    def __post_init__(self) -> None:
        # Instances are cache keys, so every field annotated with `Sequence` becomes a tuple.
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, bool | None) and "Sequence" in str(field.type):
                items = _make_hashable(value)
                object.__setattr__(self, field.name, items if isinstance(items, tuple) else (items,))
        for name in ("class_names", "ignore_classes", "heading", "heading_classes"):
            if isinstance(class_names := getattr(self, name), tuple):
                object.__setattr__(self, name, tuple(map(unescape_class_name, class_names)))

    @cached_property
    def dataset(self) -> Dataset:
        class_options = (self.single_class, tuple(self.ignore_classes or ()))
        if names := (*(self.train_names or ()), *(self.test_names or ())):
            dataset = _call_cached(_load_catalog_with_classes, tuple(dict.fromkeys(names)), *class_options)
        elif self.root:
            dataset = _call_cached(
                load_dataset, self.root, self.version, self.class_field, self.box_angle, *class_options
            )
        else:
            raise UserError("data.root is not set; pass data.root=DIRECTORY")
        # A separate step, because the `Task` resolves `class_names` after the files have been read.
        dataset = _call_cached(select_classes, dataset, tuple(self.class_names or ()))
        return _call_cached(_set_protocol, dataset, self.protocol) if self.protocol else dataset

    @property
    def resolved_train_splits(self) -> tuple[str, ...]:
        return tuple(self.train_names or self.train_splits)

    @property
    def evaluation_splits(self) -> tuple[str, ...]:
        if self.test_split or not self.test_names:
            return (self.test_split or select_evaluation_split(self.dataset, self.train_splits) or "val",)
        return tuple(self.test_names)

    @cached_property
    def split_selection(self) -> SplitSelection:
        class_names = tuple(self.class_names or self.dataset.class_names)
        needs_validation = self.needs_validation or self.evaluation_splits == ("val",)
        return _call_cached(
            SplitSelection,
            self.dataset,
            self.resolved_train_splits,
            self.evaluation_splits,
            needs_validation,
            class_names,
            TrainingRecord(self.trained_images, self.held_out_images),
            self.exclude_shared_ground,
        )

    @property
    def evaluation_scenes(self) -> list[Scene]:
        return self.split_selection.evaluation_scenes_and_note[0]

    @property
    def is_validation_split(self) -> bool:
        """Whether the evaluation scenes may be used for model selection and threshold calibration."""
        return self.evaluation_splits == ("val",) and "val" not in self.resolved_train_splits

    @property
    def training_tiles(self) -> TileIndex:
        return self.split_selection.training_collection.get_tile_index(self.card.tiling, self.card.gsd)

    @cached_property
    def card(self) -> ModelMetadata:
        card = self._estimate_card()
        heading = self.heading if self.heading_classes is None else self.heading_classes
        return replace(card, heading_classes=select_heading_classes(heading, card.class_names))

    @property
    def label_heading_classes(self) -> tuple[str, ...]:
        """The classes whose labels have the front edge first."""
        class_names = self.class_names or self.dataset.class_names
        return select_heading_classes(self.heading, class_names, self.dataset.heading_classes)

    def _estimate_card(self) -> ModelMetadata:
        if self.has_unresolved_fields and (self.root or self.train_names or self.test_names):
            scenes = self.split_selection.training_collection
            config = replace(self, bands=self.bands or self.dataset.bands, heading_classes=None)
            return _call_cached(estimate_metadata, scenes, config)
        class_names = self.class_names or dota.CLASSES[dota.parse_version(self.version or "1.0")]
        return build_default_metadata(self, class_names)

    @cached_property
    def cache(self) -> SceneCache:
        return SceneCache(self.cache_dir, self.card.bands, self.card.radiometry)


def _load_catalog_with_classes(
    names: tuple[str, ...], single_class: str | None, ignore_classes: Sequence[str]
) -> Dataset:
    return merge_classes(exclude_classes(load_catalog(names), ignore_classes), single_class)


def _set_protocol(dataset: Dataset, protocol: str) -> Dataset:
    return replace(dataset, protocol=get_protocol(protocol).name)


def _make_hashable(value: Any) -> Any:
    if isinstance(value, ListConfig):
        value = OmegaConf.to_container(value, resolve=False)  # a class name may contain ${
    return tuple(map(_make_hashable, value)) if isinstance(value, list | tuple) else value


def surveyed(data: DataSource, name: str) -> Any:
    """Return the attribute that `build_data_reference` names. Saved configs store this function's name."""
    return attrgetter(_DATA_ATTRIBUTE_PATHS[name])(data)


def build_data_reference(name: str) -> Any:
    """Return a lazy reference to the data source's "card", "tile_size", "queries" or "cache"."""
    return LazyCall(surveyed)(data="${data}", name=name)
