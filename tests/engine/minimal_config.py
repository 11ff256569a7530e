"""A minimal config with millisecond steps. D2Q_TEST_FAULT="KIND RANK ITERATION..." injects faults."""

import os
import signal
from types import SimpleNamespace

import torch
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage

from d2q.data.tiling import sampling
from d2q.engine import D2QDETR, get_config
from d2q.engine.detection import hooks
from d2q.engine.training import run_length

_tiny = get_config("tiny.py")
data, dataloader, model = _tiny.data, _tiny.dataloader, _tiny.model
optimizer, lr_multiplier, train = _tiny.optimizer, _tiny.lr_multiplier, _tiny.train

model.backbone.update(widths=[12, 8, 16, 16], depths=[0, 0, 0, 0])
model.update(width=16, hidden=16, heads=2, last_queries=10)
data.update(largest_tile=128, scales=[1.0], overlap=32)
dataloader.train.total_batch_size = 4
train.update(shipped_start=False, max_iter=12, log_period=4, device="cpu")
train.checkpointer.period = 4

if os.environ.get("D2Q_TEST_HARD_NEGATIVES"):  # an untrained model's scores are below the default threshold
    hooks.MIN_MINING_ITERATION = sampling.MIN_HARD_NEGATIVE_SCORE = 0

if _fault := os.environ.get("D2Q_TEST_FAULT"):
    _kind, _rank, *_iterations = _fault.split()
    _compute_loss_sums, _replace = D2QDETR.compute_loss_sums, os.replace

    def _compile_graph(graph, _):
        if comm.get_rank() == int(_rank):
            raise FileNotFoundError(f"rank {_rank} has no compiler")
        return graph

    if _kind == "compiler":
        torch.compiler.set_stance(force_backend=_compile_graph)

    if _kind == "slow-clock":  # a simulated step takes 3 s on the faulty rank and 1 s on the others
        _clock = SimpleNamespace(now=0.0)
        run_length.time = SimpleNamespace(monotonic=lambda: _clock.now)
        run_length.Pace.before_train = lambda hook: setattr(hook, "start_time", 0.0)
        run_length.Pace.after_train = lambda hook: print(
            f"final max_iter {hook.trainer.max_iter};", flush=True
        )

    def _should_inject():
        return comm.get_rank() == int(_rank) and str(get_event_storage().iter) in _iterations

    def _compute_faulty_loss_sums(self, batch):
        if _kind == "empty" and comm.get_rank() == int(_rank):
            batch["counts"].zero_()
        if _kind == "slow-clock":
            _clock.now = (get_event_storage().iter + 1) * (3 if comm.get_rank() == int(_rank) else 1)
        sums, count = _compute_loss_sums(self, batch)
        if _should_inject() and _kind == "nan":
            sums["loss_giou"] = sums["loss_giou"] * torch.nan
        elif _should_inject() and _kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif _should_inject() and _kind == "terminate-launcher":
            os.kill(os.getppid(), signal.SIGTERM)
        elif _should_inject() and _kind in ("SIGINT", "SIGTERM"):
            os.killpg(0, getattr(signal, _kind))
        elif _should_inject() and _kind == "full-disk":
            import resource

            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
        return sums, count

    def _replace_with_fault(source, target):
        if _kind == "kill-during-checkpoint" and str(target).endswith(".pth") and _should_inject():
            os.truncate(source, 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        _replace(source, target)

    D2QDETR.compute_loss_sums, os.replace = _compute_faulty_loss_sums, _replace_with_fault
