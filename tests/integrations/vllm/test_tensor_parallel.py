"""Two ranks over gloo, each with its shard of an MLP or its own calibration."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from rocm_skinny import Tile
from rocm_skinny.calibration import calibrate
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.kernels.launcher import Launch
from tests.clock import Clock
from tests.integrations.vllm.layers import build, distributed, finish_loading
from tests.support import DEVICE, assert_right, randn, small_integers


def run_an_mlp(rank):
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    layers = [
        build(ColumnParallelLinear, 16, 32, dtype=torch.float16),
        build(RowParallelLinear, 32, 16, dtype=torch.float16),
    ]
    out = expected = small_integers(3, 16, dtype=torch.float16)
    for layer in layers:
        weight = small_integers(layer.output_size, layer.input_size, dtype=torch.float16)
        bias = small_integers(layer.output_size, dtype=torch.float16)
        layer.weight.weight_loader(layer.weight, weight)
        layer.bias.weight_loader(layer.bias, bias)
        finish_loading(layer)
        expected = F.linear(expected, weight, bias)
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as spy:
        for layer in layers:
            out = layer(out)[0]
    assert torch.equal(out, expected)
    problems = [call.args[0].problem for call in spy.call_args_list]
    shards = [(p.out_features, p.in_features, p.has_bias) for p in problems]
    assert shards == [(16, 16, True), (16, 16, rank == 0)]


@mock.patch.dict(os.environ, ROCM_SKINNY_PACK="1")
def pack_own_shards(rank):
    """Only rank 0's shard of the second layer can be packed."""
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.model_executor.model_loader import base_loader

    weights, x = randn(2, 32, 64), randn(3, 64)
    weights[1, 16:, ::2] = 0
    model = torch.nn.Sequential(*(build(ColumnParallelLinear, 64, 32, False) for _ in weights))
    for layer, weight in zip(model, weights, strict=True):
        layer.weight.weight_loader(layer.weight, weight)
    base_loader.process_weights_after_loading(model, mock.Mock(), DEVICE)
    assert [hasattr(layer.weight, "store") for layer in model] == [True, rank == 0]
    for layer, weight in zip(model, -weights, strict=True):
        layer.weight.weight_loader(layer.weight, weight)
        assert_right(layer(x)[0], x, weight.chunk(2)[rank])


def measure_differently_and_agree(rank):
    """Each rank has another favourite. Rank 1 loses at 2 tokens."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    from rocm_skinny.integrations.vllm.op import kinds

    tiles = [Tile("matrix", 16, 1, waves=waves, split=waves) for waves in (1, 2)]
    clock = Clock(pytest.MonkeyPatch())
    clock.ours = lambda k, _: (
        20 if rank == k.problem.tokens - 1 == 1 else 6 - (k.tile == tiles[rank])
    )
    calibrate.few_tiles = lambda *_: tiles
    database_of(DEVICE).exempt = False
    kinds.clear()
    finish_loading(build(ReplicatedLinear, 64, 16, bias=False))
    assert {entry.tile for entry in database_of(DEVICE).entries()} >= {tiles[rank]}
    (kind,) = kinds.values()
    assert kind.tiles == {(tokens, False): tiles[0] for tokens in range(1, 17) if tokens != 2}


def run_rank(rank, folder):
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    # vLLM's shared-memory all-reduce is in its CPU build only, so stay with gloo's.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
    os.environ["ROCM_SKINNY_CACHE"] = str(folder / f"cache {rank}")
    with distributed(folder / "store", rank, ranks=2):
        for scenario in run_an_mlp, pack_own_shards, measure_differently_and_agree:
            torch.manual_seed(0)
            scenario(rank)
        torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


@pytest.mark.interpreter
def test_two_ranks(tmp_path):
    """One pair of processes runs every scenario, since starting them takes most of the time."""
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
