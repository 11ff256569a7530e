"""Make the `aerial` model from a run of `configs/aerial.py`: `pack_aerial.py MODEL OUT`."""

import argparse
from dataclasses import replace
from pathlib import Path

from torch import nn

from d2q.data.tiling.grid import Tiling
from d2q.serialization.detector import load_detector, save_detector
from projects.Pretraining.aerial_classes import MIN_SCORES, SIZE_RANGES

GSD = 0.3  # meters per pixel, at scale 1
TILING = Tiling(size=512, overlap=96, scales=(1.0, 0.4, 0.16))


def pack_aerial_model(input_path: Path, output_path: Path) -> None:
    """Keep only the classes of `MIN_SCORES`, and record their thresholds and sizes."""
    network, card = load_detector(input_path)
    class_indices = [card.class_names.index(name) for name in MIN_SCORES]
    for path, module in network.named_modules():
        if path.endswith("class_head"):
            module.weight, module.bias = (
                nn.Parameter(p[class_indices]) for p in (module.weight, module.bias)
            )
            module.out_features = len(class_indices)
    card = replace(
        card,
        class_names=tuple(MIN_SCORES),
        min_scores=tuple(MIN_SCORES.values()),
        heading_classes=tuple(name for name in card.heading_classes if name in MIN_SCORES),
        size_ranges={name: SIZE_RANGES[name] for name in MIN_SCORES},
        gsd=GSD,
        tiling=TILING,
        shrinks_tiles=True,
    )
    save_detector(output_path, network, card)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "output"):
        parser.add_argument(argument, type=Path)
    options = parser.parse_args()
    pack_aerial_model(options.model, options.output)
