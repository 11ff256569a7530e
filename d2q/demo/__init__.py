"""Synthetic aerial scenes with exact labels, so that the demo and the tests need no download."""

from pathlib import Path

import cv2
import numpy as np

from d2q.demo.scene import CLASS_NAMES, generate_scene
from d2q.progress import track_progress

__all__ = ["CLASS_NAMES", "generate_dataset", "generate_scene"]


def generate_dataset(root: Path, train_scenes: int, val_scenes: int, seed: int = 0, size: int = 768) -> None:
    """Write `root/{train,val}/{images,labelTxt}` in DOTA format, with image sides of `size` px ± 25%."""
    for split_index, (split, count) in enumerate({"train": train_scenes, "val": val_scenes}.items()):
        images, labels = Path(root, split, "images"), Path(root, split, "labelTxt")
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(exist_ok=True)
        for index in track_progress(range(count), f"Generating {split} scenes"):
            rng = np.random.default_rng([seed, split_index, index])
            width, height = (size * rng.uniform(0.75, 1.25, 2)).astype(int)
            image, corners, names = generate_scene(rng, width, height)
            lines = [
                " ".join(f"{value:.2f}" for value in box.ravel()) + f" {name} 0\n"
                for box, name in zip(corners, names, strict=True)
            ]
            stem = f"{split}{index:04d}"
            (images / f"{stem}.png").write_bytes(cv2.imencode(".png", image[..., ::-1])[1].tobytes())
            (labels / f"{stem}.txt").write_text("".join(lines), encoding="utf-8")
