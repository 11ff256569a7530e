"""Twice the width on larger crops and batches, for a GPU."""

from .d2former_tiny import data, dataloader, lr_multiplier, model, optimizer, train

model.network.update(widths=[32, 96, 192], descriptor_agents=32, detector_agents=[16, 8, 4])
model.losses.keypoints = 192

dataloader.train.mapper.size = 192
dataloader.train.update(total_batch_size=16, num_workers=12)
dataloader.test.num_workers = 4
