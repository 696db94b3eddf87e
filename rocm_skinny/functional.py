"""`linear` and `explain`, and the opaque torch op that keeps the choice out of compiled graphs.

A traced `if tokens <= 16` would be frozen at the token count of the trace.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny import settings
from rocm_skinny.calibration.calibrate import Layer, calibrate
from rocm_skinny.calibration.rivals import (
    EAGER_MODES,
    Rival,
    torch_rival,
    torch_rival_to_race,
    unfused_rival,
)
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.dispatch.operands import Unsupported, describe
from rocm_skinny.dispatch.plan import Plan, expected_plan, refusal
from rocm_skinny.dispatch.route import KERNEL_DTYPES, PLAIN_TENSORS, Router, Undecided, needs_torch
from rocm_skinny.dispatch.table import Mode
from rocm_skinny.dispatch.unfusing import unfused
from rocm_skinny.dispatch.unpacking import unpacked_linear
from rocm_skinny.kernels.format import DENSE
from rocm_skinny.kernels.fusion import FUSION_SCHEMA, Fusion, epilogues
from rocm_skinny.kernels.launcher import build_failure, capturing, gpu_of
from rocm_skinny.kernels.packed import PackedWeight, Weight
from rocm_skinny.kernels.problem import MAX_TOKENS, SKINNY_TOKENS, Problem
from rocm_skinny.kernels.tile import Tile
from rocm_skinny.kernels.variant import Variant
from rocm_skinny.packed_parameter import held
from rocm_skinny.parts import linear_in_parts, parts_of
from rocm_skinny.torch_internals import (
    constant_when_compiled,
    only_default_device_mode,
    operators_intercepted,
    transforms_active,
)

# A program whose shapes keep changing would otherwise spend all its time in races.
_MOST_FIRST_CALL_RACES = 256
_first_call_races = 0
_library = torch.library.Library("rocm_skinny", "FRAGMENT")


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: Tensor | bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`, through a skinny kernel where that is measured to win.

    With `norm_weight`, x first goes through RMSNorm. The result is multiplied by the SiLU of a
    `gate` tensor, or with `gate=True` its first half gates its second. `residual` is added last.
    """
    if norm_weight is not None or gate is not False or residual is not None:
        return fused_linear(x, weight, bias, _fusion(norm_weight, norm_eps, gate, residual))
    if type(weight) not in PLAIN_TENSORS:
        weight = held(weight)
    if isinstance(weight, PackedWeight):
        return _packed_linear(x, weight, bias)
    if is_compiling():
        if _may_take_kernel(x, weight, bias):
            return torch.ops.rocm_skinny.linear(x, weight, bias)
    elif (out := router.try_kernel(x, weight, bias)) is not None:
        return out
    return F.linear(x, weight, bias)


def _fusion(
    norm: Tensor | None, eps: float, gate: Tensor | bool | None, residual: Tensor | None
) -> Fusion | None:
    if not (gate is None or isinstance(gate, (Tensor, bool))):
        raise TypeError(f"gate must be a tensor, or True for gated halves, not {gate!r}")
    tensor = gate if isinstance(gate, Tensor) else None
    fusion = Fusion(norm, float(eps), gate is True, tensor, residual)
    return fusion if fusion.label else None


def fused_linear(x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion | None) -> Tensor:
    if fusion is None:
        return linear(x, weight, bias)
    if type(weight) not in PLAIN_TENSORS:
        weight = _stored(weight)
    if not is_compiling():
        if (out := router.try_kernel(x, weight, bias, fusion)) is not None:
            return out
    elif _may_fuse(x, weight, bias, fusion):
        form, tensors = (
            (weight.format, weight.tensors)
            if isinstance(weight, PackedWeight)
            else (DENSE, (weight,))
        )
        return torch.ops.rocm_skinny.fused_linear(
            x, list(tensors), bias, form, weight.shape, *fusion
        )
    return unfused(fused_linear, x, weight, bias, fusion)


def _stored(weight: Weight) -> Weight:
    weight = held(weight)
    return weight.codes if isinstance(weight, PackedWeight) and weight.format == DENSE else weight


def _packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if weight.format == DENSE:
        return linear(x, weight.codes, bias)
    if is_compiling():
        return _traced_packed(x, weight, bias)
    out = router.try_kernel(x, weight, bias)
    return linear_in_parts(router, x, weight, bias) if out is None else out


