"""`rocm-skinny bench`"""

import statistics
from typing import TYPE_CHECKING, Annotated

import typer

from rocm_skinny.cli.inputs import Dtype, check_environment, fail, parse_shape, parse_token_counts
from rocm_skinny.tuning.cases import MODELS, REFERENCE_SHAPES, Shape

if TYPE_CHECKING:
    from rocm_skinny.tuning.bench import Cell
    from rocm_skinny.tuning.timer import Mode

_MODES: "tuple[Mode, ...]" = "chained", "spaced", "eager"


def bench(
    shape: Annotated[
        list[str] | None, typer.Option(help="A weight as OUTxIN. May be repeated.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(help=f"The layers of: all, {', '.join(MODELS)}.")
    ] = None,
    tokens: Annotated[
        list[str] | None, typer.Option(help="Token counts.", show_default="1,2,4,5,8,16")
    ] = None,
    dtype: Dtype = Dtype.bfloat16,
) -> None:
    """Time the kernels beside the stock path on cold weights, in graphs and eagerly."""
    shapes = [parse_shape(text) for text in shape or []] + _model_shapes(model or [])
    token_counts = parse_token_counts(tokens or ["1,2,4,5,8,16"])
    check_environment("torch", "triton")
    import torch
    from rich.progress import track

    from rocm_skinny.kernels.build import INTERPRETED
    from rocm_skinny.tuning import bench as benchmark

    if INTERPRETED or not torch.cuda.is_available():
        fail("bench needs a GPU that torch can see, and TRITON_INTERPRET unset")
    shapes = list(dict.fromkeys(shapes or REFERENCE_SHAPES))
    run = benchmark.bench(shapes, token_counts, getattr(torch, dtype.value), _MODES)
    try:
        cells = list(track(run, "Timing", len(shapes) * len(token_counts), transient=True))
    except (ArithmeticError, torch.OutOfMemoryError) as error:
        fail(str(error))
    typer.echo(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {dtype.value}")
    print_cells(cells)


def _model_shapes(names: list[str]) -> list[Shape]:
    names = [name.lower() for name in names]
    if unknown := set(names) - {"all", *MODELS}:
        raise typer.BadParameter(
            f"{min(unknown)!r} is not one of all, {', '.join(MODELS)}", param_hint="--model"
        )
    return [
        shape for name in (MODELS if "all" in names else names) for shape in MODELS[name].shapes()
    ]


def print_cells(cells: "list[Cell]") -> None:
    from rich.console import Console
    from rich.table import Table

    times = Table("shape", "tokens", "kernel", *_MODES, box=None)
    for cell in cells:
        pairs = [f"{cell.stock_us[mode]:.1f} / {cell.ours_us[mode]:.1f}" for mode in _MODES]
        times.add_row("{}x{}".format(*cell.shape), str(cell.tokens), cell.kernel, *pairs)
    summary = Table("tokens", *_MODES, box=None)
    for tokens in sorted({cell.tokens for cell in cells}):
        columns = [[c.speedup(mode) for c in cells if c.tokens == tokens] for mode in _MODES]
        means = [f"{statistics.geometric_mean(c):.2f} ({min(c):.2f}-{max(c):.2f})" for c in columns]
        summary.add_row(str(tokens), *means)
    console = Console()
    console.print("\nMicroseconds a call, stock / ours", times)
    console.print("\nSpeed-up over stock: geometric mean (range)", summary)
