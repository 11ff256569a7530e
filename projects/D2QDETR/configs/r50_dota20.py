"""R50 on DOTA-v2.0: train and val to a test-dev submission, at one scale. The paper reports no result."""

from .r50_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

data.update(version="2.0", test_split="test", scales=[1.0], overlap=200)
