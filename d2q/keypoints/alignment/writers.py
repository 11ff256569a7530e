"""Output files of `d2q match`."""

from pathlib import Path

import numpy as np

from d2q.data.filesystem import normalize_scene_name
from d2q.data.raster.reader import open_raster
from d2q.data.raster.writers import write_jpeg
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.keypoints.alignment.result import Alignment
from d2q.keypoints.alignment.views import iterate_warped_blocks
from d2q.results.dota import DotaResults, write_results
from d2q.results.readers import ResultReader

HOMOGRAPHY_FILE, MATCHES_FILE, VISUALIZATION_FILE = "homography.txt", "matches.csv", "matches.jpg"
WARPED_IMAGE_FILE, DETECTIONS_DIRECTORY = "warped.tif", "warped_detections"
OUTPUT_PATTERNS = (
    HOMOGRAPHY_FILE,
    MATCHES_FILE,
    VISUALIZATION_FILE,
    WARPED_IMAGE_FILE,
    f"{DETECTIONS_DIRECTORY}/Task1_*.txt",
)


def read_scene_detections(results: Path, image: Path) -> Detections:
    """Read the detections of `image` from results in any supported format."""
    name = normalize_scene_name(image.stem)
    if not (detections := ResultReader(results).read_detections({name: image})):
        raise UserError(f"{results} has no detections for image B ({name})")
    return detections[name]


def write_alignment(directory: Path, alignment: Alignment) -> None:
    """Write the visualization, the matches and, if there is one, the homography."""
    write_jpeg(directory / VISUALIZATION_FILE, alignment.picture())
    rows = np.column_stack([alignment.points_a, alignment.points_b, alignment.inliers])
    header = "x_a,y_a,x_b,y_b,inlier"
    np.savetxt(directory / MATCHES_FILE, rows, "%.2f,%.2f,%.2f,%.2f,%d", header=header, comments="")
    if alignment.homography is not None:
        np.savetxt(directory / HOMOGRAPHY_FILE, alignment.homography, "%.15g")


def write_warped_detections(
    directory: Path, alignment: Alignment, detections: Detections, image_a: Path
) -> int:
    """Write image B's `detections` in image A's pixels. Return the number that lie inside A."""
    warped = alignment.warp_detections(detections)
    by_scene = {normalize_scene_name(image_a.stem): warped}
    results = DotaResults.from_scene_detections(by_scene, warped.class_names)
    write_results(results, directory / DETECTIONS_DIRECTORY)
    return len(warped)


def write_warped_image(directory: Path, alignment: Alignment) -> None:
    """Write image B on image A's grid as an RGBA GeoTIFF, blockwise to bound memory."""
    from d2q.data.raster.geotiff import write_geotiff  # GDAL is slow to import

    with open_raster(alignment.image_a) as target, open_raster(alignment.image_b, alignment.bands) as source:
        blocks = iterate_warped_blocks(source, alignment.require_homography(), target.size)
        rgba_blocks = ((corner, np.dstack([pixels, valid])) for corner, pixels, valid in blocks)
        profile = dict(count=4, dtype="uint8", photometric="rgb", alpha="yes")
        write_geotiff(
            directory / WARPED_IMAGE_FILE, target.size, rgba_blocks, target.georeference, (), **profile
        )
