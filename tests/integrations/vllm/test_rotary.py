"""The compile pass, on the rotary embedding as vLLM and transformers write it."""

from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader import base_loader

from rocm_skinny.integrations.vllm import internals, op, rotary_op
from tests.integrations.vllm.layers import build, through_the_pass
from tests.support import DEVICE, randn

pytestmark = pytest.mark.usefixtures("vllm_config")
SIZE, WIDTHS = 16, [64, 32, 32]


def by_arithmetic(positions, query, key, table, neox=True):
    return RotaryEmbedding.forward_static(positions, query, key, SIZE, table.shape[1], table, neox)


def by_operator(positions, query, key, table, neox=True):
    return internals.rotary_operator(positions, query, key, SIZE, table, neox)


def by_transformers(positions, query, key, table):
    heads = (t.view(1, t.shape[0], -1, SIZE).transpose(1, 2) for t in (query, key))
    cos, sin = table[positions][None], table.flip(1)[positions][None]
    return [t.transpose(1, 2).flatten(2)[0] for t in apply_rotary_pos_emb(*heads, cos, sin)]


VLLM_FORMS = [by_arithmetic, *[by_operator] * bool(internals.rotary_operator)]
each_form = pytest.mark.parametrize("form", [*VLLM_FORMS, by_transformers])


class Attention:
    def __init__(self, form):
        self.form, self.table, self.weights = form, randn(50, SIZE), list(randn(2, SIZE))
        self.parts = lambda qkv: qkv.split(WIDTHS, -1)[:2]

    def norm(self, part, index, eps=0.5, width=SIZE):
        weight = self.weights[index] if width == SIZE else self.table.flatten()[:width]
        heads = part.view(part.shape[0], -1, width)
        return internals.rms_norm_operator(heads, weight, eps).view(part.shape)

    def normalise(self, **of_keys):
        split = self.parts
        self.parts = lambda qkv: (
            self.norm(split(qkv)[0], 0),
            self.norm(split(qkv)[1], 1, **of_keys),
        )

    def __call__(self, qkv, positions):
        return tuple(self.form(positions, *self.parts(qkv), self.table))


@pytest.fixture
def rotations(monkeypatch):
    """What each launch of the kernel was given."""
    op.rotated_heads.add((torch.bfloat16, SIZE))
    monkeypatch.setattr(rotary_op, "rotate", spy := mock.Mock(side_effect=rotary_op.rotate))
    return spy.call_args_list


def check(attention, run=through_the_pass):
    inputs = randn(3, sum(WIDTHS)), torch.tensor([7, 49, 0], device=DEVICE)
    expected, results = attention(*inputs), run(attention, inputs)
    torch.testing.assert_close(results, expected, atol=0.06, rtol=0.03)
    # Inductor would copy a result whose strides have changed.
    assert [out.stride() for out in results] == [out.stride() for out in expected]


@each_form
@pytest.mark.parametrize("normed", [False, True])
def test_queries_and_keys_take_one_kernel(form, normed, rotations):
    attention = Attention(form)
    if normed:
        attention.normalise()
    check(attention)
    ((_, rotation),) = (launch.args for launch in rotations)
    assert (rotation.query_norm is not None) == normed


@each_form
def test_under_inductor_nothing_else_is_left(form, rotations):
    from torch._inductor.utils import run_and_get_code
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.utils import Range

    from rocm_skinny.integrations.vllm.fusion_pass import FusionPass

    def run(attention, inputs):
        torch.compiler.reset()
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        options = {"post_grad_custom_post_pass": FusionPass()}
        with pass_context(Range(1, 16)), torch._inductor.config.patch(force_disable_caches=True):
            compiled = torch.compile(attention, fullgraph=True, options=options)
            results, (code,) = run_and_get_code(compiled, *inputs)
        # In transformers' form, one kernel looks the angles up.
        assert (" = async_compile." in code) == (form is by_transformers)
        return results

    attention = Attention(form)
    attention.normalise()
    check(attention, run)
    assert len(rotations) == 1


@pytest.mark.parametrize("form", VLLM_FORMS)
@pytest.mark.parametrize("unlike", ["interleaved", "partial", "fp32 table", "int32 positions"])
def test_another_rotation_is_left_alone(form, unlike, rotations):
    def other(positions, query, key, table):
        positions = positions.int() if unlike == "int32 positions" else positions
        return form(positions, query, key, table, unlike != "interleaved")

    attention = Attention(other)
    tables = {"partial": randn(50, SIZE // 2), "fp32 table": attention.table.float()}
    attention.table = tables.get(unlike, attention.table)
    check(attention)
    assert not rotations


@each_form
@pytest.mark.parametrize("unlike", ["eps", "width", "one norm", "values", "scaled"])
def test_other_heads_are_left_alone(form, unlike, rotations):
    attention = Attention(form)
    if unlike in ("eps", "width"):
        attention.normalise(**{unlike: {"eps": 0.25, "width": 2 * SIZE}[unlike]})
    else:

        def parts(qkv):
            query, key, values = qkv.split(WIDTHS, -1)
            if unlike == "one norm":
                return query, attention.norm(key, 1)
            return (query, values) if unlike == "values" else (query * 0.5, key)

        attention.parts = parts
    check(attention)
    assert not rotations


def test_larger_steps_and_unchecked_head_sizes_keep_vllms_own_kernels(rotations):
    check(Attention(by_arithmetic), lambda *both: through_the_pass(*both, (17, 4096)))
    op.rotated_heads.clear()
    check(Attention(by_arithmetic))
    assert not rotations


@pytest.mark.parametrize("lacking", [None, "captures_graphs", "has_dependent_launch", "can_rotate"])
def test_a_load_readies_it_only_where_it_gains(lacking, monkeypatch):
    for owner, names in {
        internals: ["compiles", "compiles_with_inductor", "captures_graphs"],
        rotary_op: ["has_dependent_launch", "can_rotate"],
    }.items():
        for name in names:
            monkeypatch.setattr(owner, name, mock.Mock(return_value=name != lacking))
    model = torch.nn.Sequential(build(QKVParallelLinear, 64, SIZE, 2))
    base_loader.process_weights_after_loading(model, mock.Mock(), DEVICE)
    assert op.rotated_heads == (set() if lacking else {(torch.bfloat16, SIZE)})
    assert (str((torch.bfloat16, SIZE)) in op.graph_factors()) == (not lacking)
