"""Install conda-forge's Detectron2 into the running Python, without its compiled module.

    python tools/install_detectron2.py CONDA_EXECUTABLE

That module is tied to one Python and PyTorch ABI, and d2q calls nothing in it.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

REQUIREMENTS = ["cloudpickle", "iopath<0.1.10"]  # Detectron2's dependencies that d2q does not install
PLACEHOLDER_MODULE = '''"""Replaces Detectron2's compiled module."""


def __getattr__(name):
    raise AttributeError(f"detectron2._C.{name} is not installed; build Detectron2 from source to use it")
'''


def copy_python_sources(source_prefix: Path, site_packages: Path) -> None:
    """Copy the `detectron2` package out of the conda environment at `source_prefix`."""
    source = next(source_prefix.glob("lib/python*/site-packages/detectron2"))
    target = site_packages / "detectron2"
    if any(target.glob("_C.*.so")):
        sys.exit(f"error: {target} is a complete Detectron2, and would be overwritten")
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.so", "__pycache__"), dirs_exist_ok=True)
    (target / "_C.py").write_text(PLACEHOLDER_MODULE, encoding="utf-8")


def install_detectron2(conda_executable: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
    with tempfile.TemporaryDirectory() as directory:
        prefix = Path(directory, "environment")
        options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            [conda_executable, "create", *options, "--prefix", prefix, "detectron2=0.6=cpu*"], check=True
        )
        copy_python_sources(prefix, Path(sysconfig.get_path("purelib")))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    install_detectron2(sys.argv[1])
