"""Benchmarks models with random weights on 1024 px tiles, against Deformable DETR and YOLO-OBB.

The benchmark model is the paper's R50 with 6 + 6 layers, at 900 to 600 queries as the baseline has 900.
"""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import instantiate
from detectron2.structures import Instances

from benchmarks.timing import BenchmarkResult
from benchmarks.workloads import DEVICE, TILE_SIZE, measure_device_seconds, sample_tile_boxes
from d2q.engine.launch import TrainingJob
from d2q.engine.runner import build_optimizer
from d2q.engine.training.step import TrainingStep
from d2q.inference.backends.pytorch import TorchNetwork
from d2q.runtime.devices import autocast, get_amp_dtype

ON_GPU = DEVICE == "cuda"
TIMING_OPTIONS = dict(repeat_count=20, warmup_count=5) if ON_GPU else dict(repeat_count=2, warmup_count=1)
BENCHMARK_OVERRIDES = ["model.first_queries=900", "model.last_queries=600"]
DETR_NAME = "Transformers' Deformable DETR"


def run_benchmarks(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    detr_seconds = _measure_detr_inference()
    for cuda_graphs in (False, True) if ON_GPU else (False,):
        suffix = ", compiled, CUDA graphs" * cuda_graphs
        seconds = measure_inference_seconds("r50_dota10", BENCHMARK_OVERRIDES, 1, cuda_graphs)
        workload = f"benchmark model, inference, batch 1{suffix}"
        yield BenchmarkResult(workload, seconds, DETR_NAME, detr_seconds)
        seconds = measure_inference_seconds("r50_dota10", [], 1, cuda_graphs)
        yield BenchmarkResult(f"the same at 2,000 to 1,000 queries{suffix}", seconds)
        batch_size = 8 if ON_GPU else 1
        yolo_seconds = _measure_yolo_inference(batch_size)
        for name in ("base", "fast"):
            seconds = measure_inference_seconds(name, [], batch_size, cuda_graphs)
            workload = f"{name}, inference, batch {batch_size}{suffix}"
            yield BenchmarkResult(workload, seconds, "YOLO26x-OBB", yolo_seconds)
        if not ON_GPU and get_amp_dtype(torch.device("cpu")):
            seconds = measure_inference_seconds("base", [], 1, cuda_graphs, mixed_precision=True)
            yield BenchmarkResult("base, inference, batch 1, bf16", seconds)
        for batch_size in (1, 4) if ON_GPU else (1,):
            boxes = sample_tile_boxes(data_directory, 100)
            workload = f"benchmark model, training step, 100 objects, batch {batch_size}{suffix}"
            seconds = measure_step_seconds("r50_dota10", BENCHMARK_OVERRIDES, boxes, batch_size, cuda_graphs)
            workload += f" ({torch.cuda.max_memory_allocated() / 2**30:.1f} GiB)" if ON_GPU else ""
            yield BenchmarkResult(workload, seconds, DETR_NAME, _measure_detr_step(boxes, batch_size))
        boxes = sample_tile_boxes(data_directory, 2000)
        seconds = measure_step_seconds("r50_dota10", [], boxes, 1, cuda_graphs)
        yield BenchmarkResult(f"training step, 2,000 objects and queries{suffix}", seconds)


def _build_config(name: str, overrides: list[str]) -> Any:
    if name != "tiny":  # avoids downloading pretrained weights
        overrides = ["model.backbone.pretrained=false", "model.backbone.norm=frozen", *overrides]
    return TrainingJob(name, overrides).config


def measure_inference_seconds(
    name: str,
    overrides: list[str],
    batch_size: int,
    compiled: bool,
    mixed_precision: bool | None = None,
    tile_size: int = TILE_SIZE,
) -> float:
    """Time one batch of the config `name`. On a GPU, `compiled` also enables CUDA graphs."""
    model = instantiate(_build_config(name, overrides).model)
    network = TorchNetwork(
        model.network, model.card, DEVICE, mixed_precision, compiled=compiled, cuda_graphs=compiled
    )
    network.batch_size = batch_size
    tiles = np.random.default_rng(0).integers(256, size=(batch_size, tile_size, tile_size, 3), dtype=np.uint8)
    seconds = measure_device_seconds(lambda: network(tiles), **TIMING_OPTIONS)
    assert bool(network.compiled_forward) == compiled, "compilation fell back to eager mode"
    return seconds


def measure_step_seconds(
    name: str,
    overrides: list[str],
    boxes: torch.Tensor,
    batch_size: int,
    cuda_graphs: bool,
    tile_size: int = TILE_SIZE,
) -> float:
    """Time one step as in `train_net.py`: with AMP if the device supports it, and compiled on a GPU."""
    config = _build_config(name, overrides)
    model = instantiate(config.model).to(DEVICE)
    if ON_GPU:
        torch.backends.cudnn.benchmark = True
        torch.cuda.reset_peak_memory_stats()
    optimizer, dtype = build_optimizer(config, model), get_amp_dtype(model.device)
    step = TrainingStep(model, optimizer, 0.1, dtype, compiled=ON_GPU, cuda_graphs=cuda_graphs and ON_GPU)
    labels = torch.randint(15, (len(boxes),))
    instances = Instances((tile_size, tile_size), gt_corners=boxes, gt_classes=labels)
    image = torch.randint(256, (tile_size, tile_size, 3), dtype=torch.uint8).permute(2, 0, 1)
    tensors = model.collate_inputs([{"image": image, "instances": instances}] * batch_size)
    tensors = {name: tensor.pin_memory() if ON_GPU else tensor for name, tensor in tensors.items()}
    seconds = measure_device_seconds(lambda: step(tensors), **TIMING_OPTIONS)
    assert bool(step.compiled_function) == ON_GPU, "compilation fell back to eager mode"
    return seconds


def _build_detr() -> Any:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone, num_labels=15, num_queries=900, two_stage=True, two_stage_num_proposals=900,
        with_box_refine=True, auxiliary_loss=True, dropout=0.0, disable_custom_kernels=True,
    )  # fmt: skip
    return transformers.DeformableDetrForObjectDetection(config).to(DEVICE)


