"""`make gpu-check`: runs the GPU tests and benchmarks. `--device cpu` is a small smoke test of them."""

import argparse
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.checks import PHASES, RESULT_PREFIX, CheckResult
from benchmarks.timing import TIMING_LOCK_VARIABLE
from d2q.threads import get_cpu_count


def run_check(name: str, device: str, output_directory: Path, deadline: float) -> list[CheckResult]:
    """Run a check in a subprocess; return its results, plus a failure on a nonzero exit or a timeout."""
    log_path, error = output_directory / f"{name.replace(' ', '-')}.log", ""
    # Each check holds a shared lock, and upgrades it to an exclusive one before timing.
    with log_path.open("w") as log_file, (output_directory / ".timing-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        device_environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu_check.checks", name, device],
            env=os.environ | device_environment | {TIMING_LOCK_VARIABLE: str(lock.fileno())},
            stdout=log_file,
            stderr=subprocess.STDOUT,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        try:
            if exit_code := process.wait(max(0, deadline - time.monotonic())):
                error = f"exited with status {exit_code}"
        except subprocess.TimeoutExpired:
            error = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # includes compilers and data loader workers
            process.wait()
    lines = log_path.read_text(errors="replace").splitlines()
    results = [
        CheckResult(*json.loads(line.removeprefix(RESULT_PREFIX)))
        for line in lines
        if line.startswith(RESULT_PREFIX)
    ]
    return results + [CheckResult(name, f"{error}; see {log_path.name}", status="FAILED")] * bool(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("output", "gpu-check"))
    names = [name for _, checks in PHASES for name in checks]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="CHECK")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    table_path = options.out / "table.md"
    results = [CheckResult("check", "result", "H100 target", "status"), CheckResult(*["---"] * 4)]
    deadline = time.monotonic()
    for timeout, checks in PHASES:
        deadline += timeout if options.device == "cuda" else 10 * timeout  # unused time carries over
        run = partial(run_check, device=options.device, output_directory=options.out, deadline=deadline)
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            for check_results in pool.map(run, [name for name in checks if name in options.only]):
                results += check_results
                table_path.write_text("".join(f"| {' | '.join(result)} |\n" for result in results))
    print(f"{table_path.read_text()}\nThis table and each check's log are in {options.out}")
    sys.exit(any(result.status == "FAILED" for result in results))


if __name__ == "__main__":
    main()
