"""The compile pass that moves a matmul's neighbours into our op, where that has won its race.

It sees only operators, so an all-reduce or an adapter in between simply breaks a pattern.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from rocm_skinny import __version__
from rocm_skinny.integrations.vllm import fused_op, internals, logger, op, patterns
from rocm_skinny.integrations.vllm.graphs import as_rows, aten, call, sizes_for_reshape
from rocm_skinny.integrations.vllm.rotary_pass import fuse_rotations
from rocm_skinny.kernels.fusion import Fusion
from rocm_skinny.kernels.problem import SKINNY_TOKENS

# Each takes x, the weight's tensors, the bias and the kind's name.
_MATMULS = {
    f"rocm_skinny.{name}.default"
    for name in ("vllm_choose", "vllm_choose_quantised", "vllm_packed")
}


class FusionPass(internals.InductorPass):
    def uuid(self) -> str:
        return self.hash_dict({"rocm_skinny": __version__, "kinds": op.graph_factors()})

    def __call__(self, graph: Graph) -> None:
        if internals.tokens_being_compiled()[-1] > SKINNY_TOKENS:
            return
        matmuls = [node for node in graph.nodes if str(node.target) in _MATMULS]
        for matmul in matmuls:
            if _wins(matmul, "residual"):
                _split_add_from_norm(matmul)
        counts = sum(map(_fuse, matmuls)), fuse_rotations(graph)
        graph.eliminate_dead_code()
        logger.debug("rocm_skinny fused the neighbours of %d matmuls, and %d rotations", *counts)


def _wins(matmul: Node, label: str) -> bool:
    """At the first token count being compiled. At a later one, the op may run the steps apart."""
    *_, bias, name = matmul.args
    kind = op.kinds.get(fused_op.name_of(str(name), label))
    cell = internals.fewest_tokens_being_compiled(), bias is not None
    return kind is not None and cell in kind.tiles


def _takes_norm(matmul: Node, label: str) -> bool:
    """Where it loses inside the matmul, the op runs it as a kernel of ours all the same."""
    return fused_op.name_of(str(matmul.args[-1]), label) in op.kinds


def _fuse(matmul: Node) -> bool:
    x, *stored, bias, name = matmul.args
    last, fusion = matmul, Fusion()
    if (product := patterns.gate_after(matmul)) and _wins(matmul, "halves"):
        last, fusion = product, Fusion(halves=True)
    elif (added := patterns.add_after(matmul)) and _wins(matmul, "residual"):
        last, fusion = added[0], Fusion(residual=added[1])  # type: ignore[arg-type]
    if norm := patterns.norm_before(matmul):
        normed = fusion._replace(norm=norm.weight, eps=norm.eps)  # type: ignore[arg-type]
        if _takes_norm(matmul, normed.label):
            x, fusion = norm.x, normed
    if not (fusion.label and (sizes := sizes_for_reshape(last))):
        return False
    tensors = stored[0] if isinstance(stored[0], list) else stored
    with matmul.graph.inserting_before(last.next):
        if fusion.residual is not None:
            fusion = fusion._replace(residual=as_rows(fusion.residual))
        out = call(
            torch.ops.rocm_skinny.vllm_fused.default, as_rows(x), tensors, bias, name, *fusion
        )
        last.replace_all_uses_with(call(aten.reshape.default, out, sizes))
    return True


def _split_add_from_norm(matmul: Node) -> None:
    """vLLM's own models add the residual inside the next norm. Here the two part ways."""
    out = patterns.last_reshape(matmul)
    both: Any = next(iter(out.users)) if len(out.users) == 1 else None
    if both is None or both.target is not internals.add_rms_norm_operator or both.kwargs:
        return
    first, second, *norm = both.args
    if first is second or not patterns.alike(first, second):
        return
    if any(user.target is not operator.getitem for user in both.users):
        return
    with matmul.graph.inserting_before(both):
        total = call(aten.add.Tensor, first, second)
        results = call(internals.rms_norm_operator, total, *norm), total
    for user in list(both.users):
        user.replace_all_uses_with(results[user.args[1]])
        matmul.graph.erase_node(user)
    matmul.graph.erase_node(both)