def _measure_detr_inference() -> float | None:
    if not importlib.util.find_spec("transformers"):
        return None
    model, images = _build_detr().eval(), torch.randn(1, 3, TILE_SIZE, TILE_SIZE, device=DEVICE)
    with torch.inference_mode(), autocast(images.device, get_amp_dtype(images.device) if ON_GPU else None):
        return measure_device_seconds(lambda: model(images), **TIMING_OPTIONS)


def _measure_detr_step(boxes: torch.Tensor, batch_size: int) -> float | None:
    if not importlib.util.find_spec("transformers"):
        return None
    model, images = _build_detr().train(), torch.randn(batch_size, 3, TILE_SIZE, TILE_SIZE, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    cxcywh = torch.cat([boxes.mean(1), boxes.amax(1) - boxes.amin(1)], dim=1).to(DEVICE) / TILE_SIZE
    labels = [{"boxes": cxcywh, "class_labels": torch.randint(15, (len(boxes),), device=DEVICE)}] * batch_size

    def run_step() -> None:
        with autocast(images.device, get_amp_dtype(images.device)):
            loss = model(images, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return measure_device_seconds(run_step, **TIMING_OPTIONS)


def _measure_yolo_inference(batch_size: int) -> float | None:
    if not importlib.util.find_spec("ultralytics"):
        return None
    from ultralytics.nn.tasks import OBBModel, yaml_model_load

    dtype = torch.float16 if ON_GPU else torch.float32
    model = OBBModel(yaml_model_load("yolo26x-obb.yaml") | {"nc": 15}, verbose=False)
    model = model.eval().fuse(verbose=False).to(DEVICE, dtype)
    images = torch.rand(batch_size, 3, TILE_SIZE, TILE_SIZE, device=DEVICE, dtype=dtype)
    with torch.inference_mode():
        return measure_device_seconds(lambda: model(images), **TIMING_OPTIONS)
