"""The tests run on the GPU if there is one, and through Triton's interpreter if not."""

import atexit
import os
import shutil
import tempfile

import pytest
import torch

from rocm_skinny import settings

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo")
os.environ.pop(settings.SWITCH, None)
os.environ.pop(settings.TABLE, None)
os.environ[settings.CACHE] = tempfile.mkdtemp()
atexit.register(shutil.rmtree, os.environ[settings.CACHE], ignore_errors=True)
if not torch.cuda.is_available():
    settings.use_interpreter()
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    from tests.interpreter import patch_once_for_each_launch

    patch_once_for_each_launch()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and torch.cuda.is_available():
        pytest.skip("needs the interpreter")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _warnings_are_logged(caplog):
    """An earlier test may have imported vLLM 0.26's server, which silences the root logger."""
    caplog.set_level("WARNING")


@pytest.fixture(autouse=True)
def _no_races():
    """On a GPU too, a test gets the expected tile and does not hang on who wins a race."""
    from rocm_skinny.dispatch.database import database_of
    from tests.support import DEVICE

    database_of(DEVICE).exempt = True


@pytest.fixture
def restart(monkeypatch, tmp_path, _no_races):
    """Races run, on an empty cache and no shipped table. Calling this forgets all but the files."""
    from rocm_skinny.calls import eager
    from rocm_skinny.dispatch import database, plan
    from tests.support import DEVICE

    def forget():
        for cached in database.database_of, database._database, plan.shipped_tables:
            cached.cache_clear()
        eager.router.forget()

    def start():
        forget()
        monkeypatch.setattr(eager, "_first_call_races", 0)
        database.database_of(DEVICE).exempt = False
        return database.database_of(DEVICE)

    monkeypatch.setenv(settings.CACHE, str(tmp_path / "cache"))
    monkeypatch.setattr(plan, "SHIPPED", tmp_path / "shipped")
    start()
    yield start
    forget()


@pytest.fixture
def clock(monkeypatch, restart):
    from tests.clock import Clock

    return Clock(monkeypatch)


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
