"""Time a real vLLM engine with and without the plugin, on random weights of a model's shapes.

All engines start together on one GPU, and are then timed in turn, round by round.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from configs import FAMILIES, PROMPT_TOKENS, SCHEMES, config_of

from rocm_skinny import settings
from rocm_skinny.kernels.format import PACKED12

PREFILL_TOKENS = 2048
# Random weights accept no draft, so each token costs one whole step.
DRAFTED_TOKENS = 4
WARM_STEPS, TIMED_STEPS = 8, 64
MATMUL = re.compile(
    "^skinny_(?!rotary)|nvjet|gemm|gemv|splitK|wvSplitK|^Cijk_|machete|[mM]arlin|Gemm"
)
# Tells the workers to list each kernel's time.
BY_KERNEL = "COMPARE_VLLM_BY_KERNEL"
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


def write_config(parent: Path, model: str, scheme: str = "") -> str:
    quantisation = {"quantization_config": SCHEMES[scheme]} if scheme in SCHEMES else {}
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "config.json").write_text(json.dumps(config_of(model) | quantisation))
    return str(folder)


class Tracer:
    """Mixed into vLLM's worker, which has a process of its own."""

    def allocated(self) -> float:
        import torch

        return torch.cuda.memory_allocated() / 2**20

    def draw_normal_weights(self) -> None:
        """vLLM's dummy weights are uniform. Real ones have more escapes, and draw more power."""
        for parameter in self.get_model().parameters():  # type: ignore[attr-defined]
            if parameter.dim() == 2:
                parameter.data.normal_(std=0.02)

    def start_trace(self) -> None:
        from torch.profiler import ProfilerActivity, profile

        self.trace = profile(activities=[ProfilerActivity.CUDA])
        self.trace.start()

    def stop_trace(self) -> dict[str, float]:
        """Milliseconds in which the GPU was busy. Kernels that overlap count once."""
        self.trace.stop()
        by_name = BY_KERNEL in os.environ
        events = [event for event in self.trace.events() or [] if event.device_type.name == "CUDA"]
        totals, clock = dict.fromkeys(["GPU ms", "matmul ms", "our kernels", "kernels"], 0.0), 0.0
        for start, end, name in sorted(
            (e.time_range.start, e.time_range.end, e.name) for e in events
        ):
            busy = max(0, end - max(start, clock)) / 1e3
            clock = max(clock, end)
            totals["GPU ms"] += busy
            totals["matmul ms"] += busy if MATMUL.search(name) else 0
            totals["our kernels"] += name.startswith("skinny_")
            totals["kernels"] += 1
            if by_name:
                totals[f"us in {name[:60]}"] = totals.get(f"us in {name[:60]}", 0) + busy * 1e3
        return totals


