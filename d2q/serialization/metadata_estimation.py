"""Estimating the model metadata's unset fields from the training scenes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from d2q.data.raster.channels import validate_bands
from d2q.data.raster.radiometry import BandPercentiles, Radiometry
from d2q.data.raster.reader import open_raster
from d2q.data.splits import SceneCollection
from d2q.data.tiling import estimation
from d2q.data.tiling.grid import Tiling
from d2q.data.tiling.resolution import estimate_gsd
from d2q.errors import UserError
from d2q.serialization.metadata import ModelMetadata
from d2q.threads import map_in_threads

MAX_RADIOMETRY_IMAGES = 200
DEFAULT_QUERY_COUNT = 300


@dataclass(frozen=True)
class DataConfig:
    """The user's data settings. In the second group, None means estimated from the training scenes."""

    largest_tile: int = 1024
    crop_size: int | None = None
    object_sizes: Sequence[float] | None = None
    held_share: float = 1.0
    bands: Sequence[int] | None = None
    value_range: Sequence[float] | None = None

    class_names: Sequence[str] | None = None
    tile_size: int | None = None
    overlap: int | None = None
    scales: Sequence[float] | None = None
    queries: int | None = None
    gsd: float | None = None  # meters per pixel; 0 disables resampling
    stretches: Sequence[Any] | None = ()

    @property
    def has_unresolved_fields(self) -> bool:
        tiling = self.tile_size, self.overlap, self.scales
        return None in (self.class_names, *tiling, self.queries, self.gsd, self.stretches)

    def compute_crop_size(self, tile_size: int) -> int:
        """Return the side of a training sample, in px."""
        return min(self.crop_size or tile_size, tile_size)

    def compute_overlap(self, tile_size: int) -> int | None:
        """Return the overlap in px, scaled by `tile_size / largest_tile` unless `self.tile_size` is set."""
        if self.overlap is None or self.tile_size:
            return self.overlap
        return self.overlap * tile_size // self.largest_tile


def build_default_metadata(config: DataConfig, class_names: Sequence[str]) -> ModelMetadata:
    """Return model metadata with constant defaults for the unset fields of `config`."""
    size = _resolve_tile_size(config)
    overlap = config.compute_overlap(size)
    tiling = Tiling(size, size // 4 if overlap is None else overlap, tuple(config.scales or [1.0]))
    radiometry = Radiometry(config.value_range, config.stretches or ())  # type: ignore[arg-type]
    bands, queries = validate_bands(config.bands), config.queries or DEFAULT_QUERY_COUNT
    return ModelMetadata(tuple(map(str, class_names)), tiling, bands, config.gsd or None, radiometry, queries)


def estimate_metadata(training_scenes: SceneCollection, config: DataConfig) -> ModelMetadata:
    """Return model metadata with the unset fields of `config` estimated by the rules in docs/training.md."""
    card = build_default_metadata(config, training_scenes.class_names)
    gsd = estimate_gsd(training_scenes.scenes, training_scenes.gsds) if config.gsd is None else card.gsd
    tiling, radiometry = _estimate_tiling(training_scenes, config, gsd), card.radiometry
    if config.stretches is None and config.value_range is None:
        radiometry = _estimate_radiometry(training_scenes.high_bit_depth_paths, card.bands)
    queries = config.queries or estimation.estimate_query_count(
        training_scenes.get_tile_index(tiling, gsd).count_objects(), config.held_share
    )
    return replace(card, tiling=tiling, gsd=gsd, radiometry=radiometry, queries=queries)


def _resolve_tile_size(config: DataConfig) -> int:
    size = config.tile_size or config.largest_tile
    for name, side in {"tile size": size, "crop size": config.crop_size or size}.items():
        if side % 32 or side < 64:
            raise UserError(f"the {name} must be a multiple of 32 and at least 64, got {side}")
    return size


def _estimate_tiling(training_scenes: SceneCollection, config: DataConfig, gsd: float | None) -> Tiling:
    scale_factors = np.array(training_scenes.compute_scale_factors(gsd))
    scenes = [
        scene if factor == 1 else replace(scene, corners=scene.corners * factor)
        for scene, factor in zip(training_scenes.scenes, scale_factors, strict=True)
    ]
    image_sizes, base_scale = training_scenes.sizes * scale_factors[:, None], 1.0
    # Without `object_sizes`, as in the paper's configs, the tile size follows the unscaled image sizes.
    if config.object_sizes:
        base_scale = (
            max(config.scales)
            if config.scales
            else estimation.estimate_base_scale(scenes, config.object_sizes)
        )
    size = config.tile_size or estimation.estimate_tile_size(image_sizes * base_scale, config.largest_tile)
    crop_size, overlap = config.compute_crop_size(size), config.compute_overlap(size)
    scales = config.scales or estimation.estimate_scales(scenes, base_scale, crop_size, size, image_sizes)
    if overlap is None:
        extents = estimation.compute_object_extents(scenes)
        overlap = estimation.estimate_overlap(extents, scales, crop_size, size)
    return Tiling(size, overlap, tuple(scales))


def _estimate_radiometry(paths: Sequence[Path], bands: Sequence[int] | None) -> Radiometry:
    def read_percentiles(path: Path) -> list[BandPercentiles]:
        with open_raster(path, bands) as raster:
            return raster.band_percentiles

    sampled_paths = paths[:: 1 + len(paths) // MAX_RADIOMETRY_IMAGES]
    percentiles = map_in_threads(read_percentiles, sampled_paths, "Reading percentiles") if paths else []
    return Radiometry.from_percentiles(percentiles)
