"""`rocm-skinny explain`"""

import dataclasses
import json
import re
from typing import Annotated

import typer

from rocm_skinny import settings
from rocm_skinny.arch import ARCHITECTURES, Gpu, detect, plain_name
from rocm_skinny.cli.inputs import Dtype, WeightFormat, parse_shape
from rocm_skinny.cli.machine import check_environment
from rocm_skinny.cli.output import fail, say
from rocm_skinny.dispatch.plan import Plan, expected_plan
from rocm_skinny.kernels.format import DENSE
from rocm_skinny.kernels.problem import Problem


def explain(
    shape: Annotated[str, typer.Option(help="The weight, as OUTxIN.")],
    tokens: Annotated[int, typer.Option(min=0)] = 1,
    arch: Annotated[
        str | None, typer.Option(help="Such as gfx1151 or sm90.", show_default="this machine's")
    ] = None,
    compute_units: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="As torch counts them: on RDNA, half the CUs.",
            show_default="a common part's",
        ),
    ] = None,
    dtype: Dtype = "bfloat16",
    form: WeightFormat = DENSE,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a matmul's plan on this GPU, or the tile that another would race first, and why."""
    problem = Problem(tokens, *parse_shape(shape), dtype, format=form)
    gpu = _local_gpu() if arch is None else _named_gpu(arch)
    if compute_units:
        gpu = dataclasses.replace(gpu, compute_units=compute_units)
    local = arch is None and not compute_units
    plan = (local and _measured_here(problem, gpu)) or expected_plan(problem, gpu)
    tile = dataclasses.asdict(plan.tile) if plan.tile else None
    facts = {"kernel": plan.kernel, "reason": plan.reason, "tile": tile}
    if as_json:
        say(json.dumps({"arch": gpu.arch_name, "compute_units": gpu.compute_units, **facts}))
        return
    units = f", {gpu.compute_units} compute units" if gpu.compute_units else ""
    say(f"gpu:    {gpu.arch_name}{units}\nkernel: {plan.kernel}\nreason: {plan.reason}")
    if tile:
        say("tile:   " + ", ".join(f"{k} {v}" for k, v in tile.items() if k != "body"))


def _measured_here(problem: Problem, gpu: Gpu) -> Plan | None:
    import torch

    from rocm_skinny.calibration.rivals import torch_rival
    from rocm_skinny.dispatch.database import database_of

    if not settings.enabled():
        return Plan(None, settings.SWITCHED_OFF)
    if gpu.refusal:
        return None
    rival = torch_rival(problem)
    database = database_of(torch.device("cuda", torch.cuda.current_device()))
    return database.plan(problem, rival.name, rival.modes)


def _named_gpu(text: str) -> Gpu:
    # NVIDIA's compiler calls the same GPU sm_90a.
    if not (match := re.fullmatch(r"(gfx\d[\da-f]+|sm\d+)[af]?", plain_name(text))):
        raise typer.BadParameter(
            f"{text!r} is not an architecture such as gfx1151 or sm90", param_hint="--arch"
        )
    name = match[1]
    return Gpu(name, ARCHITECTURES[name].usual_compute_units if name in ARCHITECTURES else 0)


def _local_gpu() -> Gpu:
    check_environment("explain")
    import torch

    if not torch.cuda.is_available():
        fail("torch sees no GPU here; name one, as in --arch gfx1151")
    return detect(torch.cuda.current_device())
