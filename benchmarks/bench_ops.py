"""Benchmarks the ops against Shapely, SciPy, `grid_sample` and mmcv."""

import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import shapely
import torch
from scipy.optimize import linear_sum_assignment

from benchmarks.timing import BenchmarkResult
from benchmarks.workloads import DEVICE, measure_device_seconds, sample_point_sets, sample_tile_boxes
from d2q.modeling.tokens import TokenGrid
from d2q.ops import assign, convex_giou, deformable_attention
from d2q.ops.attention import SpatialShapes, compute_reference_attention

SPATIAL_SHAPES = [(128, 128), (64, 64), (32, 32), (16, 16)]
ATTENTION_BATCH, ATTENTION_DTYPE = (4, torch.bfloat16) if DEVICE == "cuda" else (1, torch.float32)
HAS_MMCV = DEVICE == "cuda" and importlib.util.find_spec("mmcv") is not None


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    for query_count, object_count in ((900, 100), (2000, 1000)):
        boxes = sample_tile_boxes(data_directory, object_count).to(DEVICE)
        points = sample_point_sets(boxes, query_count)
        yield from _benchmark_pairwise_giou(points, boxes)
        yield _benchmark_assignment(-convex_giou(points, boxes).mT[None])
    boxes = sample_tile_boxes(data_directory, 2000).to(DEVICE)
    yield _benchmark_assignment(-convex_giou(sample_point_sets(boxes, 2000), boxes).mT[None])
    yield _benchmark_aligned_giou(boxes.repeat(6, 1, 1))
    yield from _benchmark_attention()


def _benchmark_pairwise_giou(points: torch.Tensor, boxes: torch.Tensor) -> Iterator[BenchmarkResult]:
    def compute_shapely_giou() -> np.ndarray:
        hulls = shapely.convex_hull(shapely.multipoints(points.cpu().numpy()))[:, None]
        polygons = shapely.polygons(boxes.cpu().numpy())
        intersection = shapely.area(shapely.intersection(hulls, polygons))
        union = shapely.area(hulls) + shapely.area(polygons) - intersection
        pairs = shapely.geometrycollections(np.stack(np.broadcast_arrays(hulls, polygons), axis=-1))
        return intersection / union - 1 + union / shapely.area(shapely.convex_hull(pairs))

    workload = f"pairwise hull GIoU, {len(points)} x {len(boxes)}"
    seconds = measure_device_seconds(lambda: convex_giou(points, boxes), 21)
    shapely_seconds = measure_device_seconds(compute_shapely_giou, 1, warmup_count=0)
    yield BenchmarkResult(workload, seconds, "Shapely", shapely_seconds)
    if HAS_MMCV:
        from mmcv.ops import convex_iou

        baseline_seconds = measure_device_seconds(lambda: convex_iou(points.flatten(1), boxes.flatten(1)))
        yield BenchmarkResult(workload, seconds, "mmcv (IoU)", baseline_seconds)


def _benchmark_aligned_giou(boxes: torch.Tensor) -> BenchmarkResult:
    points = sample_point_sets(boxes, len(boxes), shuffle=False).requires_grad_()
    seconds = measure_device_seconds(lambda: convex_giou(points, boxes, aligned=True), 21)
    baseline_seconds = None
    if HAS_MMCV:
        from mmcv.ops import convex_giou as mmcv_giou

        baseline_seconds = measure_device_seconds(lambda: mmcv_giou(points.flatten(1), boxes.flatten(1)))
    return BenchmarkResult(f"hull GIoU with gradient, {len(boxes)} pairs", seconds, "mmcv", baseline_seconds)


def _benchmark_assignment(cost: torch.Tensor) -> BenchmarkResult:
    _, target_count, query_count = cost.shape
    counts = torch.tensor([target_count], device=DEVICE)
    seconds = measure_device_seconds(lambda: assign(cost, counts, [query_count]))
    baseline_seconds = measure_device_seconds(lambda: linear_sum_assignment(cost[0].cpu().numpy()))
    return BenchmarkResult(f"assignment, {query_count} x {target_count}", seconds, "SciPy", baseline_seconds)


def measure_attention_seconds(
    op: Callable[..., torch.Tensor], backward: bool, shapes: SpatialShapes = SPATIAL_SHAPES
) -> float:
    """Time one encoder layer's attention, by default on a 1024 px tile, with offsets of a few pixels."""
    grid, dtype = TokenGrid(shapes, [8, 16, 32, 64], torch.device(DEVICE)), ATTENTION_DTYPE
    frames, size = grid.build_token_frames(), (ATTENTION_BATCH, len(grid.centers), 8)
    values = torch.randn(*size, 32, device=DEVICE, dtype=dtype, requires_grad=True)
    samples = (2 * torch.randn(*size, 4, 4, 3, device=DEVICE, dtype=dtype)).requires_grad_()

    def run_op() -> None:
        with torch.set_grad_enabled(backward):
            output = op(values, samples, frames, shapes)
        if backward:
            torch.autograd.grad(output, [values, samples], output.detach())

    return measure_device_seconds(run_op, 21 if DEVICE == "cuda" else 3)


def _benchmark_attention() -> Iterator[BenchmarkResult]:
    token_count = sum(height * width for height, width in SPATIAL_SHAPES)
    baselines = {"grid_sample": compute_reference_attention}
    if HAS_MMCV:
        baselines["mmcv"] = _compute_mmcv_attention
    for backward, passes in ((False, "forward"), (True, "forward and backward")):
        seconds = measure_attention_seconds(deformable_attention, backward)
        workload = f"deformable attention, {token_count} queries, batch {ATTENTION_BATCH}, {passes}"
        for baseline, op in baselines.items():
            yield BenchmarkResult(workload, seconds, baseline, measure_attention_seconds(op, backward))


def _compute_mmcv_attention(
    values: torch.Tensor, samples: torch.Tensor, frames: torch.Tensor, shapes: list
) -> torch.Tensor:
    from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

    sizes = torch.tensor(shapes, device=DEVICE)
    level_starts = sizes.prod(1).cumsum(0) - sizes.prod(1)
    locations = (frames[:, :, None, :, None, :, 2] + samples[..., :2].float()) / sizes.flip(1)[:, None]
    weights = samples[..., 2].float().flatten(3).softmax(-1).view(samples.shape[:-1])
    return MultiScaleDeformableAttnFunction.apply(values.float(), sizes, level_starts, locations, weights, 64)
