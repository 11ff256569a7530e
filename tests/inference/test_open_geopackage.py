"""Replacing a GeoPackage that another program has open."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pyogrio.raw
import pytest

from d2q.errors import UserError
from d2q.filesystem import output_directory

LAYER_PATH = Path("out/detections.gpkg")
COMMAND = "images/map.tif --out out --format gpkg --overwrite"
# SQLite's locks belong to a process, so the GIS has to be another one.
CLIENT_SCRIPT = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], isolation_level=None)
for statement in sys.stdin:
    print(connection.execute(statement).fetchall(), flush=True)
connection.close()
"""


@contextmanager
def open_in_gis(*statements):
    """Yield a function that executes a statement, and the process."""
    command = [sys.executable, "-S", "-c", CLIENT_SCRIPT, LAYER_PATH]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def execute(statement):
            print(statement, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert all(map(execute, statements))
        yield execute, process


def count_features(path=LAYER_PATH):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return len(pyogrio.raw.read(path)[2])


@pytest.mark.parametrize("journal_mode", ["WAL", "DELETE"])
@pytest.mark.parametrize("state", ["open", "killed", "deleted", "truncated"])
def test_edited_layer_is_replaced_without_corruption(predict_samples, journal_mode, state):
    predict_samples(COMMAND)
    edit = "DELETE FROM detections WHERE fid = 1"
    with open_in_gis(f"PRAGMA journal_mode={journal_mode}", edit) as (execute, process):
        if state != "open":
            process.kill()
            process.wait()
        if state == "deleted":
            LAYER_PATH.unlink()
        if state == "truncated":
            LAYER_PATH.write_bytes(LAYER_PATH.read_bytes()[:5000])
        predict_samples(COMMAND)
        assert count_features(shutil.copy(LAYER_PATH, "copy.gpkg")) == count_features() == 2
        if state == "open":
            assert execute("SELECT count(*) FROM detections") == "[(2,)]"
            execute(edit)
    assert count_features() == 2 - (state == "open")


def test_edit_in_write_ahead_log_needs_overwrite(predict_samples):
    predict_samples(COMMAND)
    with (
        open_in_gis("PRAGMA journal_mode=WAL", "DELETE FROM detections WHERE fid = 1"),
        pytest.raises(UserError, match="has changed since"),
    ):
        predict_samples(COMMAND.removesuffix(" --overwrite"))
    assert count_features() == 1


def test_locked_layer_raises_and_detections_are_kept(predict_samples, detector, monkeypatch):
    monkeypatch.setattr(output_directory, "BUSY_TIMEOUT", 0)
    predict_samples(f"{COMMAND} --min-score 1")
    with open_in_gis("BEGIN IMMEDIATE"), pytest.raises(UserError, match="locked by another program"):
        predict_samples(COMMAND)
    assert count_features() == 0
    detector.network.batch_sizes.clear()
    predict_samples(COMMAND.removesuffix(" --overwrite"))
    assert (count_features(), detector.network.batch_sizes) == (2, [])


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_linked_copy_is_not_overwritten(predict_samples, create_link):
    predict_samples(f"{COMMAND} --min-score 1")
    backup_path = LAYER_PATH.rename(Path("backup.gpkg").absolute())
    create_link(LAYER_PATH, backup_path)
    predict_samples(COMMAND)
    assert (count_features(), count_features(backup_path)) == (2, 0)
