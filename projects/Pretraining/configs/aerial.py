"""Pretrain the `small` detector, from which `pack_aerial.py` makes `aerial`. `make weights` runs it."""

from projects.Pretraining.recipe import build_pretraining_config

_config = build_pretraining_config("small.py", crop_size=256)
dataloader, model, train = _config.dataloader, _config.model, _config.train
optimizer, lr_multiplier = _config.optimizer, _config.lr_multiplier

train.max_iter = 4000
