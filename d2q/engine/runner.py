"""A training or evaluation run on one rank."""

import copy
import logging
import os
import time
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.engine import HookBase, default_writers, hooks
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig, ListConfig

from d2q.engine import run_directory
from d2q.engine.tasks import build_task
from d2q.engine.training import checkpoints
from d2q.engine.training.callbacks import Callbacks, open_callbacks
from d2q.engine.training.data_loader import get_crop_schedule, get_dataset_and_mapper
from d2q.engine.training.evaluation import EvaluationResults, build_validator, evaluate_and_report
from d2q.engine.training.hooks import CheckpointHook, ProgressBarHook, SampleVisualizationHook, ValidationHook
from d2q.engine.training.meta_arch import MetaArch
from d2q.engine.training.rank_consistency import check_same_config, check_same_values
from d2q.engine.training.run_length import Pace, ValidationSchedule, resolve_max_iter
from d2q.engine.training.step import TrainingStep
from d2q.engine.training.task import Task
from d2q.engine.training.trainer import DynamicLRMultiplier, ModelEma, Trainer
from d2q.errors import UserError
from d2q.progress import console
from d2q.runtime.devices import choose_device, configure_malloc, get_amp_dtype
from d2q.serialization.detector import format_custom_code
from d2q.serialization.metadata import read_model_metadata
from d2q.serialization.saved_model import SavedModel, read_checkpoint

logger = logging.getLogger(__name__)

MODEL_FILE_NAME = "model.safetensors"
MIN_ITERATIONS_FOR_COMPILATION, MIN_MINUTES_FOR_COMPILATION = 3000, 10


def run_evaluation(config: DictConfig, resume: bool) -> None:
    """Evaluate `train.init_checkpoint`, or the last checkpoint if that is unset or `resume` is true."""
    directory, init_checkpoint = Path(config.train.output_dir), config.train.init_checkpoint
    last_checkpoint = checkpoints.find_last_checkpoint(directory)
    location = (last_checkpoint or init_checkpoint) if resume else (init_checkpoint or last_checkpoint)
    if not location:
        raise UserError(f"there is no checkpoint to evaluate in {directory}; set train.init_checkpoint=FILE")
    saved = checkpoints.load_checkpoint(location)
    with _enter_run_environment(config, directory):
        task = build_task(config)
        task.resolve_evaluation_config(saved)
        model = _build_model(config)
        task.load_weights(model, saved)
        logger.info("Evaluating %s", location)
        evaluate_and_report(config, model, instantiate(config.dataloader.test), str(location))


def run_training(
    config: DictConfig,
    resume: bool,
    extra_hooks: Sequence[HookBase] = (),
    extra_writers: Sequence[EventWriter] = (),
) -> None:
    """Train, save the model file and evaluate it. With `resume`, continue from any last checkpoint."""
    directory, start_time = Path(config.train.output_dir), time.monotonic()
    if not resume:
        run_directory.check_directory_unused(directory)
    with (
        _enter_run_environment(config, directory),
        run_directory.lock_run_directory(directory),
        open_callbacks(config.train, extra_hooks, extra_writers) as callbacks,
    ):
        comm.synchronize()  # until the lock is held, a previous run may still be writing a checkpoint
        last_checkpoint = checkpoints.find_last_checkpoint(directory) if resume else None
        if len(set(comm.all_gather(last_checkpoint and last_checkpoint.name))) > 1:
            raise UserError(
                f"the machines see different checkpoints in {directory}; copy machine 0's to the others"
            )
        run_directory.save_config(config, directory, is_resolved=False)
        trainer, test_loader = _build_trainer(build_task(config), last_checkpoint, start_time, callbacks)
        run_directory.save_config(config, directory, is_resolved=True)
        trainer.train(trainer.start_iter, trainer.max_iter)
        trainer.ema.swap_weights()
        results = _finalize_training(config, trainer, test_loader, directory)
        if callbacks.writer_hook:
            callbacks.writer_hook.write_final_results(results)


