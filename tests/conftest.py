"""The tests run on the GPU if there is one, and through Triton's interpreter if not."""

import os

import pytest
import torch

from rocm_skinny import settings

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo")
os.environ.pop(settings.SWITCH, None)
if not torch.cuda.is_available():
    settings.use_interpreter()
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and torch.cuda.is_available():
        pytest.skip("needs the interpreter")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """Each launch of one of our kernels that Python makes during the test."""
    from rocm_skinny.kernels.launcher import Launch

    seen, launch = [], Launch.__call__

    def record(self, *tensors):
        launch(self, *tensors)
        seen.append(self)

    monkeypatch.setattr(Launch, "__call__", record)
    return seen


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session", params=["installed", "oldest"])
def triton_path(request):
    """What to put first on a fresh process's path, to get each supported end of Triton."""
    from tests.support import OLDEST

    if request.param == "oldest" and not OLDEST.is_dir():
        pytest.skip("scripts/setup-tests installs the oldest Triton")
    return str(OLDEST) if request.param == "oldest" else None
