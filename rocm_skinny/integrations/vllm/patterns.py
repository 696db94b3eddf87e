"""Find RMSNorm, the SiLU gate and the residual add around a matmul."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from rocm_skinny.integrations.vllm.graphs import RESHAPES, aten, match, same_sizes, value
from rocm_skinny.integrations.vllm.internals import rms_norm_operator

_convert = torch.ops.prims.convert_element_type.default
_add, _mul, _slice = aten.add.Tensor, aten.mul.Tensor, aten.slice.Tensor

_WIDE_X, _WIDE_GATE = ((_convert, name, torch.float32) for name in ("x", "gate"))
_SQUARES = aten.mean.dim, (aten.pow.Tensor_Scalar, _WIDE_X, 2), [-1], True
_NORMED = _mul, _WIDE_X, (aten.rsqrt.default, (_add, _SQUARES, "eps"))
_NORMS = (
    (rms_norm_operator, "x", "weight", "eps"),
    (_mul, (_convert, _NORMED, torch.bfloat16), "weight"),
)
_SILUS = (
    (aten.div.Tensor, _WIDE_GATE, (_add, (aten.exp.default, (aten.neg.default, _WIDE_GATE)), 1)),
    (_mul, _WIDE_GATE, (aten.sigmoid.default, _WIDE_GATE)),
)
_GATES = [(_mul, (_convert, silu, "dtype"), "up") for silu in _SILUS]


class Norm(NamedTuple):
    x: Node
    weight: Node
    eps: float


def norm_before(matmul: Node) -> Norm | None:
    """The norm whose result only this matmul reads."""
    return norm_of(source_of(matmul.args[0]))


def norm_of(node: Node) -> Norm | None:
    """The norm whose result this is, if that has one reader."""
    found = next(filter(None, (match(pattern, node) for pattern in _NORMS)), None)
    if not found or len(node.users) > 1 or not isinstance(found["eps"], float):
        return None
    x, weight = value(found["x"]), value(found["weight"])
    if x is None or weight is None or not x.dtype == weight.dtype == value(node).dtype:
        return None
    return Norm(found["x"], found["weight"], found["eps"]) if weight.shape == x.shape[-1:] else None


def gate_after(matmul: Node) -> Node | None:
    """The product of the matmul's gated halves, if nothing else reads them."""
    whole = last_reshape(matmul)
    readers = [part for user in whole.users for part in (user.users if _is_split(user) else [user])]
    halves = {_half(reader, value(whole)): reader for reader in readers}
    if len(readers) != 2 or halves.keys() != {0, 1} or any(len(r.users) != 1 for r in readers):
        return None
    (product,) = halves[1].users
    wanted = {"gate": halves[0], "up": halves[1], "dtype": value(whole).dtype}
    return product if any(match(pattern, product) == wanted for pattern in _GATES) else None


def add_after(matmul: Node) -> tuple[Node, Node] | None:
    """(the sum that alone reads the matmul, its other term)"""
    out = last_reshape(matmul)
    total = next(iter(out.users)) if len(out.users) == 1 else None
    if total is None or total.target is not _add or total.kwargs:
        return None
    other = total.args[total.args[0] is out]
    if isinstance(other, Node) and other is not out and alike(other, out):
        return total, other
    return None


def alike(a: Node, b: Node) -> bool:
    first, second = value(a), value(b)
    if first is None:
        return False
    return same_sizes(first.shape, second.shape) and first.dtype == second.dtype


def source_of(node: Any) -> Any:
    """What lies before the reshapes that lead only to this node's reader."""
    while _keeps_rows(node) and len(node.users) == 1:
        node = node.args[0]
    return node


def last_reshape(node: Node) -> Node:
    while len(node.users) == 1 and _keeps_rows(user := next(iter(node.users))):
        node = user
    return node


def _keeps_rows(node: Node) -> bool:
    if node.target not in RESHAPES:
        return False
    return same_sizes(value(node).shape[-1:], value(node.args[0]).shape[-1:])


def _is_split(node: Node) -> bool:
    return node.target in (aten.split.Tensor, aten.split_with_sizes.default)


def _half(node: Node, whole: Any) -> int | None:
    """Which half of each row it is."""
    part, width = value(node), whole.shape[-1]
    if node.target not in (_slice, operator.getitem) or part is None:
        return None
    same_rows = same_sizes(part.shape[:-1], whole.shape[:-1])
    if not same_rows or (2 * part.shape[-1], part.stride(-1)) != (width, 1):
        return None
    return {0: 0, width // 2: 1}.get(part.storage_offset() - whole.storage_offset())
