"""Selecting the `Task` of a config."""

from typing import Any

from detectron2.config import instantiate
from omegaconf import DictConfig

from d2q.engine.detection.task import DatasetDetectionTask, DetectionTask
from d2q.engine.sources import DataSource
from d2q.engine.training.meta_arch import MetaArch
from d2q.engine.training.task import Task


class MatchingTask(Task[MetaArch]):
    """Trains the keypoint matcher, whose config does not depend on its data or its checkpoints."""


def build_task(config: DictConfig) -> Task[Any]:
    if isinstance(instantiate(config.get("data")), DataSource):
        return DatasetDetectionTask(config)
    return DetectionTask(config) if "card" in config.model.keys() else MatchingTask(config)  # noqa: SIM118
