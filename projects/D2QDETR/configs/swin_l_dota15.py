"""Table 2, Swin-L on DOTA-v1.5."""

from .swin_l_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

data.version = "1.5"
