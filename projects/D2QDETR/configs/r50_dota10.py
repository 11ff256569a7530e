"""Table 1, R50: DOTA-v1.0 train and val, multi-scale training and testing."""

from d2q.engine import get_config

data = get_config("common/data.py").data
dataloader = get_config("common/data.py").dataloader
model = get_config("common/model.py").model
optimizer = get_config("common/optimizer.py").optimizer
lr_multiplier = get_config("common/schedules.py").step_decay
train = get_config("common/train.py").train

data.version = "1.0"
data.train_splits = ["train", "val"]
data.scales = [0.5, 1.0, 1.5]
data.overlap = 500
train.epochs = 50
