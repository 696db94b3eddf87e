import json
import sys

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from rocm_skinny.arch import Gpu
from rocm_skinny.cli import machine
from rocm_skinny.cli.inputs import parse_numbers, parse_shape
from rocm_skinny.cli.output import fail
from tests.integrations.checkpoints import tiny_model
from tests.support import DEVICE, invoke, python


@pytest.mark.interpreter
def test_the_demo_needs_no_gpu_no_hub_and_no_variable():
    out = python("-m", "rocm_skinny", "demo", TRITON_INTERPRET=None, HF_HUB_OFFLINE="1").stdout
    assert "at one token, 15 take the wave kernel" in out
    assert "at 8 of 8 steps" in out
    assert "tokens/s" in out


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    letters = Tokenizer(models.BPE({chr(97 + i): i for i in range(26)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    return tmp_path


def test_the_demo_takes_a_folder(folder, launches):
    result = invoke("demo", folder, "--prompt", "abc", "--new-tokens", "2")
    assert result.exit_code == 0, result.output
    assert "at 2 of 2 steps" in result.output
    assert launches


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot load"),
        (lambda path: path.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "no safetensors file"),
        (lambda path: None, "makes no token of '123'"),
    ],
    ids=["cut off", "pointer", "pickle", "prompt"],
)
def test_a_demo_that_cannot_start_gets_a_message(damage, message, folder):
    damage(folder / "model.safetensors")
    result = invoke("demo", folder, "--prompt", "123")
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.parametrize("command", ["demo", "tune", "pack"])
def test_a_models_own_code_is_never_run(command, folder, monkeypatch):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Model")
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    monkeypatch.setattr("builtins.input", lambda _: "y")
    monkeypatch.setattr(machine, "measuring_device", lambda _: fail("read"))
    expected = {"demo": "custom code", "tune": "rocm-skinny: read", "pack": "15 weights pack"}
    assert expected[command] in invoke(command, folder).output
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "missing", "message"),
    [
        ("demo", "transformers", "demo needs transformers (from pip)"),
        ("bench --plot a.png", "matplotlib", "--plot needs matplotlib (from pip)"),
        ("tune", "torch", "tune needs torch (the build for your GPU)"),
        ("pack .", "triton", "pack needs triton (the build for your GPU)"),
    ],
)
def test_a_missing_package_is_named(arguments, missing, message, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    result = invoke(*arguments.split())
    assert (result.exit_code, result.output) == (1, f"rocm-skinny: {message}\n")


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--shape", "4096"),
        ("--shape", "0x8"),
        ("--tokens", "1,x"),
        ("--tokens", "0"),
        ("--tokens", "1,024"),
        ("--dtype", "fp32"),
        ("--model", "[red]"),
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
        ("--arch sm_90a --dtype BF16", "sm90, 132 compute units\nkernel: wave"),
        ("--arch gfx90a --dtype half", "gfx90a, 104 compute units\nkernel: wave"),
        ("--arch gfx1151 --dtype fp16 --format Packed12", "only bfloat16 packs, not float16"),
        ("--arch gfx803", "kernel: stock\nreason: gfx803 is not a known"),
        ("--arch gfx1151 --tokens 17", "kernel: stock"),
    ],
)
def test_explain(arguments, expected):
    result = invoke("explain", "--shape", "4096x4096", *arguments.split())
    assert result.exit_code == 0
    assert expected in result.output


@pytest.mark.parametrize("option", ["--arch", "--format"])
def test_explain_names_a_bad_value(option):
    result = invoke("explain", "--shape", "8x8", option, "h100")
    assert result.exit_code == 2
    assert "'h100' is not" in result.output


def test_explain_heeds_the_switch(monkeypatch):
    monkeypatch.setattr(
        sys.modules["rocm_skinny.cli.explain"], "_local_gpu", lambda: Gpu("sm90", 132)
    )
    monkeypatch.setenv("ROCM_SKINNY", " False")
    assert "stock\nreason: switched off" in invoke("explain", "--shape", "8x8").output


def test_explain_for_this_machine():
    result = invoke("explain", "--shape", "4096x4096")
    assert ("kernel: wave" if DEVICE.type == "cuda" else "--arch gfx1151") in result.output
