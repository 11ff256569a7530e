"""R50 on HRSC2016: trainval to test, as the one class ship, by VOC07 AP. The paper reports no result."""

from .r50_dota10 import data, dataloader, lr_multiplier, model, optimizer, train

data.update(version=None, protocol="voc07", test_split="test")
data.update(scales=None, overlap=None)  # estimated from the ships' sizes
