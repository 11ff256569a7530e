"""GPUs and CUDA toolkits are mocked."""

import os
import sys

import pytest
import torch
from torch.utils import cpp_extension

from d2q.cli.doctor import _check_gpu_device
from d2q.errors import UserError
from d2q.ops import native, toolchain
from d2q.runtime import devices

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]


@pytest.fixture
def mock_gpu(monkeypatch):
    def install(capability, architectures=CUDA_13_ARCHITECTURES, is_available=True):
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Mock GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return install


@pytest.fixture
def pypi_toolkit(tmp_path, monkeypatch):
    """The layout of PyPI's cuda-toolkit, in an environment with no other nvcc."""
    toolkit = tmp_path / "site-packages" / "nvidia" / "cu13"
    for name in ("bin/nvcc", "lib/libcudart.so.13"):
        (toolkit / name).parent.mkdir(parents=True)
        (toolkit / name).touch()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    monkeypatch.setattr(os, "environ", {"PATH": search_path, "TORCH_EXTENSIONS_DIR": str(tmp_path / "built")})
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    return toolkit


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [((8, 9), CUDA_13_ARCHITECTURES), ((9, 0), CUDA_13_ARCHITECTURES), ((12, 0), ["sm_90", "compute_90"])],
)
def test_supported_gpu_is_selected(capability, architectures, mock_gpu):
    mock_gpu(capability, architectures)
    assert devices.choose_device() == torch.device("cuda")
    assert _check_gpu_device(0)[1:3] == ("Mock GPU", "")


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), CUDA_13_ARCHITECTURES, r"sm_70.*torch==2\.10.*cuda-version=12\.8"),
        ((6, 1), [*CUDA_13_ARCHITECTURES, "compute_120"], r"sm_61.*CUDA 12\.6"),
        ((12, 0), ["sm_70", "sm_90"], "sm_120.*--upgrade torch"),
    ],
)
def test_unsupported_gpu_raises_with_install_hint(capability, architectures, expected, mock_gpu):
    mock_gpu(capability, architectures)
    with pytest.raises(UserError, match=expected) as raised:
        devices.choose_device()
    assert _check_gpu_device(0).hint == str(raised.value)
    assert devices.choose_device("cpu") == torch.device("cpu")


def test_old_driver_raises_for_cuda_and_warns_once_by_default(mock_gpu, monkeypatch):
    mock_gpu((8, 0), is_available=False)
    warnings = []
    monkeypatch.setattr(devices.logger, "warning", lambda text, *values: warnings.append(text % values))
    devices._warn_of_unusable_gpu.cache_clear()
    with pytest.raises(UserError, match="upgrade the NVIDIA driver"):
        devices.choose_device("cuda")
    assert devices.choose_device() == devices.choose_device() == torch.device("cpu")
    assert len(warnings) == 1 and "torch==2.10" in warnings[0]


def test_pypi_nvcc_and_runtime_are_found(pypi_toolkit, tmp_path):
    assert toolchain.find_nvcc() == pypi_toolkit / "bin" / "nvcc"
    assert str(pypi_toolkit) == cpp_extension.CUDA_HOME
    toolchain.link_cuda_runtime(tmp_path)
    assert (tmp_path / "libcudart.so").samefile(pypi_toolkit / "lib" / "libcudart.so.13")


def test_pypi_nvcc_is_ignored_for_another_cuda_major_version(pypi_toolkit, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(UserError, match=r"conda install .*cuda-version=12\.8"):
        toolchain.check_compilers(with_cuda=True)


def test_cuda_home_takes_precedence(pypi_toolkit, tmp_path):
    os.environ["CUDA_HOME"] = str(tmp_path / "missing")
    with pytest.raises(UserError, match=r"pip install .*==13\.2\..*unset CUDA_HOME=.*missing"):
        toolchain.check_compilers(with_cuda=True)


def test_architecture_rejected_by_nvcc_raises_with_install_hint(pypi_toolkit, monkeypatch):
    def fail_build(*_, **__):
        raise RuntimeError(
            "Error building extension\nnvcc fatal   : Unsupported gpu architecture 'compute_70'"
        )

    monkeypatch.setattr(cpp_extension, "load", fail_build)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match=r"^\S.*nvcc does not support sm_70.*torch==2\.10"):
        native.build_extension([native.SOURCE_DIRECTORY / "assignment.cu"], [])
