"""The options that commands share, read as people type them."""

import os
import re
from typing import Annotated

import typer

from rocm_skinny.cli.output import fail
from rocm_skinny.files import FileError
from rocm_skinny.kernels.format import DENSE, PACKED12, format_of
from rocm_skinny.kernels.problem import DTYPES, ELEMENT_BYTES, MAX_FEATURES, Problem
from rocm_skinny.tuning.cases import DEFAULT_SETS, MODELS, SHAPE_SETS
from rocm_skinny.tuning.checkpoint import read_workloads
from rocm_skinny.tuning.workload import MAX_SHAPES, Shape, Workload, matmuls, model_workloads

PADDING_HELP = "Bytes after each weight row. On gfx11, vLLM 0.36 adds 128 to some."
_PRESETS = ", ".join(["all", *SHAPE_SETS, *MODELS])
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def _parse_dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    if (dtype := _SHORT_DTYPES.get(name, name)) not in DTYPES:
        raise typer.BadParameter(f"{text!r} is neither {' nor '.join(DTYPES)}")
    return dtype


def _parse_format(text: str) -> str:
    if (label := text.strip().lower()) in (DENSE, PACKED12):
        return label
    try:
        return format_of(label).label
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Models = Annotated[
    list[str] | None,
    typer.Option(
        help=f"A hub name, a folder, a safetensors file, a config, or one of: {_PRESETS}. "
        "May be repeated.",
        show_default=" and ".join(DEFAULT_SETS),
    ),
]
Shapes = Annotated[list[str] | None, typer.Option(help="A weight as OUTxIN. May be repeated.")]
Ranks = Annotated[
    int, typer.Option(min=1, max=1024, help="Take one rank's shard of each model's layers.")
]
Dtype = Annotated[str, typer.Option(callback=_parse_dtype, help=f"{' or '.join(DTYPES)}.")]
WeightFormat = Annotated[
    str,
    typer.Option(
        "--format",
        callback=_parse_format,
        help="How the weight is stored, such as int4-g128 or fp8-f32.",
    ),
]


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(
        r"\s*([1-9]\d{0,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*([1-9]\d{0,9})\s*", text
    )
    if match is None:
        raise typer.BadParameter(
            f"{text!r} is not OUTxIN, such as 4096x14336", param_hint="--shape"
        )
    return int(match[1]), int(match[2])


def parse_numbers(texts: list[str], option: str, allowed: range) -> list[int]:
    parts = [part for text in texts for part in text.replace(",", " ").split()]
    # No leading zero, since 2,048 does not mean 2 and 48.
    numbers = [int(part) for part in parts if re.fullmatch(r"0|[1-9]\d{0,8}", part)]
    if not parts or len(numbers) < len(parts) or not all(n in allowed for n in numbers):
        kind = "numbers" if allowed.step == 1 else f"multiples of {allowed.step}"
        raise typer.BadParameter(
            f"{' '.join(texts)!r} is not a list of {kind} from {allowed[0]} to {allowed[-1]}",
            param_hint=option,
        )
    return list(dict.fromkeys(numbers))


def parse_workloads(models: list[str], shapes: list[str], ranks: int) -> list[Workload]:
    workloads = [Workload.of_shapes("shapes", map(parse_shape, shapes))] if shapes else []
    for name in models if models or shapes else DEFAULT_SETS:
        try:
            workloads += _workloads(name.strip(), ranks)
        except ValueError as error:
            fail(str(error) if isinstance(error, FileError) else f"{name}: {error}")
    if ranks > 1 and not any(workload.is_model for workload in workloads):
        raise typer.BadParameter("only a model can be sharded", param_hint="--tensor-parallel")
    if len(every := matmuls(workloads)) > MAX_SHAPES:
        fail(f"{len(every)} shapes are more than the limit of {MAX_SHAPES}")
    if huge := [matmul for matmul in every if max(matmul.shape) > MAX_FEATURES]:
        fail(f"{huge[0]} has a side above the limit of {MAX_FEATURES}")
    return workloads


def _workloads(name: str, ranks: int) -> list[Workload]:
    preset = name.lower()
    if preset == "all":
        return [workload for model in MODELS for workload in _workloads(model, ranks)]
    if preset in SHAPE_SETS:
        return [Workload.of_shapes(preset, SHAPE_SETS[preset])]
    if preset in MODELS:
        return model_workloads(preset, MODELS[preset].tensors(), ranks, MODELS[preset].head_dim)
    if "/" not in name and not os.path.exists(name):
        raise typer.BadParameter(
            f"{name!r} is not a path, a hub name such as Qwen/Qwen3-8B, or one of {_PRESETS}",
            param_hint="--model",
        )
    return read_workloads(name, ranks)


def problems_of(
    workloads: list[Workload],
    token_counts: list[int],
    dtype: str,
    paddings: list[str],
    form: str = DENSE,
) -> list[Problem]:
    """With those of one weight next to each other."""
    paddings_bytes = parse_numbers(paddings, "--padding", range(0, 4097, 16))
    unit = ELEMENT_BYTES if form == DENSE else 1
    return [
        Problem(tokens, *m.shape, dtype, m.has_bias, padding=padding // unit, format=form)
        for m in matmuls(workloads)
        for padding in (paddings_bytes if m.out_features > 1 else [0])
        for tokens in token_counts
    ]
