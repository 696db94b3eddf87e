import re

import pytest

from rocm_skinny import Tile
from rocm_skinny.calibration.race import TileFault
from rocm_skinny.diagnosis import gpu
from rocm_skinny.diagnosis.plugin import check_plugin
from rocm_skinny.dispatch.table import Stamp
from rocm_skinny.kernels.launcher import Launch
from rocm_skinny.tuning.results import Cell, Results
from tests.support import DEVICE, invoke, python


@pytest.fixture(autouse=True)
def _vllm_keeps_its_log(monkeypatch):
    """Or a doctor run in this process would silence the engines that later tests start."""
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")


def doctor(prelude="", **variables):
    code = f"{prelude}\nimport rocm_skinny.__main__"
    variables |= {"TRITON_INTERPRET": None, "VLLM_LOGGING_LEVEL": None}
    return python("-c", code, "doctor", check=False, **variables)


def test_one_screen_says_what_was_found():
    done = doctor(HF_TOKEN="hf_secret")
    assert len(done.stdout.splitlines()) <= 24
    for expected in "torch  ", "triton  ", "would load the plugin", "correct in 12 of 12 cases":
        assert expected in done.stdout, done.stdout + done.stderr
    assert "hf_secret" not in done.stdout
    if DEVICE.type == "cpu":
        assert (done.returncode, "no GPU" in done.stdout) == (0, True)
    else:
        assert "shapes take a kernel" in done.stdout
        assert "is active" in done.stdout


def test_a_missing_package_is_named():
    done = doctor("import sys; sys.modules['torch'] = None")
    assert (done.returncode, done.stderr) == (1, "")
    assert "To do: Install the build of torch 2.11" in done.stdout


@pytest.mark.parametrize(
    ("variable", "message"),
    [("ROCM_SKINNY", "'maybe' is neither on"), ("ROCM_SKINNY_TABLE", "maybe: No such file")],
)
def test_a_bad_setting_is_named(variable, message, monkeypatch):
    monkeypatch.setenv(variable, "maybe")
    monkeypatch.setenv("ROCM_SKINNY_PACKED", "1")
    result = invoke("doctor")
    assert result.exit_code == 1
    assert message in result.output
    assert "ROCM_SKINNY_PACKED means nothing" in result.output


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("VLLM_PLUGINS", "another", "VLLM_PLUGINS leaves it out"),
        ("VLLM_BATCH_INVARIANT", "1", "stay stock: VLLM_BATCH_INVARIANT"),
    ],
)
def test_what_keeps_the_plugin_out_is_named(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert message in check_plugin().text
    assert check_plugin().advice


def test_a_wrong_kernel_is_a_fault(monkeypatch):
    monkeypatch.setattr(Launch, "__call__", lambda _, x, weight, bias, out: out.zero_())
    finding = gpu.check_kernels(DEVICE)
    assert finding.is_fault
    assert "is wrong for" in finding.text


@pytest.mark.parametrize(
    ("step", "message"),
    [("Launch.__call__", r"Kernels \(!\) +Tile.* faulted"), ("prepare", "checks ended early")],
)
def test_a_lost_gpu_is_a_finding(step, message, monkeypatch):
    def lost(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(f"{gpu.__name__}.{step}", lost)
    result = invoke("doctor")
    assert result.exit_code == 1
    assert re.search(f"{message}.*an illegal memory access", result.output)
    assert "To do: Report" in result.output


def test_a_tile_that_faults_while_timed_is_a_finding(monkeypatch):
    def bench(*_):
        raise TileFault("planted")

    monkeypatch.setattr(gpu, "bench", bench)
    (finding,) = gpu._check_speed(DEVICE)
    assert finding.is_fault
    assert "planted" in finding.text


def test_rejected_tiles_are_shown(restart):
    database = restart()
    assert not gpu.check_cache(database).is_fault
    with database.cache.locked():
        database.reject(Tile("wave", 3, 1), "planted")
    assert "rejected wave 3 1 8 1 1 0: planted" in gpu.check_cache(restart()).text


@pytest.mark.parametrize(
    ("active", "fastest", "switch"),
    [
        ("hipblas", "hipblaslt", "TORCH_BLAS_PREFER_HIPBLASLT=1"),
        ("hipblaslt", "hipblas", 'preferred_blas_library("hipblas")'),
        ("hipblaslt", "ck", 'preferred_blas_library("ck")'),
        ("hipblaslt", "hipblaslt", None),
    ],
)
def test_the_switch_to_the_fastest_library(active, fastest, switch):
    times = dict.fromkeys(["hipblas", "hipblaslt", "ck"], 10.0) | {fastest: 5.0}
    results = Results(1, Stamp("", "", 1, "", "", 1), active, 1, [Cell(None, "", "", {}, times, 1)])
    finding = gpu.library_finding(results)
    assert f"{active} is active" in finding.text
    assert switch in finding.advice if switch else not finding.advice
