"""Trains and evaluates one model on one dataset."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.accuracy.datasets import BenchmarkDataset, get_evaluation_scenes
from d2q import Detector
from d2q.data import load_dataset
from d2q.evaluation import score


def train_and_evaluate(
    model: str,
    spec: BenchmarkDataset,
    data_root: Path,
    run_directory: Path,
    minutes: float,
    overrides: list[str],
) -> list[float]:
    """Return AP50, AP75 and AP50:95 in percent, followed by the CPU seconds of training."""
    dataset, start = load_dataset(data_root), sum(os.times()[:4])
    scenes = get_evaluation_scenes(dataset)
    if model.startswith("d2q"):
        command = ["train", data_root, "--out", run_directory, "--minutes", str(minutes), *overrides]
        command += ["train.shipped_start=false"] if model == "d2q-random" else []
        subprocess.run([sys.executable, "-m", "d2q", *command], stdout=sys.stderr, check=True)
        seconds = sum(os.times()[:4]) - start
        detector = Detector.load(run_directory / "model.safetensors")
        scans = detector.scan((scene.image_path for scene in scenes), 0.01)
        detections = {scene.name: scan.detections() for scene, scan in zip(scenes, scans, strict=True)}
    else:
        from benchmarks.accuracy import yolo

        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        weights = yolo.train_model(model, spec, dataset, run_directory, minutes)
        seconds = sum(os.times()[:4]) - start
        detections = yolo.detect_objects(weights, spec, dataset)
    return [*spec.compute_mean_aps(score(detections, scenes, dataset.class_names)), seconds]
