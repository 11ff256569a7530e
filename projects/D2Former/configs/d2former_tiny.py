"""D²Former, small enough to train on one CPU core in under twenty minutes."""

from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import CosineParamScheduler

from d2q.data.cache import SceneCache
from d2q.engine import build_test_loader, build_train_loader, get_config
from d2q.engine.matching import KeypointModel, MatchingEvaluator
from d2q.engine.matching_data import PairMapper, PairReader, evaluation_pairs, training_items
from d2q.engine.muon import ConvMuon, all_parameters
from d2q.keypoints.losses import KeypointLosses
from d2q.keypoints.network import D2Former

data = dict(
    root=None,  # a directory of images, or a list of posed pairs with depth
    test_root=None,  # sequences, a list of posed pairs, or images; by default a few images of the root
    cache_dir=None,
)
_cache = L(SceneCache)(cache_dir="${data.cache_dir}")

model = L(KeypointModel)(
    network=L(D2Former)(
        widths=[16, 48, 96],
        depths=[1, 2, 2],
        descriptor_size=128,
        contextual_descriptors=True,
        descriptor_agents=16,
        hierarchical_detectors=True,
        detector_agents=[8, 4, 4],
    ),
    losses=L(KeypointLosses)(keypoints=80),
)

dataloader = dict(
    train=L(build_train_loader)(
        dataset=L(training_items)(root="${data.root}", test_root="${data.test_root}", cache=_cache),
        mapper=L(PairMapper)(cache=_cache, size=128, degrees=28.0, zoom=1.35, tilt=1.4, strength=0.9),
        total_batch_size=4,
        num_workers=0,
    ),
    test=L(build_test_loader)(
        dataset=L(evaluation_pairs)(root="${data.root}", test_root="${data.test_root}"),
        mapper=L(PairReader)(short_side=None),
        batch_size=4,
        num_workers=0,
    ),
    evaluator=L(MatchingEvaluator)(baselines=["sift", "sift-all", "orb"], with_alignment=False),
)

optimizer = L(ConvMuon)(params=L(all_parameters)(), lr=2.5e-3)
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.0), warmup_factor=0.03, warmup_length=0.02
)

train = get_config("common/train.py").train
train.update(max_iter=12_000, clip_norm=1.0, log_period=100)
