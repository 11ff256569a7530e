"""Label the real images with a model, for self-training: `label_images.py MODEL IMAGE_ROOT LABELS.json`."""

import argparse
import copy
import json
import math
from dataclasses import replace
from pathlib import Path

from d2q import Detector
from d2q.data.tiling.grid import Tiling
from d2q.filesystem.atomic import write_atomically
from d2q.inference.backends.pytorch import TorchNetwork
from d2q.progress import track_progress
from d2q.serialization.detector import load_detector
from projects.Pretraining.pseudo_labels import (
    MIN_SCORES,
    get_scene_class,
    select_candidates,
    subtract_score_drift,
)
from projects.Pretraining.real_images import UNLABELED_SOURCES, list_unlabeled_images, read_rgb_image

_LARGE_OBJECT_SCENES = ("airplane", "storagetanks", "tenniscourt", "baseballdiamond")
_CHIP_SIZE = 256  # px, of UC Merced and NAIP


def label_images(model_path: Path, root: Path, corrects_drift: bool) -> dict[str, dict[str, list]]:
    """Return the corners, scores and class names of each image's candidates, by its path under `root`."""
    network, card = load_detector(model_path)
    annotations: dict[str, dict[str, list]] = {}
    for source_name, source in UNLABELED_SOURCES.items():
        tiling = Tiling(32 * math.ceil(_CHIP_SIZE * max(1, source.labeling_scale) / 32), 96)
        detector = Detector(TorchNetwork(copy.deepcopy(network), replace(card, tiling=tiling)))
        for path in track_progress(list_unlabeled_images(root, source_name), f"Labeling {source_name}"):
            annotations[path], scene_class = (
                {"corners": [], "scores": [], "classes": []},
                get_scene_class(path),
            )
            if not MIN_SCORES[scene_class]:
                continue
            scales = [source.labeling_scale, *([0.7, 0.35] if scene_class in _LARGE_OBJECT_SCENES else [])]
            (task,) = detector.scan([read_rgb_image(root / path)], 0.1, scales)
            detections = task.merge_candidates(0.1)
            detections = subtract_score_drift(detections) if corrects_drift else detections
            candidates = select_candidates(detections, scene_class, source.gsd)
            annotations[path] = {
                "corners": candidates.corners.round(2).tolist(),
                "scores": candidates.scores.tolist(),
                "classes": [candidates.class_names[label] for label in candidates.labels],
            }
    return annotations


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "image_root", "output"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--correct-drift", action="store_true", help="for a model of two or more rounds")
    options = parser.parse_args()
    labels = label_images(options.model, options.image_root, options.correct_drift)
    with write_atomically(options.output) as temporary_path:
        temporary_path.write_text(json.dumps(labels))
