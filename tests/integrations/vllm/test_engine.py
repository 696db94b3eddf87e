"""A real engine with and without the plugin, which vLLM finds by its entry point alone."""

import json
import re
import tempfile
from importlib.metadata import version

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.integrations.checkpoints import tiny_model
from tests.integrations.quantised_checkpoints import write_checkpoint
from tests.support import python

pytestmark = pytest.mark.engine
# Each of two blocks has four matmuls. The prefill's own take the stock path, but not its head.
STEPS, BLOCKS, BLOCK_MATMULS = 4, 2, 8
KERNELS = (STEPS - 1) * BLOCK_MATMULS + STEPS
EAGER = {"enforce_eager": True}
NOT_INSTALLED = {"VLLM_PLUGINS": ""}


@pytest.fixture
def engine(tmp_path):
    """Starts an engine; all those of one test share a model and vLLM's compile cache."""
    model = tiny_model()
    model.save_pretrained(tmp_path / "model")
    lora = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(tmp_path / "model" / "adapter")

    def run(options, *actions, folder="model", **variables):
        arguments = tmp_path / "result.json", tmp_path / folder, json.dumps(options), *actions
        # A socket's path has a length limit that pytest's folders exceed.
        with tempfile.TemporaryDirectory() as sockets:
            variables |= {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "VLLM_RPC_BASE_PATH": sockets}
            variables |= {"ROCM_SKINNY_CACHE": str(tmp_path / "measurements")}
            done = python("-m", "tests.integrations.vllm.engine", *arguments, **variables)
        return json.loads(arguments[0].read_text()), done.stdout + done.stderr

    return run


def counts(records, name="kernels"):
    return [rank[name] for record in records for rank in record["ranks"]]


def assert_agree(ours, stock):
    for a, b in zip(ours, stock, strict=True):
        assert a["tokens"] == b["tokens"]
        logprobs = torch.tensor(a["logprobs"]), torch.tensor(b["logprobs"])
        torch.testing.assert_close(*logprobs, rtol=0, atol=0.1)


def logprobs_of(model, record):
    """What a transformers model gives for the record's one sequence."""
    (tokens,) = record["tokens"]
    logits = model(torch.tensor([[*range(17), *tokens[:-1]]])).logits[0, 16:]
    return logits.float().log_softmax(-1).topk(5).values.flip(-1)


def assert_no_extra_memory(ours, stock):
    assert counts(ours, "allocated")[0] - counts(stock, "allocated")[0] < 2**20


def test_an_eager_engine(engine):
    stock, _ = engine(EAGER, **NOT_INSTALLED)
    ours, log = engine(EAGER)
    assert_agree(ours["start"], stock["start"])
    assert min(counts(ours["start"])) >= KERNELS
    assert not any(counts(stock["start"]) + counts(ours["start"], "builds"))
    assert log.count("rocm_skinny 0.") == 1
    assert re.search(r"took (\d+) of \1 linear and vocabulary layers", log)
    assert_no_extra_memory(ours["start"], stock["start"])


def test_installing_is_not_hidden_by_a_stock_compile_cache(engine):
    stock, _ = engine({}, **NOT_INSTALLED)
    ours, _ = engine({})
    assert_agree(ours["start"], stock["start"])
    assert min(counts(ours["start"])) >= KERNELS
    assert not any(counts(ours["start"], "builds"))
    assert not any(counts(ours["start"], "fallbacks"))  # prefill runs vLLM's own graph
    assert counts(ours["start"], "names")[0]["skinny_rotary"] == (STEPS - 1) * BLOCKS
    if not torch.cuda.is_available():
        fused = counts(ours["start"], "fused")[0]
        assert [fused[label] for label in ("norm", "norm+halves", "residual")] == [6, 6, 12]
    else:  # only the head is launched from Python: the rest were replayed
        assert counts(ours["start"], "from_python")[0] == STEPS
    assert_no_extra_memory(ours["start"], stock["start"])


