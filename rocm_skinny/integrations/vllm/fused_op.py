"""The op that stands for a layer's matmul and its neighbours in a compiled graph."""

import dataclasses
import functools
from typing import Any

from torch import Tensor

from rocm_skinny.calibration.rivals import unfused_rival
from rocm_skinny.dispatch.ops import define_opaque
from rocm_skinny.dispatch.route import Router
from rocm_skinny.dispatch.table import GRAPH_TIMES
from rocm_skinny.dispatch.unfusing import unfused
from rocm_skinny.integrations.vllm import op
from rocm_skinny.integrations.vllm.kinds import Kind
from rocm_skinny.kernels.fusion import FUSION_SCHEMA, Fusion
from rocm_skinny.kernels.packed import Weight


class FusedKind(Kind):
    """A kind of layer together with the neighbours that `label` names."""

    def __init__(self, layer: Any, plain: Kind, label: str) -> None:
        super().__init__(layer, dataclasses.replace(plain.problem, fusion=label))
        self.name, self._plain = name_of(plain.name, label), plain
        modes = plain.rival.modes
        if "spaced" in modes:  # a norm follows one of our kernels; the others may not
            modes = ("chained",) if self.problem.fuses("norm") else GRAPH_TIMES
        rival = dataclasses.replace(plain.rival, modes=modes, ours=Router.try_kernel)
        self.rival = unfused_rival(rival, functools.partial(_multiply, plain.name))

    def weight_of(self, layer: Any) -> Weight:
        return self._plain.weight_of(layer)


def name_of(plain: str, label: str) -> str:
    return f"{plain} with {label}"


def _multiply(name: str, x: Tensor, weight: Any, bias: Tensor | None, fusion: Fusion | None) -> Any:
    if fusion is None:
        return op.kinds[name].multiply(x, weight, bias)
    kind = op.kinds.get(name_of(name, fusion.label))
    if kind and (out := kind.router.try_kernel(x, weight, bias, fusion)) is not None:
        return out
    return unfused(functools.partial(_multiply, name), x, weight, bias, fusion)


def _run(x: Tensor, tensors: list[Tensor], bias: Tensor | None, name: str, *fusion: Any) -> Tensor:
    weight = op.kinds[name].weight_from(tensors)
    # vLLM's parameter classes add only loading logic, and `data` is the plain tensor.
    plain = Fusion(*fusion).mapped(lambda tensor: tensor.data)
    return _multiply(name, x, weight, bias, plain).contiguous()


def _fake(x: Tensor, tensors: list[Tensor], bias: Tensor | None, name: str, *fusion: Any) -> Tensor:
    rows = op.kinds[name].problem.out_features
    return x.new_empty((*x.shape[:-1], rows // 2 if Fusion(*fusion).halves else rows))


_OPERANDS = f"Tensor x, Tensor[] tensors, Tensor? bias, str name, {FUSION_SCHEMA}"
define_opaque(f"vllm_fused({_OPERANDS}) -> Tensor", _run, _fake)