def build_optimizer(config: DictConfig, model: MetaArch) -> torch.optim.Optimizer:
    optimizer_config = copy.deepcopy(config).optimizer
    optimizer_config.params.model = model
    optimizer = instantiate(optimizer_config)
    for group in [optimizer.defaults, *optimizer.param_groups]:  # `weights_only` cannot load a ListConfig
        group.update({key: tuple(value) for key, value in group.items() if isinstance(value, ListConfig)})
    return optimizer


@contextmanager
def _enter_run_environment(config: DictConfig, directory: Path) -> Iterator[None]:
    check_same_config(config)
    directory.mkdir(parents=True, exist_ok=True)
    has_progress_bar = config.train.progress_bar and console.is_terminal
    with run_directory.redirect_logging(directory, show_metrics=not has_progress_bar):
        _configure_device(config)
        yield


def _configure_device(config: DictConfig) -> None:
    device = choose_device(config.train.device)
    if device.type != "cuda":
        configure_malloc()
        return
    if device.index is not None and comm.get_world_size() > 1:
        raise UserError(
            f"train.device={device} names one GPU for several ranks; "
            "set train.device=cuda and select GPUs with CUDA_VISIBLE_DEVICES"
        )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # leave the cores to the data loader workers and the other ranks
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if config.train.amp.enabled else "highest")


def _build_model(config: DictConfig) -> MetaArch:
    seed_all_rng(max(config.train.seed, 0))  # one seed for all ranks, for equal initial weights
    return instantiate(config.model).to(choose_device(config.train.device))


def _build_trainer(
    task: Task[Any], last_checkpoint: Path | None, start_time: float, callbacks: Callbacks
) -> tuple[Trainer, Any]:
    """Return the trainer and the test loader. Config errors raise here, before the run writes any result."""
    config, train, is_resumed = task.config, task.config.train, last_checkpoint is not None
    location = last_checkpoint or train.init_checkpoint
    saved = checkpoints.load_checkpoint(location) if location else SavedModel()
    state = saved.training_state if is_resumed else {}
    train.seed, start_iter = state.get("seed", train.seed), state.get("iteration", -1) + 1
    if train.seed is None or train.seed < 0:
        train.seed = int(comm.shared_random_seed())
    extra_state = {"seed": train.seed} | task.resolve_training_config(saved, is_resumed)

    config.dataloader.train.seed = train.seed
    loader_config = {**config.dataloader.train, "start_iter": start_iter}
    if loader_config.get("num_workers", 0) is None and choose_device(train.device).type == "cpu":
        loader_config["num_workers"] = 0  # the training step uses every core
    loader = instantiate(loader_config)
    max_iter, minutes = resolve_max_iter(config, loader, state)
    test_loader = instantiate(config.dataloader.test)
    check_same_config(config)  # it now holds each rank's estimates from its copy of the data

    model = _build_model(config)
    (task.load_weights if is_resumed else task.load_initial_weights)(model, saved)
    logger.info(
        "Training %.1f M parameters for %s, in batches of %d, on %s",
        sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) / 1e6,
        f"{minutes:g} minutes" if minutes else f"{max_iter} iterations",
        config.dataloader.train.total_batch_size,
        model.device,
    )
    is_long_run = (
        minutes >= MIN_MINUTES_FOR_COMPILATION
        if minutes
        else max_iter - start_iter >= MIN_ITERATIONS_FOR_COMPILATION
    )
    ema, step = ModelEma(model, train.average_decay), _build_training_step(config, model, is_long_run)
    trainer = Trainer(step, loader, ema, train.seed, train.log_period)
    trainer.start_iter, trainer.max_iter = start_iter, max_iter
    trainer.register_hooks(_build_hooks(task, trainer, extra_state, minutes, start_time, callbacks))
    task.prepare_training(model, saved, is_resumed)
    if is_resumed:
        trainer.load_state_dict(state["trainer"])
        logger.info("Resuming from %s, at iteration %d", location, start_iter)
    return trainer, test_loader


