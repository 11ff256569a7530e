"""The data and the optimizer settings that both pretrained detectors share."""

from detectron2.config import LazyCall as L
from omegaconf import DictConfig

from d2q.data.tiling.grid import Tiling
from d2q.engine import get_config
from d2q.engine.augmentations import RandomLighting
from d2q.serialization.metadata import ModelMetadata
from projects.Pretraining.datasets import RealImages, SyntheticCrops, SyntheticScenes
from projects.Pretraining.mapper import PretrainingMapper, RandomSensor
from projects.Pretraining.scenes.scene import CLASS_NAMES, HEADING_CLASSES


def load_optional_images(root: str | None, labels: str | None) -> RealImages | None:
    return RealImages(root, labels) if root and labels else None


def build_pretraining_config(base_name: str, crop_size: int) -> DictConfig:
    """Return the config `base_name`, with generated scenes in place of a dataset.

    Real images join them if `train.real_images.root` and `train.real_images.labels` are set.
    """
    config = get_config(base_name)
    model, loader = config.model, config.dataloader.train
    model.card = L(ModelMetadata)(
        class_names=list(CLASS_NAMES),
        heading_classes=list(HEADING_CLASSES),
        tiling=L(Tiling)(size=512, overlap=96),
    )
    model.update(last_queries=200, learns_label_offset=False, training_queries=crop_size // 3)

    config.train.real_images = dict(root=None, labels=None)
    real_images = L(load_optional_images)(
        root="${train.real_images.root}", labels="${train.real_images.labels}"
    )
    scenes = L(SyntheticScenes)(
        side=448,
        uses=24,
        seed="${train.seed}",
        real_images=real_images,
        batch_size="${dataloader.train.total_batch_size}",
    )
    loader.dataset = L(SyntheticCrops)(scenes=scenes, size=crop_size)
    loader.mapper = L(PretrainingMapper)(
        cache=None, placement=loader.mapper.placement, augmentations=[L(RandomSensor)(), L(RandomLighting)()]
    )
    config.dataloader.update(test=None, evaluator=None)  # evaluated on real data, afterwards

    config.optimizer.weight_decay = 0.04
    config.train.update(shipped_start=False, wide_zoom=1.0, plain_finish=0.0, average_decay=0.998)
    return config
