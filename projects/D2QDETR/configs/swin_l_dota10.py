"""Table 1, Swin-L."""

from .r50_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

model.backbone.name = "swin_large_patch4_window7_224.ms_in22k"
model.backbone.checkpointing = True
