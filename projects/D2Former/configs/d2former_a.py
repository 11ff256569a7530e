"""Row A of the ablation: neither module."""

from .d2former_tiny import data, dataloader, lr_multiplier, model, optimizer, train

model.network.update(hierarchical_detectors=False, contextual_descriptors=False)
