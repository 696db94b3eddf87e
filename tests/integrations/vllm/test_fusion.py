"""The compile pass, on graphs of vLLM's real layers as Inductor decomposes them."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.model_loader import base_loader

from rocm_skinny.calibration import calibrate
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.integrations.vllm import internals, op
from tests.integrations.vllm.layers import build, through_the_pass
from tests.support import DEVICE, randn

pytestmark = pytest.mark.usefixtures("vllm_config")
ADD_NORM, NORM = internals.add_rms_norm_operator, internals.rms_norm_operator
ALL = ["residual", "norm+halves", "residual", "norm"]


class Block(torch.nn.Module):
    """From one attention to the next, as in vLLM's own Llama."""

    def __init__(self):
        super().__init__()
        self.o, self.down = (build(RowParallelLinear, 64, 64, False) for _ in range(2))
        self.up = build(MergedColumnParallelLinear, 64, [64, 64], False)
        self.qkv = build(QKVParallelLinear, 64, 8, 2)
        for parameter in self.parameters():
            parameter.data /= 8
        self.norm, self.activation, self.peek = randn(64), SiluAndMul.forward_native, None

    def add_norm(self, x, residual):
        return ADD_NORM(x, residual, self.norm, 1e-6)

    def forward(self, attended, residual):
        seen = {"o": self.o(attended)[0]}
        seen["normed"], residual = self.add_norm(seen["o"], residual)
        seen["up"] = self.up(seen["normed"])[0]
        x, residual = self.add_norm(self.down(self.activation(seen["up"]))[0], residual)
        return self.qkv(x)[0], residual, seen.get(self.peek)


@pytest.fixture
def block(monkeypatch):
    monkeypatch.setattr(internals, "compiles", lambda: True)
    monkeypatch.setattr(internals, "compiles_with_inductor", lambda: True)
    return Block()


def run(block, launches, tokens=3, compile_range=(1, 16)):
    """Checks the compiled block against the eager one, and gives its kernels' labels."""
    base_loader.process_weights_after_loading(block, mock.Mock(), DEVICE)
    inputs = randn(tokens, 64), randn(tokens, 64)
    expected = block(*inputs)
    launches.clear()
    out = through_the_pass(block, inputs, compile_range)
    torch.testing.assert_close(out, expected, atol=0.08, rtol=0.03)
    return [launch.problem.fusion for launch in launches]


@pytest.mark.parametrize("pack", ["0", "1"])
def test_a_block_is_four_kernels(pack, block, launches, monkeypatch):
    monkeypatch.setenv("ROCM_SKINNY_PACK", pack)
    assert run(block, launches) == ALL
    assert {launch.problem.format for launch in launches} == {"packed12" if int(pack) else "dense"}


def test_the_norm_and_the_gate_as_transformers_writes_them(block, launches):
    def add_norm(x, residual):
        total = residual[None] + x.view(1, -1, 64)
        wide = total.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (block.norm * normed.to(x.dtype)).view(-1, 64), total[0]

    block.add_norm = add_norm
    block.activation = lambda x: (lambda gate, up: F.silu(gate) * up)(*x.chunk(2, -1))
    assert run(block, launches) == ALL


@pytest.mark.parametrize(
    ("peek", "labels"),
    [
        ("o", ["", "halves", "residual", "norm"]),
        ("normed", ["residual", "halves", "residual", "norm"]),
        ("up", ["residual", "", "residual", "norm"]),
    ],
)
def test_a_value_that_something_else_reads_is_kept(peek, labels, block, launches):
    block.peek = peek
    assert run(block, launches) == labels


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: F.gelu(x[:, :64]) * x[:, 64:],
        lambda x: F.silu(x[:, 64:]) * x[:, :64],
        lambda x: F.silu(x[:, ::2]) * x[:, 1::2],
    ],
    ids=["gelu", "swapped", "interleaved"],
)
def test_another_gate_keeps_the_plain_kernel(activation, block, launches):
    block.activation = activation
    assert run(block, launches) == ["residual", "", "residual", "norm"]


def test_gemmas_norm_and_an_adapter_in_between(block, launches):
    def add_norm(x, residual):
        total = x * 0.5 + residual
        return NORM(total, block.norm.float() + 1, 1e-6), total

    block.add_norm = add_norm
    assert run(block, launches) == ["", "halves", "", ""]


def test_larger_steps_keep_vllms_own_graph(block, launches):
    assert not run(block, launches, tokens=70, compile_range=(65, 4096))


def test_the_switch_is_part_of_the_compile_caches_key(block, launches, monkeypatch):
    monkeypatch.setenv("ROCM_SKINNY_FUSE", "0")
    assert run(block, launches) == [""] * 4
    unfused = op.graph_factors()
    monkeypatch.delenv("ROCM_SKINNY_FUSE")
    assert run(block, launches) == ALL
    assert op.graph_factors() != unfused


def test_vllms_own_pass_manager_runs_it_under_inductor(block, launches, vllm_config):
    from vllm.compilation.passes.pass_manager import PostGradPassManager

    base_loader.process_weights_after_loading(block, mock.Mock(), DEVICE)
    manager, inputs = PostGradPassManager(), (randn(3, 64), randn(3, 64))
    manager.configure(vllm_config)
    if DEVICE.type == "cpu":  # where vLLM lacks the compiled operators that this pass looks for
        manager.fix_functionalization = manager.post_cleanup
    block.qkv.forward = lambda x: [x]  # so that one norm is left for vLLM to lower
    expected, options = block(*inputs), {"post_grad_custom_post_pass": manager}
    launches.clear()
    torch.compiler.reset()
    with pass_context(Range(1, 16)), torch._inductor.config.patch(force_disable_caches=True):
        out = torch.compile(block, fullgraph=True, dynamic=True, options=options)(*inputs)
    torch.testing.assert_close(out, expected, atol=0.08, rtol=0.03)
    assert [launch.problem.fusion for launch in launches] == ALL[:3]


def test_what_loses_its_race_runs_on_its_own(block, clock, monkeypatch, launches):
    """A loss at some other token count does not cost the rest their fusion."""

    def microseconds(launch, _):
        times = {"": 5, "halves": 4, "residual": 4, "norm": 3, "norm+halves": 6}
        return (
            9
            if launch.problem.fusion and launch.problem.tokens == 16
            else times[launch.problem.fusion]
        )

    monkeypatch.setattr(internals, "captures_graphs", lambda: True)
    monkeypatch.setattr(calibrate, "few_tiles", lambda p, base: [rule_tile(p, base.gpu)])
    clock.ours = microseconds
    assert run(block, launches) == ["residual", "halves", "residual", "norm"]
    assert run(block, launches, tokens=16) == [""] * 4