@pytest.mark.gpu
@pytest.mark.parametrize("without", [NOT_INSTALLED, {"ROCM_SKINNY": "0"}, {}], ids=str)
def test_a_compile_cache_of_ours_serves_only_us(engine, without):
    first, _ = engine({})
    second, _ = engine({}, **without)
    assert_agree(second["start"], first["start"])
    assert counts(second["start"])[0] == (0 if without else counts(first["start"])[0])
    assert counts(first["start"])[0] >= KERNELS


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_familys_block_is_five_kernels_and_as_close_to_fp32(family, engine, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / family)
    (record, *_) = engine({}, folder=family)[0]["start"]
    names = record["ranks"][0]["names"]
    assert names.pop("skinny_rotary") == (STEPS - 1) * BLOCKS
    assert sum(names.values()) == KERNELS
    stock, exact = logprobs_of(model, record), logprobs_of(model.float(), record)
    assert (torch.tensor(record["logprobs"]) - exact).norm() <= 1.5 * (stock - exact).norm()


@pytest.mark.gpu
def test_sleep_and_reload(engine):
    records, _ = engine({"enable_sleep_mode": True}, "sleep", "reload")
    for action in "sleep", "reload":
        assert_agree(records[action], records["start"])
        assert min(counts(records[action])) >= KERNELS


@pytest.mark.gpu
def test_lora(engine):
    options = EAGER | {"enable_lora": True}
    stock, _ = engine(options, "lora", **NOT_INSTALLED)
    ours, _ = engine(options, "lora")
    assert_agree(ours["lora"], stock["lora"])
    assert ours["lora"][0]["logprobs"] != ours["start"][0]["logprobs"]
    assert min(counts(ours["lora"])) >= KERNELS


@pytest.mark.gpu
def test_a_packed_engine_and_a_reload(engine):
    stock, _ = engine(EAGER, **NOT_INSTALLED)
    ours, log = engine({}, "reload", ROCM_SKINNY_PACK="1")
    assert "packed 9 weights" in log
    assert "uses torch" not in log
    for records in ours.values():
        assert_agree(records, stock["start"])
        assert min(counts(records)) >= KERNELS + BLOCK_MATMULS  # the prefill's too
        assert not any(counts(records, "builds"))


@pytest.mark.gpu
def test_lora_on_packed_weights(engine):
    options = EAGER | {"enable_lora": True}
    stock, _ = engine(options, "lora", **NOT_INSTALLED)
    ours, log = engine(options, "lora", ROCM_SKINNY_PACK="1")
    assert "packed 9 weights" in log
    assert_agree(ours["lora"], stock["lora"])


@pytest.mark.gpu
def test_offloaded_weights_stay_stock(engine):
    # In 0.26 only the older runner offloads.
    runner = "0" if version("vllm").startswith("0.26.") else None
    records, log = engine(EAGER | {"cpu_offload_gb": 1}, VLLM_USE_V2_MODEL_RUNNER=runner)
    assert "left 8: the weight is offloaded" in log
    assert counts(records["start"])[0] == STEPS


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["gptq-g128", "awq-g128", "w8a8-fp8-dynamic", "w8a8-fp8-block"])
def test_a_quantised_checkpoint_decodes_as_its_dequantised_weights_do(scheme, engine, tmp_path):
    folder = tmp_path / "quantised"
    weights = write_checkpoint(folder, scheme)
    records, log = engine({}, "sleep", folder=folder.name, VLLM_USE_DEEP_GEMM="0")
    assert re.search(r"took (\d+) of \1 linear and vocabulary layers", log)
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"{name}.weight": weight for name, weight in weights.items()}
    assert not model.load_state_dict(tensors, strict=False).missing_keys
    for some in records.values():
        assert min(counts(some)) >= KERNELS
        assert not any(counts(some, "fallbacks") + counts(some, "builds"))
        ours, expected = torch.tensor(some[0]["logprobs"]), logprobs_of(model, some[0])
        # The prefill is stock, and there FP8 rounds the activations.
        torch.testing.assert_close(ours, expected, rtol=0, atol=0.4 if "fp8" in scheme else 0.1)


@pytest.mark.gpu
def test_speculative_decoding(engine, tmp_path):
    """The model drafts for itself, so a step verifies several tokens of each sequence."""
    drafter = {"method": "draft_model", "model": str(tmp_path / "model")}
    stock, _ = engine(EAGER, **NOT_INSTALLED)
    ours, log = engine({"speculative_config": drafter | {"num_speculative_tokens": 2}})
    assert len(re.findall(r"took (\d+) of \1 linear and vocabulary layers", log)) == 2
    assert_agree(ours["start"], stock["start"])
    assert counts(ours["start"])[0] >= 2 * BLOCK_MATMULS
