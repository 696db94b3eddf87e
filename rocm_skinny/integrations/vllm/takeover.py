"""Which of a vLLM model's layers the kernels take, and why the others stay stock."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from rocm_skinny import settings
from rocm_skinny.dispatch.operands import Unsupported, describe
from rocm_skinny.dispatch.plan import refusal
from rocm_skinny.integrations.vllm import (
    fusing,
    internals,
    logger,
    op,
    packed_op,
    packing,
    quantised_op,
)
from rocm_skinny.integrations.vllm.internals import current_platform, envs
from rocm_skinny.integrations.vllm.kinds import DenseKind, Kind
from rocm_skinny.integrations.vllm.packed_op import PackedKind
from rocm_skinny.integrations.vllm.quantised_kind import QuantisedKind
from rocm_skinny.integrations.vllm.settle import settle
from rocm_skinny.integrations.vllm.stock_layouts import kernel_of, read_weight, shape_of
from rocm_skinny.kernels.format import DENSE, PACKED12, format_of
from rocm_skinny.kernels.launcher import gpu_of
from rocm_skinny.kernels.packed import PackedWeight, dtype_name
from rocm_skinny.kernels.problem import SKINNY_TOKENS, Problem
from rocm_skinny.patching.packing import has_packed_weight

# The attributes in which a layer keeps the name of its kind, and why it stayed stock.
_KIND = "_rocm_skinny_kind"
_LEFT = "_rocm_skinny_left"
_ABSURD_SCALE = 1e38
_LAYERS = internals.LinearBase, internals.VocabParallelEmbedding


def pack_model(model: nn.Module) -> None:
    """Call before `take_over`. A layer whose packed weight finds no kernel gets its own back."""
    if packing.was_packed(model) or not internals.loading():
        return
    packing.pack_layers(model, list(filter(_may_pack, model.modules())))
    packed: list[Any] = [layer for layer in model.modules() if has_packed_weight(layer)]
    take_over(packed, whole_model=True)
    for reason in set(filter(None, (getattr(layer, _LEFT) for layer in packed))):
        stores = {layer.weight.store for layer in packed if getattr(layer, _LEFT) == reason}
        failed = [layer for layer in packed if layer.weight.store in stores]
        packed = [layer for layer in packed if layer not in failed]
        for layer in failed:
            _leave(layer, reason)
            vars(layer).pop(_KIND, None)
        packing.unpack_layers(failed, reason)
    op.packed_layers.update(
        name for name, layer in model.named_modules() if has_packed_weight(layer)
    )


def fuse_model(model: nn.Module) -> None:
    """Call after `take_over`."""
    if engine_reason() or not internals.loading():
        return
    members: dict[str, list[Any]] = {}
    for layer in model.modules():
        if isinstance(layer, internals.LinearBase) and getattr(layer, _LEFT, "") is None:
            members.setdefault(getattr(layer, _KIND), []).append(layer)
    fusing.fuse(members)


def take_over(modules: Iterable[nn.Module], whole_model: bool = False) -> None:
    """Give loaded layers our `apply`, or note why not.

    A weight reload calls this again. Nothing is raced then, and a layer keeps its tiles.
    """
    members: dict[str, list[Any]] = {}
    new: dict[str, Kind] = {}
    for layer in modules:
        if not (_is_dense(layer) or (isinstance(layer, _LAYERS) and kernel_of(layer))):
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
        settle({kind: list(map(kind.weight_of, members[name])) for name, kind in new.items()})
        op.kinds.update(new)
    for name, layers in members.items():
        for layer in layers:
            if op.kinds[name].tiles:
                _take(layer, name)
            else:
                _leave(layer, op.kinds[name].why_stock)
    _end_compile_ranges(members)


def _end_compile_ranges(members: dict[str, list[Any]]) -> None:
    # The head runs outside the compiled graph.
    compiled = [n for n, same in members.items() if isinstance(same[0], internals.LinearBase)]
    ends = {name: op.kinds[name].router.most_tokens for name in compiled if op.kinds[name].tiles}
    # Inside our op, a quantised layer's stock path would lose its fusions.
    exact = {end for name, end in ends.items() if op.kinds[name].problem.quantisation}
    dense = [end for name, end in ends.items() if op.kinds[name].problem.format == DENSE]
    for end in exact | ({max(SKINNY_TOKENS, *dense)} if dense else set()):
        internals.end_a_compile_range_at(end)


def summarise(model: nn.Module) -> str:
    """One line on what was taken over."""
    if reason := engine_reason():
        return f"left the model stock: {reason}"
    reasons = Counter(
        getattr(layer, _LEFT, _own_method(layer))
        for layer in model.modules()
        if isinstance(layer, _LAYERS)
    )
    total = reasons.total()
    taken = f"took {reasons.pop(None, 0)} of {total} linear and vocabulary layers"
    parts = [taken, *(f"left {count}: {reason}" for reason, count in reasons.items())]
    return "; ".join([*parts, packing.summarise(model)] if packing.was_packed(model) else parts)


def engine_reason() -> str | None:
    """Why the environment keeps every layer stock, if it does."""
    if not settings.enabled():
        return settings.SWITCHED_OFF
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our order of sums depends on the batch"
    if current_platform.is_rocm() and not envs.VLLM_ROCM_USE_SKINNY_GEMM:
        return "switched off by VLLM_ROCM_USE_SKINNY_GEMM"
    return None


def _own_method(layer: Any) -> str:
    method = getattr(layer, "scheme", None) or layer.quant_method
    return f"we do not cover {type(method).__name__}"


def _is_dense(layer: Any) -> bool:
    return type(getattr(layer, "quant_method", None)) in internals.STOCK_METHODS


def _may_pack(layer: Any) -> bool:
    if not _is_dense(layer):
        return False
    try:
        _problem(layer)
    except Unsupported:
        return False
    return True


def _take(layer: Any, name: str) -> None:
    if isinstance(op.kinds[name], PackedKind):
        method = layer.quant_method
        method.apply = functools.partial(packed_op.apply, name, method)
        if isinstance(layer, internals.VocabParallelEmbedding):
            method.embedding = functools.partial(packed_op.embedding, method)
    elif _is_dense(layer):
        layer.quant_method.apply = functools.partial(op.apply, name)
    else:
        kernel = kernel_of(layer)
        bound = name, op.kinds[name].attributes, internals.compiles_with_inductor(), kernel
        kernel.apply_weights = functools.partial(quantised_op.apply_weights, *bound)
    setattr(layer, _LEFT, None)


def _leave(layer: Any, reason: str) -> None:
    if _is_dense(layer):
        for method in "apply", "embedding":
            vars(layer.quant_method).pop(method, None)
    else:
        vars(kernel_of(layer)).pop("apply_weights", None)
    setattr(layer, _LEFT, reason)


def _kind(layer: Any) -> Kind:
    problem = _problem(layer)
    if known := op.kinds.get(getattr(layer, _KIND, "")):
        return known
    if not internals.loading():
        raise Unsupported(getattr(layer, _LEFT, None) or "it was loaded after the engine started")
    by_format: dict[str, type[Kind]] = {DENSE: DenseKind, PACKED12: PackedKind}
    return by_format.get(problem.format, QuantisedKind)(layer, problem)


def _layer_reason(layer: Any) -> str | None:
    if type(layer).forward not in [stock.forward for stock in internals.STOCK_LAYERS]:
        return "has a forward of its own"
    if any(getattr(tensor, internals.OFFLOADED, False) for tensor in layer.parameters(False)):
        return "the weight is offloaded to host memory"
    replicated = isinstance(layer, internals.ReplicatedLinear) or vars(layer).get("disable_tp")
    if replicated and current_platform.is_rocm() and envs.VLLM_ROCM_USE_AITER:
        return "AITER's fusions match the stock matmul of replicated layers"
    return None


def _problem(layer: Any) -> Problem:
    """The layer's problem at one token. Raises Unsupported if no kernel may take it."""
    if reason := engine_reason() or _layer_reason(layer):
        raise Unsupported(reason)
    if _is_dense(layer):
        weight = layer.weight.store.weight if has_packed_weight(layer) else layer.weight.data
    else:
        weight = read_weight(kernel_of(layer), layer, shape_of(layer), layer.params_dtype)
    gpu = gpu_of(weight.device)
    if gpu is None:
        raise Unsupported(f"the weight is on {weight.device}, not on a GPU")
    if len(weight.shape) != 2:
        raise Unsupported("vLLM has repacked the weight")
    if isinstance(weight, PackedWeight):
        x = torch.empty(1, weight.shape[1], dtype=weight.dtype, device=weight.device)
        problem, _ = describe(x, weight, None)
        if problem.quantisation:
            _check_scales(layer, weight)
    else:
        problem, _ = describe(weight[:1], weight, None)
    if reason := refusal(problem, gpu):
        raise Unsupported(reason)
    return problem


def _check_scales(layer: Any, weight: PackedWeight) -> None:
    """vLLM fills a missing FP8 scale with the lowest float.

    Some models leave part of a fused layer unloaded and unused, so only a whole layer is an error.
    """
    factor = format_of(weight.format).scale_factor(dtype_name(weight.dtype))
    usable = (weight.scales.abs().float() * factor < _ABSURD_SCALE).sum().item()
    if usable < weight.scales.numel():
        name = getattr(layer, "prefix", type(layer).__name__)
        fault = f"the checkpoint's scales for {name} are missing or not finite"
        if not usable:
            raise ValueError(fault)
        logger.warning("rocm_skinny: some of %s", fault)
        raise Unsupported("some of its scales are missing or not finite")
