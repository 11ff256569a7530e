"""The default recipe, scaled down to train on a laptop CPU, from the pretrained weights in d2q/weights."""

from detectron2.config import LazyCall as L

from d2q.modeling import SmallConvNet

from .base import data, dataloader, lr_multiplier, model, optimizer, train

model.backbone = L(SmallConvNet)(norm="batch", symmetric=True)
model.update(strides=[8, 16, 32], width=64, hidden=128, heads=8, sampling_points=2)
model.update(encoder_layers=0, decoder_layers=2, training_queries=40)

data.update(largest_tile=512, crop_size=192, object_sizes=[16, 24], held_share=0.95)
dataloader.train.dataset.max_crop_size = 384
dataloader.train.total_batch_size = 8

optimizer.lr = 5e-3
optimizer.params.backbone_lr_factor = 1.0
train.default_length.minutes = 10
train.update(shipped_start=True, average_decay=0.98, log_period=100)
train.amp.enabled = False
