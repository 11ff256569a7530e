"""R50 on DIOR-R: trainval to test, on whole 800 px images, by VOC07 AP. The paper reports no result."""

from .r50_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

data.update(version=None, protocol="voc07", test_split="test")
data.update(tile_size=800, overlap=200, scales=[1.0])
