"""Tests the installed wheel from outside the checkout."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import pytest

from d2q.demo import generate_dataset
from d2q.engine.config import list_builtin_configs
from projects.Pretraining.scenes.scene import generate_scene

REPOSITORY_ROOT = Path(__file__).parents[1]
# Simulates missing dependencies: importing a module that is None in sys.modules raises ImportError.
MAIN_WITHOUT_MODULES = """import sys; sys.modules.update(dict.fromkeys({}))
from d2q.cli.main import main; main()"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "output", "build", "tests")
    shutil.copytree(REPOSITORY_ROOT, directory / "source", ignore=ignore)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run_command = partial(subprocess.run, cwd=directory, check=True)
    run_command([*pip, "wheel", "--no-deps", "--no-build-isolation", "./source"])
    run_command([*pip, "install", "--no-deps", "--target", "site", *directory.glob("*.whl")])
    shutil.rmtree(directory / "source")
    generate_dataset(directory / "data", 2, 1, size=300)
    return directory


@pytest.fixture(scope="module")
def run_python(workspace):
    def run(*arguments, expect_success=True, **environment):
        environment = os.environ | {"PYTHONPATH": str(workspace / "site")} | environment
        process = subprocess.run(
            [sys.executable, *arguments], cwd=workspace, env=environment, capture_output=True, text=True
        )
        assert (process.returncode == 0) == expect_success, process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run


@pytest.fixture(scope="module")
def run_directory(workspace, run_python):
    run_python("site/bin/d2q", "train", "data", "--out", "run", "--config", "tiny", "train.max_iter=2")
    return workspace / "run"


def test_every_builtin_config_loads_from_the_wheel(workspace, run_python):
    script = """from d2q.engine.config import load_config, list_builtin_configs
for name, file in list_builtin_configs().items():
    load_config(name)
    print(name, file)"""
    config_paths = dict(line.split(" ", 1) for line in run_python("-c", script).stdout.splitlines())
    assert config_paths.keys() == list_builtin_configs().keys()
    assert all(Path(path).is_relative_to(workspace / "site") for path in config_paths.values())


def test_only_training_requires_detectron2_and_a_compiler(workspace, run_python, run_directory):
    def run_d2q(*arguments, missing_modules=("detectron2",), **options):
        no_compiler = dict(CXX="no-such-compiler", TORCH_EXTENSIONS_DIR=str(workspace / "empty build cache"))
        script = MAIN_WITHOUT_MODULES.format(missing_modules)
        return run_python("-c", script, *arguments, **no_compiler, **options)

    options = ["--out", "detections", "--min-score", "0", "--format", "coco"]
    run_d2q("predict", "run/model.safetensors", "data/val/images", *options)
    assert any((workspace / "detections").glob("*.json"))
    heavy_modules = ("detectron2", "torch")
    assert "all (mAP)" in run_d2q("score", "run/eval/Task1.zip", "data", missing_modules=heavy_modules).stdout
    assert "aircraft" in run_d2q("check", "data", missing_modules=heavy_modules).stdout
    run_d2q("convert", "data", "yolo", "--to", "yolo", missing_modules=heavy_modules)
    assert any((workspace / "yolo").glob("*.yaml"))
    run_failing_training = partial(run_d2q, "train", "data", "--out", "other", expect_success=False)
    assert "conda install" in run_failing_training().stderr
    assert "C++ compiler" in run_failing_training(missing_modules=()).stderr


def test_readme_example_prints_detections(workspace, run_python):
    readme = (REPOSITORY_ROOT / "README.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", readme, re.S)[1]
    cv2.imwrite(str(workspace / "scene.tif"), generate_scene(1, 448).image[..., ::-1])
    summary, *detection_lines = run_python("-c", example).stdout.splitlines()
    assert detection_lines
    assert summary == f"{len(detection_lines)} objects"


def test_pretrained_weights_are_under_8_mb_and_load_from_the_wheel(workspace, run_python, run_directory):
    assert sum(path.stat().st_size for path in workspace.glob("site/d2q/weights/*.safetensors")) < 8e6
    assert "Starting from the pretrained weights" in (run_directory / "log.txt").read_text()
    image = "data/val/images/val0000.png"
    run_python("-c", MAIN_WITHOUT_MODULES.format(("detectron2",)), "match", image, image, "--out", "matched")
    assert (workspace / "matched" / "homography.txt").exists()


@pytest.mark.skipif(not Path(sys.base_prefix, "lib", "libstdc++.so.6").exists(), reason="not conda's Python")
def test_importing_d2q_loads_condas_libstdcxx():
    script = "import d2q; print(open('/proc/self/maps').read())"
    mapped_files = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, text=True)
    assert str(Path(sys.base_prefix, "lib", "libstdc++.so.6").resolve()) in mapped_files


def test_detectron2_is_copied_without_its_compiled_module(tmp_path):
    installer = runpy.run_path(REPOSITORY_ROOT / "tools/install_detectron2.py")
    copy_python_sources = installer["copy_python_sources"]
    source = tmp_path / "conda" / "lib" / "python3.12" / "site-packages" / "detectron2"
    source.mkdir(parents=True)
    (source / "_C.cpython-312-x86_64-linux-gnu.so").touch()
    (source / "__init__.py").write_text("from detectron2 import _C\n")
    copy_python_sources(tmp_path / "conda", tmp_path / "site")
    assert {path.name for path in tmp_path.glob("site/detectron2/*")} == {"__init__.py", "_C.py"}
    command = [sys.executable, "-c", "import detectron2; detectron2._C.nms_rotated"]
    stderr = subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True).stderr
    assert "detectron2._C.nms_rotated is not installed" in stderr
    with pytest.raises(SystemExit, match="would be overwritten"):
        copy_python_sources(tmp_path / "conda", source.parent)
