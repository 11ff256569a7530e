"""Table 1, Swin-L†. Set train.init_checkpoint to the trained detector."""

from .swin_l_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

model.rcnn_head = True
train.epochs = 12
