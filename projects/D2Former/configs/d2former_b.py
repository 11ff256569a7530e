"""Row B of the ablation: contextual descriptors alone."""

from .d2former_tiny import data, dataloader, lr_multiplier, model, optimizer, train

model.network.update(hierarchical_detectors=False, contextual_descriptors=True)
