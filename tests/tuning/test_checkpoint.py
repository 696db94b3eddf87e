"""A model's matmuls from its files, as people have them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, Qwen2Config

from rocm_skinny.files import FileError
from rocm_skinny.tuning.cases import MODELS
from rocm_skinny.tuning.checkpoint import read_workloads, weight_files
from rocm_skinny.tuning.config import FAMILIES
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


def test_what_lies_beside_the_weights_is_passed_over(model, tmp_path):
    model.save_pretrained(tmp_path)
    save_file({"lora_A.weight": torch.zeros(7, 7)}, tmp_path / "adapter_model.safetensors")
    assert calls(tmp_path)[0] == IN_VLLM
    (tmp_path / "model.safetensors").replace(tmp_path / "adapter_model.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    assert calls(tmp_path)[0] == IN_VLLM


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_short_config_gives_what_transformers_builds(family, biased, tmp_path, caplog):
    fields = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}
    fields = {name: value for name, value in fields.items() if name not in FAMILIES[family]}
    defaults = AutoConfig.for_model(family)
    for name in "attention_bias", "mlp_bias", "num_local_experts":
        if hasattr(defaults, name):
            fields[name] = biased if name.endswith("bias") else 5
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    shapes = {name: tuple(tensor.shape) for name, tensor in built.state_dict().items()}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": family}))
    assert calls(tmp_path) == [workload.calls for workload in model_workloads("", shapes)]
    assert "guesses" not in caplog.text


def test_a_guess_is_called_one(folder, caplog):
    path = folder / "config.json"
    path.write_text(json.dumps(SIZES | {"num_attention_heads": 4, "model_type": "deepseek_v3"}))
    assert calls(folder, 4)
    assert not caplog.text
    assert calls(path)
    assert "guesses that the layers of a 'deepseek_v3' model" in caplog.text
    path.unlink()
    assert calls(folder, 4)
    assert "assumes that no ranks share a key head" in caplog.text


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
        ("config.json", b'{"n_embd": 8}', "`hidden_size`. Name its safetensors files"),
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


def test_a_header_with_too_many_shapes_is_refused(tmp_path):
    tensors = {f"{rows}.fc.weight": torch.empty(rows, 1) for rows in range(1, 800)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(FileError, match="more shapes than the limit of 256"):
        calls(tmp_path)


def test_an_oversized_header_and_a_pickle_are_refused(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write((1 << 33).to_bytes(8, "little") + b"{")
        file.truncate(1 << 34)
    with pytest.raises(FileError, match="its header: larger than the limit of 64 MiB"):
        calls(tmp_path)
    torch.save({}, tmp_path / "model.bin")
    with pytest.raises(FileError, match="only safetensors files and configs"):
        calls(tmp_path / "model.bin")


def test_a_damaged_index_is_named(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "\\u0000"}}')
    with pytest.raises(FileError, match=r"index\.json: .*weight_map"):
        calls(folder)


def test_a_mistyped_file_is_not_looked_for_on_the_hub():
    with pytest.raises(FileError, match="no such file"):
        calls("out/model.safetensors")


@pytest.mark.parametrize("shard_size", ["30KB", "1GB"])
def test_a_hub_models_weights_are_found_offline(shard_size, model, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--model", "0" * 40
    model.save_pretrained(repository / "snapshots" / commit, max_shard_size=shard_size)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert weight_files("some/model") == sorted(repository.rglob("*.safetensors"))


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
