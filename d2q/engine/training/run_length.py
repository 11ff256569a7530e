"""Resolves `max_iter` from iterations, epochs or a time budget, and schedules validation."""

import math
import time
from statistics import fmean, median
from typing import Any, NamedTuple

from detectron2.engine import HookBase
from detectron2.utils import comm
from omegaconf import DictConfig

from d2q.data.tiling.crop_schedule import CropSchedule
from d2q.engine.training.data_loader import compute_steps_per_epoch, get_crop_schedule
from d2q.errors import UserError

MAX_VALIDATION_COUNT, MIN_VALIDATION_PERIOD = 8, 100  # with `keep_best` and no `eval_period`
VALIDATION_TIME_FRACTION = 0.1
INITIAL_MAX_ITER = 1000  # with a time budget, until a step has been timed
MAX_ITER_FREEZE_FRACTION = 0.8  # of a time-budgeted run, after which `max_iter` is fixed
_TIMING_PERIOD = 20  # iterations between updates of `max_iter`
_MIN_STEPS_FOR_MEAN = 200  # with fewer steps, one compilation would dominate the mean duration


def resolve_max_iter(
    config: DictConfig, loader: Any, training_state: dict[str, Any]
) -> tuple[int, float | None]:
    """Return `max_iter` and the time budget in minutes, if any. With one, `max_iter` is an initial value.

    `training_state` is empty unless resuming. A resumed run keeps its `max_iter`, to be reproducible.
    """
    train, start_iter = config.train, training_state.get("iteration", -1) + 1
    default_length, minutes = train.default_length, train.minutes
    minutes = default_length.get("minutes") if minutes is None and train.epochs is None else minutes
    if train.max_iter is None and minutes is not None:
        if not isinstance(minutes, int | float) or not 0 < minutes < math.inf:
            raise UserError(f"train.minutes must be a positive number, not {minutes}")
        if hook_state := training_state.get("trainer", {}).get("hooks", {}).get(Pace.__qualname__):
            max_iter = round(hook_state["iterations"] * minutes / hook_state["minutes"])
            return max(start_iter, max_iter), minutes
        return start_iter + INITIAL_MAX_ITER, minutes
    if train.max_iter is None:
        epochs = default_length.epochs if train.epochs is None else train.epochs
        total_cost = max(0, epochs) * compute_steps_per_epoch(loader)
        iterations = get_crop_schedule(loader).count_iterations(total_cost)
        if train.epochs is None:
            iterations = min(max(iterations, default_length.least_iterations), default_length.most_iterations)
        train.max_iter = math.ceil(iterations)
    if not isinstance(train.max_iter, int) or train.max_iter < max(1, start_iter):
        raise UserError(f"train.max_iter must be an integer >= {max(1, start_iter)}, not {train.max_iter}")
    return train.max_iter, None


class ValidationSchedule(NamedTuple):
    period: int  # `train.eval_period`; 0 if unset
    keep_best: bool
    cost: float  # of one validation, in training steps
    is_required: bool = False  # validate after the last step, even in a short run

    def count_due_validations(self, completed_steps: int, max_iter: int) -> int:
        """Return the cumulative number of validations due after `completed_steps` of `max_iter` steps."""
        if self.period:  # the final model is always evaluated, so only `keep_best` validates it too
            periodic_count = min(completed_steps, max_iter - 1) // self.period
            return periodic_count + (self.keep_best and completed_steps == max_iter)
        budgeted_count = int(VALIDATION_TIME_FRACTION * max_iter / max(self.cost, 1))
        max_count = min(MAX_VALIDATION_COUNT, max_iter // MIN_VALIDATION_PERIOD, budgeted_count)
        total_count = max(max_count * self.keep_best, self.is_required)
        # Model selection needs at least two validations.
        return completed_steps * total_count // max_iter if total_count > 1 or self.is_required else 0


class Pace(HookBase):
    """Time budget hook: adjusts `trainer.max_iter` so that the run ends `minutes` after `start_time`.

    `start_time` is from `time.monotonic`. Costs are in the units of `CropSchedule`. Checkpoints key the
    hook's state by this class's name.
    """

    def __init__(
        self,
        minutes: float,
        start_time: float,
        validation_schedule: ValidationSchedule,
        final_evaluation_cost: float,
        crop_schedule: CropSchedule,
    ) -> None:
        self.minutes = minutes
        self.start_time = start_time
        self.validation_schedule = validation_schedule
        self.final_evaluation_cost = final_evaluation_cost
        self.crop_schedule, self.crop_size = crop_schedule, 0
        self.step_durations: list[float] = []  # of the steps at the current crop size
        self.total_step_seconds, self.is_max_iter_frozen = 0.0, False

    def before_step(self) -> None:
        self.step_start_time = time.monotonic()

    def after_step(self) -> None:
        if self.is_max_iter_frozen:
            return
        trainer, schedule, now = self.trainer, self.crop_schedule, time.monotonic()
        if (crop_size := schedule.get_size(trainer.iter)) != self.crop_size:
            self.crop_size, self.step_durations = crop_size, []
            return  # the first step at a crop size may include compilation
        self.step_durations.append(now - self.step_start_time)
        self.total_step_seconds += self.step_durations[-1]
        completed_steps, timed_count = trainer.iter + 1, len(self.step_durations)
        # Update after each of the run's first steps, and periodically afterwards.
        if timed_count % _TIMING_PERIOD and (timed_count > _TIMING_PERIOD or crop_size > schedule.sizes[0]):
            return
        # Training steps get at least half of the budget, however long the setup took.
        deadline = self.start_time + 60 * self.minutes
        remaining_seconds = max(deadline - now, 30 * self.minutes - self.total_step_seconds)
        average = median if timed_count < _MIN_STEPS_FOR_MEAN else fmean
        step_seconds = average(self.step_durations[timed_count // 2 :])
        budget = max(0, remaining_seconds) / step_seconds * schedule.compute_step_cost(trainer.iter)
        pending_count = self.validation_schedule.count_due_validations(trainer.max_iter, trainer.max_iter)
        pending_count -= self.validation_schedule.count_due_validations(completed_steps, trainer.max_iter)
        budget -= min(pending_count * self.validation_schedule.cost + self.final_evaluation_cost, budget / 2)
        max_iter = int(schedule.count_iterations(schedule.compute_total_cost(completed_steps) + budget))
        trainer.max_iter = comm.all_gather(max(completed_steps, max_iter))[0]
        self.is_max_iter_frozen = completed_steps >= MAX_ITER_FREEZE_FRACTION * trainer.max_iter

    def state_dict(self) -> dict[str, float]:
        return {"iterations": self.trainer.max_iter, "minutes": self.minutes}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.is_max_iter_frozen = True
