"""Table 3, row 3: with decoupled queries."""

from .ablation_2_points import data, dataloader, lr_multiplier, model, optimizer, train

model.decoupled = True
