"""The few CPU ops that let vLLM 0.36's standard wheel decode greedily without a GPU.

That wheel has no CPU kernels, so paged attention and the batch's bookkeeping are written here in
torch. The engine, scheduler, loader, model, linear layers and plugin loading remain vLLM's own.
"""

from unittest import mock

import torch
import vllm.triton_utils
from vllm import _cpu_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.platforms import current_platform

# Imported now, while vLLM still takes Triton to be absent.
from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: F401


def supply(function):
    assert hasattr(_cpu_ops, function.__name__), f"vLLM no longer has {function.__name__}"
    setattr(_cpu_ops, function.__name__, function)


def spans(values, starts):
    """(row, value, the row's tokens in the batch) for each request."""
    bounds = starts.tolist()
    return [(row, v, slice(*bounds[row : row + 2])) for row, v in enumerate(values.tolist())]


@supply
def prepare_prefill_inputs_cpu(ids, _next, requests, starts, tokens, prompt_length, done):
    for _, request, span in spans(requests, starts):
        if done[request] < prompt_length[request]:
            ids[span] = tokens[request, done[request] :][: len(ids[span])]


@supply
def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for row, request, span in spans(requests, starts):
        positions[span] = done[request] + torch.arange(len(positions[span]))
        lengths[row] = positions[span][-1] + 1


@supply
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_length, *_):
    for row, request, span in spans(requests, starts):
        if lengths[row] > prompt_length[request]:
            ids[span][-1] = last[request, 0]
    return starts[1 : len(requests) + 1].long() - 1


@supply
def post_update_cpu(requests, done, last, _bins, sampled, count, _rejected, starts, tokens, total):
    for row, request, span in spans(requests, starts):
        if count[row]:
            last[request] = tokens[request, total[request]] = sampled[row, 0]
            total[request] += 1
        done[request] += span.stop - span.start


@supply
def gather_block_table_cpu(table, out, requests, *_):
    out[: len(requests)] = table[requests.long()]


@supply
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block, _enabled, padding):
    slots.fill_(padding)
    for _, request, span in spans(requests, starts):
        slots[span] = table[request, positions[span] // block] * block + positions[span] % block


@supply
def gumbel_sample_cpu(logits, requests, temperature, *_):
    assert not temperature[requests.long()].any(), "only greedy sampling is supplied"
    return logits.argmax(-1)


@supply
def cpu_attn_get_scheduler_metadata(**_):
    return None


@supply
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    used, block = slots >= 0, key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[used] // block, :, slots[used] % block] = new[: len(used)][used]


@supply
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for row, length, span in spans(seq_lens, query_start_loc):
        key, value = (
            cache[block_table[row].long()].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        count = span.stop - span.start
        causal = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        output[span] = torch.nn.functional.scaled_dot_product_attention(
            query[span].transpose(0, 1), key, value, causal, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def _check_config(config, check=current_platform.check_and_update_config):
    mode = config.compilation_config.mode
    with mock.patch.object(vllm.triton_utils, "HAS_TRITON", True):
        check(config)
    # Compile as on a GPU, by ranges and with vLLM's cache, where the CPU platform would not.
    config.compilation_config.mode = mode
    config.compilation_config.compile_sizes = []


# This pass rewrites compiled ops that are absent here.
FixFunctionalizationPass.__call__ = lambda self, graph: None
torch.ops._C.init_cpu_memory_env = lambda nodes: None
# On x86 vLLM insists on triton-cpu. Take the runner that it uses on Arm, which needs none.
_platform = type(current_platform)
_platform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
_platform.check_and_update_config = staticmethod(_check_config)
