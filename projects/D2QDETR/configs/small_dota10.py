"""The `small` network on DOTA-v1.0 train, from the `aerial` weights."""

from d2q.engine import get_config

_base = get_config("small.py")
data, dataloader, model, train = _base.data, _base.dataloader, _base.model, _base.train
optimizer, lr_multiplier = _base.optimizer, _base.lr_multiplier

data.update(version="1.0", largest_tile=768, crop_size=256)
dataloader.train.dataset.max_crop_size = 512
train.update(average_decay=0.999, epochs=50)
