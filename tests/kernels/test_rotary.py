"""The rotary kernel, which has no fallback."""

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rocm_skinny.dispatch import rotating
from rocm_skinny.dispatch.rotating import Rotation, can_rotate, exactly_rotated, rotate
from tests.support import DEVICE, amid_nans, randn, same_bits


def rotation_operands(tokens, size, dtype=torch.bfloat16, looks_up=True, normed=True):
    """Three query heads, two of keys, and values that must not be read."""
    qkv = randn(tokens, 7 * size, dtype=dtype) * 5
    qkv[:, 5 * size :] = torch.nan
    if looks_up:
        cos, sin = randn(40, size, dtype=dtype).chunk(2, -1)
    else:
        cos = amid_nans(randn(tokens, size, dtype=dtype), gap=3, offset=1)
        sin = randn(size, tokens, dtype=dtype).T
    positions = torch.randint(40, [tokens + 2], device=DEVICE) if looks_up else None
    norms = randn(2, size, dtype=dtype) if normed else (None, None)
    return qkv, Rotation(3, 2, size, cos, sin, positions, *norms, 9.0)


def assert_rotated(results, qkv, rotation):
    for out, exact in zip(results, exactly_rotated(qkv, rotation), strict=True):
        assert out.is_contiguous()
        torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(qkv.dtype).eps, atol=1e-5)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("looks_up", [False, True])
@pytest.mark.parametrize(("tokens", "size"), [(1, 128), (3, 80), (2, 2)])
def test_each_form(tokens, size, looks_up, normed, dtype):
    qkv, rotation = rotation_operands(tokens, size, dtype, looks_up, normed)
    assert_rotated(rotate(qkv, rotation), qkv, rotation)


def test_the_reference_is_what_transformers_computes():
    qkv, rotation = rotation_operands(4, 16, torch.float64, looks_up=False, normed=False)
    query, key, _ = qkv.view(4, 7, 16).split([3, 2, 2], 1)
    expected = apply_rotary_pos_emb(query, key, rotation.cos, rotation.sin)
    torch.testing.assert_close(exactly_rotated(qkv, rotation), expected)


@pytest.mark.parametrize("position", [-1, 40, 2**40])
def test_a_position_that_the_tables_lack_spoils_only_its_token(position):
    qkv, rotation = rotation_operands(2, 32)
    clean = rotate(qkv, rotation)
    rotation.positions[1] = position
    for out, before in zip(rotate(qkv, rotation), clean, strict=True):
        assert same_bits(out[0], before[0])
        assert out[1].isnan().all()


def test_too_few_positions_are_refused():
    qkv, rotation = rotation_operands(3, 32)
    with pytest.raises(ValueError, match="3 tokens have only 2 positions"):
        rotate(qkv, rotation._replace(positions=rotation.positions[:2]))


def test_the_check_at_load_notices_a_wrong_result(monkeypatch):
    assert rotating._kernel_is_right(DEVICE, torch.bfloat16, 16)
    monkeypatch.setattr(rotating, "rotate", lambda qkv, r: rotate(qkv, r._replace(eps=0.0)))
    assert not rotating._kernel_is_right(DEVICE, torch.bfloat16, 16)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "can"), [(64, True), (512, True), (514, False), (33, False)])
def test_the_head_sizes_that_it_takes(size, can):
    assert can_rotate(randn(1), torch.bfloat16, size) == can
