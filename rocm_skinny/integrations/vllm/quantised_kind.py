"""What equal quantised layers share. Their weights stay as vLLM's kernel has laid them out."""

import copy
import dataclasses
import hashlib
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rocm_skinny import torch_internals
from rocm_skinny.dispatch.route import Router
from rocm_skinny.integrations.vllm import internals
from rocm_skinny.integrations.vllm.kinds import Kind, Tiles
from rocm_skinny.integrations.vllm.stock_layouts import kernel_of, read_weight
from rocm_skinny.kernels.packed import PackedWeight
from rocm_skinny.kernels.problem import Problem

# Of the output's norm. Rounding the weights gives about 0.3%, and a wrong layout far more.
_MOST_DISAGREEMENT = 0.02
_SETTINGS = bool, int, float, str, list, tuple, torch.dtype, type(None)


class QuantisedKind(Kind):
    def __init__(self, layer: Any, problem: Problem) -> None:
        super().__init__(layer, problem)
        kernel, self._dtype = kernel_of(layer), getattr(torch, problem.dtype)
        self._kernel = _with_a_quantising_kernel(kernel)
        members = torch_internals.members(layer)
        members.pop("bias", None)
        # The layer's tensors, which an op is handed in this order.
        self.attributes = tuple(sorted(n for n, m in members.items() if isinstance(m, Tensor)))
        settings = {n: m for n, m in members.items() if isinstance(m, _SETTINGS)}
        self._stand_in = type("StandIn", (SimpleNamespace,), settings)
        # The stock kernel needs a weight's layer, and is asked only while the weight exists.
        self._layers = weakref.WeakKeyDictionary[PackedWeight, Any]()
        rival = self._rival(
            layer,
            f"vLLM {internals.version} {type(kernel).__name__}",
            lambda x, weight, bias: self.stock(x, self._layers[weight], bias),
            lambda router, x, weight, bias: self.try_kernel(router, x, self._layers[weight], bias),
        )
        self.rival = dataclasses.replace(rival, takes_copies=False)
        tensors = [(n, members[n].shape, members[n].dtype) for n in self.attributes]
        scheme = hashlib.sha256(repr((kernel.config, tensors)).encode()).hexdigest()[:12]
        self.name = (
            f"{problem.format} {problem.out_features}x{problem.in_features}+{problem.padding} "
            f"{problem.dtype} bias={self.biases[-1]} {scheme} {rival.name} {rival.modes[-1]}"
        )

    def weight_of(self, layer: Any) -> PackedWeight:
        return self.weight_from([getattr(layer, name) for name in self.attributes])

    def weight_from(self, tensors: list[Tensor]) -> PackedWeight:
        layer = self.stand_in(tensors)
        weight = self._read(layer)
        self._layers[weight] = layer
        return weight

    def _read(self, layer: Any) -> PackedWeight:
        return read_weight(self._kernel, layer, self.problem.shape, self._dtype)

    def stand_in(self, tensors: list[Tensor]) -> Any:
        """As much of a layer as its kernel reads."""
        return self._stand_in(**dict(zip(self.attributes, tensors, strict=True)))

    def stock(self, x: Tensor, layer: Any, bias: Tensor | None) -> Tensor:
        return type(self._kernel).apply_weights(self._kernel, layer, x, bias)

    def try_kernel(
        self, router: Router, x: Tensor, layer: Any, bias: Tensor | None
    ) -> Tensor | None:
        if x.numel() > router.most_tokens * x.shape[-1]:
            return None
        return router.try_kernel(x, self._read(layer), bias)

    def disagreement(self, weight: PackedWeight, tiles: Tiles) -> str | None:
        """x has one magnitude throughout, which any quantisation of activations keeps exactly."""
        layer, (rows, columns) = self._layers[weight], weight.shape
        (tokens, has_bias), tile = max(tiles.items(), key=lambda item: item[0][::-1])
        generator = torch.Generator(weight.device).manual_seed(0)

        def signs(*shape: int) -> Tensor:
            return torch.randint(2, shape, generator=generator, device=weight.device) * 2 - 1

        static = getattr(layer, "input_scale", None)
        size = 1.0 if static is None else 64 * static.data.float().max()
        x = (signs(tokens, columns) * size).to(self._dtype)
        stock, bias = self.stock(x, layer, None), None
        if has_bias:
            bias = (signs(rows) * stock.float().abs().mean()).to(self._dtype)
            stock = self.stock(x, layer, bias)
        ours = Router(lambda *_: tile).try_kernel(x, weight, bias)
        if ours is None or (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
            return (
                f"{self.rival.name} gives {stock.dtype} of {tuple(stock.shape)}, unlike our kernel"
            )
        # Outputs too small for the dtype's normal numbers differ by rounding alone.
        allowed = (
            _MOST_DISAGREEMENT * stock.float().abs().clamp(min=torch.finfo(x.dtype).tiny).norm()
        )
        if not (ours.float() - stock.float()).norm() <= allowed:
            return f"our result differs from that of {self.rival.name}"
        return None


def _with_a_quantising_kernel(kernel: Any) -> Any:
    """vLLM may leave x's quantisation to the compiler, which cannot see into our op or a race."""
    quantiser = getattr(kernel, "quant_fp8", None)
    if quantiser is None or not internals.current_platform.is_cuda_alike():
        return kernel
    kernel = copy.copy(kernel)
    vars(kernel).pop("apply_weights", None)
    rocm = internals.current_platform.is_rocm()
    kernel.quant_fp8 = quantiser.forward_hip if rocm else quantiser.forward_cuda
    return kernel
