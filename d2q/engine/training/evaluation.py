"""Runs a config's evaluator, during and after training."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from detectron2.config import instantiate
from detectron2.evaluation import DatasetEvaluators, inference_on_dataset
from detectron2.utils import comm
from omegaconf import DictConfig
from torch import distributed
from torch.backends import cudnn
from torch.utils.tensorboard import SummaryWriter

from d2q.engine.training.meta_arch import MetaArch
from d2q.errors import UserError
from d2q.evaluation import DetectionMetrics
from d2q.filesystem.atomic import write_json
from d2q.progress import track_progress
from d2q.runtime.devices import autocast, get_amp_dtype, is_out_of_memory

logger = logging.getLogger(__name__)

EvaluationResults = dict[str, Any]


@runtime_checkable
class CalibratingEvaluator(Protocol):
    """A Detectron2 evaluator that also calibrates score thresholds and writes TensorBoard summaries."""

    metrics: DetectionMetrics | None

    def prepare_evaluation(self, model_name: str, is_training: bool) -> None: ...

    def apply_thresholds(self, model: Any) -> None: ...

    def add_summaries(self, writer: SummaryWriter, iteration: int) -> None: ...


def build_validator(config: DictConfig) -> Callable[[MetaArch, int], EvaluationResults]:
    """Return `validate(model, iteration)` for the config of `Task.build_validation_task`."""
    loader = instantiate(config.dataloader.test)
    instantiate(config.dataloader.evaluator)  # reports invalid arguments before training starts
    return lambda model, iteration: _evaluate_model(config, model, loader, "The model", iteration)[0]


def evaluate_and_report(
    config: DictConfig, model: MetaArch, loader: Any, model_name: str, iteration: int | None = None
) -> EvaluationResults:
    """Evaluate `model`, print the metrics and write them to `eval/scores.json`.

    `iteration` is the last training iteration, or None in an evaluation-only run.
    """
    results, metrics = _evaluate_model(config, model, loader, model_name, iteration)
    if not comm.is_main_process():
        return results
    path = Path(config.train.output_dir, "eval", "scores.json")
    path.unlink(missing_ok=True)  # never leave stale metrics
    if results:
        write_json(path, metrics.to_json() if metrics else results)
        print(metrics.table() if metrics else json.dumps(results, indent=1, default=float), flush=True)
    logger.info("The results are in %s", path.parent)
    return results


def _evaluate_model(
    config: DictConfig, model: MetaArch, loader: Any, model_name: str, iteration: int | None
) -> tuple[EvaluationResults, DetectionMetrics | None]:
    evaluator = instantiate(config.dataloader.evaluator)
    if not isinstance(evaluator, CalibratingEvaluator):
        return _run_inference(config, model, loader, evaluator), None
    evaluator.prepare_evaluation(model_name, is_training=iteration is not None)
    results = _run_inference(config, model, loader, evaluator)
    if iteration is not None and comm.is_main_process():
        evaluator.apply_thresholds(model)
        with SummaryWriter(config.train.output_dir) as writer:
            evaluator.add_summaries(writer, iteration)
    return results, evaluator.metrics


def broadcast_buffers(model: MetaArch) -> None:
    """Copy rank 0's buffers, which are the ones saved, to all ranks. BatchNorm statistics are per rank."""
    if comm.get_world_size() > 1:
        for buffer in model.buffers():
            distributed.broadcast(buffer, 0)


def _run_inference(config: DictConfig, model: MetaArch, loader: Any, evaluator: Any) -> EvaluationResults:
    use_amp = config.train.amp.enabled and model.device.type == "cuda"
    broadcast_buffers(model)
    try:
        with (
            autocast(model.device, get_amp_dtype(model.device) if use_amp else None),
            # Input sizes vary here, and cuDNN would benchmark again for every size.
            cudnn.flags(enabled=cudnn.enabled, benchmark=False, allow_tf32=cudnn.allow_tf32),
        ):
            if not len(loader):
                return _evaluate_empty_shard(evaluator)
            return inference_on_dataset(model, _ProgressLoader(loader), evaluator)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError("out of memory in evaluation; lower data.largest_tile") from None
        raise


class _ProgressLoader:
    """Adds a progress bar to a loader, and keeps the `__len__` that `inference_on_dataset` needs."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return track_progress(self.loader, "Evaluating batches", len(self))


def _evaluate_empty_shard(evaluator: Any) -> EvaluationResults:
    """Join the evaluator's collectives. `inference_on_dataset` divides by zero on an empty loader."""
    evaluator = DatasetEvaluators(evaluator) if isinstance(evaluator, Sequence) else evaluator
    evaluator.reset()
    return evaluator.evaluate() or {}
