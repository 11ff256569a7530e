"""Table 3, row 2: with the points head."""

from .ablation_1_angle import data, dataloader, lr_multiplier, model, optimizer, train

model.points_head = True