class Engine:
    def __init__(self, model: str, folder: Path, most_sequences: int) -> None:
        from vllm import LLM

        model, _, drafter = model.partition("+")
        model, _, scheme = model.partition(":")
        self.llm = LLM(
            write_config(folder, model, scheme),
            speculative_config={
                "method": "draft_model",
                "model": write_config(folder, drafter),
                "num_speculative_tokens": DRAFTED_TOKENS,
            }
            if drafter
            else None,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_num_seqs=most_sequences,
            gpu_memory_utilization=0.05,  # only the start-up check, since the cache is sized below
            kv_cache_memory_bytes=max(1 << 30, most_sequences * (24 << 20)),
            worker_extension_cls=f"{Path(__file__).stem}.Tracer",
        )
        if scheme not in SCHEMES:
            self.llm.collective_rpc("draw_normal_weights")

    def generate(self, batch: int, new_tokens: int, prompt_tokens: int = PROMPT_TOKENS) -> float:
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        prompts = [{"prompt_token_ids": list(range(prompt_tokens))}] * batch
        start = time.perf_counter()
        self.llm.generate(prompts, sampling, use_tqdm=False)
        return (time.perf_counter() - start) * 1e3

    def prefill(self, prompt_tokens: int) -> dict[str, float]:
        return {"ms": statistics.median(self.generate(1, 1, prompt_tokens) for _ in range(5))}

    def decode(self, batch: int) -> dict[str, float]:
        """A long run less a short one leaves the decode steps alone."""
        long, short = (self.generate(batch, WARM_STEPS + steps) for steps in (2 * TIMED_STEPS, 0))
        return {"ms a step": (long - short) / (2 * TIMED_STEPS)}

    def memory(self, _: int) -> dict[str, float]:
        return {"MiB allocated": self.llm.collective_rpc("allocated")[0]}

    def trace(self, batch: int) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for steps, tally in (TIMED_STEPS // 2, totals.update), (0, totals.subtract):
            self.llm.collective_rpc("start_trace")
            self.generate(batch, WARM_STEPS + steps)
            tally(self.llm.collective_rpc("stop_trace")[0])
        return {f"{name} a step": total / (TIMED_STEPS // 2) for name, total in totals.items()}


def serve(pipe: Connection, model: str, switch: str, most_sequences: int) -> None:
    os.environ.update(OFFLINE | {settings.SWITCH: switch, settings.PACK: str(PACKED12 in model)})
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(model, Path(folder), most_sequences)
        while request := pipe.recv():
            pipe.send(getattr(engine, request[0])(request[1]))


def start(model: str, switch: str, most_sequences: int) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve, args=(theirs, model, switch, most_sequences)).start()
    theirs.close()
    return ours


def ask(pipe: Connection, *request: Any) -> dict[str, float]:
    pipe.send(request)
    return pipe.recv()


def report(model: str, arms: list[Connection], test: str, size: int, rounds: int) -> None:
    # Each goes first in turn, since the second finds the GPU hotter.
    orders = [(-1) ** index for index in range(rounds)]
    answers = [[ask(arm, test, size) for arm in arms[::order]][::order] for order in orders]
    for name in answers[0][0] | answers[0][1]:
        stock, ours = (statistics.median(pair[i].get(name, 0) for pair in answers) for i in (0, 1))
        ratio = f"{stock / ours:.3f}x" if stock and ours else ""
        print(f"{model:19} {test:8}{size:5} {name:19}{stock:9.3f}{ours:9.3f}  {ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [
        *FAMILIES,
        *(f"{model}:{scheme}" for model in FAMILIES for scheme in (*SCHEMES, PACKED12)),
        "qwen3-4b+qwen3-0.6b",
        "llama-3.1-8b+llama-3.2-1b",
    ]
    parser.add_argument("models", nargs="+", choices=models, metavar="MODEL[:SCHEME|+DRAFTER]")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 64])
    parser.add_argument("--traced", nargs="+", type=int, help="the batches to profile")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--by-kernel", action="store_true", help="list each kernel in the profile")
    args = parser.parse_args()
    os.environ.update({BY_KERNEL: "1"} if args.by_kernel else {})
    most = max(args.batches)
    once = functools.cache(start)  # a model and its packed form share their stock engine
    engines = {
        model: [once(model.removesuffix(f":{PACKED12}"), "0", most), once(model, "1", most)]
        for model in args.models
    }
    everyone = {arm for arms in engines.values() for arm in arms}
    try:
        for arm in everyone:
            ask(arm, "prefill", PREFILL_TOKENS)
        print(f"{'':53}{'stock':>9}{'ours':>9}")
        for model, arms in engines.items():
            for batch in args.batches:
                report(model, arms, "decode", batch, args.rounds)
            report(model, arms, "prefill", PREFILL_TOKENS, args.rounds)
            report(model, arms, "memory", 0, rounds=1)
        # Last, because a process that has been traced launches kernels more slowly.
        for model, arms in engines.items():
            for batch in args.traced or [min(args.batches)]:
                report(model, arms, "trace", batch, rounds=3)
    finally:
        for arm in everyone:
            with contextlib.suppress(BrokenPipeError):
                arm.send(None)


if __name__ == "__main__":
    main()
