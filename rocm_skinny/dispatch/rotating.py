"""Rotate the queries and keys in a merged projection's result."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from rocm_skinny.dispatch.proof import proven
from rocm_skinny.kernels.launcher import has_dependent_launch, launch_options
from rocm_skinny.kernels.rotary import skinny_rotary, waves_for
from rocm_skinny.torch_internals import tree_map_only

MOST_HEAD_SIZE = 512
# Its fields, as the arguments of a torch op.
ROTATION_SCHEMA = (
    "int query_heads, int key_heads, int head_size, Tensor cos, Tensor sin, Tensor? positions, "
    "Tensor? query_norm, Tensor? key_norm, float eps"
)


class Rotation(NamedTuple):
    """Each element of a head turns with the one half a head away, after RMSNorm if there is one."""

    query_heads: int
    key_heads: int
    head_size: int
    # As wide as a head or as half of one, with a row for each position, or else for each token.
    cos: Tensor
    sin: Tensor
    # One that the tables lack gives NaN.
    positions: Tensor | None = None
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 0.0

    def empty_results(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        query, key = (qkv.new_empty(qkv.shape[0], heads, self.head_size) for heads in self[:2])
        return query, key


def rotate(qkv: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """(queries, keys) as [tokens, heads, head size]. Each row of `qkv` starts with them."""
    *sizes, cos, sin, positions, query_norm, key_norm, eps = rotation
    if positions is not None and len(positions) < len(qkv):
        raise ValueError(f"{len(qkv)} tokens have only {len(positions)} positions")
    results, dependent = rotation.empty_results(qkv), has_dependent_launch(qkv.device)
    vectors = (t if t is None else t.contiguous() for t in (positions, query_norm, key_norm))
    tensors = qkv.contiguous(), *results, cos, sin, *vectors
    scalars = float(eps), qkv.shape[1], *sizes, *cos.shape, *cos.stride(), *sin.stride()
    block = triton.next_power_of_2(rotation.head_size)
    options = launch_options(waves_for(block), dependent)
    grid = rotation.query_heads + rotation.key_heads, len(qkv)
    with torch.cuda.device_of(qkv):
        skinny_rotary[grid](*tensors, *scalars, block, dependent, **options)
    return results


def exactly_rotated(qkv: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """In float64. The kernel works in fp32 and rounds once."""
    size, positions = rotation.head_size, rotation.positions
    rows = slice(len(qkv)) if positions is None else positions[: len(qkv)]
    cos, sin = (
        table[rows, None].double().tile(size // table.shape[1])
        for table in (rotation.cos, rotation.sin)
    )

    def turned(heads: Tensor, norm: Tensor | None) -> Tensor:
        if norm is not None:
            heads = F.rms_norm(heads, (size,), norm.double(), rotation.eps)
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    heads = qkv[:, : sum(rotation[:2]) * size].double().unflatten(1, (-1, size))
    query, key = heads.split([rotation.query_heads, rotation.key_heads], 1)
    return turned(query, rotation.query_norm), turned(key, rotation.key_norm)


def can_rotate(near: Tensor, dtype: torch.dtype, head_size: int) -> bool:
    """Compiles and checks each form for the tensor's device."""
    suits = head_size % 2 == 0 and head_size <= MOST_HEAD_SIZE
    return suits and proven(_kernel_is_right, near, dtype, head_size)


def _kernel_is_right(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(2, 4 * size, generator=generator, device="cpu").to(dtype)
    cos, sin, norms = torch.randn(3, 2, size, generator=generator, device="cpu").to(dtype)
    backwards = torch.tensor([1, 0], device="cpu")
    for positions, weights in itertools.product((None, backwards), ((None, None), norms)):
        rotation = Rotation(2, 1, size, cos, sin, positions, weights[0], weights[1], 0.25)
        moved = tree_map_only(Tensor, lambda tensor: tensor.to(device), rotation)
        out = torch.cat([part.cpu() for part in rotate(qkv.to(device), moved)], 1).double()
        exact = torch.cat(exactly_rotated(qkv, rotation), 1)
        if not torch.allclose(out, exact, rtol=torch.finfo(dtype).eps, atol=1e-5):
            return False
    return True
