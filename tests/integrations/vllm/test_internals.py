"""The names that the plugin reads in vLLM with a default, so that no import fails if one moves."""

import functools
import re
from pathlib import Path

import pytest
import vllm
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range

from rocm_skinny.integrations.vllm import internals, stock_layouts

OLDEST = vllm.__version__.startswith("0.26.")
KERNELS = "model_executor/kernels/linear"


@functools.cache
def source_of(part):
    path = Path(vllm.__file__).parent / part
    return "\n".join(file.read_text() for file in (path.rglob("*.py") if path.is_dir() else [path]))


@pytest.mark.parametrize(
    ("name", "part", "in_oldest", "in_newest"),
    [
        (internals.OFFLOADED, "model_executor/offloader", True, True),
        ("self.disable_tp", "model_executor/layers/linear.py", True, True),
        ("self.kv_b_proj", "model_executor/models/deepseek_v2.py", True, True),
        ("use_fused_embedding", "model_executor/layers/vocab_parallel_embedding.py", False, True),
        ('"ipc_cache"', "model_executor/model_loader/__init__.py", False, True),
        ("self.quant_fp8", KERNELS, True, True),
        ("weight_scale_inv", KERNELS, True, True),
        ("input_scale", KERNELS, True, True),
        ("aiter_bpreshuffled", KERNELS, False, True),
        ("has_g_idx", KERNELS, True, False),
        ("class DeepseekV4", "models", True, True),
    ],
)
def test_a_name_is_where_it_was(name, part, in_oldest, in_newest):
    assert (name in source_of(part)) == (in_oldest if OLDEST else in_newest)


def test_the_kernels_whose_layout_is_read_keep_their_names():
    """A kernel that is renamed would silently stay stock, and a new one may match by accident."""
    classes = set(re.findall(r"^class (\w+Kernel)\b", source_of(KERNELS), re.MULTILINE))
    rows, blocks, marlin = (
        set(filter(pattern.fullmatch, classes))
        for pattern in (stock_layouts._ROWS, stock_layouts._BLOCKS, stock_layouts._MARLIN_FP8)
    )
    absent = stock_layouts._WEIGHT_ONLY.keys() - classes
    assert absent == ({"RDNAW8A16LinearKernel"} if OLDEST else set())
    assert (len(rows), len(blocks - rows), len(marlin)) == ((10, 6, 1) if OLDEST else (12, 7, 1))


def test_the_range_being_compiled():
    with pass_context(Range(17, 64)):
        assert internals.fewest_tokens_being_compiled() == 17
        assert internals.tokens_being_compiled() == range(17, 65)
    assert internals.fewest_tokens_being_compiled() == 1
