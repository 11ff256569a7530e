import torch
from detectron2.config import LazyCall as L

from d2q.engine import parameter_groups

# The paper's AdamW. The paper omits the backbone's LR factor; 0.1 is DETR's.
optimizer = L(torch.optim.AdamW)(
    params=L(parameter_groups)(lr="${..lr}", backbone_lr_factor=0.1),
    lr=1.5e-4,
    betas=(0.9, 0.999),
    weight_decay=0.05,
    fused=True,
)
