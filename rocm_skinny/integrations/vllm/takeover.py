"""Which of a vLLM model's layers the kernels take, and why the others stay stock."""

import dataclasses
from collections import Counter
from typing import Any

from torch import nn

from rocm_skinny import settings
from rocm_skinny.dispatch.operands import Unsupported, describe
from rocm_skinny.dispatch.plan import plan_for, variants_for
from rocm_skinny.integrations.vllm import internals
from rocm_skinny.integrations.vllm.internals import current_platform, envs
from rocm_skinny.integrations.vllm.op import bind_apply
from rocm_skinny.kernels.launcher import BuildError, gpu_of, preload
from rocm_skinny.kernels.problem import MAX_TOKENS
from rocm_skinny.kernels.variant import Variant

# The attribute in which a layer keeps why it stayed stock.
_LEFT = "_rocm_skinny_left"


def consider(layer: Any) -> None:
    """Give a loaded layer our `apply`, or note why not. A weight reload calls this again."""
    method = getattr(layer, "quant_method", None)
    if type(method) not in internals.STOCK_METHODS:
        return
    try:
        if reason := _engine_reason() or _layer_reason(layer):
            raise Unsupported(reason)
        # The lm_head runs outside the graphs at any token count: compile now, not while serving.
        preload(_variants(layer), layer.weight.device)
    except (Unsupported, BuildError) as refusal:
        vars(method).pop("apply", None)
        setattr(layer, _LEFT, str(refusal))
    else:
        layer.quant_method.apply = bind_apply(layer)
        setattr(layer, _LEFT, None)
        if isinstance(layer, internals.LinearBase):  # the head runs outside the compiled graph
            internals.end_a_compile_range_at(MAX_TOKENS)


def summarise(model: nn.Module) -> str:
    """One line on what was taken over."""
    if reason := _engine_reason():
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


def _engine_reason() -> str | None:
    if not settings.enabled():
        return f"switched off by {settings.SWITCH}"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our order of sums depends on the batch"
    if current_platform.is_rocm() and not envs.VLLM_ROCM_USE_SKINNY_GEMM:
        return "switched off by VLLM_ROCM_USE_SKINNY_GEMM"
    return None


def _layer_reason(layer: Any) -> str | None:
    if type(layer).forward not in [stock.forward for stock in internals.STOCK_LAYERS]:
        return "has a forward of its own"
    if getattr(layer.weight, internals.OFFLOADED, False):
        return "the weight is offloaded to host memory"
    replicated = isinstance(layer, internals.ReplicatedLinear) or vars(layer).get("disable_tp")
    if replicated and current_platform.is_rocm() and envs.VLLM_ROCM_USE_AITER:
        return "AITER's fusions match the stock matmul of replicated layers"
    return None


def _variants(layer: Any) -> frozenset[Variant]:
    """The binaries that the layer will run. Raises Unsupported if there are none."""
    weight = layer.weight.data
    gpu = gpu_of(weight.device)
    if gpu is None:
        raise Unsupported(f"the weight is on {weight.device}, not on a GPU")
    if weight.dim() != 2:
        raise Unsupported("vLLM has repacked the weight")
    problem, _ = describe(weight[:1], weight, None)
    variants = variants_for(problem, gpu)
    if not variants:
        raise Unsupported(plan_for(problem, gpu).reason)
    if getattr(layer, "bias", None) is not None:
        # Whether the bias reaches `apply` depends on the rank and on the caller.
        variants |= variants_for(dataclasses.replace(problem, has_bias=True), gpu)
    return variants
