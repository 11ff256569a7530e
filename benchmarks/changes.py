"""Precision and recall of `d2q change`, on synthetic image pairs with known changes.

python -m benchmarks.changes output/demo/model.safetensors [PAIRS]
"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from d2q import Detector, Matcher
from d2q.change import find_changes
from d2q.demo import generate_scene
from d2q.geometry import compute_polygon_iou

IMAGE_SIZE, MAX_SHIFT = 768, 20  # pixels
CHANGE_PROBABILITY = 0.15  # that an object appears, and likewise that it disappears


def write_pair(directory: Path, seed: int) -> dict[str, np.ndarray]:
    """Write before.png and after.png; return the `[N, 4, 2]` changed boxes in their overlap, by type."""
    rng = np.random.default_rng([seed, 1])
    draws, size = rng.random(1000), (IMAGE_SIZE, IMAGE_SIZE)
    _, corners, _ = generate_scene(np.random.default_rng([seed, 0]), *size)
    change_masks = {
        "appeared": draws[: len(corners)] < CHANGE_PROBABILITY,
        "gone": draws[: len(corners)] > 1 - CHANGE_PROBABILITY,
    }
    hidden_indices = (set(np.flatnonzero(mask)) for mask in change_masks.values())
    before, after = (
        generate_scene(np.random.default_rng([seed, 0]), *size, indices, rng)[0] for indices in hidden_indices
    )
    after = (255 * (after / 255) ** rng.uniform(0.75, 1.3)).astype(np.uint8)
    transform = cv2.getRotationMatrix2D((IMAGE_SIZE / 2, IMAGE_SIZE / 2), rng.uniform(-0.5, 0.5), 1)
    transform[:, 2] += rng.uniform(-0.55, 0.55, 2) * MAX_SHIFT
    cv2.imwrite(str(directory / "before.png"), before[..., ::-1])
    cv2.imwrite(str(directory / "after.png"), cv2.warpAffine(after[..., ::-1], transform, size))
    warped_corners = corners @ transform[:, :2].T + transform[:, 2]
    is_visible = ((warped_corners >= 0) & (warped_corners < IMAGE_SIZE)).all(axis=(1, 2))
    return {change_type: corners[mask & is_visible] for change_type, mask in change_masks.items()}


def compute_precision_recall(detector: Detector, seeds: range) -> tuple[float, float, int]:
    """Return precision and recall in percent, at IoU 0.5 per change type, and the ground-truth count."""
    matcher, true_positive_count, detection_count, ground_truth_count = Matcher.load(), 0, 0, 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for seed in seeds:
            ground_truth = write_pair(directory, seed)
            changes = find_changes(detector, matcher, directory / "before.png", directory / "after.png", None)
            for change_type, boxes in ground_truth.items():
                detected = changes.detections.corners[changes.change_types == change_type]
                true_positive_count += sum(
                    bool((compute_polygon_iou(np.broadcast_to(box, detected.shape), detected) > 0.5).any())
                    for box in boxes
                )
                detection_count += len(detected)
                ground_truth_count += len(boxes)
    precision = 100 * true_positive_count / detection_count
    return precision, 100 * true_positive_count / ground_truth_count, ground_truth_count


if __name__ == "__main__":
    pair_count = int(sys.argv[2]) if sys.argv[2:] else 20
    precision, recall, change_count = compute_precision_recall(Detector.load(sys.argv[1]), range(pair_count))
    print(f"precision {precision:.1f}, recall {recall:.1f}, of {change_count} changes")
