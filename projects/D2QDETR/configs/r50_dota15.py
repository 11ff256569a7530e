"""R50 on DOTA-v1.5. The paper reports no result for it."""

from .r50_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

data.version = "1.5"
