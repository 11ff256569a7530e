"""The result of aligning two images, and its visualization."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from d2q.data.raster.reader import ImageLike, Raster, open_raster, read_image_size
from d2q.data.structures import Detections
from d2q.errors import UserError
from d2q.geometry.boxes import FloatArray
from d2q.inference.image_detections import ImageDetections
from d2q.keypoints import homographies as hg
from d2q.keypoints.alignment.views import iterate_warped_blocks, read_region
from d2q.visualization import paste_image, render_text_label

PANEL_SIZE, PANEL_GAP, CAPTION_HEIGHT = 900, 12, 30  # px
MAX_MATCH_LINES = 60
GREEN, YELLOW, WHITE = (40, 230, 90), (255, 215, 0), (255, 255, 255)

NO_ALIGNMENT_MESSAGE = "no reliable alignment"


def draw_matches(
    rasters: Sequence[Raster], matches: Sequence[FloatArray], homography: FloatArray | None, caption: str
) -> hg.Image:
    """Draw two rasters side by side, with their matched points `[M, 2]` px and a subset of match lines."""
    panels = [read_region(raster, PANEL_SIZE / max(raster.size)) for raster in rasters]
    (left, *_), (right, *_) = panels
    origins = [(0, CAPTION_HEIGHT), (left.shape[1] + PANEL_GAP, CAPTION_HEIGHT)]
    shape = (max(len(left), len(right)) + CAPTION_HEIGHT, origins[1][0] + right.shape[1], 3)
    canvas = np.full(shape, 255, np.uint8)
    paste_image(canvas, render_text_label(caption, 20, WHITE), 0, 2)
    for (pixels, *_), origin in zip(panels, origins, strict=True):
        paste_image(canvas, pixels, *origin)

    def project_to_canvas(point_sets: Sequence[FloatArray]) -> list[np.ndarray]:
        return [
            (hg.project_points(raster_to_view, points) + origin).round().astype(np.int32)
            for (*_, raster_to_view), points, origin in zip(panels, point_sets, origins, strict=True)
        ]

    lines = np.stack(project_to_canvas(matches), axis=1)
    for point in lines.reshape(-1, 2).tolist():
        cv2.circle(canvas, point, 1, GREEN, -1, cv2.LINE_AA)
    cv2.polylines(canvas, list(lines[:: len(lines) // MAX_MATCH_LINES + 1]), False, GREEN, 1, cv2.LINE_AA)
    if homography is not None:
        polygon = hg.compute_overlap_polygon(homography, rasters[0].size, rasters[1].size)
        polygons = project_to_canvas([polygon, hg.project_points(homography, polygon)])
        cv2.polylines(canvas, polygons, True, YELLOW, 2, cv2.LINE_AA)
    return canvas


@dataclass(frozen=True, eq=False)
class Alignment:
    """The alignment of two images. If none is reliable, it is falsy and has no homography or matches.

    Points and the homography have their origin at the center of the top left pixel, as in OpenCV.
    """

    homography: FloatArray | None  # [3, 3], from image A to image B
    points_a: FloatArray  # [M, 2]
    points_b: FloatArray  # [M, 2]
    inliers: NDArray[np.bool_]  # [M]
    image_a: ImageLike
    image_b: ImageLike
    bands: Sequence[int] | None = None

    def __repr__(self) -> str:
        return f"<Alignment: {self.inliers.sum()} inliers of {len(self.inliers)} matches>"

    def __bool__(self) -> bool:
        return self.homography is not None

    @property
    def inlier_count(self) -> int:
        return int(self.inliers.sum())

    def require_homography(self) -> FloatArray:
        if self.homography is None:
            raise UserError(NO_ALIGNMENT_MESSAGE)
        return self.homography

    def picture(self) -> hg.Image:
        """Return an RGB visualization of both images, the inlier matches and the overlap polygon."""
        summary = f"{self.inlier_count:,} inliers of {len(self.inliers):,} matches"
        caption = summary if self else NO_ALIGNMENT_MESSAGE
        matches = self.points_a[self.inliers], self.points_b[self.inliers]
        with (
            open_raster(self.image_a, self.bands) as raster_a,
            open_raster(self.image_b, self.bands) as raster_b,
        ):
            return draw_matches((raster_a, raster_b), matches, self.homography, caption)

    def warp_image(self) -> hg.Image:
        """Warp image B to image A's pixel grid. Return RGB `[H, W, 3]`, black where B has no data."""
        homography, (width, height) = self.require_homography(), read_image_size(self.image_a)
        warped = np.zeros((height, width, 3), np.uint8)
        with open_raster(self.image_b, self.bands) as raster:
            for (x, y), pixels, _ in iterate_warped_blocks(raster, homography, (width, height)):
                warped[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
        return warped

    def warp_detections(self, detections: Detections) -> Detections:
        """Map image B's `detections` to image A's pixels, dropping boxes whose center is outside A."""
        to_a = np.linalg.inv(self.require_homography())
        points = detections.points
        if points is not None:
            points = hg.project_points(to_a, points - 0.5) + 0.5
        warped = replace(detections, corners=hg.project_boxes(to_a, detections.corners), points=points)
        if isinstance(warped, ImageDetections):
            with open_raster(self.image_a) as raster:
                warped = replace(
                    warped, image=self.image_a, size=raster.size, georeference=raster.georeference
                )
        centers = warped.corners.mean(axis=1)
        return warped[((centers >= 0) & (centers <= read_image_size(self.image_a))).all(axis=1)]
