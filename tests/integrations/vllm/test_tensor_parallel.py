"""Two ranks over gloo, each with its shard of an MLP."""

import pytest
import torch
import torch.nn.functional as F

from tests.integrations.vllm.layers import build, distributed, finish_loading
from tests.support import small_integers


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
