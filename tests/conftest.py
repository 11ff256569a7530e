import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def real_data():
    """The directory of third-party sample data: $D2Q_DATA, or ../shared/data next to the checkout."""
    directory = Path(os.environ.get("D2Q_DATA", REPOSITORY.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"no sample data at {directory}; set D2Q_DATA")
    return directory


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    """Keep decoded scenes out of the user's cache."""
    os.environ["D2Q_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def d2q_command():
    """Run `d2q ARGUMENTS...` in a subprocess, and return the `CompletedProcess`."""

    def run_command(*arguments):
        command = [sys.executable, "-m", "d2q", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY, check=False)

    return run_command
