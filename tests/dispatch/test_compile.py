import pytest
import torch
import torch.nn.functional as F

import rocm_skinny
from rocm_skinny import SkinnyLinear, linear
from tests.support import DEVICE, assert_right, kernels_in_a_compiled_replay, python, randn


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_the_branch_on_tokens_is_not_frozen(launches):
    weight, bias = randn(40, 256), randn(40)
    compiled = torch.compile(lambda x: rocm_skinny.linear(x, weight, bias), fullgraph=True)
    x = randn(512, 256)
    torch._dynamo.mark_dynamic(x, 0)
    assert torch.equal(compiled(x), F.linear(x, weight, bias))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in randn(2, 256), randn(16, 256):
            assert_right(compiled(x), x, weight, bias)
    assert_right(compiled(x[:1]), x[:1], weight, bias)
    assert [launch.problem.tokens for launch in launches] == [2, 16, 1]


def test_a_compiled_module_with_a_dynamic_shape(launches):
    layer = SkinnyLinear(256, 40, device=DEVICE, dtype=torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for x in randn(2, 64, 256), randn(2, 3, 256):
            out = compiled(x)
        assert_right(out, x, layer.weight, layer.bias)
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("operands", "switch"),
    [
        (lambda: (randn(17, 64), randn(8, 64)), "1"),
        (lambda: (randn(1, 64).float(), randn(8, 64).float()), "1"),
        (lambda: (randn(1, 64), randn(8, 64).requires_grad_()), "1"),
        (lambda: (randn(1, 64), randn(8, 64)), "0"),
    ],
    ids=["many tokens", "float32", "training", "switched off"],
)
def test_the_compiler_keeps_the_matmuls_that_cannot_be_ours(operands, switch, monkeypatch):
    monkeypatch.setenv("ROCM_SKINNY", switch)
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    operands = operands()
    out = torch.compile(linear, backend=backend, fullgraph=True)(*operands)
    assert torch.equal(out, F.linear(*operands))
    assert out.requires_grad == operands[1].requires_grad
    assert len(graphs) == 1
    assert "rocm_skinny" not in graphs[0]


def test_autocast_inside_a_compiled_function():
    def function(x, weight):
        with torch.autocast(DEVICE.type, torch.float16):
            return linear(x, weight)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    x, weight = randn(1, 64), randn(8, 64)
    assert torch.equal(compiled(x, weight), F.linear(x.half(), weight.half()))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).float().square().sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,))[1],
        torch.vmap,
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_transforms_inside_a_compiled_function(transform):
    x, weight = randn(2, 64), randn(8, 64)
    ours, stock = (
        torch.compile(transform(lambda x, f=f: f(x, weight)), backend="aot_eager", fullgraph=True)(
            x
        )
        for f in (linear, F.linear)
    )
    assert stock.any()
    assert torch.equal(ours, stock)


def test_a_function_mode_sees_the_compiled_call():
    class Negate(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            return -out if function is F.linear else out

    x, weight = randn(2, 64), randn(8, 64)
    with Negate():
        out = torch.compile(linear, backend="aot_eager", fullgraph=True)(x, weight)
    assert torch.equal(out, -F.linear(x, weight))


def test_a_default_device_does_not_cost_the_compiled_kernel(launches):
    x, weight = randn(2, 64), randn(8, 64)
    with DEVICE:
        torch.compile(linear, backend="eager", fullgraph=True)(x, weight)
    assert len(launches) == 1


@pytest.mark.parametrize("tokens", [1, 32])
def test_the_op_keeps_its_promises_to_the_compiler(tokens):
    operands = randn(2, tokens, 64).transpose(0, 1), randn(8, 64), randn(8)
    results = torch.library.opcheck(torch.ops.rocm_skinny.linear, operands)
    assert set(results.values()) == {"SUCCESS"}


def test_the_very_first_use_may_be_inside_a_compiled_function():
    code = f"""
import torch, rocm_skinny
x = torch.ones(1, 64, dtype=torch.bfloat16, device="{DEVICE}")
print(torch.compile(lambda: rocm_skinny.linear(x, x), fullgraph=True, backend="eager")().item())
"""
    assert python("-c", code).stdout == "64.0\n"


@pytest.mark.gpu
def test_the_compilers_own_graphs_replay_our_kernel():
    assert kernels_in_a_compiled_replay(randn(1, 1024), randn(256, 1024)) == ["skinny_wave"]
