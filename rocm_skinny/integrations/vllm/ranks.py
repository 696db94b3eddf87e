"""Bring tensor-parallel ranks to the same tiles, so that replicated layers agree bit for bit."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed

from rocm_skinny.dispatch.table import Stamp
from rocm_skinny.integrations.vllm.internals import tensor_parallel_group
from rocm_skinny.integrations.vllm.kinds import Tiles
from rocm_skinny.kernels.tile import Tile


class Proposal(NamedTuple):
    """What one rank would run for a kind of layer."""

    stamp: Stamp
    tiles: Tiles
    # Without their prefetch.
    rejected: frozenset[Tile] = frozenset()


def agree(ours: dict[str, Proposal]) -> dict[str, Tiles]:
    """Every rank has to call this, even with nothing to propose."""
    ranks = [ours]
    if group := tensor_parallel_group():
        ranks *= group.size()
        torch.distributed.all_gather_object(ranks, ours, group)
    return {name: common_tiles([rank[name] for rank in ranks if name in rank]) for name in ours}


def common_tiles(proposals: Sequence[Proposal]) -> Tiles:
    """The first rank's tile, where each rank beat stock with it or on an equal GPU. Else stock."""
    first = proposals[0]
    return {
        cell: tile
        for cell, tile in first.tiles.items()
        if all(
            cell in other.tiles
            and tile.without_prefetch not in other.rejected
            and (other.stamp == first.stamp or other.tiles[cell] == tile)
            for other in proposals
        )
    }
