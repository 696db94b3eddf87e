"""The op that stands for the rotary embedding in a compiled graph."""

from typing import Any

from torch import Tensor

from rocm_skinny.dispatch.ops import define_opaque
from rocm_skinny.dispatch.rotating import ROTATION_SCHEMA, Rotation, can_rotate, rotate
from rocm_skinny.integrations.vllm import internals, op
from rocm_skinny.kernels.launcher import has_dependent_launch


def prepare(layer: Any) -> None:
    """Let the compile pass rotate this projection's heads, where that is known to gain.

    Inductor's kernels do not exist yet, so there is no race. Outside a graph, they cost the host
    less than ours.
    """
    near, case = next(layer.parameters()), (layer.params_dtype, layer.head_size)
    if (
        internals.captures_graphs()
        and has_dependent_launch(near.device)
        and can_rotate(near, *case)
    ):
        op.rotated_heads.add(case)


def _run(qkv: Tensor, *rotation: Any) -> tuple[Tensor, Tensor]:
    return rotate(qkv, Rotation(*rotation))


def _fake(qkv: Tensor, *rotation: Any) -> tuple[Tensor, Tensor]:
    return Rotation(*rotation).empty_results(qkv)


define_opaque(f"vllm_rotate(Tensor qkv, {ROTATION_SCHEMA}) -> (Tensor, Tensor)", _run, _fake)
