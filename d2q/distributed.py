"""Launches `torch.distributed` ranks on GPUs or CPUs, directly or under `torchrun`, and monitors them."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from d2q.errors import UserError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
COLLECTIVE_TIMEOUT = timedelta(hours=6)  # long enough for rank 0 to finish an evaluation
MACHINE_TIMEOUT_VARIABLE = "D2Q_MACHINE_TIMEOUT"  # seconds that a machine may take to join, or to respond
DEFAULT_MACHINE_TIMEOUT_SECONDS = 300
HEARTBEATS_PER_TIMEOUT = 30


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and world size. The default is a single process, which needs no PyTorch."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # on this machine
    local_world_size: int = 1

    def broadcast_object(self, value: Any) -> Any:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.world_size > 1:
            from torch import distributed

            distributed.broadcast_object_list(values)
        return values[0]

    def gather_objects(self, value: Any) -> list[Any]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        if self.world_size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [] if self.rank else [None] * self.world_size
        distributed.gather_object(value, values or None)
        return values


SINGLE_PROCESS = DistributedContext()
RankFunction = Callable[[DistributedContext], Any]


def launch_ranks(
    function: RankFunction,
    use_cuda: bool,
    local_world_size: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
    backend: str | None = None,
) -> None:
    """Run the picklable `function` on each rank of this machine. `backend` defaults to NCCL on GPUs."""
    backend = backend or ("nccl" if use_cuda else "gloo")
    if is_under_torchrun():
        rank, local_rank, world_size = (int(os.environ[key]) for key in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        rank_offset = rank - local_rank
        return _run_rank(
            local_rank, function, use_cuda, local_world_size, world_size, rank_offset, "env://", backend
        )
    if local_world_size < 1 or not 0 <= machine_rank < num_machines:
        raise UserError(
            f"--num-gpus ({local_world_size}) must be at least 1, and --machine-rank ({machine_rank}) "
            f"from 0 to below --num-machines ({num_machines})"
        )
    world_size, rank_offset = local_world_size * num_machines, machine_rank * local_world_size
    if world_size == 1:
        return function(SINGLE_PROCESS)
    import torch

    if use_cuda and local_world_size > (gpu_count := torch.cuda.device_count()):
        raise UserError(f"--num-gpus is {local_world_size}, but PyTorch sees {gpu_count} GPUs")
    if url == "auto":
        if num_machines > 1:
            raise UserError("several machines need --dist-url tcp://HOST:PORT, the address of machine 0")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    received_signals: list[int] = []
    other_children = set(multiprocessing.active_children())

    def forward_signal(signal_number: int, _: Any) -> None:
        received_signals.append(signal_number)
        for process in set(multiprocessing.active_children()) - other_children:
            os.kill(process.pid or 0, signal_number)

    spawn_arguments = function, use_cuda, local_world_size, world_size, rank_offset, url, backend
    try:
        with handle_stop_signals(forward_signal):
            torch.multiprocessing.spawn(_run_rank, spawn_arguments, nprocs=local_world_size)
    except torch.multiprocessing.ProcessExitedException as error:
        if error.signal_name and not received_signals:
            raise UserError(
                f"rank {error.error_index} of this machine was killed by {error.signal_name}"
            ) from None
        if not error.signal_name:
            sys.exit(error.exit_code)  # the rank has printed its error
    except torch.multiprocessing.ProcessRaisedException:
        if not received_signals:  # after a signal, the exception only reports that a peer exited first
            raise
    if received_signals:  # outside the training loop, an interrupted rank exits with status 0
        sys.exit(128 + received_signals[0])


@contextmanager
def handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Temporarily handle SIGINT and SIGTERM. Only the main thread can, so elsewhere this does nothing."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in STOP_SIGNALS:
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield


def is_under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def create_process_group(
    group_size: int | None = None, backend: str | None = None, timeout: timedelta = COLLECTIVE_TIMEOUT
) -> Any:
    """This rank's group of `group_size` consecutive ranks, by default of all. Every rank must call it.

    Use it for every group: PyTorch's functions do not inherit the default group's timeout.
    """
    from torch import distributed

    group, _ = distributed.new_subgroups(
        group_size or distributed.get_world_size(), timeout=timeout, backend=backend
    )
    return group


def _run_rank(
    local_rank: int,
    function: RankFunction,
    use_cuda: bool,
    local_world_size: int,
    world_size: int,
    rank_offset: int,
    url: str,
    backend: str,
) -> None:
    import torch
    from torch import distributed

    if use_cuda:
        torch.cuda.set_device(local_rank)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_world_size))
    rank = rank_offset + local_rank
    with _report_errors_once(local_rank):
        machine_timeout = _get_machine_timeout()
        store = _wait_for_ranks(url, rank, world_size, machine_timeout)
        distributed.init_process_group(
            backend, timeout=COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank, store=store
        )
        with _monitor_machines(machine_timeout) if world_size > local_world_size else nullcontext():
            function(DistributedContext(rank, world_size, local_rank, local_world_size))
            distributed.barrier(device_ids=[local_rank] if backend == "nccl" else None)
    distributed.destroy_process_group()


def _get_machine_timeout() -> timedelta:
    text = os.environ.get(MACHINE_TIMEOUT_VARIABLE) or str(DEFAULT_MACHINE_TIMEOUT_SECONDS)
    if not text.isdecimal() or not 0 < int(text) <= 10**6:
        raise UserError(f"{MACHINE_TIMEOUT_VARIABLE} must be from 1 to 1000000 seconds, not {text!r}")
    return timedelta(seconds=int(text))


def _wait_for_ranks(url: str, rank: int, world_size: int, timeout: timedelta) -> Any:
    """Return the store at `url` once all ranks have connected, or raise after `timeout`.

    `init_process_group` alone would wait for `COLLECTIVE_TIMEOUT`.
    """
    from torch import distributed

    try:
        store, _, _ = next(distributed.rendezvous(url, rank, world_size, timeout=timeout))
        store = distributed.PrefixStore("d2q", store)
        store.set(f"joined/{rank}", "")  # only a tcp:// rendezvous waits by itself, and only on rank 0
        store.wait([f"joined/{index}" for index in range(world_size)], timeout)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"the {world_size} ranks did not all connect at {url} ({cause}). Start every machine within "
            f"{MACHINE_TIMEOUT_VARIABLE}={timeout.total_seconds():.0f} seconds, with the same --dist-url, "
            "--num-machines and --num-gpus, and its own --machine-rank."
        ) from None
    store.set_timeout(COLLECTIVE_TIMEOUT)
    return store


@contextmanager
def _monitor_machines(timeout: timedelta) -> Iterator[None]:
    """Exit if another rank sends no heartbeat for `timeout`.

    A machine that loses power or its network closes no connection, so collectives would block for hours.
    """
    import torch
    from torch import distributed

    group, finished = create_process_group(backend="gloo", timeout=timeout), threading.Event()
    interval_seconds = timeout.total_seconds() / HEARTBEATS_PER_TIMEOUT

    def exchange_heartbeats() -> None:
        all_finished = torch.tensor(0)
        try:
            while not all_finished:
                all_finished.fill_(finished.wait(interval_seconds))
                distributed.all_reduce(all_finished, distributed.ReduceOp.MIN, group)
        except RuntimeError:
            time.sleep(3 * interval_seconds)  # the main thread may be stopping, with a more specific message
            print(
                "error: another machine has stopped, or has not responded for "
                f"{MACHINE_TIMEOUT_VARIABLE}={timeout.total_seconds():.0f} seconds",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)  # an exception cannot interrupt a main thread that is blocked in a collective

    thread = threading.Thread(target=exchange_heartbeats, daemon=True)
    thread.start()
    yield
    finished.set()
    thread.join()


@contextmanager
def _report_errors_once(local_rank: int) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        if local_rank:
            time.sleep(5)  # if local rank 0 has the same error, the launcher terminates this rank first
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if "Connection closed by peer" not in str(error) and "Connection reset by peer" not in str(error):
            raise
        time.sleep(5)  # let the launcher report the rank that failed first
        sys.exit("error: another rank has stopped; see its message")
