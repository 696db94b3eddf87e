import json

import pytest

from rocm_skinny.cli.inputs import parse_numbers, parse_shape
from tests.support import DEVICE, invoke, python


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


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--shape", "4096"),
        ("--shape", "0x8"),
        ("--tokens", "1,x"),
        ("--tokens", "0"),
        ("--model", "gpt-9"),
        ("--padding", "100"),
    ],
)
def test_a_bad_value_is_named(command, option, value):
    result = invoke(command, option, value)
    assert result.exit_code == 2
    assert repr(value) in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 8x8 --tensor-parallel 2", "only a model can be sharded"),
        ("--model qwen3-8b --tensor-parallel 3", "3 ranks cannot share evenly"),
        ("--shape 9999999999x8", "above the limit"),
        (" ".join(f"--shape {rows}x8" for rows in range(1, 300)), "more than the limit of 256"),
        ("--output no/such/folder/sweep.json", "cannot write"),
        (f"--output {'x' * 300}", "File name too long"),
        ("~nobody-here/model", "no such file or folder"),
    ],
    ids=["shards of no model", "uneven shards", "huge", "too many", "output", "long", "path"],
)
def test_tune_refuses_at_once(arguments, message):
    result = invoke("tune", *arguments.split())
    assert result.exit_code in (1, 2)
    assert message in result.output


def test_values_as_people_type_them():
    assert parse_shape("4096X14336") == parse_shape(" 4096 x 14336") == (4096, 14336)
    assert parse_numbers(["1, 4", "8", "4"], "--tokens", range(9)) == [1, 4, 8]


@pytest.mark.interpreter
@pytest.mark.parametrize("command", ["bench", "tune"])
def test_measuring_needs_a_gpu(command):
    result = invoke(command)
    assert result.exit_code == 1
    assert "needs a GPU" in result.output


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
