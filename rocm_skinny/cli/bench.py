"""`rocm-skinny bench`"""

from pathlib import Path
from typing import Annotated

import typer

from rocm_skinny.cli import inputs, machine
from rocm_skinny.cli.inputs import Dtype, Models, Ranks, Shapes
from rocm_skinny.cli.output import failing_on, print_libraries, print_table, say
from rocm_skinny.dispatch.table import Mode
from rocm_skinny.files import read_json, write_json
from rocm_skinny.kernels.problem import ELEMENT_BYTES
from rocm_skinny.tuning.results import Cell, Results, movement
from rocm_skinny.tuning.summary import Spread, library_speedups
from rocm_skinny.tuning.workload import Matmul, Workload

_TOKENS, _PADDINGS = "1,2,4,5,8,16,32,64", "0,128"
_PICTURES = ".png", ".svg", ".pdf"


def bench(
    shape: Shapes = None,
    model: Models = None,
    tensor_parallel: Ranks = 1,
    tokens: Annotated[
        list[str] | None, typer.Option(help="Token counts.", show_default=_TOKENS)
    ] = None,
    dtype: Dtype = "bfloat16",
    padding: Annotated[
        list[str] | None, typer.Option(help=inputs.PADDING_HELP, show_default=_PADDINGS)
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Also write the results to this file.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help=f"Also draw them: {', '.join(_PICTURES)}.")
    ] = None,
    compare: Annotated[
        Path | None,
        typer.Option(help="An earlier --json. Marks each time that moved by more than its noise."),
    ] = None,
) -> None:
    """Time the kernels beside the stock path on cold weights, in graphs and eagerly."""
    counts = inputs.parse_numbers(tokens or [_TOKENS], "--tokens", range(1, 10**6))
    workloads = inputs.parse_workloads(model or [], shape or [], tensor_parallel)
    problems = inputs.problems_of(workloads, counts, dtype, padding or [_PADDINGS])
    with failing_on():
        old = read_json(compare, Results) if compare else None
    machine.check_writable(json)
    if plot:
        _check_plot(plot)
    device = machine.measuring_device("bench")
    from rocm_skinny.tuning.bench import bench as measure

    with machine.failing_on_the_gpus_errors():
        results = measure(problems, device)
    print_results(results, workloads, old)
    with failing_on(OSError):
        if json:
            write_json(json, results)
        if plot:
            from rocm_skinny.tuning.plot import plot as draw

            draw(results, plot)


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PICTURES:
        raise typer.BadParameter(
            f"{str(path)!r} does not end in one of {', '.join(_PICTURES)}", param_hint="--plot"
        )
    machine.check_packages("--plot", "matplotlib")
    machine.check_writable(path)


def print_results(results: Results, workloads: list[Workload], old: Results | None) -> None:
    bandwidth, cells = results.bandwidth_gb_per_s, results.cells
    say(f"{results.stamp}\n{cells[0].problem.dtype}; measured bandwidth {bandwidth:.0f} GB/s")
    modes, earlier = list(cells[0].times), {c.problem: c for c in old.cells} if old else {}
    others = sorted({name for cell in cells for name in cell.libraries} - {results.library})
    print_table(
        f"Microseconds a call, {results.library} / ours. Rates and other libraries are chained",
        ["shape", "padding", "tokens", "kernel", *modes, "GB/s", "share", *others],
        (
            [
                *(
                    Matmul.of(cell.problem),
                    cell.problem.padding * ELEMENT_BYTES,
                    cell.problem.tokens,
                ),
                cell.kernel,
                *(_times(cell, mode, earlier.get(cell.problem)) for mode in modes),
                *(f"{cell.gb_per_s:.0f}", f"{cell.gb_per_s / bandwidth:.0%}"),
                *(
                    f"{cell.libraries[name]:.1f}" if name in cell.libraries else ""
                    for name in others
                ),
            ]
            for cell in cells
        ),
    )
    print_table(
        "Speed-up over stock: geometric mean (range), and of a model's whole step when spaced",
        ["shapes", "padding", "tokens", *modes, "step"],
        (row for workload in workloads for row in _summary_rows(workload, cells, modes)),
    )
    speedups = library_speedups((cell.libraries for cell in cells), results.library)
    print_libraries(speedups, results.library)
    if old:
        shared = sum(cell.problem in earlier for cell in cells)
        say(f"\nCompared {shared} of {len(cells)} cells with a run on {old.stamp}")


def _times(cell: Cell, mode: Mode, old: Cell | None) -> str:
    now = cell.times[mode]
    change = movement(now, old.times[mode]) if old and mode in old.times else None
    mark = f" ({change:+.0%} {'slower' if change > 0 else 'faster'})" if change else ""
    return f"{now.stock_us:.1f} / {now.ours_us:.1f}{mark}"


def _summary_rows(workload: Workload, cells: list[Cell], modes: list[Mode]) -> list[list[object]]:
    groups: dict[tuple[int, int], list[Cell]] = {}
    for cell in cells:
        if Matmul.of(cell.problem) in workload.calls:
            groups.setdefault((cell.problem.padding, cell.problem.tokens), []).append(cell)
    rows: list[list[object]] = []
    for (padding, tokens), some in sorted(groups.items()):
        spreads = [Spread.of(cell.times[mode].speedup for cell in some) for mode in modes]
        weighted = [
            (workload.calls[Matmul.of(cell.problem)], cell.times["spaced"]) for cell in some
        ]
        step = sum(n * t.stock_us for n, t in weighted) / sum(n * t.ours_us for n, t in weighted)
        label = [workload.name, padding * ELEMENT_BYTES, tokens]
        rows.append([*label, *spreads, f"{step:.2f}" if workload.is_model else ""])
    return rows
