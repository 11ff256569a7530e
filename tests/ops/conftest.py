import os
from pathlib import Path

import pytest
import torch

from d2q.ops import native

IS_EMULATED = bool(os.environ.get("D2Q_EMULATE_GPU"))


@pytest.fixture(scope="session", autouse=True)
def load_extension():
    if IS_EMULATED:
        emulation_directory = Path(__file__).parent / "gpu_emulation"
        sources = [native.SOURCE_DIRECTORY / "binding.cpp", emulation_directory / "gpu_kernels_as_cpu.cpp"]
        torch.ops.load_library(
            native.build_extension(
                sources, ["-O1", f"-I{emulation_directory}", f"-I{native.SOURCE_DIRECTORY}"]
            )
        )
        native._load_extension = lambda: ""
    native.require_extension()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def skip_if_emulated():
    if IS_EMULATED:
        pytest.skip("too large for the emulated GPU")
