"""Two ranks over gloo, each with its shard of an MLP or its own calibration."""

import os

import pytest
import torch
import torch.nn.functional as F

from rocm_skinny import Tile
from rocm_skinny.calibration import calibrate
from rocm_skinny.dispatch.database import database_of
from tests.clock import Clock
from tests.integrations.vllm.layers import build, distributed, finish_loading
from tests.support import DEVICE, assert_right, randn, small_integers


def run_rank(rank, store):
    from unittest import mock

    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    from rocm_skinny.kernels.launcher import Launch

    # vLLM's shared-memory all-reduce is in its CPU build only, so stay with gloo's.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
    torch.manual_seed(0)
    with distributed(store, rank, ranks=2):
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
        with mock.patch.object(
            Launch, "__call__", autospec=True, side_effect=Launch.__call__
        ) as spy:
            for layer in layers:
                out = layer(out)[0]
    assert torch.equal(out, expected)
    problems = [call.args[0].problem for call in spy.call_args_list]
    shards = [(p.out_features, p.in_features, p.has_bias) for p in problems]
    assert shards == [(16, 16, True), (16, 16, rank == 0)]


@pytest.mark.interpreter
def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


def pack_rank(rank, store):
    """Only rank 0's shard of the second layer can be packed."""
    from unittest import mock

    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.model_executor.model_loader import base_loader

    os.environ["ROCM_SKINNY_PACK"] = "1"
    torch.manual_seed(0)
    weights, x = randn(2, 32, 64), randn(3, 64)
    weights[1, 16:, ::2] = 0
    with distributed(store, rank, ranks=2):
        model = torch.nn.Sequential(*(build(ColumnParallelLinear, 64, 32, False) for _ in weights))
        for layer, weight in zip(model, weights, strict=True):
            layer.weight.weight_loader(layer.weight, weight)
        base_loader.process_weights_after_loading(model, mock.Mock(), DEVICE)
        assert [hasattr(layer.weight, "store") for layer in model] == [True, rank == 0]
        for layer, weight in zip(model, -weights, strict=True):
            layer.weight.weight_loader(layer.weight, weight)
            assert_right(layer(x)[0], x, weight.chunk(2)[rank])


@pytest.mark.interpreter
def test_two_ranks_pack_their_own_shards(tmp_path):
    torch.multiprocessing.spawn(pack_rank, (tmp_path / "store",), nprocs=2)


def calibrate_rank(rank, folder):
    """Each rank has a cache of its own and another favourite. Rank 1 loses at 2 tokens."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    os.environ["ROCM_SKINNY_CACHE"] = str(folder / f"cache {rank}")
    tiles = [Tile("matrix", 16, 1, waves=waves, split=waves) for waves in (1, 2)]
    clock = Clock(pytest.MonkeyPatch())
    clock.ours = lambda k, _: (
        20 if rank == k.problem.tokens - 1 == 1 else 6 - (k.tile == tiles[rank])
    )
    calibrate.few_tiles = lambda *_: tiles
    database_of(DEVICE).exempt = False
    with distributed(folder / "store", rank, ranks=2):
        from rocm_skinny.integrations.vllm.op import kinds

        finish_loading(build(ReplicatedLinear, 64, 16, bias=False))
    assert {entry.tile for entry in database_of(DEVICE).entries()} >= {tiles[rank]}
    (kind,) = kinds.values()
    assert kind.tiles == {(tokens, False): tiles[0] for tokens in range(1, 17) if tokens != 2}


@pytest.mark.interpreter
def test_ranks_that_measure_differently_end_with_the_same_tiles(tmp_path):
    torch.multiprocessing.spawn(calibrate_rank, (tmp_path,), nprocs=2)
