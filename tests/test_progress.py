import io
import logging
import time

import pytest
from rich.console import Console

from d2q import progress


@pytest.fixture
def log_file(tmp_path, monkeypatch):
    path = tmp_path / "log.txt"
    handler = logging.FileHandler(path)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(progress, "logger", logging.Logger("progress", logging.INFO))
    progress.logger.handlers = [progress.StderrHandler(), handler]
    yield path
    handler.close()


def wait_for_text(path, expected):
    deadline = time.monotonic() + 20
    while expected not in path.read_text():
        assert time.monotonic() < deadline, path.read_text()[-200:]
        time.sleep(0.01)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_always_logged_and_reaches_stderr_only_without_a_bar(
    is_terminal, log_file, monkeypatch, capsys
):
    now = 0
    console = Console(file=io.StringIO(), force_terminal=is_terminal, get_time=lambda: now)
    monkeypatch.setattr(progress, "console", console)
    expected = "Resumed: 130/400, 0:01:00 elapsed, 0:09:00 left"  # 30 items a minute, and 270 remaining
    with progress.create_progress_bar() as bar:
        task = bar.add_task("Resumed", total=400, completed=100)
        now = 60
        bar.advance(task, 30)
        wait_for_text(log_file, expected)
    assert (expected in capsys.readouterr().err) != is_terminal
    assert "elapsed" not in console.file.getvalue()


def test_track_logs_during_a_slow_item_and_stops_with_the_loop(log_file):
    for index in progress.track_progress((index for index in range(3)), "Reading"):
        wait_for_text(log_file, f"Reading: {index}, ")
    time.sleep(0.2)
    final_text = log_file.read_text()
    time.sleep(0.1)
    assert log_file.read_text() == final_text and "left" not in final_text
