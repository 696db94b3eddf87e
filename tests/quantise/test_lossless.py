"""packed12 through `pack`, `linear` and `explain`."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_skinny import explain, linear, pack
from rocm_skinny.dispatch import unpacking
from rocm_skinny.kernels import lossless
from tests.integrations.checkpoints import smollm2
from tests.kernels.test_packed12 import packed12, with_escapes
from tests.support import (
    DEVICE,
    amid_nans,
    assert_right,
    kernels_in_a_compiled_replay,
    kernels_run,
    randn,
    same_bits,
)

EVERY_PATTERN = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).to(DEVICE)


@pytest.mark.parametrize("columns", [32, 256, 2048])
def test_every_pattern_as_a_code(columns):
    """In order, a row spans at most 16 exponents. Infinity and NaN can only be escapes."""
    weight = torch.where(EVERY_PATTERN.isfinite(), EVERY_PATTERN, 3e38).view(-1, columns)
    packed = packed12(weight)
    assert packed.nbytes == weight.nbytes * 3 // 4 + 4 * len(weight)
    assert same_bits(packed.unpack(), weight)


def test_every_pattern_as_an_escape():
    weight = torch.full((2**11, 320), 2.0**-20, dtype=torch.bfloat16, device=DEVICE)
    weight[:, ::10] = EVERY_PATTERN[torch.randperm(2**16)].view(-1, 32)
    assert same_bits(packed12(weight).unpack(), weight)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(0, 9),
    st.sampled_from([0, 1, 31, 32, 40, 96, 544]),
    st.floats(0, 1),
    st.integers(0, 254),
    st.booleans(),
)
def test_any_matrix_unpacks_to_its_own_bits(rows, columns, wild_share, exponent, transposed):
    torch.manual_seed(exponent)
    wild = EVERY_PATTERN[torch.randint(2**16, (rows, columns))]
    tame = (torch.randn(rows, columns).double() * 2.0 ** (exponent - 127)).to(wild)
    weight = torch.where(torch.rand(rows, columns, device=DEVICE) < wild_share**4, wild, tame)
    packed = pack(weight.T.contiguous().T if transposed else weight, "packed12")
    assert same_bits(packed.unpack(), weight)
    assert packed.reason if packed.format == "dense" else packed.nbytes < weight.nbytes


def test_a_matrix_of_several_blocks(monkeypatch):
    monkeypatch.setattr(lossless, "_BLOCK_ELEMENTS", 3 * 1024)
    weight = with_escapes(11, 128)
    assert same_bits(packed12(weight).unpack(), weight)


def test_an_outlier_is_one_escape_and_not_the_rest_of_its_row():
    weight = torch.ones(4, 256, dtype=torch.bfloat16, device=DEVICE)
    weight[1, 9] = 1e9
    assert lossless.count_escapes(packed12(weight).scales) == 1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: randn(8, 64, dtype=torch.float16), "only bfloat16 packs, not float16"),
        (lambda: randn(8, 72), "a multiple of 32 columns"),
        (lambda: randn(2, 2**16), "up to 65504"),
        (lambda: randn(8, 512) * (torch.arange(512, device=DEVICE) % 2), "far from the others"),
    ],
)
def test_what_stays_dense_says_why_and_still_takes_a_kernel(make, reason, launches):
    weight = make()
    packed, x = pack(weight, "packed12"), randn(2, weight.shape[1], dtype=weight.dtype)
    assert (packed.format, packed.nbytes) == ("dense", weight.nbytes)
    assert reason in packed.reason
    assert_right(linear(x, packed), x, weight)
    assert [launch.tile for launch in launches] == [explain(x, packed).tile]
    packed.unpack().zero_()
    assert same_bits(packed.unpack(), weight)


def test_a_real_model_packs_to_under_76_5_percent():
    weights = [p.data.to(DEVICE) for p in smollm2().parameters() if p.dim() == 2]
    packed = list(map(packed12, weights))
    assert sum(p.nbytes for p in packed) < 0.765 * sum(w.nbytes for w in weights)
    assert all(same_bits(p.unpack(), w) for p, w in zip(packed, weights, strict=True))


@pytest.mark.parametrize("tokens", [1, 5, 16, 17, 100, 256])
def test_each_token_count_up_to_256_is_one_kernel(tokens, launches):
    weight, x, bias = with_escapes(24, 128), randn(1, tokens, 128), randn(24)
    packed = packed12(weight)
    assert_right(linear(x, packed, bias), x, weight, bias)
    assert [launch.tile for launch in launches] == [explain(x, packed, bias).tile]
    assert launches[0].problem.format == "packed12"


def test_an_unaligned_x_is_copied_for_the_kernel(launches):
    weight, x = with_escapes(24, 128), amid_nans(randn(20, 128), gap=3, offset=1)
    assert_right(linear(x, packed12(weight)), x, weight)
    assert len(launches) == 1


@pytest.mark.parametrize("bias_shape", [None, (600,), (257, 600), (1,)])
def test_more_tokens_unpack_a_bounded_piece_at_a_time(bias_shape, monkeypatch, launches):
    monkeypatch.setattr(unpacking, "SCRATCH_BYTES", 256 * 128 * 2)
    heights, library = [], F.linear
    monkeypatch.setattr(F, "linear", lambda x, w, b: heights.append(len(w)) or library(x, w, b))
    weight, x, bias = randn(600, 128), randn(257, 128), bias_shape and randn(*bias_shape)
    torch.testing.assert_close(linear(x, packed12(weight), bias), library(x, weight, bias))
    assert heights == [256, 256, 88]
    assert not launches


def test_the_unpacking_kernel_passes_its_check_while_vllm_loads_a_model():
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert unpacking._kernel_is_right(DEVICE)
    finally:
        torch.set_default_dtype(torch.float32)


def test_gradients_reach_x():
    weight, x = with_escapes(24, 128), randn(2, 128).requires_grad_()
    linear(x, packed12(weight)).sum().backward()
    torch.testing.assert_close(x.grad[0], weight.sum(0))


def test_compiled_with_a_dynamic_token_count(launches):
    weight = randn(24, 128)
    packed = packed12(weight)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: linear(x, packed), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for x in randn(2, 128), randn(40, 128), randn(300, 128):
        torch.testing.assert_close(compiled(x), F.linear(x, weight), atol=0.1, rtol=0.01)
    assert len(launches) == 2


@pytest.mark.gpu
def test_the_kernels_run_in_graphs():
    packed = packed12(randn(512, 1024))
    assert kernels_in_a_compiled_replay(randn(40, 1024), packed) == ["skinny_wide"]
    x = randn(300, 1024)
    linear(x, packed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = linear(x, packed)
    x.normal_()
    with kernels_run() as names:
        graph.replay()
    assert names == ["skinny_unpack"]
    assert torch.equal(out, F.linear(x, packed.unpack()))
