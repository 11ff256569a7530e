"""Logging and error handling for command-line entry points."""

import atexit
import gc
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from d2q.errors import UserError
from d2q.progress import StderrHandler


def configure_logging() -> None:
    """Send the `d2q` loggers' records to standard error."""
    logger = logging.getLogger("d2q")
    logger.handlers = [StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def configure_garbage_collector() -> None:
    """PyTorch's import leaves a million objects, so a full collection takes a few tenths of a second."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Configure logging, and turn a `UserError` or `OSError` into one message and exit status 1."""
    configure_logging()
    # Raise SystemExit, so that context managers remove their temporary files.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
