"""Decode in a real vLLM engine: `python -m ...engine RESULT.json MODEL OPTIONS_JSON [ACTION ...]`.

After the start and after each action, it records logprobs and how often our kernels ran.
"""

import contextlib
import json
import os
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

# Asking the CUDA runtime would stop vLLM from forking its engine.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
ON_GPU = torch.cuda.is_available()
STEPS = 4
BATCHES = 1, 3, 5
if not ON_GPU:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", USE_HUB_KERNELS="0")
    from tests.integrations.vllm import cpu_engine  # noqa: F401
    from tests.interpreter import patch_once_for_each_launch

    patch_once_for_each_launch()

from rocm_skinny.dispatch.table import Entry  # noqa: E402

# The races run, but the tests count kernels and share the GPU, so they fix who wins.
Entry.wins = lambda entry, modes: entry.problem.is_always_raced


class Probe:
    """Mixed into each of vLLM's workers."""

    def start_counting(self):
        from rocm_skinny.integrations.vllm import op, quantised_op, rotary_op
        from rocm_skinny.kernels import launcher
        from tests.support import kernels_run

        self.counting = contextlib.ExitStack()
        enter, launch = self.counting.enter_context, launcher.Launch.__call__
        self.calls = enter(
            mock.patch.object(launcher.Launch, "__call__", autospec=True, side_effect=launch)
        )
        self.builds = enter(mock.patch.object(launcher, "build", side_effect=launcher.build))
        self.fallbacks = enter(mock.patch.object(op, "_stock", side_effect=op._stock))
        enter(mock.patch.object(quantised_op, "_stock", side_effect=quantised_op._stock))
        self.quantised_fallbacks = quantised_op._stock
        self.rotations = enter(mock.patch.object(rotary_op, "rotate", side_effect=rotary_op.rotate))
        self.kernels = enter(kernels_run()) if ON_GPU else None

    def stop_counting(self):
        self.counting.close()
        return {
            "from_python": self.calls.call_count,
            "kernels": len(self.kernels) if ON_GPU else self.calls.call_count,
            "names": Counter(self.kernels or ["skinny_rotary"] * self.rotations.call_count),
            "fused": Counter(call.args[0].problem.fusion for call in self.calls.call_args_list),
            "fallbacks": self.fallbacks.call_count + self.quantised_fallbacks.call_count,
            "builds": self.builds.call_count,
            "allocated": torch.cuda.memory_allocated() if ON_GPU else 0,
        }

    def halve_weights(self):
        for parameter in self.get_model().parameters():
            parameter.data /= 2


def decode(llm, batch, lora):
    from vllm import SamplingParams

    # 17 tokens, so that the prefill is the stock path's.
    prompts = [{"prompt_token_ids": list(range(i, i + 17))} for i in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=STEPS, logprobs=5, ignore_eos=True)
    llm.collective_rpc("start_counting")
    results = llm.generate(prompts, sampling, use_tqdm=False, lora_request=lora)
    outputs = [result.outputs[0] for result in results]
    return {
        "ranks": llm.collective_rpc("stop_counting"),
        "tokens": [list(output.token_ids) for output in outputs],
        "logprobs": [
            sorted(entry.logprob for entry in step.values())
            for output in outputs
            for step in output.logprobs
        ],
    }


def rotate_as_on_a_gpu():
    from rocm_skinny.integrations.vllm import op, rotary_op

    rotary_op.prepare = lambda layer: op.rotated_heads.add((layer.params_dtype, layer.head_size))


def main(result, model, options, *actions):
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    defaults = {
        "skip_tokenizer_init": True,
        "max_num_seqs": 8,
        "enable_prefix_caching": False,
        "gpu_memory_utilization": 0.02,
        "kv_cache_memory_bytes": 2**26,
        "worker_extension_cls": f"{__spec__.name}.Probe",
    }
    if ON_GPU:  # so that the longer prefills run outside any captured graph
        defaults["compilation_config"] = {"max_cudagraph_capture_size": 16}
    else:
        defaults["kernel_config"] = {"enable_jit_warmup": False}
        defaults["compilation_config"] = {"custom_ops": ["none"]}
        defaults["distributed_executor_backend"] = "uni"
        rotate_as_on_a_gpu()
    llm = LLM(model, **defaults | json.loads(options))
    records = {"start": [decode(llm, batch, None) for batch in BATCHES]}
    for action in actions:
        lora = LoRARequest("adapter", 1, f"{model}/adapter") if action == "lora" else None
        if action == "sleep":
            llm.sleep(level=1)
            llm.wake_up()
        if action == "reload":
            llm.collective_rpc("halve_weights")
            llm.collective_rpc("reload_weights")
        records[action] = [decode(llm, batch, lora) for batch in BATCHES]
    Path(result).write_text(json.dumps(records))


if __name__ == "__main__":
    # Workers look the probe up under the module's real name.
    sys.modules[__spec__.name] = sys.modules[__name__]
    main(*sys.argv[1:])
