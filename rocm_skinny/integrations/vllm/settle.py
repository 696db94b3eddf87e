"""Decide the tiles of new kinds of layer: calibrate, agree with the other ranks, and compile."""

import contextlib
import itertools

import torch
from torch import Tensor

from rocm_skinny.calibration.calibrate import STOCK_WON, Layer, calibrate, load_problems, stock_won
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.integrations.vllm.kinds import Kind, Tiles
from rocm_skinny.integrations.vllm.ranks import Proposal, agree
from rocm_skinny.kernels.launcher import BuildError, preload
from rocm_skinny.kernels.problem import MAX_TOKENS
from rocm_skinny.kernels.variant import Variant
from rocm_skinny.torch_internals import free_library_workspaces


def settle(weights: dict[Kind, list[Tensor]]) -> None:
    """Every rank has to call this."""
    layers = {kind: _layer(kind, same) for kind, same in weights.items()}
    # vLLM would count the workspaces that a race leaves as weights. Graphs live in private pools.
    used = torch.cuda.is_initialized()
    no_graphs = used and not any(any(s["segment_pool_id"]) for s in torch.cuda.memory_snapshot())
    if calibrate(list(layers.values())) and no_graphs:
        free_library_workspaces()
        torch.cuda.empty_cache()
    agreed = agree({kind.name: _propose(kind, layer) for kind, layer in layers.items()})
    for kind, layer in layers.items():
        with contextlib.suppress(BuildError):  # the first call reports it, and takes the stock path
            _preload(kind, agreed[kind.name], layer.device)
        kind.use(agreed[kind.name])


def _layer(kind: Kind, weights: list[Tensor]) -> Layer:
    device = weights[0].device
    problems = (load_problems(kind.problem_at(1, has_bias), device) for has_bias in kind.biases)
    return Layer(weights, list(itertools.chain(*problems)), kind.rival)


def _propose(kind: Kind, layer: Layer) -> Proposal:
    device, rival = layer.device, kind.rival
    database = database_of(device)
    plans = {
        cell: plan
        for cell in itertools.product(range(1, MAX_TOKENS + 1), kind.biases)
        if (plan := database.plan(kind.problem_at(*cell), rival.name, rival.modes))
    }
    tiles = {cell: plan.tile for cell, plan in plans.items() if plan.tile}
    if tiles:
        kind.why_stock = "the tensor-parallel ranks have no tile in common"
    else:
        kind.why_stock = STOCK_WON if stock_won(layer) else plans[1, False].reason
    try:
        _preload(kind, tiles, device)
    except BuildError as error:
        kind.why_stock, tiles = str(error), {}
    return Proposal(database.stamp, tiles)


def _preload(kind: Kind, tiles: Tiles, device: torch.device) -> None:
    """The lm_head runs outside the graphs at any token count: compile now, not while serving."""
    arch = database_of(device).arch
    preload({Variant.of(t, kind.problem_at(*cell), arch) for cell, t in tiles.items()}, device)
