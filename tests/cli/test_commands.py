import json
import re

import pytest
from typer.testing import CliRunner

from rocm_skinny.cli import app
from rocm_skinny.cli.bench import print_cells
from rocm_skinny.cli.inputs import parse_shape, parse_token_counts
from rocm_skinny.tuning.bench import Cell
from tests.support import DEVICE, python


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200", "NO_COLOR": "1"})


@pytest.mark.interpreter
def test_the_demo_needs_no_gpu_no_hub_and_no_variable():
    out = python("-m", "rocm_skinny", "demo", TRITON_INTERPRET=None, HF_HUB_OFFLINE="1").stdout
    assert "at one token, 15 take the wave kernel" in out
    assert "at 8 of 8 steps" in out
    assert "tokens/s" in out


def test_the_demo_takes_a_folder(tmp_path, launches):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from tests.integrations.checkpoints import tiny_model

    tiny_model().save_pretrained(tmp_path)
    letters = Tokenizer(models.BPE({chr(97 + i): i for i in range(26)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    result = invoke("demo", str(tmp_path), "--prompt", "abc", "--new-tokens", "3")
    assert result.exit_code == 0, result.output
    assert "at 3 of 3 steps" in result.output
    assert launches


def test_a_model_that_cannot_be_loaded_gets_a_message(tmp_path):
    result = invoke("demo", str(tmp_path))
    assert result.exit_code == 1
    assert f"cannot load {tmp_path}" in result.output


@pytest.mark.parametrize(
    ("option", "value"),
    [("--shape", "4096"), ("--shape", "0x8"), ("--tokens", "1,x"), ("--model", "gpt-9")],
)
def test_bench_names_a_bad_value(option, value):
    result = invoke("bench", option, value)
    assert result.exit_code == 2
    assert repr(value) in result.output


def test_values_as_people_type_them():
    assert parse_shape("4096X14336") == parse_shape(" 4096 x 14336") == (4096, 14336)
    assert parse_token_counts(["1, 4", "8", "4"]) == [1, 4, 8]


@pytest.mark.interpreter
def test_bench_says_that_it_needs_a_gpu():
    result = invoke("bench")
    assert result.exit_code == 1
    assert "needs a GPU" in result.output


def test_the_summary_is_a_geometric_mean(capsys):
    def cell(stock):
        modes = "chained", "spaced", "eager"
        return Cell((8, 8), 1, "wave", dict.fromkeys(modes, stock), dict.fromkeys(modes, 1.0))

    print_cells([cell(1.0), cell(4.0)])
    assert capsys.readouterr().out.count("2.00 (1.00-4.00)") == 3


@pytest.mark.gpu
def test_bench_times_the_kernel_beside_stock(launches):
    result = invoke("bench", "--shape", "1024x1024", "--tokens", "1,32")
    assert re.search(r"1024x1024 +1 +wave( +[\d.]+ / [\d.]+){3}", result.output), result.output
    assert re.search(r"1024x1024 +32 +stock", result.output)
    assert launches


def test_explain_for_a_gpu_that_is_not_here_needs_neither_torch_nor_triton():
    command = "explain --arch gfx1151 --compute-units 20 --tokens 1 --shape 4096x4096 --json"
    code = "import sys; sys.modules.update(torch=None, triton=None); import rocm_skinny.__main__"
    plan = json.loads(python("-c", code, *command.split()).stdout)
    assert (plan["kernel"], plan["reason"]) == ("wave", "the rule for gfx1151")
    assert [plan["tile"][name] for name in ("rows", "unroll", "chunk")] == [1, 4, 16]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--arch gfx942:sramecc+:xnack-", "gfx942, 304 compute units\nkernel: wave"),
        ("--arch SM_90 --tokens 8", "kernel: matrix\nreason: measured on sm90"),
        ("--arch gfx1150 --compute-units 128", "rows 1, unroll 2, chunk 16"),
        ("--arch gfx803", "kernel: stock\nreason: gfx803 is not a known"),
        ("--arch gfx1151 --tokens 17", "kernel: stock"),
    ],
)
def test_explain(arguments, expected):
    result = invoke("explain", "--shape", "4096x4096", *arguments.split())
    assert result.exit_code == 0
    assert expected in result.output


def test_explain_for_this_machine():
    result = invoke("explain", "--shape", "4096x4096")
    assert ("kernel: wave" if DEVICE.type == "cuda" else "--arch gfx1151") in result.output
