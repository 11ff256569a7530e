"""Training hooks: checkpointing, validation, sample visualization and the progress bar."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from torch import distributed

from d2q.data.raster.writers import write_jpeg
from d2q.distributed import create_process_group, handle_stop_signals
from d2q.engine.training.checkpoints import FINAL_CHECKPOINT_NAME, AtomicCheckpointer
from d2q.engine.training.run_length import ValidationSchedule
from d2q.progress import create_progress_bar
from d2q.visualization import Image, make_image_grid

logger = logging.getLogger(__name__)

SELECTION_METRIC = "rotated/AP50:95"


class CheckpointHook(HookBase):
    """Saves a checkpoint every `period` steps, at the end, and on SIGINT or SIGTERM to any rank."""

    def __init__(
        self,
        checkpointer: AtomicCheckpointer,
        extra_state: dict[str, Any],
        period: int,
        max_to_keep: int | None,
    ) -> None:
        self.checkpointer = checkpointer
        self.extra_state = extra_state
        self.period = period
        self.max_to_keep = max_to_keep
        self.received_signal = 0

    def before_train(self) -> None:
        # Gloo, so that all-reducing the stop signal does not synchronize with the GPU.
        self.cpu_group = create_process_group(backend="gloo") if comm.get_world_size() > 1 else None
        self.exit_stack = ExitStack()
        self.exit_stack.enter_context(handle_stop_signals(self._record_signal))

    def after_train(self) -> None:
        self.exit_stack.close()

    def _record_signal(self, signal_number: int, _: FrameType | None) -> None:
        self.received_signal = signal_number

    def after_step(self) -> None:
        trainer, stop_signal = self.trainer, torch.tensor(self.received_signal)
        if self.cpu_group is not None:
            distributed.all_reduce(stop_signal, distributed.ReduceOp.MAX, self.cpu_group)
        is_last_step = trainer.iter + 1 == trainer.max_iter
        if stop_signal or is_last_step or (self.period and (trainer.iter + 1) % self.period == 0):
            trainer.flush_metrics()
            name = FINAL_CHECKPOINT_NAME if is_last_step else f"model_{trainer.iter:07d}"
            with trainer.ema.apply_ema_weights():
                self.checkpointer.save(name, iteration=trainer.iter, **self.extra_state)
            self.checkpointer.prune_checkpoints(self.max_to_keep)
        if stop_signal:
            comm.synchronize()  # if a rank exited first, the launcher would kill rank 0 while it saves
            logger.info("Stopped and saved after iteration %d; continue with --resume", trainer.iter)
            raise SystemExit(128 + int(stop_signal))


class ValidationHook(HookBase):
    """Evaluates the EMA weights on `schedule`, and saves the best model to `best_model_path`, if set.

    The metric is AP50:95, or else the first result. A later model replaces the saved one if its value is at
    least `best value - metric_tolerance`. Unlike Detectron2's `EvalHook`, it does not run after an exception.
    """

    def __init__(
        self,
        evaluate: Callable[[int], dict[str, Any]],
        schedule: ValidationSchedule,
        best_model_path: Path | None,
        metric_tolerance: float,
    ) -> None:
        self.evaluate = evaluate
        self.schedule = schedule
        self.best_model_path = best_model_path
        self.metric_tolerance = metric_tolerance

    def before_train(self) -> None:
        self.validation_count = self.schedule.count_due_validations(
            self.trainer.start_iter, self.trainer.max_iter
        )
        self.has_best_model = bool(comm.all_gather(self.trainer.best_validation)[0])

    def after_step(self) -> None:
        trainer, completed_steps = self.trainer, self.trainer.iter + 1
        due_count = self.schedule.count_due_validations(completed_steps, trainer.max_iter)
        # A time budget moves the schedule, but the final model must still be compared with a saved one.
        needs_final_comparison = completed_steps == trainer.max_iter and self.has_best_model
        if due_count <= self.validation_count and not needs_final_comparison:
            return
        self.validation_count, self.has_best_model = due_count, bool(self.best_model_path)
        with trainer.ema.apply_ema_weights():
            results = flatten_results_dict(self.evaluate(trainer.iter))
            if results:
                trainer.storage.put_scalars(**results, smoothing_hint=False)
                summary = ", ".join(f"{key.rpartition('/')[2]} {value:.2f}" for key, value in results.items())
                logger.info("After %d iterations: %s", completed_steps, summary)
            metric = SELECTION_METRIC if SELECTION_METRIC in results else next(iter(results), "")
            best_metric_value = metric_value = float(results.get(metric, 0))
            if trainer.best_validation.get("metric") == metric:
                best_metric_value = max(metric_value, trainer.best_validation["score"])
            is_best = metric_value >= best_metric_value - self.metric_tolerance
            if is_best and self.best_model_path and comm.is_main_process():
                trainer.model.save_model_file(self.best_model_path)
                trainer.best_validation = dict(
                    metric=metric, score=best_metric_value, iterations=completed_steps
                )
        comm.synchronize()


class SampleVisualizationHook(HookBase):
    """Writes an image grid of the first augmented training samples, with their ground truth, to `path`."""

    COLUMN_COUNT, SAMPLE_COUNT, MAX_IMAGE_SIZE = 4, 16, 512  # larger samples are downscaled, in px

    def __init__(self, path: Path) -> None:
        self.path, self.is_done = path, False
        self.images: list[Image] = []

    def after_step(self) -> None:
        if self.is_done:
            return
        trainer = self.trainer
        self.images += islice(trainer.model.draw_samples(trainer.batch), self.SAMPLE_COUNT - len(self.images))
        self.is_done = len(self.images) in (0, self.SAMPLE_COUNT) or trainer.iter + 1 == trainer.max_iter
        if self.is_done and self.images:
            write_jpeg(self.path, make_image_grid(self.images, self.COLUMN_COUNT, self.MAX_IMAGE_SIZE))


class ProgressBarHook(HookBase):
    def before_train(self) -> None:
        self.bar = create_progress_bar()
        self.task = self.bar.add_task(
            "Training", total=self.trainer.max_iter, completed=self.trainer.start_iter
        )
        self.bar.start()

    def after_step(self) -> None:
        self.bar.update(self.task, advance=1, total=self.trainer.max_iter)
        if losses := self.trainer.storage.histories().get("total_loss"):
            self.bar.update(self.task, description=f"Training, loss {losses.median(20):.2f}")

    def after_train(self) -> None:
        self.bar.stop()
