import contextlib
import json
import re

import pytest
from matplotlib.image import imread

from tests.support import invoke

SMALL = "bench", "--shape", "16x64", "--shape", "24x64", "--tokens", "1"


@pytest.mark.usefixtures("_measurable")
def test_cells_rates_and_the_summary(clock, tmp_path):
    clock.ours = lambda k, _: {16: 8, 24: 2}.get(k.problem.out_features, 0.01)
    result = invoke(*SMALL, "--json", "out.json", "--plot", "out.png")
    assert result.exit_code == 0, result.output
    for padding in 0, 128:
        assert re.search(rf"16x64 +{padding} +1 +wave( +10.0 / 8.0){{3}}", result.output)
        assert re.search(rf"shapes +{padding} +1( +2.50 \(1.25-5.00\)){{3}}", result.output)
    saved = json.loads((tmp_path / "out.json").read_text())
    assert [cell["problem"]["padding"] for cell in saved["cells"]] == [0, 64, 0, 64]
    assert saved["cells"][2]["gb_per_s"] == round(24 * 64 * 2 / 2000, 1)
    assert saved["bandwidth_gb_per_s"] == round(2**10 / 10, 1)
    assert imread(tmp_path / "out.png").std() > 0


@pytest.mark.usefixtures("_measurable")
def test_the_matrix_body_gets_the_wide_cells_that_it_wins(clock):
    clock.ours = lambda launch, _: 5 if launch.problem.tokens == 32 else 20
    output = invoke("bench", "--shape", "16x64", "--tokens", "32,64,65", "--padding", "0").output
    kernels = re.findall(r"16x64 +0 +(\d+) +(\w+)", output)
    assert kernels == [("32", "matrix"), ("64", "stock"), ("65", "stock")]


@pytest.mark.usefixtures("_measurable")
def test_compare_marks_what_moved_by_more_than_its_noise(clock):
    invoke(*SMALL, "--padding", "0", "--json", "old.json")
    times = {(16, "chained"): 6, (16, "spaced"): 5.05, (24, "eager"): 4}
    clock.ours = lambda launch, mode: times.get((launch.problem.out_features, mode), 5)
    output = invoke(*SMALL, "--compare", "old.json", "--json", "old.json").output
    assert re.findall(r"/ (\S+) \((.*?)\)", output) == [
        ("6.0", "+20% slower"),
        ("4.0", "-20% faster"),
    ]
    assert "Compared 2 of 4 cells" in output


@pytest.mark.usefixtures("_measurable")
def test_each_library_is_timed(monkeypatch):
    monkeypatch.setattr("rocm_skinny.tuning.rig.libraries", lambda: ["cublas", "cublaslt"])
    monkeypatch.setattr("rocm_skinny.tuning.rig.using", contextlib.nullcontext)
    output = invoke("bench", "--shape", "16x64", "--tokens", "1", "--padding", "0").output
    assert re.search(r"cublaslt +1.00 \(1.00-1.00\)", output)


@pytest.mark.usefixtures("_measurable")
@pytest.mark.parametrize("command", ["bench", "tune"])
def test_a_lost_gpu_gets_a_message(command, monkeypatch):
    def lost(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr("rocm_skinny.tuning.rig.Scratch", lost)
    result = invoke(command, "--shape", "16x64", "--tokens", "1")
    assert result.exit_code == 1
    assert "rocm-skinny: an illegal memory access" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--compare old.json", "old.json: Expected `object`, got `int` - at `$.stamp`"),
        ("--compare none.json", "none.json: No such file"),
        ("--json no/folder.json", "cannot write"),
        ("--plot out.txt", "does not end in"),
    ],
)
def test_a_bad_file_stops_it_before_it_measures(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.json").write_text('{"format": 1, "stamp": 3}')
    result = invoke(*SMALL, *arguments.split())
    assert result.exit_code in (1, 2)
    assert message in result.output


@pytest.mark.gpu
@pytest.mark.usefixtures("restart")
def test_with_the_real_timer(launches):
    result = invoke("bench", "--shape", "1024x1024", "--tokens", "1,65", "--padding", "0")
    assert re.search(r"1024x1024 +0 +1 +\w+( +[\d.]+ / [\d.]+){3} +\d+ +\d+%", result.output)
    assert re.search(r"1024x1024 +0 +65 +stock", result.output)
    assert launches
