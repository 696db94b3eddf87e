"""Replace the rotary embedding of a merged projection's queries and keys with our op.

It is found as vLLM's own operator, as vLLM's arithmetic, and as that of transformers.
"""

import operator
import sys
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from rocm_skinny.integrations.vllm import internals, op, patterns, rotary_op  # noqa: F401
from rocm_skinny.integrations.vllm.graphs import (
    RESHAPES,
    as_rows,
    aten,
    call,
    match,
    same_sizes,
    sizes_for_reshape,
    value,
)

_add, _mul, _cat, _slice = aten.add.Tensor, aten.mul.Tensor, aten.cat.default, aten.slice.Tensor
_item, _unsqueeze = operator.getitem, aten.unsqueeze.default
_HEADS_FIRST = [0, 2, 1, 3]

_OPERATOR = _item, (internals.rotary_operator, "positions", "q", "k", "size", "table", True), "part"
_FIRST, _SECOND = ((_item, (aten.split.Tensor, "x", "half", -1), index) for index in (0, 1))
_OF_VLLM = (
    _cat,
    [
        (aten.sub.Tensor, (_mul, _FIRST, "cos"), (_mul, _SECOND, "sin")),
        (_add, (_mul, _SECOND, "cos"), (_mul, _FIRST, "sin")),
    ],
    -1,
)
_LOOKED_UP = aten.split.Tensor, (aten.index.Tensor, "table", ["positions"]), "half", -1
_COS, _SIN = ((_unsqueeze, (_item, _LOOKED_UP, index), -2) for index in (0, 1))
_X = aten.permute.default, "x", _HEADS_FIRST
_TURNED = [(aten.neg.default, (_slice, _X, 3, "half", sys.maxsize)), (_slice, _X, 3, 0, "half")]
_OF_TRANSFORMERS = _add, (_mul, _X, "cos"), (_mul, (_cat, _TURNED, -1), "sin")
_PART = _item, (aten.split_with_sizes.default, "qkv", "widths", -1), "index"


class Angles(NamedTuple):
    """Either a table of cosines and then sines, with positions, or each token's own two."""

    head_size: int
    tables: tuple[Node, ...]
    positions: Node | None = None


class Turn(NamedTuple):
    """The rotation of queries alone, or of keys alone. `result` has x's shape or `_X`'s."""

    result: Node
    x: Node
    angles: Angles
    norm: patterns.Norm | None = None


def fuse_rotations(graph: Graph) -> int:
    """Returns how many it replaced."""
    found: dict[tuple[Any, ...], dict[int, Turn]] = {}
    for node in graph.nodes:
        turn = _as_operator(node) or _as_in_vllm(node) or _as_in_transformers(node)
        if turn and (source := _source(turn)):
            part, norm = source
            widths, size = tuple(part["widths"]), turn.angles.head_size
            if all(isinstance(width, int) and width % size == 0 for width in widths[:2]):
                pair = found.setdefault((part["qkv"], widths, turn.angles), {})
                pair[part["index"]] = turn._replace(norm=norm)
    pairs = {key: pair for key, pair in found.items() if {0, 1} <= pair.keys()}
    return sum(_fuse(qkv, widths, pair[0], pair[1]) for (qkv, widths, _), pair in pairs.items())


def _as_operator(node: Node) -> Turn | None:
    if not ((found := match(_OPERATOR, node, private=False)) and isinstance(found["size"], int)):
        return None
    x, table, positions = found["qk"[found["part"]]], found["table"], found["positions"]
    return Turn(node, x, Angles(found["size"], (table,), positions))


def _as_in_vllm(node: Node) -> Turn | None:
    if not ((found := match(_OF_VLLM, node)) and isinstance(found["half"], int)):
        return None
    lookup = match([_COS, _SIN], [found["cos"], found["sin"]], private=False)
    x, size = value(found["x"]), 2 * found["half"]
    if not lookup or lookup["half"] != found["half"] or x.dim() != 3:
        return None
    if not same_sizes(x.shape[::2], [*value(lookup["positions"]).shape, size]):
        return None
    return Turn(node, found["x"], Angles(size, (lookup["table"],), lookup["positions"]))


def _as_in_transformers(node: Node) -> Turn | None:
    if not ((found := match(_OF_TRANSFORMERS, node)) and isinstance(found["half"], int)):
        return None
    names = "cos", "sin"
    each = match([(_unsqueeze, name, 1) for name in names], [found[n] for n in names], False)
    shape, size = value(found["x"]).shape, 2 * found["half"]
    if not each or not same_sizes(shape[3:], [size]):
        return None
    tables = each["cos"], each["sin"]
    fit = all(same_sizes(value(table).shape, [*shape[:2], size]) for table in tables)
    return Turn(node, found["x"], Angles(size, tables)) if fit else None


def _source(turn: Turn) -> tuple[dict[str, Any], patterns.Norm | None] | None:
    """The part of a projection that the heads are, and their norm."""
    node = _before_reshapes(turn.x)
    if norm := patterns.norm_of(node):
        if not same_sizes(value(norm.x).shape[-1:], [turn.angles.head_size]):
            return None
        node = _before_reshapes(norm.x)
    if not (part := match(_PART, node, private=False)):
        return None
    # The heads of one token have to be one row of the projection.
    heads, width = value(turn.x).shape, part["widths"][part["index"]]
    row = heads[-1] if len(heads) == 2 else heads[-2] * heads[-1]
    return (part, norm) if same_sizes([row], [width]) else None


def _before_reshapes(node: Any) -> Any:
    while node.target in RESHAPES:
        node = node.args[0]
    return node


def _suits_the_kernel(qkv: Node, query: Turn, key: Turn) -> bool:
    (size, tables, positions), dtype = query.angles, value(qkv).dtype
    # Each norm's weight has to exist before the first result does.
    norms = [turn.norm for turn in (query, key) if turn.norm]
    early = all(norm.weight < min(query.result, key.result) for norm in norms)
    return (
        (dtype, size) in op.rotated_heads
        and all(value(table).dtype == dtype for table in tables)
        and (
            positions is None
            or (
                (value(positions).dtype, value(positions).dim()) == (torch.int64, 1)
                and same_sizes(value(tables[0]).shape[1:], [size])
            )
        )
        and (not norms or (len(norms) == 2 and norms[0].eps == norms[1].eps and early))
        and all(sizes_for_reshape(turn.x) for turn in (query, key))
    )


def _fuse(qkv: Node, widths: tuple[int, ...], query: Turn, key: Turn) -> bool:
    if not _suits_the_kernel(qkv, query, key):
        return False
    size, tables, positions = query.angles
    norms: tuple[Any, ...] = None, None, 0.0
    if query.norm and key.norm:
        norms = query.norm.weight, key.norm.weight, query.norm.eps
    with qkv.graph.inserting_before(min(query.result, key.result)):
        if positions is None:
            cos, sin = map(as_rows, tables)
        else:
            cos, sin = (call(_slice, tables[0], 1, at, at + size // 2) for at in (0, size // 2))
        rotation = widths[0] // size, widths[1] // size, size, cos, sin, positions, *norms
        both = call(torch.ops.rocm_skinny.vllm_rotate.default, as_rows(qkv), *rotation)
        for index, turn in enumerate((query, key)):
            out = call(aten.reshape.default, call(_item, both, index), sizes_for_reshape(turn.x))
            if positions is None:
                out = call(aten.permute.default, out, _HEADS_FIRST)
            turn.result.replace_all_uses_with(out)
    return True
