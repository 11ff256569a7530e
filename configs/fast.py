"""The default recipe with a smaller network, for faster inference."""

from .base import data, dataloader, lr_multiplier, model, optimizer, train

model.backbone.name = "resnet18.tv_in1k"
model.update(width=192, hidden=512, heads=6, encoder_layers=1, decoder_layers=3)
