"""`ROCM_SKINNY_PACK=1`: which of a loaded model's weights become packed12, and the packing."""

import functools
import time
from collections import Counter
from typing import Any

import torch
from torch import nn

from rocm_skinny.integrations.vllm import internals
from rocm_skinny.kernels.format import StaysDense
from rocm_skinny.packed_parameter import PackedTensor, pack_parameter, slots, with_slots
from rocm_skinny.patching.packing import Sharing, has_packed_weight, unpack_weights
from rocm_skinny.patching.state_dict import mirror_packed_entries

# The attributes in which a layer keeps why it stayed dense, and the model how long packing took.
_DENSE, _SECONDS = "_rocm_skinny_dense", "_rocm_skinny_packing_seconds"


def pack_layers(model: nn.Module, layers: list[Any]) -> None:
    """`layers` are the dense ones that a kernel could take. Each frees its weight in turn."""
    start, sharing = time.perf_counter(), Sharing(model)
    eligible, model_reason = set(layers), _model_reason(model)
    names = {module: name for name, module in model.named_modules()}
    has_own_head = any(
        isinstance(module, internals.ParallelLMHead) and len(sharing.holders(parameter)) == 1
        for module in names
        for parameter in module.parameters(recurse=False)
    )
    # Small ones first, so that the largest finds the room that they have freed.
    for layer in sorted(layers, key=lambda layer: layer.weight.numel()):
        if has_packed_weight(layer):
            continue
        holders = sharing.holders(layer.weight)
        tied = [holder.module for holder in holders]
        reasons = (_layer_reason(one, names[one], has_own_head) for one in tied if one in eligible)
        try:
            if reason := model_reason or next(filter(None, reasons), None):
                raise StaysDense(reason)
            if not all(
                name == "weight" and one in eligible and _same_view(one, layer)
                for one, name in holders
            ):
                raise StaysDense("another kind of layer, or a view, shares its weight")
            packed = pack_parameter(layer.weight, pinned=True)
        except StaysDense as why:
            setattr(layer, _DENSE, str(why))
            continue
        for one in tied:
            one.weight = packed
            # The KV cache leaves the GPU no room for dense copies.
            one.register_state_dict_post_hook(functools.partial(mirror_packed_entries, on_cpu=True))
    _leave_room([layer.weight for layer in layers if has_packed_weight(layer)])
    torch.cuda.empty_cache()
    setattr(model, _SECONDS, time.perf_counter() - start)


def unpack_layers(layers: list[Any], reason: str) -> None:
    unpack_weights(nn.ModuleList(layers))
    for layer in layers:
        setattr(layer, _DENSE, reason)


def was_packed(model: nn.Module) -> bool:
    return hasattr(model, _SECONDS)


def summarise(model: nn.Module) -> str:
    weights = {p.store.weight for p in model.parameters() if isinstance(p, PackedTensor)}
    before = sum(2 * weight.shape[0] * weight.shape[1] for weight in weights) / 2**20
    after = sum(weight.nbytes for weight in weights) / 2**20
    reasons = Counter(getattr(layer, _DENSE) for layer in model.modules() if hasattr(layer, _DENSE))
    sizes = f"{before:.0f} MiB into {after:.0f}, in {getattr(model, _SECONDS):.1f} s"
    dense = (f"left {count} dense: {reason}" for reason, count in reasons.items())
    return "; ".join([f"packed {len(weights)} weights, {sizes}", *dense])


def _model_reason(model: nn.Module) -> str | None:
    if internals.pools_weights():
        return "sleep mode's memory pool would not give the freed room back"
    if internals.transfers_weights():
        return "weight transfer and elastic expert parallelism need the weights' dense memory"
    if internals.borrows_weights():
        return "the weight cache's daemon would keep its dense copies"
    if internals.has_kernels_of_its_own(model):
        return "this model's own kernels read its weights"
    return None


def _layer_reason(layer: Any, name: str, has_own_head: bool) -> str | None:
    if internals.is_absorbed_by_attention(name):
        return "latent attention reads kv_b_proj's weight"
    if isinstance(layer, internals.ReplicatedLinear):
        return "replicated layers are small, and models read their weights"
    if isinstance(layer, internals.LinearBase):
        return None
    if has_own_head and not isinstance(layer, internals.ParallelLMHead):
        return "an embedding that is no head is only looked up"
    if internals.vocabulary_is_read_directly(layer):
        return "a drafter, head_dtype or a fused lookup reads the vocabulary's weight"
    return None


def _same_view(layer: Any, other: Any) -> bool:
    return layer.weight.is_set_to(other.weight)


def _leave_room(weights: list[PackedTensor]) -> None:
    """For the escapes of reloaded values. Equal tables also let vLLM compile equal blocks once."""
    most: Counter[torch.Size] = Counter()
    for weight in weights:
        most[weight.shape] = max(most[weight.shape], slots(weight.store.weight))
    for weight in weights:
        spare = 2 + weight.shape[1] // 2048
        weight.store.weight = with_slots(weight.store.weight, most[weight.shape] + spare)
