"""Read and extend a graph of ATen operators.

A pattern is (operator, *arguments). A string in it names whatever stands there, and a list holds
further patterns.
"""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

aten = torch.ops.aten
RESHAPES = aten.reshape.default, aten.view.default
_COMMUTATIVE = aten.add.Tensor, aten.mul.Tensor
Names = dict[str, Any]


def value(node: Any) -> Any:
    """The node's fake tensor, if it has one."""
    found = node.meta.get("val") if isinstance(node, Node) else None
    return found if isinstance(found, torch.Tensor) else None


def same_sizes(first: Any, second: Any) -> bool:
    """Compares symbolic sizes by name, which adds no guard."""
    return list(map(str, first)) == list(map(str, second))


def match(pattern: Any, root: Any, private: bool = True) -> Names | None:
    """What the names stand for. If `private`, nothing outside may read a value inside."""
    inside: set[Node] = set()
    found = _bind(pattern, root, {}, inside)
    shared = any(node is not root and not inside >= node.users.keys() for node in inside)
    return None if private and shared else found


def _bind(pattern: Any, node: Any, found: Names, inside: set[Node]) -> Names | None:
    if isinstance(pattern, str):
        return found | {pattern: node} if found.get(pattern, node) == node else None
    if isinstance(pattern, list):
        return _bind_each(pattern, node, found, inside) if isinstance(node, list | tuple) else None
    if not isinstance(pattern, tuple):
        return found if pattern == node else None
    if not isinstance(node, Node) or node.target is not pattern[0] or any(node.kwargs.values()):
        return None
    given = node.args[:-1] if node.args[-1] is None else node.args
    for arguments in (given, given[::-1]) if pattern[0] in _COMMUTATIVE else (given,):
        visited = {node}
        if (bound := _bind_each(pattern[1:], arguments, found, visited)) is not None:
            inside |= visited
            return bound
    return None


def _bind_each(patterns: Any, nodes: Any, found: Names, inside: set[Node]) -> Names | None:
    bound = found if len(nodes) == len(patterns) else None
    for pattern, node in zip(patterns, nodes, strict=False):
        bound = None if bound is None else _bind(pattern, node, bound, inside)
    return bound


def call(target: Any, *args: Any) -> Any:
    """A new node with its fake result, which later passes and Inductor need."""
    node, fakes = args[0].graph.call_function(target, args), map_arg(args, lambda n: n.meta["val"])
    with (fakes[0][0] if isinstance(fakes[0], tuple) else fakes[0]).fake_mode:
        node.meta["val"] = target(*fakes)
    return node


def as_rows(node: Any) -> Any:
    return call(aten.reshape.default, node, [-1, value(node).shape[-1]])


def sizes_for_reshape(node: Node) -> list[int] | None:
    """None if more than one is symbolic."""
    sizes = [size if isinstance(size, int) else -1 for size in value(node).shape]
    return sizes if sizes.count(-1) <= 1 else None