def explain(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: Tensor | bool = False,
    residual: Tensor | None = None,
) -> Plan:
    """The plan that `linear` would follow for these operands, here and now. Runs nothing.

    With neighbours, it has a tile only if one kernel takes them all.
    """
    weight, fusion = _stored(weight), _fusion(norm_weight, norm_eps, gate, residual)
    if not fusion and isinstance(weight, PackedWeight) and (parts := parts_of(x, weight, bias)):
        plans = [_explain(part, weight, bias, None) for part in parts]
        return next((plan for plan in plans if not plan.tile), plans[0])
    return _explain(x, weight, bias, fusion)


def _explain(x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion | None) -> Plan:
    plan = _plan_or_problem(x, weight, bias, fusion)
    if isinstance(plan, Plan):
        return plan
    if capturing(x):
        return Plan(None, "not yet raced against the stock path, which cannot be done in a capture")
    expected = expected_plan(plan, database_of(x.device).gpu)
    return Plan(expected.tile, f"{expected.reason}; the first call will race it here")


def rival_of(problem: Problem, modes: tuple[Mode, ...] = EAGER_MODES) -> Rival:
    plain = torch_rival(problem, modes)
    return unfused_rival(plain, fused_linear) if problem.fusion else plain


def raceable_problem(weight: Weight, bias: Tensor | None) -> Problem | None:
    """A layer's problem at one token, if a kernel could take it and a race can run now."""
    if isinstance(weight, PackedWeight):
        if weight.format == DENSE:
            return None
        x = weight.codes.new_empty(1, weight.shape[1], dtype=weight.dtype)
    elif type(weight) in PLAIN_TENSORS and weight.layout == torch.strided and weight.dim() == 2:
        x = weight[:1]
    else:
        return None
    problem = _problem(x, weight, bias)
    return None if isinstance(problem, str) or capturing(x) else problem


def _problem(
    x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion | None = None
) -> Problem | str:
    """The problem, or why no kernel can take the call."""
    if reason := needs_torch(x, weight, bias, fusion):
        return reason
    if operators_intercepted() or not only_default_device_mode():
        return "a torch mode, transform or tracer has to see the call"
    if not settings.enabled():
        return f"switched off by {settings.SWITCH}"
    gpu = gpu_of(x.device)
    if gpu is None:
        return f"x is on {x.device}, not on a GPU"
    try:
        problem, _ = describe(x, weight, bias, fusion)
    except Unsupported as unsupported:
        return str(unsupported)
    return refusal(problem, gpu) or problem


def _plan_or_problem(
    x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion | None
) -> Plan | Problem:
    """The plan, or the problem that has to be raced first."""
    problem = _problem(x, weight, bias, fusion)
    if isinstance(problem, str):
        return Plan(None, problem)
    database, rival = database_of(x.device), rival_of(problem)
    plan = database.plan(problem, rival.name, rival.modes)
    if plan is None and _first_call_races >= _MOST_FIRST_CALL_RACES:
        return Plan(None, f"this process has raced its {_MOST_FIRST_CALL_RACES} first calls")
    if plan and plan.tile:
        failure = build_failure(Variant.of(plan.tile, problem, database.arch), x.device)
        return Plan(None, failure) if failure else plan
    return plan or problem


def _choose(x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion | None) -> Tile | None:
    global _first_call_races
    plan = _plan_or_problem(x, weight, bias, fusion)
    if isinstance(plan, Problem):
        if capturing(x):
            raise Undecided
        own = weight.detach() if isinstance(weight, Tensor) else weight
        if fusion:  # the rival's own races come first
            unfused(fused_linear, x, weight, bias, fusion)
        rival = rival_of(plan, torch_rival_to_race().modes)
        calibrate([Layer([own], [plan], rival)], show_progress=False)
        _first_call_races += 1
        plan = _plan_or_problem(x, weight, bias, fusion)
    return plan.tile if isinstance(plan, Plan) else None


router = Router(_choose)


def _may_take_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """False where the trace already rules a kernel out, so that the compiler keeps the matmul."""
    # Imported here because it loads SymPy, which a compiler has loaded anyway.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if (
        needs_torch(x, weight, bias)
        or transforms_active()  # the op has no derivative
        or not only_default_device_mode()
        or not has_kernels(x.device)
        or x.dtype not in KERNEL_DTYPES
        or x.dim() == 0
        or weight.dim() != 2
        or statically_known_true(x.numel() > MAX_TOKENS * x.shape[-1])
    ):
        return False
    if not statically_known_true(x.numel() > SKINNY_TOKENS * x.shape[-1]):
        return True
    for tokens, out_features, in_features in _wide_wins(x.device):
        if (
            statically_known_true(weight.shape[0] == out_features)
            and statically_known_true(weight.shape[1] == in_features)
            and statically_known_true(x.numel() <= tokens * in_features)
        ):
            return True
    return False


