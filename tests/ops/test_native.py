import os
import signal
import subprocess
import sys
import time

from d2q.ops.toolchain import configure_toolchain_environment

BUILD_SCRIPT = """
import pathlib, sys
from d2q.ops import native
print(native.build_extension([pathlib.Path(sys.argv[1])], []))
"""
# Logs each compilation to a .started file, and blocks while a .hold file exists.
COMPILER_WRAPPER = """#!/bin/sh
case "$*" in *" -c "*) echo >> "$0.started"; while [ -e "$0.hold" ]; do sleep 0.1; done;; esac
exec c++ "$@"
"""


def test_concurrent_processes_build_once_after_a_killed_build(tmp_path):
    source, compiler = tmp_path / "one.cpp", tmp_path / "slow-g++"
    source.write_text("int one() { return 1; }\n")
    compiler.write_text(COMPILER_WRAPPER)
    compiler.chmod(0o755)
    hold_file, log_file = tmp_path / "slow-g++.hold", tmp_path / "slow-g++.started"
    environment = os.environ | {"CXX": str(compiler), "TORCH_EXTENSIONS_DIR": str(tmp_path / "built")}

    def start_build():
        command = [sys.executable, "-c", BUILD_SCRIPT, source]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)

    hold_file.touch()
    with start_build() as process:
        while not log_file.exists() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    hold_file.unlink()
    (library,) = {rank.communicate(timeout=120)[0].strip() for rank in [start_build(), start_build()]}
    assert library.endswith(b".so") and log_file.read_text() == "\n\n"


def test_without_a_compiler_attention_falls_back_and_other_ops_raise(tmp_path):
    program = """
import torch, d2q.ops
values, frames = torch.ones(1, 1, 1, 8), torch.full((1, 1, 1, 2, 3), 0.5)
print(d2q.ops.deformable_attention(values, torch.zeros(1, 1, 1, 1, 1, 3), frames, [(1, 1)]).sum())
d2q.ops.convex_iou(torch.rand(1, 9, 2), torch.rand(1, 4, 2))
"""
    environment = os.environ | {"CXX": "no-such-compiler", "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout == "tensor(8.)\n" and "need a C++ compiler" in result.stderr


def test_toolchain_environment_prepends_path_and_sets_ptxas(tmp_path, monkeypatch):
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    for tool in ("gcc", "nvcc", "ptxas"):
        (bin_directory / tool).touch(0o755)
    monkeypatch.setattr(sys, "executable", str(bin_directory / "python"))
    monkeypatch.setattr(os, "environ", {"PATH": "/usr/bin:/bin"})
    configure_toolchain_environment()
    configure_toolchain_environment()
    assert os.environ == {
        "PATH": f"{bin_directory}:/usr/bin:/bin",
        "CUDA_HOME": str(tmp_path),
        "TRITON_PTXAS_BLACKWELL_PATH": str(bin_directory / "ptxas"),
    }
