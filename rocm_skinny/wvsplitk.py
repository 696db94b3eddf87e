"""The calling convention of vLLM's `wvSplitK` op, on our kernels."""

import torch
from torch import Tensor

from rocm_skinny.functional import linear


def wvSplitK(weight: Tensor, x: Tensor, cu_count: int, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for x (tokens, in) and weight (out, in).

    The bias has one or two axes and is indexed modulo its sizes. `cu_count` sizes the grid of
    vLLM's persistent kernel; ours have none, so it changes nothing.
    """
    if x.dim() != 2 or weight.dim() != 2:
        raise RuntimeError(f"wvSplitK takes 2-D operands, not {weight.dim()}-D and {x.dim()}-D")
    if bias is None or bias.numel() == 0:
        return linear(x, weight)
    if bias.dim() > 2:
        raise RuntimeError(f"wvSplitK takes a 1-D or 2-D bias, not {bias.dim()}-D")
    for axis, full in zip((-1, -2)[: bias.dim()], (len(weight), len(x)), strict=False):
        if bias.shape[axis] not in (1, full):
            wrapped = torch.arange(full, device=bias.device) % bias.shape[axis]
            bias = bias.index_select(axis, wrapped)
    return linear(x, weight, bias)
