"""Decide the tiles of new kinds of layer: calibrate, agree with the other ranks, and compile."""

import itertools

import torch

from rocm_skinny.calibration.calibrate import (
    STOCK_WON,
    Layer,
    calibrate,
    cause_of,
    load_problems,
    stock_won,
)
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.dispatch.table import WIDE_STEPS
from rocm_skinny.integrations.vllm.kinds import Kind, Tiles
from rocm_skinny.integrations.vllm.ranks import Proposal, agree
from rocm_skinny.kernels.launcher import BuildError, preload
from rocm_skinny.kernels.packed import Weight
from rocm_skinny.kernels.variant import Variant


def settle(weights: dict[Kind, list[Weight]]) -> None:
    """Every rank has to call this."""
    layers = {kind: _layer(kind, same) for kind, same in weights.items()}
    calibrate(list(layers.values()))
    tiles = {kind.name: _winners(kind, layer) for kind, layer in layers.items()}
    # A rank's own tile may fail to compile there, and then so may the agreed one.
    for _ in range(2):
        proposals = {
            kind.name: _propose(kind, tiles[kind.name], layer.device)
            for kind, layer in layers.items()
        }
        tiles = agree(proposals)
    for kind in layers:
        kind.use(tiles[kind.name])


def _layer(kind: Kind, weights: list[Weight]) -> Layer:
    device = weights[0].device
    problems = (load_problems(kind.problem_at(1, has_bias), device) for has_bias in kind.biases)
    return Layer(weights, list(itertools.chain(*problems)), kind.rival)


def _winners(kind: Kind, layer: Layer) -> Tiles:
    database, rival = database_of(layer.device), kind.rival
    plans = {
        cell: plan
        for cell in itertools.product(range(1, kind.problem.most_tokens + 1), kind.biases)
        if (plan := database.plan(kind.problem_at(*cell), rival.name, rival.modes))
    }
    tiles = {cell: plan.tile for cell, plan in plans.items() if plan.tile}
    # A win at only the first count of a range is not worth compiling the model once more.
    lone = [(n, bias) for n, bias in tiles if n in WIDE_STEPS[::2] and (n + 1, bias) not in tiles]
    tiles = {cell: tile for cell, tile in tiles.items() if cell not in lone}
    if tiles and (difference := _disagreement(kind, layer, tiles)):
        kind.why_stock, tiles = difference, {}
    elif tiles:
        kind.why_stock = "the tensor-parallel ranks have no tile in common"
    else:
        kind.why_stock = STOCK_WON if stock_won(layer) else plans[1, False].reason
    return tiles


def _disagreement(kind: Kind, layer: Layer, tiles: Tiles) -> str | None:
    try:
        return kind.disagreement(layer.weights[0], tiles)
    except Exception as error:  # vLLM may never call this layer's kernel itself
        return f"it could not be compared with its stock kernel: {cause_of(error, layer.device)}"


def _propose(kind: Kind, tiles: Tiles, device: torch.device) -> Proposal:
    """Compiles them: the lm_head runs outside the graphs, and must not do that while serving."""
    database = database_of(device)
    variants = {Variant.of(t, kind.problem_at(*cell), database.arch) for cell, t in tiles.items()}
    try:
        preload(variants, device)
    except BuildError as error:
        kind.why_stock, tiles = str(error), {}
    return Proposal(database.stamp, tiles, database.rejected)
