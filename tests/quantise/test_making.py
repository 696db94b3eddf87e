"""`pack` and the constructors, against the checkpoints' own libraries."""

import pytest
import torch

from rocm_skinny import from_awq, from_codes, from_compressed_tensors, from_gptq, linear, pack
from tests.integrations.quantised_checkpoints import SCHEMES, layer_tensors, write_checkpoint
from tests.support import DEVICE, assert_right, randn

LAYER = "model.layers.1.mlp.down_proj"
NIBBLES = torch.zeros(8, 64, dtype=torch.uint8)
BYTES = torch.zeros(8, 64, dtype=torch.int8)
ONES = torch.ones(8, 2, dtype=torch.bfloat16)


def wrap(scheme, t):
    method, dtype = SCHEMES[scheme].method, torch.bfloat16
    if method == "gptq":
        return from_gptq(t["qweight"], t["qzeros"], t["scales"], t["g_idx"])
    if method == "awq":
        return from_awq(t["qweight"], t["qzeros"], t["scales"], dtype=dtype)
    if "weight_packed" in t:
        names = "weight_packed", "weight_scale", "weight_shape", "weight_zero_point"
        return from_compressed_tensors(*map(t.get, names), dtype=dtype)
    return from_codes(t["weight"], t.get("weight_scale", t.get("weight_scale_inv")), dtype=dtype)


@pytest.mark.parametrize("scheme", [name for name, s in SCHEMES.items() if not s.reordered])
def test_a_checkpoints_layer_is_used_exactly(scheme, tmp_path, launches):
    expected = write_checkpoint(tmp_path, scheme)[LAYER]
    weight = wrap(scheme, layer_tensors(tmp_path, LAYER))
    assert torch.equal(weight.unpack(torch.float32), expected)
    x = randn(1, 512)
    assert_right(linear(x, weight.to(DEVICE)), x, expected.to(DEVICE))
    assert len(launches) == 1


def test_gptq_with_reordered_groups_is_refused(tmp_path):
    write_checkpoint(tmp_path, "gptq-g128")
    tensors = layer_tensors(tmp_path, LAYER)
    with pytest.raises(ValueError, match="desc_act is not supported"):
        wrap("gptq-g128", tensors | {"g_idx": tensors["g_idx"].flip(0)})


@pytest.mark.parametrize(
    ("form", "group_size", "bits"),
    [("int4", None, 4.16), ("int4", 32, 4.63), ("int4", -1, 4.03), ("int8", None, 8.04)],
)
def test_pack_gives_the_nearest_code(form, group_size, bits, dtype):
    dense = randn(24, 1024, dtype=dtype) * randn(24, 1, dtype=dtype).exp()
    weight = pack(dense, form, group_size)
    steps = weight.scales.double().repeat_interleave(1024 // weight.scales.shape[1], 1)
    assert ((weight.unpack(torch.float64) - dense).abs() <= 0.5001 * steps).all()
    assert (weight.shape, weight.dtype, weight.unpack().dtype) == (dense.shape, dtype, dtype)
    assert weight.nbytes * 8 / dense.numel() == pytest.approx(bits, abs=0.02)


def test_pack_gives_the_nearest_fp8():
    dense = randn(8, 64)
    weight = pack(dense, "fp8")
    every = torch.arange(256, device=DEVICE).to(torch.uint8).view(torch.float8_e4m3fn).double()
    distances = (every[~every.isnan()] * weight.scales[:, :, None] - dense[:, :, None]).abs()
    error = (weight.unpack(torch.float64) - dense).abs()
    assert (error <= distances.amin(2) * 1.0001).all()


@pytest.mark.parametrize("form", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (9, 160), (130, 129)])
def test_any_shape_packs(form, shape):
    dense = randn(*shape)
    dense[0] = 0
    unpacked = pack(dense.T.contiguous().T, form).unpack()
    assert not unpacked[0].any()
    torch.testing.assert_close(unpacked, dense, rtol=0.07, atol=0.3 if form == "int4" else 0.02)


def test_the_extremes_of_fp16_stay_finite():
    dense = torch.tensor([[65504, -65504, 6e-8, 0] * 8, [6e-8] * 32], dtype=torch.float16)
    for form in "int4", "int8", "fp8":
        values = pack(dense, form).unpack(torch.float64)
        assert ((values - dense).abs() <= 0.07 * dense.double().abs().amax(1, keepdim=True)).all()


def test_bytes_are_wrapped_without_a_copy():
    weight = from_codes(BYTES, torch.tensor(0.5), dtype=torch.float16)
    assert weight.codes.data_ptr() == BYTES.data_ptr()
    assert weight.nbytes == BYTES.nbytes + 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pack(ONES, "int3"), "must be one of packed12, int4, int8, fp8"),
        (lambda: pack(ONES.float(), "int4"), "matrix of bfloat16 or float16"),
        (lambda: pack(ONES[0], "int4"), "matrix of bfloat16 or float16"),
        (lambda: pack(ONES, "int4", 48), "group_size must be"),
        (lambda: pack(ONES / 0, "fp8"), "NaN or infinity"),
        (lambda: from_codes(NIBBLES + 16, ONES), "from 0 to 15"),
        (lambda: from_codes(NIBBLES.int(), ONES), "codes must be a matrix"),
        (lambda: from_codes(NIBBLES, ONES, ONES / 2), "zero points must be whole numbers"),
        (lambda: from_codes(NIBBLES, ONES, ONES[:4]), "zero points do not match"),
        (lambda: from_codes(NIBBLES, ONES.T), r"not \(2, 8\)"),
        (lambda: from_codes(NIBBLES, ONES, group_size=16), "not 16"),
        (lambda: from_codes(NIBBLES, ONES.float()), "dtype bfloat16 or float16"),
        (lambda: from_codes(NIBBLES, ONES.to("meta")), "different devices"),
        (lambda: from_codes(BYTES, ONES, ONES), "only 4-bit codes"),
        (lambda: from_awq(BYTES, BYTES, ONES), "qweight must be a matrix of int32"),
        (lambda: from_compressed_tensors(BYTES.int(), ONES, torch.tensor([8, 64])), "4 or 8 bits"),
    ],
)
def test_bad_input_gets_a_clear_error(make, message):
    with pytest.raises(ValueError, match=message):
        make()
