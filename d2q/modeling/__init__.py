"""D²Q-DETR in PyTorch, without Detectron2: the network and its training losses."""

from d2q.modeling.backbones import SmallConvNet, TimmBackbone
from d2q.modeling.criterion import SetCriterion
from d2q.modeling.detector import OrientedDETR
from d2q.modeling.targets import Targets

__all__ = ["OrientedDETR", "SetCriterion", "SmallConvNet", "Targets", "TimmBackbone"]
