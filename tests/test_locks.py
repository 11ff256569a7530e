import errno
import fcntl
import logging
import os
import subprocess
import sys

import pytest

from d2q.filesystem import locks
from d2q.filesystem.locks import hold_lock

LEASE_SECONDS = 1.0
# Holds the lock as another host, whose process ID a contender cannot probe.
HOLDER_SCRIPT = f"""
import fcntl, pathlib, socket, sys
from d2q.filesystem import locks

def fail_flock(*_):
    raise OSError(int(sys.argv[2]), "no flock")

if int(sys.argv[2]):
    fcntl.flock = fail_flock
socket.gethostname = lambda: "other-host"
locks.LEASE_SECONDS = {LEASE_SECONDS}
with locks.hold_lock(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def make_flock_fail(monkeypatch, error_number):
    def fail_flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_flock)


@pytest.mark.parametrize("error_number", [0, errno.ENOSYS, errno.ENOLCK], ids=["flock", "ENOSYS", "ENOLCK"])
def test_lock_excludes_contenders_until_its_holder_is_killed(error_number, tmp_path, monkeypatch, caplog):
    if error_number:
        make_flock_fail(monkeypatch, error_number)
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(locks.logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, locks.logger.name)
    path = tmp_path / "lock"
    command = [sys.executable, "-c", HOLDER_SCRIPT, path, str(error_number)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(TimeoutError), hold_lock(path, timeout=0, waiting_message="100% busy"):
            pass
        holder.kill()
    assert "100% busy" in caplog.messages
    for _ in range(2):
        with hold_lock(path, timeout=0):
            assert (tmp_path / "lock.lease").exists() == bool(error_number)
    assert not (tmp_path / "lock.lease").exists()


def test_other_flock_errors_propagate(tmp_path, monkeypatch):
    make_flock_fail(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"), hold_lock(tmp_path / "lock"):
        pass
