"""Train `d2former_tiny` on synthetic scenes with stronger augmentation. `make weights` runs it."""

from detectron2.config import LazyCall as L

from d2q.engine import get_config
from projects.Pretraining.datasets import SyntheticScenes

_base = get_config("D2Former/d2former_tiny.py")
dataloader, model, train = _base.dataloader, _base.model, _base.train
optimizer, lr_multiplier = _base.optimizer, _base.lr_multiplier

dataloader.train.dataset = L(SyntheticScenes)(side=448, uses=12, seed="${train.seed}")
dataloader.train.mapper.update(
    cache=None, degrees=55.0, zoom=1.8, tilt=2.2, mild_share=0.5, motion_share=0.12
)
dataloader.update(test=None, evaluator=None)
train.max_iter = 9000
