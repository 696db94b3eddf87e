import pytest

from rocm_skinny import wvSplitK
from tests.support import assert_right, randn


@pytest.mark.parametrize("tokens", range(1, 6))
@pytest.mark.parametrize("bias_shape", [None, (24,), (1,), (1, 24), (-1, 1), (-1, 24)])
def test_the_contract(tokens, bias_shape, dtype, launches):
    x, weight = randn(tokens, 320, dtype=dtype)[:, :256], randn(24, 320, dtype=dtype)[:, :256]
    bias = bias_shape and randn(*(tokens if n < 0 else n for n in bias_shape), dtype=dtype)
    out = wvSplitK(weight, x, 20, bias)
    assert_right(out, x, weight, bias)
    assert out.is_contiguous()
    assert len(launches) == 1


def test_the_bias_is_indexed_modulo_its_sizes(launches):
    x, weight, bias = randn(5, 64), randn(24, 64), randn(2, 7)
    assert_right(wvSplitK(weight, x, 20, bias), x, weight, bias.repeat(3, 4)[:5, :24])
    assert_right(wvSplitK(weight, x, 20, bias[0]), x, weight, bias[0].repeat(4)[:24])
    assert_right(wvSplitK(weight, x, 20, randn(0)), x, weight)
    assert len(launches) == 3


@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [(randn(1, 1, 64), None, "2-D"), (randn(1, 64), randn(1, 1, 8), "bias")],
)
def test_bad_ranks_are_refused(x, bias, message):
    with pytest.raises(RuntimeError, match=message):
        wvSplitK(randn(8, 64), x, 20, bias)
