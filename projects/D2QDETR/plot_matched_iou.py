#!/usr/bin/env python
"""Fig. 2: for each decoder layer, the distribution of hull IoU between targets and their matched queries."""

import argparse
from pathlib import Path

import numpy as np
import torch
from detectron2.config import instantiate
from matplotlib.figure import Figure

from d2q.cli.logging_setup import handle_cli_errors
from d2q.data.splits import SceneCollection
from d2q.engine import TrainingMapper
from d2q.engine.augmentations import RandomPlacement
from d2q.engine.launch import TrainingJob
from d2q.engine.tasks import build_task
from d2q.engine.training import checkpoints
from d2q.errors import UserError
from d2q.modeling import Targets
from d2q.modeling.matcher import match_targets
from d2q.ops import convex_iou
from d2q.progress import track_progress
from d2q.runtime.devices import choose_device


@torch.no_grad()
def compute_matched_ious(run_directory: Path, overrides: list[str]) -> np.ndarray:
    """`[layers, objects]`, over the tiles of the run's test split. NaN where a layer had too few queries."""
    config = TrainingJob(str(run_directory / "config.yaml"), ["model.rcnn_head=false", *overrides]).config
    checkpoint_path = checkpoints.find_last_checkpoint(run_directory)
    if checkpoint_path is None:
        raise UserError(f"{run_directory} has no checkpoint")
    checkpoint = checkpoints.load_checkpoint(checkpoint_path)
    build_task(config).apply_saved_config(checkpoint)
    model = instantiate(config.model).eval().to(choose_device(config.train.device))
    weights = {key: weight for key, weight in checkpoint.weights.items() if "rcnn_head" not in key}
    checkpoints.load_weights_strict(model, weights, checkpoint_path)
    data, card, criterion = instantiate(config.data), model.card, model.criterion
    tiles = SceneCollection(data.evaluation_scenes, card.class_names).get_tile_index(card.tiling, card.gsd)
    mapper = TrainingMapper(data.cache, RandomPlacement())
    np.random.seed(0)
    ious = []
    for index in track_progress(np.flatnonzero(tiles.count_objects()), "Matching"):
        batch = model.move_to_device(model.collate_inputs([mapper([tiles[index]])]))
        targets = Targets(batch["corners"], batch["labels"], batch["counts"])
        outputs = model.network.compute_outputs(batch["images"])
        matches = match_targets(
            outputs, targets, criterion.class_weight, criterion.l1_weight, criterion.giou_weight
        )[0]
        points = torch.cat([layer.points for layer in outputs.decoded], dim=1)[0][matches]
        tile_ious = convex_iou(points, targets.corners.expand(len(matches), -1, -1, -1), aligned=True)
        ious.append(tile_ious.where(matches >= 0, torch.nan)[:, : targets.counts[0]].cpu())
    if not ious:
        raise UserError("the test split has no labeled objects; choose another with data.test_split=val")
    return torch.cat(ious, dim=1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a training run's output directory")
    parser.add_argument("out", type=Path, help="the image file to write")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    with handle_cli_errors():
        figure = Figure(figsize=(5, 3.6), layout="constrained")
        axes = figure.subplots()
        for layer, ious in enumerate(compute_matched_ious(options.run, options.overrides), start=1):
            ious = ious[np.isfinite(ious)]
            axes.ecdf(ious, label=f"layer {layer}")
            print(f"layer {layer}: {100 * np.mean(ious < 0.5):.1f}% of {len(ious)} matches are below IoU 0.5")
        axes.set(
            xlabel="hull IoU with the matched target", ylabel="cumulative fraction of matches", xlim=(0, 1)
        )
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(options.out, dpi=150)


if __name__ == "__main__":
    main()
