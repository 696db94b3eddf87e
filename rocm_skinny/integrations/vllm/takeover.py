"""Which of a vLLM model's layers the kernels take, and why the others stay stock."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from rocm_skinny import settings
from rocm_skinny.dispatch.operands import Unsupported, describe
from rocm_skinny.dispatch.plan import refusal
from rocm_skinny.integrations.vllm import internals, op
from rocm_skinny.integrations.vllm.internals import current_platform, envs
from rocm_skinny.integrations.vllm.kinds import Kind
from rocm_skinny.integrations.vllm.settle import settle
from rocm_skinny.kernels.launcher import gpu_of
from rocm_skinny.kernels.problem import SKINNY_TOKENS, Problem

# The attributes in which a layer keeps the name of its kind, and why it stayed stock.
_KIND = "_rocm_skinny_kind"
_LEFT = "_rocm_skinny_left"


def take_over(modules: Iterable[nn.Module], whole_model: bool = False) -> None:
    """Give loaded layers our `apply`, or note why not.

    A weight reload calls this again. Nothing is raced then, and a layer keeps its tiles.
    """
    members: dict[str, list[Any]] = {}
    new: dict[str, Kind] = {}
    for layer in modules:
        if type(getattr(layer, "quant_method", None)) not in internals.STOCK_METHODS:
            continue
        try:
            kind = _kind(layer)
        except Unsupported as reason:
            _leave(layer, str(reason))
            continue
        setattr(layer, _KIND, kind.name)
        members.setdefault(kind.name, []).append(layer)
        if kind.name not in op.kinds:
            new.setdefault(kind.name, kind)
    # Ranks can differ in what is new to them, but each loads a whole model at the same point.
    if new or whole_model:
        settle({kind: [layer.weight.data for layer in members[name]] for name, kind in new.items()})
        op.kinds.update(new)
    for name, layers in members.items():
        for layer in layers:
            if op.kinds[name].tiles:
                layer.quant_method.apply = functools.partial(op.apply, name)
                setattr(layer, _LEFT, None)
            else:
                _leave(layer, op.kinds[name].why_stock)
    # The head runs outside the compiled graph.
    compiled = [n for n, same in members.items() if isinstance(same[0], internals.LinearBase)]
    if most_tokens := max((op.kinds[name].router.most_tokens for name in compiled), default=0):
        internals.end_a_compile_range_at(max(SKINNY_TOKENS, most_tokens))


def summarise(model: nn.Module) -> str:
    """One line on what was taken over."""
    if reason := engine_reason():
        return f"left the model stock: {reason}"
    kinds = internals.LinearBase, internals.VocabParallelEmbedding
    reasons = Counter(
        getattr(layer, _LEFT, "quantised, or has a method of its own")
        for layer in model.modules()
        if isinstance(layer, kinds)
    )
    total = reasons.total()
    taken = f"took {reasons.pop(None, 0)} of {total} linear and vocabulary layers"
    return "; ".join([taken, *(f"left {count}: {reason}" for reason, count in reasons.items())])


def engine_reason() -> str | None:
    """Why the environment keeps every layer stock, if it does."""
    if not settings.enabled():
        return f"switched off by {settings.SWITCH}"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our order of sums depends on the batch"
    if current_platform.is_rocm() and not envs.VLLM_ROCM_USE_SKINNY_GEMM:
        return "switched off by VLLM_ROCM_USE_SKINNY_GEMM"
    return None


def _leave(layer: Any, reason: str) -> None:
    vars(layer.quant_method).pop("apply", None)
    setattr(layer, _LEFT, reason)


def _kind(layer: Any) -> Kind:
    problem = _problem(layer)
    if known := op.kinds.get(getattr(layer, _KIND, "")):
        return known
    if not internals.loading():
        raise Unsupported(getattr(layer, _LEFT, None) or "it was loaded after the engine started")
    return Kind(layer, problem)


def _layer_reason(layer: Any) -> str | None:
    if type(layer).forward not in [stock.forward for stock in internals.STOCK_LAYERS]:
        return "has a forward of its own"
    if getattr(layer.weight, internals.OFFLOADED, False):
        return "the weight is offloaded to host memory"
    replicated = isinstance(layer, internals.ReplicatedLinear) or vars(layer).get("disable_tp")
    if replicated and current_platform.is_rocm() and envs.VLLM_ROCM_USE_AITER:
        return "AITER's fusions match the stock matmul of replicated layers"
    return None


def _problem(layer: Any) -> Problem:
    """The layer's problem at one token. Raises Unsupported if no kernel may take it."""
    if reason := engine_reason() or _layer_reason(layer):
        raise Unsupported(reason)
    weight = layer.weight.data
    gpu = gpu_of(weight.device)
    if gpu is None:
        raise Unsupported(f"the weight is on {weight.device}, not on a GPU")
    if weight.dim() != 2:
        raise Unsupported("vLLM has repacked the weight")
    problem, _ = describe(weight[:1], weight, None)
    if reason := refusal(problem, gpu):
        raise Unsupported(reason)
    return problem
