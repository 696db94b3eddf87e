"""`rocm-skinny pack`"""

import re

import pytest
import torch
from safetensors.torch import save_file

from rocm_skinny.kernels.packed import PackedWeight
from tests.integrations.checkpoints import tiny_model
from tests.support import invoke, python


@pytest.fixture
def folder(tmp_path):
    model = tiny_model()
    for parameter in model.parameters():  # torch 2.11 draws too many zeros in bf16
        parameter.data.copy_(torch.randn(parameter.shape) * 0.02)
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    return tmp_path


def test_a_sharded_checkpoint_is_measured_and_left_as_it_is(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = invoke("pack", folder)
    assert result.exit_code == 0
    assert re.search(
        r"down_proj 256x384 +2 +0.4 +7[5-7].\d% +0.0\d+% +\d +1.[23]\dx", result.output
    )
    assert "embed_tokens 512x256" in result.output
    assert "15 of 15 weights pack" in result.output
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_it_says_why_layers_stay_dense(tmp_path):
    save_file({"a.[b]\x1b[2J:cat:.weight": torch.ones(4, 64).half()}, tmp_path / "m.safetensors")
    output = invoke("pack", tmp_path / "m.safetensors").output
    assert "stay dense: only bfloat16 packs" in output
    assert output.count(r"[b]\x1b[2J:cat: 4x64") == 2  # as text, in the table and below it
    assert re.search(r"all +1 .*100.0%.* 1.00x +1.00x", output)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    save_file({"schicht.größe.weight": torch.ones(4, 64).half()}, tmp_path / "m.safetensors")
    done = python("-m", "rocm_skinny", "pack", tmp_path, PYTHONIOENCODING="ascii")
    assert r"gr\xf6\xdfe 4x64" in done.stdout


def test_a_lone_weight_and_what_is_left_out(tmp_path):
    weight, expert = torch.ones(4, 64).bfloat16(), torch.ones(1024, 1024).bfloat16()
    for others, size in ({}, "0.0"), ({"a.experts.0.fc.weight": expert}, "2.0"):
        save_file({"weight": weight, **others}, tmp_path / "m.safetensors")
        output = invoke("pack", tmp_path / "m.safetensors").output
        assert "weight 4x64" in output
        assert f"Left out: {size} MiB" in output
        assert "`patch` leaves it dense" in output


def test_a_lost_bit_fails_the_command(folder, monkeypatch):
    unpack = PackedWeight.unpack
    monkeypatch.setattr(PackedWeight, "unpack", lambda weight: -unpack(weight))
    result = invoke("pack", folder)
    assert result.exit_code == 1
    assert "does not survive packing" in result.output


def test_bad_checkpoints_get_a_message(folder):
    shard = sorted(folder.glob("*.safetensors"))[0]
    shard.write_bytes(shard.read_bytes()[:-100])
    for source, cause in [
        (folder, f"{shard}: damaged or cut off"),
        (folder / "config.json", "no safetensors file"),
        (folder / "missing", "no such file"),
    ]:
        result = invoke("pack", source)
        assert result.exit_code == 1
        assert cause in result.output
