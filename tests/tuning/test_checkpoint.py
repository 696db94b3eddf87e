"""A model's matmuls from its files, as people have them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GPT2Config, Qwen2Config

from rocm_skinny.files import FileError
from rocm_skinny.tuning.cases import MODELS
from rocm_skinny.tuning.checkpoint import read_workloads
from rocm_skinny.tuning.workload import Matmul, model_workloads

SIZES = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 3, "vocab_size": 100}
IN_VLLM = {
    Matmul(64, 32, True): 3,
    Matmul(32, 32): 3,
    Matmul(160, 32): 3,
    Matmul(32, 80): 3,
    Matmul(128, 32): 1,
}


@pytest.fixture(scope="module")
def model():
    config = Qwen2Config(
        **SIZES, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True
    )
    return AutoModelForCausalLM.from_config(config)


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    return tmp_path


def calls(source, ranks=1):
    return [dict(workload.calls) for workload in read_workloads(str(source), ranks)]


def test_shards_give_what_the_model_has(model, folder):
    assert len(list(folder.glob("*.safetensors"))) > 2
    save_file({"wq.weight": torch.zeros(7, 7)}, folder / "consolidated.safetensors")
    in_vllm, in_transformers = read_workloads(str(folder), 1)
    layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
    assert sorted(in_transformers.calls.elements()) == sorted(
        Matmul(*layer.weight.shape, layer.bias is not None) for layer in layers
    )
    assert in_vllm.calls == IN_VLLM


def test_only_the_header_is_read(model, tmp_path):
    model.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: 8 + int.from_bytes(data[:8], "little")])
    (tmp_path / "config.json").unlink()
    assert calls(path)[0] == calls(tmp_path)[0] == IN_VLLM


@pytest.mark.parametrize("nested", [False, True])
def test_a_config_alone_gives_the_same(nested, folder, tmp_path_factory):
    config = json.loads((folder / "config.json").read_text())
    config.pop("head_dim", None)
    text = json.dumps({"model_type": "vl", "text_config": config} if nested else config, indent=2)
    path = tmp_path_factory.mktemp("config") / "config.json"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert calls(path) == calls(path.parent) == calls(folder)


def test_shards_of_tensor_parallel_ranks(folder):
    # With two key heads for four ranks, each rank keeps a whole head.
    shards = [Matmul(24, 32, True), Matmul(32, 8), Matmul(40, 32), Matmul(32, 20)]
    assert calls(folder, 4) == [dict.fromkeys(shards, 3) | {Matmul(32, 32): 1}]
    with pytest.raises(FileError, match="3 ranks cannot share evenly"):
        calls(folder, 3)


def test_a_preset():
    (workload,) = model_workloads("", MODELS["llama-3.1-8b"].tensors(), 2, 128)
    shapes = {(3072, 4096): 32, (4096, 2048): 32, (14336, 4096): 32, (4096, 7168): 32}
    assert {m.shape: n for m, n in workload.calls.items()} == shapes | {(64128, 4096): 1}


def test_transposed_layers(tmp_path):
    config = GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=64, n_positions=8)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    biased = {Matmul(*shape, True): 1 for shape in [(48, 16), (16, 16), (64, 16), (16, 64)]}
    assert calls(tmp_path)[0] == biased | {Matmul(64, 16): 1}


def test_experts_towers_and_quantised_layers_are_left_out(tmp_path):
    skipped = ["mlp.experts.0.up_proj", "vision_tower.fc1", "embed_positions"]
    tensors = {f"{name}.weight": torch.zeros(8, 8) for name in skipped}
    tensors["q_proj.weight"] = torch.zeros(8, 8, dtype=torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(FileError, match="no unquantised linear layers"):
        calls(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"version https://git-lfs", "Git LFS pointer"),
        ("model.safetensors", b"", "not a safetensors file"),
        ("model.safetensors", b"\xff" * 64, "not a safetensors file"),
        ("model.safetensors", b"\x09\0\0\0\0\0\0\0" + b'{"a": {}}', "a: Object missing"),
        ("config.json", b'{"hidden_size": 8}', "num_hidden_layers"),
        ("config.json", b'{"hidden_size": -8}', "$.hidden_size"),
        ("config.json", b"[]", "Expected `object`"),
        ("pytorch_model.bin", b"\x80\x02", "config.json: No such file"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FileError) as error:
        calls(tmp_path)
    assert str(tmp_path) in str(error.value)
    assert message in str(error.value)


def test_a_missing_shard_is_named(folder):
    shard = min(folder.glob("*.safetensors"))
    shutil.move(shard, folder / "gone")
    with pytest.raises(FileError, match=shard.name):
        calls(folder)


def test_a_hub_name():
    try:
        found = calls("HuggingFaceTB/SmolLM2-135M-Instruct")
    except FileError as error:
        pytest.skip(f"needs the hub: {error}")
    assert found == [dict(w.calls) for w in model_workloads("", MODELS["smollm2-135m"].tensors())]
