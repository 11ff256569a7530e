"""Restoring the process-wide settings that a run changes, for a caller that outlives the run."""

import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.backends import cudnn

from d2q.errors import UserError

_run_lock = threading.Lock()


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Enable gradients, and restore the RNG states, PyTorch's settings and `sys.path` on exit.

    Raises `UserError` during another run, which would share the RNGs and Detectron2's `EventStorage` stack.
    """
    if not _run_lock.acquire(blocking=False):
        raise UserError("another d2q.train call is running in this process; use one process for each run")
    with ExitStack() as stack:
        stack.callback(_run_lock.release)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        stack.enter_context(torch.random.fork_rng(range(gpu_count)))
        stack.callback(_set_hash_seed, os.environ.get("PYTHONHASHSEED"))  # `seed_all_rng` sets it
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.enter_context(torch.enable_grad())
        yield


def _set_hash_seed(value: str | None) -> None:
    if value is None:
        os.environ.pop("PYTHONHASHSEED", None)
    else:
        os.environ["PYTHONHASHSEED"] = value
