"""Time transformers' `generate` with and without `patch`, on random weights of a model's shapes."""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
from configs import FAMILIES, PROMPT_TOKENS, config_of
from transformers import AutoConfig, AutoModelForCausalLM

import rocm_skinny

SHORT, LONG = 4, 36


def arms_of(name: str) -> dict[str, Any]:
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_of(name))).eval()
    arms = {"stock": stock, "unfused": copy.deepcopy(stock), "fused": copy.deepcopy(stock)}
    for arm in "unfused", "fused":
        start = time.perf_counter()
        rocm_skinny.patch(arms[arm], fuse=arm == "fused")
        print(f"{name}: patch, {arm}, took {time.perf_counter() - start:.1f} s", flush=True)
    return arms


def generate(model: Any, batch: int, new_tokens: int, compiled: bool) -> float:
    """With a static cache, `generate` compiles the decode step and replays it as a graph."""
    prompt = torch.arange(PROMPT_TOKENS, device="cuda").repeat(batch, 1)
    options = {"cache_implementation": "static"} if compiled else {}
    start = time.perf_counter()
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=new_tokens,
        pad_token_id=0,
        **options,
    )
    torch.cuda.synchronize()
    assert output.shape[1] == PROMPT_TOKENS + new_tokens, "the model ended its text"
    return (time.perf_counter() - start) * 1e3


def report(name: str, arms: dict[str, Any], batch: int, compiled: bool, rounds: int) -> None:
    """A long run less a short one leaves the decode steps alone."""
    times: dict[str, list[float]] = {arm: [] for arm in arms}
    for _ in range(rounds):
        for arm, model in arms.items():
            long, short = (generate(model, batch, tokens, compiled) for tokens in (LONG, SHORT))
            times[arm].append((long - short) / (LONG - SHORT))
    medians = {arm: statistics.median(some) for arm, some in times.items()}
    cells = (f"{arm} {ms:.3f} ({medians['stock'] / ms:.2f}x)" for arm, ms in medians.items())
    mode = "compiled" if compiled else "eager"
    print(f"{name}, {mode}, batch {batch}, ms a step:", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=FAMILIES)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--arms", nargs="+", default=["unfused", "fused"], help="beside stock")
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    arms = {k: model for k, model in arms_of(args.model).items() if k in ("stock", *args.arms)}
    for batch in args.batches:
        for model in arms.values():
            for tokens in LONG, SHORT:
                generate(model, batch, tokens, args.compiled)
        report(args.model, arms, batch, args.compiled, args.rounds)


if __name__ == "__main__":
    main()
