"""Pretrain the `tiny` detector. `make weights` runs it."""

from projects.Pretraining.recipe import build_pretraining_config

_config = build_pretraining_config("tiny.py", crop_size=192)
dataloader, model, train = _config.dataloader, _config.model, _config.train
optimizer, lr_multiplier = _config.optimizer, _config.lr_multiplier

train.max_iter = 44_000
