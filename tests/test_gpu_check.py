import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_check.__main__ import run_check


def test_each_kind_of_check_reports_a_result_on_cpu(tmp_path):
    names = ["step 1", "inference", "op times", "fp16", "training", "dota"]
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--out", tmp_path]
    process = subprocess.run(
        [*command, "--only", *names], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    rows = (tmp_path / "table.md").read_text().splitlines()[2:]
    assert len(rows) >= len(names)
    assert not [row for row in rows if " ms |" in row and "not run" not in row]


def test_timeout_and_nonzero_exit_are_reported_as_failures(tmp_path):
    (timed_out,) = run_check("build", "cpu", tmp_path, deadline=time.monotonic())
    (unknown,) = run_check("no such check", "cpu", tmp_path, deadline=time.monotonic() + 60)
    assert timed_out.status == unknown.status == "FAILED"
    assert "timed out" in timed_out.result and "status 1" in unknown.result
