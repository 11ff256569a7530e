"""Two machines of one CPU rank each, on loopback."""

import multiprocessing
import os
import signal
import socket
import sys
import time

import pytest
import torch
from torch import distributed

from d2q.distributed import COLLECTIVE_TIMEOUT, create_process_group, launch_ranks

MACHINE_TIMEOUT_SECONDS = 3


def run_machine(rank_function, machine_rank, url, log_path):
    os.environ["D2Q_MACHINE_TIMEOUT"] = str(MACHINE_TIMEOUT_SECONDS)
    sys.stderr = log_path.open("w", buffering=1)
    os.dup2(sys.stderr.fileno(), 2)
    launch_ranks(rank_function, use_cuda=False, num_machines=2, machine_rank=machine_rank, url=url)


@pytest.fixture
def start_machine(tmp_path, monkeypatch):
    """Starts a machine, and returns a function that waits for its exit code and standard error."""
    # Forked, so that no rank spends its timeout on importing PyTorch.
    monkeypatch.setattr(
        torch.multiprocessing, "spawn", lambda run_rank, arguments, nprocs: run_rank(0, *arguments)
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        default_url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    processes = []

    def start(rank_function, machine_rank, url=None):
        log_path = tmp_path / f"{machine_rank}.txt"
        arguments = rank_function, machine_rank, url or default_url, log_path
        process = multiprocessing.get_context("fork").Process(target=run_machine, args=arguments)
        process.start()
        processes.append(process)

        def wait_for_exit():
            process.join(60)
            return process.exitcode, log_path.read_text()

        return wait_for_exit

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize(("machine_rank", "scheme"), [(0, "tcp"), (1, "tcp"), (0, "file")])
def test_a_machine_that_never_starts_is_reported(machine_rank, scheme, start_machine, tmp_path):
    url = (tmp_path / "store").as_uri() if scheme == "file" else None
    exit_code, stderr = start_machine(print, machine_rank, url)()
    assert exit_code == 1 and "Traceback" not in stderr
    assert stderr.splitlines()[-1].startswith("error: the 2 ranks did not all connect")


def test_a_machine_that_stops_responding_is_reported(start_machine):
    def freeze_second_machine(context):
        distributed.barrier()
        if context.rank:
            os.kill(os.getpid(), signal.SIGSTOP)
        distributed.barrier()

    start_machine(freeze_second_machine, 1)
    exit_code, stderr = start_machine(freeze_second_machine, 0)()
    assert exit_code == 1 and "error: another machine has stopped, or has not responded" in stderr


def test_a_busy_machine_is_awaited_and_every_group_has_the_long_timeout(start_machine):
    def rank_function(context):
        groups = [distributed.group.WORLD, create_process_group(), create_process_group(1)]
        assert [group.size() for group in groups] == [2, 2, 1]
        for group in groups:
            assert group._get_backend(torch.device("cpu")).options._timeout == COLLECTIVE_TIMEOUT
        if not context.rank:
            time.sleep(MACHINE_TIMEOUT_SECONDS + 1.5)
        assert context.broadcast_object(context.rank + 7) == 7

    for wait_for_exit in [start_machine(rank_function, 0), start_machine(rank_function, 1)]:
        exit_code, stderr = wait_for_exit()
        assert exit_code == 0, stderr
