"""The default recipe with a network between `tiny` and `fast`, from the `aerial` weights in d2q/weights."""

from .tiny import data, dataloader, lr_multiplier, model, optimizer, train

model.backbone.update(widths=[24, 48, 96, 192, 256], depths=[0, 2, 2, 2, 2])
model.update(strides=[8, 16, 32, 64], decoder_layers=3)
train.shipped_start = "aerial"
