"""Table 2, Swin-L†. Set train.init_checkpoint to the trained detector."""

from .swin_l_dota10_rcnn import data, dataloader, lr_multiplier, model, optimizer, train

data.version = "1.5"
