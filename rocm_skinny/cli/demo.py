"""`rocm-skinny demo`"""

from typing import Annotated

import typer

from rocm_skinny import settings
from rocm_skinny.cli.inputs import Dtype
from rocm_skinny.cli.machine import check_environment, failing_on_the_gpus_errors
from rocm_skinny.cli.output import fail, failing_on, say
from rocm_skinny.tuning.checkpoint import read_shapes, weight_files

GPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"A hub name or a folder. By default {GPU_MODEL} on a GPU, "
            "and a tiny built-in model without one."
        ),
    ] = None,
    prompt: str = "Why is the sky blue?",
    new_tokens: Annotated[
        int | None, typer.Option(min=2, max=4096, show_default="64, or 8 without a GPU")
    ] = None,
    dtype: Dtype = "bfloat16",
) -> None:
    """Generate with and without the kernels, and print how well and how fast they agree."""
    if not prompt:
        raise typer.BadParameter("the prompt is empty", param_hint="--prompt")
    check_environment("demo", "transformers")
    import torch

    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        settings.use_interpreter()
    device, name = ("cuda", model or GPU_MODEL) if on_gpu else ("cpu", model or None)
    if name:
        with failing_on():  # transformers would take a pickle instead, and names no damaged file
            read_shapes(weight_files(name))
    from rocm_skinny.integrations import transformers as integration

    try:
        network, prompt_ids, decode = integration.load(name, prompt, getattr(torch, dtype))
    except Exception as error:  # transformers' errors share no base class
        fail(f"cannot load {name or 'the prompt'}: {error}")
    if not prompt_ids.numel():
        fail(f"the tokenizer of {name} makes no token of {prompt!r}")
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, through Triton's interpreter"
    say(f"{name or 'A tiny model with random weights'} on {where}")
    count = new_tokens or (64 if on_gpu else 8)
    with failing_on_the_gpus_errors():
        result = integration.compare(network.to(device), prompt_ids.to(device), count)

    say(result.report)
    for plan, layers in result.plans.most_common():
        say(f"  at one token, {layers} take {plan}")
    say(f"\nstock:       {decode(result.stock_tokens)!r}")
    say(f"rocm_skinny: {decode(result.our_tokens)!r}\n")
    say(
        f"Agreement: on the same text, the same next token at {result.same_choices} of {count} "
        f"steps; logits differ by at most {result.logit_difference:.3g} in {result.logit_range:.3g}"
    )
    say(
        f"Speed: stock {count / result.stock_seconds:.1f} tokens/s, "
        f"rocm_skinny {count / result.our_seconds:.1f} tokens/s, "
        f"{result.stock_seconds / result.our_seconds:.2f}x"
    )
    if on_gpu:
        say("Python limits an eager model this way. `rocm-skinny bench` times the kernels.")
    else:
        say("The interpreter shows that the kernels are right, not how fast they are.")
