"""Transfer of batches from data loader workers to the trainer."""

import itertools
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from d2q.engine import build_train_loader
from d2q.engine.training import data_loader
from d2q.errors import UserError

MODEL = SimpleNamespace(
    collate_inputs=lambda inputs: {"images": torch.stack([sample["image"] for sample in inputs])},
    device=torch.device("cpu"),
)


def create_sample(index):
    return {"image": torch.rand(3, 50, 61).permute(1, 2, 0), "labels": torch.zeros(0), "file_name": index}


def read_batches(num_workers):
    loader = build_train_loader(range(10), create_sample, 4, num_workers)
    return list(itertools.islice(data_loader.iterate_collated_batches(loader, MODEL, 3), 3)), next(
        iter(loader)
    )


def test_worker_batches_match_main_process_batches():
    (actual, actual_samples), (expected, expected_samples) = read_batches(2), read_batches(0)
    assert [batch.file_names for batch in actual] == [batch.file_names for batch in expected]
    torch.testing.assert_close([batch.tensors for batch in actual], [batch.tensors for batch in expected])
    torch.testing.assert_close(actual_samples, expected_samples)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_batches_are_mapped_from_outside_dev_shm():
    batches, _ = read_batches(1)
    address = batches[0].tensors["images"].data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            break
    assert "memfd:d2q-batch" in line


def test_stalled_worker_is_an_error():
    loader = build_train_loader(range(10), lambda _: time.sleep(1), 2, num_workers=1, timeout=0.2)
    with pytest.raises(UserError, match=r"no batch in 0\.2 s"):
        next(data_loader.iterate_collated_batches(loader, MODEL, 0))


def test_failed_transfer_raises_in_the_trainer():
    loader = build_train_loader(range(10), lambda _: {"generator": (index for index in ())}, 2, num_workers=1)
    with pytest.raises(TypeError, match="pickle"):
        next(iter(loader))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("core_count", "rank_count", "expected"), [(2, 2, 1), (64, 8, 7), (128, 1, 12)])
def test_default_worker_count_follows_the_cores(monkeypatch, core_count, rank_count, expected):
    monkeypatch.setattr(data_loader, "get_cpu_count", lambda: core_count)
    monkeypatch.setattr(data_loader.comm, "get_local_size", lambda: rank_count)
    assert build_train_loader(range(10), create_sample, 4).num_workers == expected
