"""Deterministic data loaders: sample order and augmentation depend only on the seed and the iteration."""

import copy
import ctypes
import io
import itertools
import mmap
import os
import pickle
import random
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sized
from functools import partial
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from detectron2.utils import comm
from torch.utils.data import DataLoader, get_worker_info

from d2q.data.tiling.crop_schedule import CONSTANT_CROP_SCHEDULE, CropSchedule
from d2q.engine.training.meta_arch import Batch, BatchedInputs, MetaArch
from d2q.errors import UserError
from d2q.threads import get_cpu_count

Mapper = Callable[[Any], dict[str, Any]]

MAX_DEFAULT_WORKERS = 12  # per rank; more workers only prefetch more batches
_BUFFER_ALIGNMENT_BYTES = 64


class SharedMemoryValue:
    """Passes `value` between processes through a Linux memfd, since Docker limits /dev/shm to 64 MB.

    It unpickles once, as `value` with its arrays and tensors memory-mapped. All fallible work is in the
    constructor: `multiprocessing.Queue` drops an item that fails to pickle, which blocks the consumer.
    """

    def __init__(self, value: object) -> None:
        header, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _TensorPickler(header, protocol=5, buffer_callback=buffers.append).dump(value)
        self.header, self.buffer_slices = header.getvalue(), []
        with os.fdopen(_create_memory_file(), "wb") as file:
            for buffer in buffers:
                start = file.seek(-file.tell() % _BUFFER_ALIGNMENT_BYTES, os.SEEK_CUR)
                self.buffer_slices.append(slice(start, start + file.write(buffer.raw())))
            file.truncate(file.tell() + 1)  # an empty file cannot be mapped
            self.descriptor = DupFd(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_value, (self.header, self.buffer_slices, self.descriptor)


def _create_memory_file() -> int:
    """Calls libc directly, because conda's Python is built without `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"d2q-batch", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    return descriptor


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (torch.from_numpy, (value.numpy(),)) if type(value) is torch.Tensor else NotImplemented


def _map_value(header: bytes, buffer_slices: list[slice], descriptor: Any) -> Any:
    with os.fdopen(descriptor.detach(), "r+b") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    return pickle.loads(header, buffers=[memory[buffer_slice] for buffer_slice in buffer_slices])


class ResumableRepeatFactorSampler:
    """Infinite batch sampler that yields this rank's shard of each global batch, from `start_iter` on.

    An element is (sample number in the run, dataset index). An epoch samples index i `repeat_factors[i]`
    times in expectation, by systematic sampling, so all epochs have the same length.
    """

    def __init__(self, repeat_factors: np.ndarray, total_batch_size: int, seed: int, start_iter: int) -> None:
        world_size = comm.get_world_size()
        if total_batch_size < 1 or total_batch_size % world_size:
            raise UserError(
                f"dataloader.train.total_batch_size ({total_batch_size}) "
                f"must be a multiple of the {world_size} ranks"
            )
        self.epoch_length = max(1, round(repeat_factors.sum()))
        rounding_scale = self.epoch_length / repeat_factors.sum()
        self.cumulative_repeat_factors = np.cumsum(repeat_factors) * rounding_scale
        self.total_batch_size, self.seed, self.start_iter = total_batch_size, seed, start_iter
        self.local_batch_indices = range(comm.get_rank(), total_batch_size, world_size)

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        cached_epoch, epoch_indices = -1, np.zeros(0)
        for iteration in itertools.count(self.start_iter):
            batch = []
            for batch_index in self.local_batch_indices:
                sample_number = iteration * self.total_batch_size + batch_index
                epoch, offset = divmod(sample_number, self.epoch_length)
                if epoch != cached_epoch:
                    cached_epoch, epoch_indices = epoch, self._sample_epoch_indices(epoch)
                batch.append((sample_number, int(epoch_indices[offset])))
            yield batch

    def _sample_epoch_indices(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch])
        points = np.arange(self.epoch_length) + rng.random()
        return rng.permutation(np.searchsorted(self.cumulative_repeat_factors[:-1], points, side="right"))


class _SeededMapDataset:
    """Applies `mapper` after seeding the global RNGs, which Detectron2's transforms use, per sample."""

    def __init__(self, dataset: Any, mapper: Mapper, seed: int) -> None:
        self.dataset, self.mapper, self.seed = dataset, mapper, seed

    def __getitem__(self, key: tuple[int, int]) -> dict[str, Any]:
        sample_number, index = key
        seed = int(np.random.SeedSequence([self.seed, sample_number]).generate_state(1)[0])
        np.random.seed(seed)
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        return self.mapper(self.dataset[index if isinstance(self.dataset, Sized) else sample_number])


class CollatedBatch(NamedTuple):
    tensors: Batch  # from `MetaArch.collate_inputs`
    file_names: str  # comma-separated, for log messages


def build_train_loader(
    dataset: Any,
    mapper: Mapper,
    total_batch_size: int,
    num_workers: int | None = None,
    seed: int = 0,
    start_iter: int = 0,
    timeout: float = 300,
) -> DataLoader:
    """Build an infinite loader of lists of mapped samples.

    `dataset` is a sequence, optionally with `repeat_factors` `[N]`. Without `__len__` it is infinite, and is
    indexed by the sample number. `num_workers` defaults to the CPU cores per rank minus one. `timeout` is the
    maximum wait for a batch, in seconds.
    """
    length = len(dataset) if isinstance(dataset, Sized) else 1
    repeat_factors = getattr(dataset, "repeat_factors", np.ones(length))
    sampler = ResumableRepeatFactorSampler(repeat_factors, total_batch_size, seed, start_iter)
    if num_workers is None:
        num_workers = min(max(1, get_cpu_count() // comm.get_local_size() - 1), MAX_DEFAULT_WORKERS)
    return _build_loader(_SeededMapDataset(dataset, mapper, seed), sampler, num_workers, timeout)


def iterate_collated_batches(
    loader: Any, model: MetaArch, iteration: int
) -> Generator[CollatedBatch, None, None]:
    """Start new workers and yield batches from `iteration` on, collated in the workers and pinned for CUDA.

    A loader that is not from `build_train_loader` starts from its beginning, and is collated in this process.
    """
    if not isinstance(getattr(loader, "dataset", None), _SeededMapDataset):
        yield from (_collate_inputs(model, inputs) for inputs in loader)
        return
    loader = copy.copy(loader)
    loader.batch_sampler.start_iter = iteration
    loader.collate_fn = partial(_collate_batch, partial(_collate_inputs, model))
    loader.pin_memory = model.device.type == "cuda"
    try:
        yield from loader
    except RuntimeError as error:
        if str(error).startswith("DataLoader timed out"):
            raise UserError(
                f"the data loader's workers produced no batch in {loader.timeout:g} s; check the disk of "
                "data.cache_dir, or increase dataloader.train.timeout"
            ) from None
        raise


def _collate_inputs(model: MetaArch, inputs: BatchedInputs) -> CollatedBatch:
    return CollatedBatch(
        model.collate_inputs(inputs), ", ".join(str(sample.get("file_name", "?")) for sample in inputs)
    )


def get_crop_schedule(loader: Any) -> CropSchedule:
    return getattr(get_dataset_and_mapper(loader)[0], "crop_schedule", CONSTANT_CROP_SCHEDULE)


def get_dataset_and_mapper(loader: Any) -> tuple[Any, Mapper | None]:
    """Return the arguments of `build_train_loader`, or (None, None) for any other loader."""
    wrapper = getattr(loader, "dataset", None)
    return (wrapper.dataset, wrapper.mapper) if isinstance(wrapper, _SeededMapDataset) else (None, None)


def compute_steps_per_epoch(loader: Any) -> float:
    return loader.batch_sampler.epoch_length / loader.batch_sampler.total_batch_size


def build_test_loader(dataset: Any, mapper: Mapper, batch_size: int = 1, num_workers: int = 4) -> DataLoader:
    """Build a loader of lists of mapped samples. A rank's shard may be empty."""
    # Interleaved, because neighboring scenes are alike in size, and contiguous shards would be unbalanced.
    local_indices = range(comm.get_rank(), len(dataset), comm.get_world_size())
    keys = [(index, index) for index in local_indices]
    batches = [keys[start : start + batch_size] for start in range(0, len(keys), batch_size)]
    return _build_loader(_SeededMapDataset(dataset, mapper, 0), batches, num_workers)


def _collate_batch(collate: Callable[[BatchedInputs], object], inputs: BatchedInputs) -> object:
    batch = collate(inputs)
    return SharedMemoryValue(batch) if get_worker_info() and sys.platform == "linux" else batch


def _build_loader(dataset: Any, batch_sampler: Any, num_workers: int, timeout: float = 0) -> DataLoader:
    num_workers = min(num_workers, get_cpu_count())
    return DataLoader(
        dataset,
        batch_sampler=batch_sampler,
        num_workers=num_workers,
        collate_fn=partial(_collate_batch, list),
        timeout=timeout if num_workers else 0,
        worker_init_fn=_init_worker,
        # Forked workers share the annotations. Spawned ranks would otherwise pickle a copy for each.
        multiprocessing_context="fork" if num_workers and sys.platform == "linux" else None,
    )


def _init_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # Ctrl-C and job schedulers signal the process group, but workers must outlive the last checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()


def _exit_on_parent_sigterm() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
