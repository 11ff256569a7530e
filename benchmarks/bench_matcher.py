"""Benchmarks the pretrained matcher against OpenCV's SIFT."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.timing import BenchmarkResult, measure_median_seconds
from d2q.demo import generate_scene
from d2q.keypoints import homographies
from d2q.keypoints.alignment.estimation import fit_homography
from d2q.keypoints.features import SiftExtractor, match_features
from d2q.keypoints.matcher import Matcher
from d2q.runtime.devices import choose_device


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    device, sift = choose_device(), SiftExtractor()
    matcher = Matcher.load()
    scene = generate_scene(np.random.default_rng(0), 3264, 3168)[0]

    def match_with_sift(*images: homographies.Image) -> tuple[np.ndarray, np.ndarray]:
        # d2q's nearest-neighbor search, which is faster than OpenCV's.
        return match_features(*(sift(homographies.convert_to_gray(image)) for image in images))

    small_pair = scene[:480, :640].copy(), scene[32:512, 64:704].copy()
    yield BenchmarkResult(
        f"extract and match a 640 x 480 pair, {device.type}",
        measure_median_seconds(lambda: matcher.matches(*small_pair)),
        "OpenCV SIFT",
        measure_median_seconds(lambda: match_with_sift(*small_pair)),
    )
    large_pair = scene[:3072, :3072].copy(), scene[96:, 192:].copy()
    yield BenchmarkResult(
        f"align two scenes of 3072 x 3072, {device.type}",
        measure_median_seconds(lambda: matcher(*large_pair).require_homography(), 1, warmup_count=0),
        "OpenCV SIFT, RANSAC",
        measure_median_seconds(lambda: fit_homography(*match_with_sift(*large_pair)), 1, warmup_count=0),
    )
