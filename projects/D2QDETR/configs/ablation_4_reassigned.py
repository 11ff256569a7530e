"""Table 3, row 4: with label re-assignment."""

from .ablation_3_decoupled import data, dataloader, lr_multiplier, model, optimizer, train

model.criterion.reassign = True
