"""The training loop, the exponential moving average (EMA) of the weights, and the LR scheduler."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from detectron2.engine import TrainerBase
from detectron2.solver import LRMultiplier
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.common.param_scheduler import ParamScheduler
from torch import Tensor, nn

from d2q.engine.training.data_loader import iterate_collated_batches
from d2q.engine.training.meta_arch import BatchedInputs
from d2q.engine.training.step import TrainingStep
from d2q.errors import UserError

logger = logging.getLogger(__name__)

MAX_NONFINITE_STEPS = 20  # consecutive


class ModelEma:
    """EMA of the trainable parameters and BatchNorm statistics, used for evaluation and saving.

    The effective decay is `min(decay, iteration / (iteration + 10))`. A `decay` of 0 disables the EMA.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.model_weights: list[Tensor] = []
        if decay:
            self.model_weights += [weight.data for weight in model.parameters() if weight.requires_grad]
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d) and module.training:
                    self.model_weights += filter(Tensor.is_floating_point, module.buffers())
        self.ema_weights = [weight.clone() for weight in self.model_weights]

    def update_weights(self, iteration: int) -> None:
        if self.model_weights:
            momentum = max(1 - self.decay, 10 / (10 + iteration))
            torch._foreach_lerp_(self.ema_weights, self.model_weights, momentum)

    def swap_weights(self) -> None:
        for model_weight, ema_weight in zip(self.model_weights, self.ema_weights, strict=True):
            temporary = model_weight.clone()
            model_weight.copy_(ema_weight)
            ema_weight.copy_(temporary)

    @contextmanager
    def apply_ema_weights(self) -> Iterator[None]:
        """Temporarily swap: the model holds the EMA, and `ema_weights` holds the training weights."""
        self.swap_weights()
        try:
            yield
        finally:
            self.swap_weights()

    def load_weights(self, weights: list[Tensor]) -> None:
        """Resume from the training `weights`. The model must hold the EMA weights when this is called."""
        for ema_weight, weight in zip(self.ema_weights, weights, strict=False):
            ema_weight.copy_(weight)
        self.swap_weights()


class Trainer(TrainerBase):
    """Runs steps without host-device sync. Metrics are copied and checked every `log_period` steps."""

    def __init__(
        self, step: TrainingStep, loader: Iterable[BatchedInputs], ema: ModelEma, seed: int, log_period: int
    ) -> None:
        super().__init__()
        self.step, self.ema, self.seed, self.log_period = step, ema, seed, log_period
        self.model, self.optimizer = step.model.train(), step.optimizer
        self.loader = loader
        self.pending_metrics: list[tuple[int, str, Tensor]] = []
        self.nonfinite_step_count = 0
        self.best_validation: dict[str, Any] = {}  # keys: "metric", "score", "iterations"

    def train(self, start_iter: int, max_iter: int) -> None:
        """Like `TrainerBase.train`, except that hooks may change `max_iter`.

        Every hook whose `before_train` returned gets its `after_train`, even if another hook raises.
        """
        self.iter = self.start_iter = start_iter
        self.max_iter = max_iter
        self.restart_data_loader(start_iter)
        started_hooks = []
        with EventStorage(start_iter) as self.storage, ExitStack() as cleanup:
            try:
                for hook in self._hooks:
                    hook.before_train()
                    started_hooks.append(hook)
                while self.iter < self.max_iter:
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    self.iter += 1
            finally:
                self.storage.iter = self.iter
                cleanup.callback(self.batches.close)  # stops the workers
                for hook in reversed(started_hooks):
                    cleanup.callback(hook.after_train)

    def restart_data_loader(self, iteration: int) -> None:
        """Call after changing the dataset or mapper: workers hold copies of both, and prefetch batches."""
        self.batches = iterate_collated_batches(self.loader, self.model, iteration)

    def run_step(self) -> None:
        start = time.perf_counter()
        self.batch, file_names = next(self.batches)
        self.storage.put_scalar("data_time", time.perf_counter() - start)
        # Seeded per iteration, so that checkpoints need no RNG state.
        seed_sequence = np.random.SeedSequence([self.seed, self.iter, comm.get_rank()])
        torch.manual_seed(seed_sequence.generate_state(1)[0])
        self.pending_metrics.append((self.iter, file_names, self.step(self.batch)))
        self.ema.update_weights(self.iter)
        if (self.iter + 1) % self.log_period == 0 or self.iter + 1 == self.max_iter:
            self.flush_metrics()

    def flush_metrics(self) -> None:
        """Log the losses and any skipped steps. All ranks must call this together."""
        if not self.pending_metrics:
            return
        pending, self.pending_metrics = self.pending_metrics, []
        results = torch.stack([result for *_, result in pending]).tolist()
        for (iteration, file_names, _), (norm, *losses) in zip(pending, results, strict=True):
            if np.isfinite(norm):
                self.nonfinite_step_count = 0
                named_losses = dict(zip(self.step.loss_names, losses, strict=True))
                self.storage.put_scalars(total_loss=sum(losses), grad_norm=norm, **named_losses)
                continue
            self.nonfinite_step_count += 1
            logger.warning(
                "Skipped iteration %d: the loss or gradient is not finite on %s",
                iteration,
                ", ".join(comm.all_gather(file_names)),
            )
            if self.nonfinite_step_count >= MAX_NONFINITE_STEPS:
                raise UserError(
                    f"the loss or gradient was not finite for {MAX_NONFINITE_STEPS} consecutive iterations, "
                    f"up to {iteration}. Lower optimizer.lr or set train.amp.enabled=false."
                )

    def state_dict(self) -> dict[str, Any]:
        """Call inside `apply_ema_weights`, where `ema_weights` holds the training weights."""
        return super().state_dict() | {
            "optimizer": self.optimizer.state_dict(),
            "trained_weights": self.ema.ema_weights,
            "loss_scale": self.step.loss_scale,
            "best": self.best_validation,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.optimizer.load_state_dict(state_dict["optimizer"])
        self.ema.load_weights(state_dict["trained_weights"])
        self.step.loss_scale.copy_(state_dict["loss_scale"])
        self.best_validation = state_dict["best"]


class DynamicLRMultiplier(LRMultiplier):
    """An `LRMultiplier` that reads `trainer.max_iter` at every step, since a time budget changes it."""

    def __init__(self, trainer: Trainer, multiplier: ParamScheduler) -> None:
        self.trainer, self.multiplier = trainer, multiplier
        super().__init__(trainer.optimizer, multiplier, trainer.max_iter)

    def get_lr(self) -> list[float]:
        factor = self.multiplier(min(self.last_epoch, self.trainer.max_iter - 1) / self.trainer.max_iter)
        return [lr * factor for lr in self.base_lrs]
