"""Find RMSNorm, the SiLU gate and the residual add around a matmul, in a graph of ATen operators.

A pattern is (operator, *arguments). A string in it names whatever stands there.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from rocm_skinny.integrations.vllm.internals import rms_norm_operator

aten, _convert = torch.ops.aten, torch.ops.prims.convert_element_type.default
_add, _mul, _slice = aten.add.Tensor, aten.mul.Tensor, aten.slice.Tensor
_RESHAPES = aten.reshape.default, aten.view.default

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


def value(node: Any) -> Any:
    """The node's fake tensor, if it has one."""
    found = node.meta.get("val") if isinstance(node, Node) else None
    return found if isinstance(found, torch.Tensor) else None


def norm_before(matmul: Node) -> Norm | None:
    """The norm whose result only this matmul reads."""
    node = source_of(matmul.args[0])
    found = next(filter(None, (_match(pattern, node) for pattern in _NORMS)), None)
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
    return product if any(_match(pattern, product) == wanted for pattern in _GATES) else None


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
    """Compares symbolic sizes by name, which adds no guard."""
    first, second = value(a), value(b)
    if first is None:
        return False
    return str(first.shape) == str(second.shape) and first.dtype == second.dtype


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
    if node.target not in _RESHAPES:
        return False
    return str(value(node).shape[-1:]) == str(value(node.args[0]).shape[-1:])


def _is_split(node: Node) -> bool:
    return node.target in (aten.split.Tensor, aten.split_with_sizes.default)


def _half(node: Node, whole: Any) -> int | None:
    """Which half of each row it is."""
    part, width = value(node), whole.shape[-1]
    if node.target not in (_slice, operator.getitem) or part is None:
        return None
    geometry = str(part.shape[:-1]), 2 * part.shape[-1], part.stride(-1)
    if geometry != (str(whole.shape[:-1]), width, 1):
        return None
    return {0: 0, width // 2: 1}.get(part.storage_offset() - whole.storage_offset())


def _match(pattern: Any, root: Node) -> dict[str, Any] | None:
    """What the names stand for, unless something outside reads a value inside."""
    inside: set[Node] = set()
    found = _bind(pattern, root, {}, inside)
    private = all(node is root or inside >= node.users.keys() for node in inside)
    return found if private else None


def _bind(pattern: Any, node: Any, found: dict[str, Any], inside: set[Node]) -> Any:
    if isinstance(pattern, str):
        return found | {pattern: node} if found.get(pattern, node) is node else None
    if not isinstance(pattern, tuple):
        return found if pattern == node else None
    if not isinstance(node, Node) or node.target is not pattern[0] or any(node.kwargs.values()):
        return None
    given = node.args[:-1] if node.args[-1] is None else node.args
    for arguments in (given, given[::-1]) if pattern[0] in (_add, _mul) else (given,):
        bound, visited = found if len(arguments) == len(pattern) - 1 else None, {node}
        for part, argument in zip(pattern[1:], arguments, strict=False):
            bound = None if bound is None else _bind(part, argument, bound, visited)
        if bound is not None:
            inside |= visited
            return bound
    return None
