"""The default recipe, with the paper's backbone and dimensions. See docs/architecture.md."""

from detectron2.config import LazyCall as L

from d2q.engine import Muon, build_data_reference, muon_groups
from d2q.engine.augmentations import RandomLighting, RandomPlacement

from .common.data import data, dataloader
from .common.model import model
from .common.schedules import plateau as lr_multiplier
from .common.train import train

model.update(
    own_axes=True,
    fpn=True,
    separable_fpn=True,
    encoder_layers=2,
    first_queries=None,
    training_queries=200,
    translation_invariant=True,
    learns_label_offset=True,
)
model.criterion.update(class_weight=1.0, l1_weight=0.0, giou_weight=2.0, point_weight=1.5, reassign=False)
model.criterion.update(iou_aware=True, shared_boxes=1.0, crowd_damping=0.5)

data.update(crop_size=384, object_sizes=[20, 48], held_share=0.99, queries=None, gsd=None)
dataloader.train.dataset.update(rare_share=1.0, empty_share=0.15, mosaic=1.0, alarm_share=0.15)
dataloader.train.dataset.max_crop_size = 576
dataloader.train.total_batch_size = 16
dataloader.train.mapper.placement = L(RandomPlacement)(rotation=0.5, zoom=1.25)
dataloader.train.mapper.augmentations = [L(RandomLighting)()]

optimizer = L(Muon)(
    params=L(muon_groups)(lr="${..lr}", backbone_lr_factor=0.05, decoder_lr_factor=0.5),
    lr=2e-3,
    betas=(0.9, 0.99),
    weight_decay=0.05,
)
train.update(clip_norm=1.0, average_decay=0.999, wide_zoom=2.0, plain_finish=0.2)
