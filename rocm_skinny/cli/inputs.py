"""What the commands accept from the user and need from the machine."""

import contextlib
import enum
import importlib.util
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from rocm_skinny import settings
from rocm_skinny.dispatch.table import read_named_table
from rocm_skinny.files import FileError
from rocm_skinny.kernels.format import DENSE, PACKED12, format_of
from rocm_skinny.kernels.problem import ELEMENT_BYTES, MAX_FEATURES, Problem
from rocm_skinny.tuning.cases import DEFAULT_SETS, MODELS, SHAPE_SETS
from rocm_skinny.tuning.checkpoint import read_workloads
from rocm_skinny.tuning.workload import Shape, Workload, matmuls, model_workloads

if TYPE_CHECKING:
    import torch

MAX_SHAPES = 256


class Dtype(str, enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"


Models = Annotated[
    list[str] | None,
    typer.Option(
        help="A hub name, a folder, a safetensors file, a config, or one of: "
        f"all, {', '.join([*SHAPE_SETS, *MODELS])}. May be repeated.",
        show_default=" and ".join(DEFAULT_SETS),
    ),
]
Shapes = Annotated[list[str] | None, typer.Option(help="A weight as OUTxIN. May be repeated.")]
Ranks = Annotated[
    int, typer.Option(min=1, max=1024, help="Take one rank's shard of each model's layers.")
]
WeightFormat = Annotated[
    str,
    typer.Option("--format", help="How the weight is stored, such as int4-g128 or fp8-f32."),
]
PADDING_HELP = "Bytes after each weight row. On gfx11, vLLM 0.36 adds 128 to some."


def fail(message: str) -> NoReturn:
    typer.echo(f"rocm-skinny: {message}", err=True)
    raise typer.Exit(1)


@contextlib.contextmanager
def failing_on(*errors: type[BaseException]) -> Iterator[None]:
    """Turn these, and errors in the user's files, into a message."""
    expected: tuple[type[BaseException], ...] = FileError, *errors
    try:
        yield
    except expected as error:
        fail(str(error))


def missing_packages(*packages: str) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def check_environment(*packages: str) -> None:
    """Stop with a message if a package is missing or a setting means nothing."""
    if missing := missing_packages(*packages):
        fail(f"this command needs {' and '.join(missing)}; install the build for your GPU")
    with failing_on(settings.SettingError):
        settings.enabled()
        read_named_table()


def check_writable(path: Path | None) -> None:
    """Before minutes of measuring, not after."""
    if path is None:
        return
    try:
        is_folder = stat.S_ISDIR(path.stat().st_mode)
    except FileNotFoundError:
        is_folder = False
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    if is_folder or not os.access(path if path.exists() else path.parent, os.W_OK):
        fail(f"cannot write {path}: it is a folder, or its folder is missing or read-only")


def measuring_device(command: str) -> "torch.device":
    check_environment("torch", "triton")
    import torch

    from rocm_skinny.arch import detect
    from rocm_skinny.kernels.build import INTERPRETED

    if INTERPRETED or not torch.cuda.is_available():
        fail(f"{command} needs a GPU that torch can see, and TRITON_INTERPRET unset")
    if reason := detect(torch.cuda.current_device()).refusal:
        fail(reason)
    return torch.device("cuda", torch.cuda.current_device())


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(
        r"\s*([1-9]\d{0,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*([1-9]\d{0,9})\s*", text
    )
    if match is None:
        raise typer.BadParameter(
            f"{text!r} is not OUTxIN, such as 4096x14336", param_hint="--shape"
        )
    return int(match[1]), int(match[2])


def parse_format(text: str) -> str:
    if (label := text.strip().lower()) in (DENSE, PACKED12):
        return label
    try:
        return format_of(label).label
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--format") from None


def parse_numbers(texts: list[str], option: str, allowed: range) -> list[int]:
    parts = [part for text in texts for part in text.replace(",", " ").split()]
    if not parts or not all(re.fullmatch(r"\d{1,9}", p) and int(p) in allowed for p in parts):
        kind = "numbers" if allowed.step == 1 else f"multiples of {allowed.step}"
        raise typer.BadParameter(
            f"{' '.join(texts)!r} is not a list of {kind} from {allowed[0]} to {allowed[-1]}",
            param_hint=option,
        )
    return list(dict.fromkeys(map(int, parts)))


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
            f"{name!r} is not a path, a hub name such as Qwen/Qwen3-8B, "
            f"or one of all, {', '.join([*SHAPE_SETS, *MODELS])}",
            param_hint="--model",
        )
    return read_workloads(name, ranks)


def problems_of(
    workloads: list[Workload],
    token_counts: list[int],
    dtype: Dtype,
    paddings: list[str],
    form: str = DENSE,
) -> list[Problem]:
    """With those of one weight next to each other."""
    paddings_bytes = parse_numbers(paddings, "--padding", range(0, 4097, 16))
    unit = ELEMENT_BYTES if form == DENSE else 1
    return [
        Problem(tokens, *m.shape, dtype.value, m.has_bias, padding=padding // unit, format=form)
        for m in matmuls(workloads)
        for padding in (paddings_bytes if m.out_features > 1 else [0])
        for tokens in token_counts
    ]