def _build_training_step(config: DictConfig, model: MetaArch, is_long_run: bool) -> TrainingStep:
    train, is_cuda = config.train, model.device.type == "cuda"
    has_triton = is_cuda and torch.cuda.get_device_capability(model.device) >= (8, 0)
    is_compiled = bool(model.get_compilable_modules()) and (
        has_triton and is_long_run if train.compile is None else train.compile
    )
    if is_compiled:
        logger.info("Compiling the model during the first steps; train.compile=false skips this")
    return TrainingStep(
        model,
        build_optimizer(config, model),
        train.clip_norm,
        get_amp_dtype(model.device) if train.amp.enabled else None,
        train.micro_batch_size,
        is_compiled,
        train.cuda_graphs and is_cuda,
    )


def _build_hooks(
    task: Task[Any],
    trainer: Trainer,
    extra_state: dict[str, Any],
    minutes: float | None,
    start_time: float,
    callbacks: Callbacks,
) -> list[HookBase | None]:
    train, model, is_main = task.config.train, trainer.model, comm.is_main_process()
    directory, validation_task = Path(train.output_dir), task.build_validation_task()
    validate = partial(build_validator(validation_task.config), model)
    task.check_evaluation_data(validation_task)
    validation_cost = validation_task.estimate_evaluation_cost(model)
    schedule = ValidationSchedule(
        train.eval_period, train.keep_best, validation_cost, task.is_validation_required()
    )
    final_cost = task.estimate_evaluation_cost(model)
    dataset, _ = get_dataset_and_mapper(trainer.loader)
    sample_count = len(dataset) if isinstance(dataset, Sized) else None
    check_same_values({"the training sample count": sample_count, "the validation schedule": tuple(schedule)})
    best_model_path = directory / MODEL_FILE_NAME if train.keep_best else None
    checkpointer = checkpoints.AtomicCheckpointer(model, str(directory), trainer=trainer)
    return [
        hooks.IterationTimer(),
        Pace(minutes, start_time, schedule, final_cost, get_crop_schedule(trainer.loader))
        if minutes
        else None,
        hooks.LRScheduler(scheduler=DynamicLRMultiplier(trainer, instantiate(task.config.lr_multiplier))),
        ValidationHook(validate, schedule, best_model_path, validation_task.estimate_metric_standard_error()),
        *task.build_hooks(trainer),
        *callbacks.hooks,
        callbacks.writer_hook,
        hooks.PeriodicWriter(default_writers(str(directory), train.max_iter), train.log_period)
        if is_main
        else None,
        CheckpointHook(checkpointer, extra_state, train.checkpointer.period, train.checkpointer.max_to_keep),
        SampleVisualizationHook(directory / "samples.jpg") if is_main and not trainer.start_iter else None,
        ProgressBarHook() if is_main and train.progress_bar else None,
    ]


def _finalize_training(
    config: DictConfig, trainer: Trainer, test_loader: Any, directory: Path
) -> EvaluationResults:
    """Evaluate the run's model file: the best model on validation if one was saved, or else the last."""
    model, path, is_main = trainer.model, directory / MODEL_FILE_NAME, comm.is_main_process()
    if best := comm.all_gather(trainer.best_validation)[0]:
        model.restore_saved_model(comm.all_gather(read_checkpoint(path) if is_main else None)[0])
        logger.info(
            "Keeping the model after %d iterations, the best on validation", best.get("iterations", 0)
        )
    elif is_main:
        model.save_model_file(path)
    if is_main and "custom_code" in (metadata := read_model_metadata(path)):
        message = "The model %s, so predict, eval and export need --trust-config %s"
        logger.info(message, format_custom_code(metadata), directory / "config.yaml")
    if test_loader is None:
        return {}
    previous_metadata = getattr(model, "card", None)
    results = evaluate_and_report(config, model, test_loader, str(path), trainer.max_iter - 1)
    if is_main and not best and getattr(model, "card", None) != previous_metadata:  # calibrated thresholds
        model.save_model_file(path)
        checkpoints.update_checkpoint_metadata(directory, model.get_metadata())
    return results
