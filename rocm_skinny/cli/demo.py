"""`rocm-skinny demo`"""

from typing import Annotated

import typer

from rocm_skinny import settings
from rocm_skinny.cli.inputs import Dtype, check_environment, fail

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
    dtype: Dtype = Dtype.bfloat16,
) -> None:
    """Generate with and without the kernels, and print how well and how fast they agree."""
    if not prompt:
        raise typer.BadParameter("the prompt is empty", param_hint="--prompt")
    check_environment("torch", "triton", "transformers")
    import torch

    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        settings.use_interpreter()
    from rocm_skinny.integrations import transformers as integration

    device, name = ("cuda", model or GPU_MODEL) if on_gpu else ("cpu", model)
    try:
        network, prompt_ids, decode = integration.load(name, prompt, getattr(torch, dtype.value))
    except (OSError, ValueError) as error:
        fail(f"cannot load {name}: {error}")
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, through Triton's interpreter"
    typer.echo(f"{name or 'A tiny model with random weights'} on {where}")
    count = new_tokens or (64 if on_gpu else 8)
    result = integration.compare(network.to(device), prompt_ids.to(device), count)

    typer.echo(result.report)
    for plan, layers in result.plans.most_common():
        typer.echo(f"  at one token, {layers} take {plan}")
    typer.echo(f"\nstock:       {decode(result.stock_tokens)!r}")
    typer.echo(f"rocm_skinny: {decode(result.our_tokens)!r}\n")
    typer.echo(
        f"Agreement: on the same text, the same next token at {result.same_choices} of {count} "
        f"steps; logits differ by at most {result.logit_difference:.3g} in {result.logit_range:.3g}"
    )
    typer.echo(
        f"Speed: stock {count / result.stock_seconds:.1f} tokens/s, "
        f"rocm_skinny {count / result.our_seconds:.1f} tokens/s, "
        f"{result.stock_seconds / result.our_seconds:.2f}x"
    )
    if on_gpu:
        typer.echo("Python limits an eager model this way. `rocm-skinny bench` times the kernels.")
    else:
        typer.echo("The interpreter shows that the kernels are right, not how fast they are.")
