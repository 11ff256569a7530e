"""Runs a script in a fork of a server that has imported PyTorch and Detectron2, which takes ten seconds."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["d2q.engine.launch", "d2q.engine.detection.task"])


class ForkedProcess:
    """Like `subprocess.Popen` of `python ARGUMENTS...` in a new session, with stdout and stderr merged.

    The ranks that it launches are forks too. `use_new_interpreter` gives the real start-up instead.
    """

    def __init__(self, arguments, environment, use_new_interpreter=False):
        self._log_file = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        arguments = [str(argument) for argument in arguments]
        self._process = _CONTEXT.Process(
            target=_run_script, args=(arguments, environment, self._log_file.name, use_new_interpreter)
        )
        self._process.start()

    def wait_for_exit(self, expect_success=True):
        """Return the process's output."""
        self._process.join(timeout=240)
        exit_code = self._process.exitcode
        self._process.kill()
        with self._log_file:
            log = self._log_file.read()
        assert exit_code is not None and (exit_code == 0) == expect_success, log
        return log

    def wait_for_output(self, text):
        while text not in Path(self._log_file.name).read_text():
            assert self._process.is_alive(), self._log_file.read()
            time.sleep(0.05)

    @property
    def pid(self):
        return self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode


def _fork_ranks(function, arguments, nprocs):
    import torch

    def run_rank(index):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a fork inherits the launcher's handlers
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        function(index, *arguments)

    torch.multiprocessing.start_processes(run_rank, nprocs=nprocs, start_method="fork")


def _run_script(arguments, environment, log_path, use_new_interpreter):
    import torch

    os.setsid()
    with Path(log_path).open("a") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    if use_new_interpreter:
        os.execve(sys.executable, [sys.executable, *arguments], environment)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # a child defaults to its parent's start method
    torch.multiprocessing.spawn = _fork_ranks
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
