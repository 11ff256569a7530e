"""Scene footprints: valid-data regions, geographic overlap and transforms between scenes."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product

import numpy as np
import shapely
from affine import Affine
from shapely.affinity import affine_transform

from d2q.data.raster.georeference import Georeference
from d2q.data.raster.metadata import RasterInfo, Size
from d2q.data.raster.reader import Raster, read_image_size, read_raster_info
from d2q.data.structures import Scene
from d2q.errors import UserError
from d2q.geometry.crs import get_x_period

MIN_OVERLAP_FRACTION = 0.001  # of the smaller scene; adjacent scenes overlap by rounding error
_BLOCK_SIZE = 2048  # px; side of the blocks in which a mask is read
_MIN_MASK_AREA = 64  # px²; smaller nodata regions are dark pixels that equal the nodata value


def compute_scene_region(scene: Scene, size: Size | None = None) -> shapely.Geometry:
    """Return `scene.region` clipped to the image, in px. `size` is read from the file if omitted."""
    image_box = shapely.box(0, 0, *(size or read_image_size(scene.image_path)))
    return image_box if scene.region is None else image_box.intersection(scene.region)


def find_overlapping_scenes(scenes: Sequence[Scene]) -> list[tuple[int, int]]:
    """Return index pairs (lower first) that connect all scenes whose footprints overlap.

    Each scene that overlaps an earlier one is paired with the earliest.
    """
    infos = {index: read_raster_info(scene.image) for index, scene in enumerate(scenes) if scene.image}
    # Only a CRS that gives a GSD can be reprojected.
    crs_set = {info.georeference.crs for info in infos.values() if info.georeference and info.gsd}
    uses_degrees = len(crs_set) > 1 or any(map(get_x_period, crs_set))
    # Identical footprints are grouped, so that a time series does not give a quadratic number of pairs.
    indices_by_polygon: dict[shapely.Geometry, list[int]] = {}
    for index, info in infos.items():
        if not info.georeference:
            continue
        region = compute_scene_region(scenes[index], info.size)
        with suppress(UserError):  # a scene with unusable georeferencing overlaps nothing
            polygon = _compute_map_polygon(info.georeference, region, uses_degrees and bool(info.gsd))
            indices_by_polygon.setdefault(polygon, []).append(index)
    if not indices_by_polygon:
        return []
    polygons, groups = np.array(list(indices_by_polygon)), list(indices_by_polygon.values())
    first, second = shapely.STRtree(polygons).query(polygons, "intersects")
    intersections = shapely.area(shapely.intersection(polygons[first], polygons[second]))
    smaller_areas = np.minimum(shapely.area(polygons[first]), shapely.area(polygons[second]))
    is_overlapping = (first <= second) & (intersections > MIN_OVERLAP_FRACTION * smaller_areas)
    group_pairs = zip(first[is_overlapping], second[is_overlapping], strict=True)
    pairs = ((groups[a][0], later) for a, b in group_pairs for later in groups[b])
    return [(earlier, later) for earlier, later in pairs if earlier != later]


def compute_common_frame_transforms(scenes: Sequence[Scene]) -> list[Affine] | None:
    """Return transforms from each scene's pixels to the coarsest scene's, if all are georeferenced."""
    infos = [read_raster_info(scene.image) for scene in scenes if scene.image]
    if len(infos) < len(scenes) or not all(info.georeference for info in infos):
        return None
    coarsest = max(infos, key=lambda info: info.gsd or 0)
    try:
        return [_fit_affine(scene, info, coarsest) for scene, info in zip(scenes, infos, strict=True)]
    except UserError:
        return None


def trace_valid_region(raster: Raster, region: shapely.Geometry) -> shapely.Geometry:
    """Polygonize the valid-data mask of `raster`, in px, reading only the blocks that intersect `region`."""
    from rasterio.features import shapes, sieve  # GDAL is slow to import

    shapely.prepare(region)
    polygons = []
    for y, x in product(range(0, raster.height, _BLOCK_SIZE), range(0, raster.width, _BLOCK_SIZE)):
        block = shapely.box(x, y, min(x + _BLOCK_SIZE, raster.width), min(y + _BLOCK_SIZE, raster.height))
        if not region.intersects(block):
            continue
        valid = raster.read_valid_mask(x, y, _BLOCK_SIZE, _BLOCK_SIZE)
        if valid is None or valid.all():
            polygons.append(block)
            continue
        mask = valid.astype(np.uint8)
        mask = sieve(mask, _MIN_MASK_AREA) if mask.size > _MIN_MASK_AREA else mask
        traced = shapes(mask, mask, transform=Affine.translation(x, y))
        polygons += [shapely.geometry.shape(geometry) for geometry, _ in traced]
    return shapely.simplify(shapely.union_all(polygons), 0)


def transform_geometry(geometry: shapely.Geometry, transform: Affine) -> shapely.Geometry:
    return affine_transform(geometry, transform.to_shapely())


def _compute_map_polygon(
    georeference: Georeference, region: shapely.Geometry, uses_degrees: bool
) -> shapely.Geometry:
    if uses_degrees:
        return georeference.compute_footprint(region)
    polygon = shapely.transform(region, georeference.transform_to_map)
    if not np.isfinite(shapely.get_coordinates(polygon)).all():
        raise UserError("its map coordinates are not finite")
    return polygon


def _fit_affine(scene: Scene, source: RasterInfo, target: RasterInfo) -> Affine:
    """Fit the transform from `source` to `target` pixels. Reprojection is nearly affine over one scene."""
    assert source.georeference and target.georeference
    _, _, width, height = np.maximum(np.nan_to_num(compute_scene_region(scene, source.size).bounds), 1)
    points = source.georeference.transform_to_map(np.array([[0, 0], [width, 0], [0, height]]))
    crs = source.georeference.crs if source.gsd else None
    origin, right, below = target.georeference.transform_to_pixels(points, crs)
    return Affine(*np.column_stack([(right - origin) / width, (below - origin) / height, origin]).ravel())
