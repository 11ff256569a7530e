import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the emulation uses ucontext")
def test_cuda_kernels_pass_the_op_tests_under_emulation():
    files = [Path(__file__).with_name(f"test_{op}.py") for op in ("hull", "attention", "assignment")]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-k", "not cuda", "-p", "no:cacheprovider", *files]
    result = subprocess.run(
        command, env={**os.environ, "D2Q_EMULATE_GPU": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
