"""Table 1, R50†. Set train.init_checkpoint to the trained detector."""

from .r50_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

model.rcnn_head = True
train.epochs = 12
