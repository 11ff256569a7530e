"""From image files and directories to an output directory, on one rank or on several."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from d2q.distributed import SINGLE_PROCESS, DistributedContext
from d2q.filesystem.output_directory import OutputDirectory
from d2q.inference.batch.catalog import LoadedModel
from d2q.inference.batch.coordinator import PredictionCoordinator, PredictionSummary, RangeResult
from d2q.inference.batch.inputs import PredictionOptions, list_images
from d2q.inference.batch.planning import PredictionJob, Shard, WindowRange
from d2q.inference.batch.remote_context import complete_truncated_objects
from d2q.inference.detector import Detector
from d2q.inference.image_task import ImageTask
from d2q.progress import create_progress_bar

type Round = list[tuple[WindowRange, RangeResult]]  # the results of one shard from each rank


def predict_files(
    model: LoadedModel,
    paths: Sequence[Path],
    options: PredictionOptions,
    ranks: DistributedContext = SINGLE_PROCESS,
) -> PredictionSummary | None:
    """Detect objects in image files and directories. An image that fails is logged, and stops no other.

    The first rank plans and writes, and only it returns a summary.
    """
    detector = model.detector
    scales = detector.resolve_scales(options.min_score, options.scales, options.gsd)
    options = replace(options, scales=scales, classes=detector.classes, max_tile_size=detector.max_tile_size)
    if ranks.rank:
        while shards := ranks.broadcast_object(None):
            deque(_run_rounds(detector, shards, options, ranks), maxlen=0)
        return None
    image_paths = list_images(paths)
    with (
        OutputDirectory(options.output_directory, "predict", options.overwrite) as directory,
        ThreadPoolExecutor(1) as executor,
    ):
        coordinator = PredictionCoordinator(model, options, image_paths, directory)
        while shards := ranks.broadcast_object(coordinator.plan_shards()):
            window_count = sum(stop - start for shard in shards for _, start, stop in shard)
            with closing(_run_rounds(detector, shards, options, ranks)) as rounds:
                _save_rounds(rounds, window_count, coordinator, executor)
        return executor.submit(coordinator.write_outputs).result()  # Ctrl-C interrupts only the main thread


def _save_rounds(
    rounds: Generator[Round, None, None],
    window_count: int,
    coordinator: PredictionCoordinator,
    executor: Executor,
) -> None:
    """`executor` merges and saves one round while the network works on the next."""
    with create_progress_bar() as bar:
        task = bar.add_task("Tiles", total=window_count)
        saving: Future[None] = executor.submit(lambda: None)
        for results in rounds:
            saving.result()
            saving = executor.submit(coordinator.save_results, results)
            bar.advance(task, sum(stop - start for (_, start, stop), _ in results))
        saving.result()


def _run_rounds(
    detector: Detector, shards: Sequence[Shard], options: PredictionOptions, ranks: DistributedContext
) -> Generator[Round, None, None]:
    """Only the first rank's rounds have results. They end early if a job of several shards fails."""
    min_scores = detector.card.resolve_min_scores(options.min_score)
    tasks = (
        ImageTask(
            job.image,
            detector.card,
            min_scores,
            windows=job.windows[start:stop],
            grid=job.grid,
            ends_batch=job is shard[-1].job,
        )
        for shard in shards[ranks.rank :: ranks.world_size]
        for job, start, stop in shard
    )
    run_inference = partial(detector.run_inference, scales=options.scales or (), gsd=options.gsd)

    def finish_range(job: PredictionJob, task: ImageTask) -> RangeResult:
        task = complete_truncated_objects(job, task, lambda repeated: next(run_inference([repeated])))
        return _get_result(task, job.needs_points)

    with closing(run_inference(tasks)) as finished_tasks:
        for first in range(0, len(shards), ranks.world_size):
            round_shards = shards[first : first + ranks.world_size]
            local_shard = round_shards[ranks.rank] if ranks.rank < len(round_shards) else []
            local_tasks = zip(local_shard, islice(finished_tasks, len(local_shard)), strict=True)
            local_results = [finish_range(item.job, task) for item, task in local_tasks]
            gathered = ranks.gather_objects(local_results)
            results = [
                pair
                for shard, shard_results in zip(round_shards, gathered, strict=False)
                for pair in zip(shard, shard_results, strict=True)
            ]
            yield results
            if ranks.broadcast_object(
                any(isinstance(result, str) and not item.is_last for item, result in results)
            ):
                return


def _get_result(task: ImageTask, needs_points: bool) -> RangeResult:
    if task.error:
        return str(task.error)
    result = task.tile_detections
    if needs_points:
        return result
    return result._replace(
        detections_per_tile=[replace(tile, points=None) for tile in result.detections_per_tile]
    )
