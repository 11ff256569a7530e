"""Table 3, row 5: with dynamic queries."""

from .ablation_4_reassigned import data, dataloader, lr_multiplier, model, optimizer, train

model.dynamic = True