def _may_fuse(x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion) -> bool:
    """Guards on the token count, since above the range a compiler fuses the neighbours better."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return (
        not (needs_torch(x, weight, bias, fusion) or transforms_active())
        and only_default_device_mode()
        and has_kernels(x.device)
        and x.dtype in KERNEL_DTYPES
        and x.dtype == weight.dtype
        and (fusion.norm is None or x.dtype == torch.bfloat16)
        and x.dim() > 0
        and len(weight.shape) == 2
        and guard_or_false(x.numel() <= SKINNY_TOKENS * x.shape[-1])
    )


@constant_when_compiled
def has_kernels(device: torch.device) -> bool:
    gpu = gpu_of(device)
    return settings.enabled() and gpu is not None and gpu.refusal is None


@constant_when_compiled
def _wide_wins(device: torch.device) -> tuple[tuple[int, ...], ...]:
    """(tokens, out_features, in_features) of the wins above the skinny range."""
    modes = torch_rival().modes
    wide = (e for e in database_of(device).entries() if e.problem.tokens > SKINNY_TOKENS)
    return tuple(
        (e.problem.tokens, *e.problem.shape) for e in wide if e.covers(modes) and e.wins(modes)
    )


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = router.try_kernel(x, weight, bias)
    return _stock(x, weight, bias) if out is None else out


def _stock(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Contiguous like a kernel's output, since the compiler is promised one layout."""
    return F.linear(x, weight, bias).contiguous()


def _traced_packed(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if needs_torch(x, weight, bias) or transforms_active() or x.dtype != weight.dtype:
        return unpacked_linear(x, weight, bias)
    tensors = list(weight.tensors)
    return torch.ops.rocm_skinny.packed_linear(x, tensors, bias, weight.format, weight.shape)


def _weight_of(tensors: list[Tensor], form: str, shape: list[int], dtype: torch.dtype) -> Any:
    if form == DENSE:
        return tensors[0]
    zeros = tensors[2] if len(tensors) > 2 else None
    return PackedWeight(tensors[0], tensors[1], zeros, form, (shape[0], shape[1]), dtype)


def _run_packed(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, form: str, shape: list[int]
) -> Tensor:
    return _eagerly(x, _weight_of(tensors, form, shape, x.dtype), bias, None).contiguous()


def _fake_packed(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, form: str, shape: list[int]
) -> Tensor:
    return _stock(x, x.new_empty(shape), bias)


def _run_fused(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, form: str, shape: list[int], *fusion: Any
) -> Tensor:
    return _eagerly(
        x, _weight_of(tensors, form, shape, x.dtype), bias, Fusion(*fusion)
    ).contiguous()


def _eagerly(x: Tensor, weight: Any, bias: Tensor | None, fusion: Fusion | None) -> Tensor:
    """Inside an op, which a compiler may run for real while it says that it is compiling."""
    if (out := router.try_kernel(x, weight, bias, fusion)) is not None:
        return out
    if fusion:
        return unfused(_eagerly, x, weight, bias, fusion)
    if isinstance(weight, PackedWeight):
        return linear_in_parts(router, x, weight, bias)
    return F.linear(x, weight, bias)


def _fake_fused(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, form: str, shape: list[int], *fusion: Any
) -> Tensor:
    return epilogues(_fake_packed(x, tensors, bias, form, shape), Fusion(*fusion)).contiguous()


_OPERANDS = "Tensor x, Tensor[] tensors, Tensor? bias, str form, SymInt[] shape"
_library.define(f"fused_linear({_OPERANDS}, {FUSION_SCHEMA}) -> Tensor")
_library.impl("fused_linear", _run_fused, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_skinny::fused_linear", _fake_fused, lib=_library)
_library.define(f"packed_linear({_OPERANDS}) -> Tensor")
_library.impl("packed_linear", _run_packed, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_skinny::packed_linear", _fake_packed, lib=_library)
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_skinny::linear", _stock, lib=_library)
