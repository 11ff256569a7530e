"""Row D of the ablation: both modules."""

from .d2former_tiny import data, dataloader, lr_multiplier, model, optimizer, train

model.network.update(hierarchical_detectors=True, contextual_descriptors=True)
