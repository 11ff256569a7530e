"""Learning rate multipliers, as functions of `iteration / max_iter`."""

from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import (
    CompositeParamScheduler,
    ConstantParamScheduler,
    CosineParamScheduler,
    LinearParamScheduler,
    MultiStepParamScheduler,
)

# The paper's schedule: multiply by 0.1 at epoch 40 of 50.
step_decay = L(WarmupParamScheduler)(
    scheduler=L(MultiStepParamScheduler)(values=[1.0, 0.1], milestones=[40, 50]),
    warmup_factor=0.01,
    warmup_length=0.005,
)

# Constant for the first 30% of the run, then linear decay.
plateau = L(WarmupParamScheduler)(
    scheduler=L(CompositeParamScheduler)(
        schedulers=[
            L(ConstantParamScheduler)(value=1.0),
            L(LinearParamScheduler)(start_value=1.0, end_value=0.01),
        ],
        lengths=[0.3, 0.7],
        interval_scaling=["rescaled", "rescaled"],
    ),
    warmup_factor=0.01,
    warmup_length=0.02,
)

cosine = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.02),
    warmup_factor=0.01,
    warmup_length=0.03,
)
