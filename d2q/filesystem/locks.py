"""An inter-process file lock that does not outlive a killed holder, on any file system."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0  # all contenders for a lock must use the same value
# From Lustre mounted without `flock`, NFS without its lock daemon, and some FUSE file systems.
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def hold_lock(path: Path, timeout: float | None = None, waiting_message: str = "") -> Iterator[None]:
    """Hold an exclusive lock on `path`. Raises `TimeoutError` after `timeout` seconds, if one is given.

    Where the file system has no `flock`, the lock is a lease in `<path>.lease` that a thread renews. A killed
    holder's lease expires after `LEASE_SECONDS`, which are added to `timeout`. `waiting_message` is logged if
    the lock is not free at once.
    """
    import filelock  # slow to import, and read-only commands do not need it

    lock: BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        _acquire_lock(lock, timeout, waiting_message)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        lock = filelock.SoftFileLease(
            f"{path}.lease",
            lease_duration=LEASE_SECONDS,
            on_compromise=lambda loss: logger.error("lost the lock %s: %s", path, loss.reason),
        )
        # One more second, so that a contender with timeout=0 still sees a whole lease go unrenewed.
        _acquire_lock(lock, None if timeout is None else timeout + LEASE_SECONDS + 1, waiting_message)
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(lock: "BaseFileLock", timeout: float | None, waiting_message: str) -> None:
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        if waiting_message:
            logger.info("%s", waiting_message)
        lock.acquire(timeout=timeout)
