"""Table 3, row 1: angle regression, with none of the paper's four components."""

from .r50_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

data.train_splits = ["train"]
data.test_split = "val"
data.scales = [1.0]
data.overlap = 200

model.points_head = False
model.decoupled = False
model.criterion.reassign = False
model.dynamic = False
