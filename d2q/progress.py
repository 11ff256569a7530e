"""Progress bars and log output. Both use standard error, so that standard output can be piped."""

import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from operator import length_hint
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    Task,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30.0

# Messages contain file and class names, which must not be parsed as Rich markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class StderrHandler(logging.Handler):
    """Prints log records above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "duplicates_progress_bar", False):
            return
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # Looked up on each call, because a progress bar swaps the stream to print above itself.
        print(prefix + record.getMessage(), file=sys.stderr)


class _LoggedProgress(Progress):
    """Logs its tasks from a timer thread, so that logging continues during a slow item."""

    def add_task(self, *args: Any, **kwargs: Any) -> TaskID:
        return super().add_task(*args, initial_count=kwargs.get("completed", 0), **kwargs)

    def start(self) -> None:
        super().start()
        self._stopped = threading.Event()
        threading.Thread(target=self._log_until_stopped, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        super().stop()

    def _log_until_stopped(self) -> None:
        while not self._stopped.wait(LOG_INTERVAL_SECONDS):
            for task in self.tasks:
                logger.info("%s", _format_task(task), extra={"duplicates_progress_bar": not self.disable})


def _format_task(task: Task) -> str:
    """Estimates the remaining time from the mean speed; Rich has no estimate for items slower than 30 s."""
    elapsed_seconds = task.elapsed or 0.0
    count = f"{task.completed:.0f}" + ("" if task.total is None else f"/{task.total:.0f}")
    line = f"{task.description}: {count}, {timedelta(seconds=round(elapsed_seconds))} elapsed"
    processed_count = task.completed - task.fields["initial_count"]
    if processed_count > 0 and (task.remaining or 0) > 0:
        remaining_seconds = elapsed_seconds * (task.remaining or 0) / processed_count
        line += f", {timedelta(seconds=round(remaining_seconds))} left"
    return line


def create_progress_bar() -> Progress:
    """Create a progress bar with the remaining time, shown only on a terminal.

    While it runs, each task is logged every `LOG_INTERVAL_SECONDS`. Standard error gets those lines only when
    it does not show the bar.
    """
    return _LoggedProgress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def track_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Iterate over `items` with a progress bar."""
    with create_progress_bar() as bar:
        # Rich's `Progress.track` stops counting when the bar is hidden.
        task = bar.add_task(description, total=total or length_hint(items) or None)
        for item in items:
            yield item
            bar.advance(task)


@contextmanager
def track_stage(description: str) -> Iterator[None]:
    """Show and log the elapsed time of a stage that has no items to count."""
    with create_progress_bar() as progress:
        progress.add_task(description, total=1)
        yield
