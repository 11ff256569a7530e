"""D²Q-DETR as published. Any other argument of `OrientedDETR` can be set here too."""

from detectron2.config import LazyCall as L

from d2q.engine import D2QDETR, build_data_reference
from d2q.modeling import SetCriterion, TimmBackbone

model = L(D2QDETR)(
    card=build_data_reference("card"),
    backbone=L(TimmBackbone)(
        name="resnet50.tv_in1k", pretrained=True, input_size=build_data_reference("tile_size")
    ),
    width=256,
    hidden=1024,
    heads=8,
    encoder_layers=6,
    decoder_layers=6,
    points_head=True,
    decoupled=True,
    dynamic=True,
    first_queries=2000,
    last_queries=build_data_reference("queries"),
    query_decay=0.5,
    two_stage=True,
    denoising_pairs=0,
    rcnn_head=False,
    criterion=L(SetCriterion)(
        class_weight=2.0, l1_weight=5.0, giou_weight=2.0, point_weight=0.0, reassign=True, reassign_iou=0.5
    ),
)
