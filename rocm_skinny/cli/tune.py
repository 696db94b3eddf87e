"""`rocm-skinny tune`"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from rocm_skinny.cli import inputs, machine
from rocm_skinny.cli.inputs import Dtype, Models, Ranks, Shapes, WeightFormat
from rocm_skinny.cli.output import fail, print_libraries, print_table, say
from rocm_skinny.dispatch.plan import refusal
from rocm_skinny.dispatch.table import GRAPH_TIMES, Entry, problems_to_measure, steps_of
from rocm_skinny.kernels.format import DENSE
from rocm_skinny.kernels.tile import WAVE_MAX_TOKENS
from rocm_skinny.settings import TABLE
from rocm_skinny.tuning import summary
from rocm_skinny.tuning.workload import Workload


def tune(
    models: Annotated[
        list[str] | None, typer.Argument(help="As --model.", show_default=False)
    ] = None,
    model: Models = None,
    shape: Shapes = None,
    tensor_parallel: Ranks = 1,
    tokens: Annotated[
        list[str] | None, typer.Option(help="Token counts.", show_default="all that a kernel takes")
    ] = None,
    dtype: Dtype = "bfloat16",
    form: WeightFormat = DENSE,
    padding: Annotated[
        list[str] | None, typer.Option(help=inputs.PADDING_HELP, show_default="0")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            help="The file to write. What it already holds is kept and not timed again.",
            show_default="ARCH-GPU.json",
        ),
    ] = None,
) -> None:
    """Sweep every tile, use the winners from now on, and write a file that you can contribute."""
    counts = list(steps_of(form))
    if tokens:
        counts = inputs.parse_numbers(tokens, "--tokens", range(1, counts[-1] + 1))
    names = [*(models or []), *(model or [])]
    workloads = inputs.parse_workloads(names, shape or [], tensor_parallel)
    problems = problems_to_measure(
        inputs.problems_of(workloads, counts, dtype, padding or ["0"], form)
    )
    machine.check_writable(output)
    device = machine.measuring_device("tune")
    from rocm_skinny.dispatch.database import database_of
    from rocm_skinny.tuning.tune import tune as sweep

    database = database_of(device)
    path = output or Path(f"{database.stamp.slug}.json")
    reason = refusal(problems[0], database.gpu)
    if not (problems := [problem for problem in problems if not refusal(problem, database.gpu)]):
        fail(str(reason))
    for ending in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(ending) == signal.SIG_DFL:  # nohup has the second ignored
            signal.signal(ending, signal.default_int_handler)
    try:
        with machine.failing_on_the_gpus_errors():
            entries = sweep(problems, device, path)
    except KeyboardInterrupt:
        fail(f"interrupted. {path} has what was measured; the same command goes on from it")
    if not entries:
        fail("no tile could be timed. Is the GPU busy? `rocm-skinny doctor` checks the rest")
    say(database.stamp)
    print_sweep(entries, workloads)
    say(f"\nWrote {path}")
    with database.cache.locked():
        if not database.cache.save():
            fail(f"the cache cannot be written; to use the winners, set {TABLE} to that file")
    say(f"The winners are in {database.cache.path}, and are used from the next start")
    if missed := len(problems) - len(entries):
        fail(
            f"{missed} of {len(problems)} problems had no usable tile, or the GPU was busy; "
            "the same command tries them again"
        )


def print_sweep(entries: list[Entry], workloads: list[Workload]) -> None:
    by_tokens = {
        tokens: [entry for entry in entries if entry.problem.tokens == tokens]
        for tokens in sorted({entry.problem.tokens for entry in entries})
    }
    print_table(
        "The best tile's speed-up, as geometric mean (range), and the shipped plan's share of it",
        ["tokens", "over the default tile", "over stock", "won", "shipped plan"],
        (
            [
                tokens,
                summary.over_default(some) or "",
                summary.over_stock(some),
                f"{sum(entry.wins(GRAPH_TIMES) for entry in some)} of {len(some)}",
                f"{summary.shipped_share(some):.1%}",
            ]
            for tokens, some in [*by_tokens.items(), ("all", entries)]
        ),
    )
    padding = entries[0].problem.padding
    print_table(
        "Microseconds a step, with each shape weighted by its calls",
        ["model", "tokens", "stock", "default", "shipped", "tuned"],
        (
            [workload.name, tokens, *(f"{us:.1f}" for us in times.values())]
            for workload in workloads
            for tokens, some in by_tokens.items()
            if (times := summary.step_times(workload, _padded_by(padding, some)))
        ),
    )
    few = [entry for entry in entries if entry.problem.tokens <= WAVE_MAX_TOKENS]
    groups = {str(tokens): some for tokens, some in by_tokens.items()}
    print_table(
        "The one tile that does best over all shapes, and its mean share of each shape's best",
        ["tokens", "body rows unroll chunk waves split prefetch", "share"],
        (
            [tokens, best[0], f"{best[1]:.1%}"]
            for tokens, some in (groups | {f"1-{WAVE_MAX_TOKENS}": few}).items()
            if some and (best := summary.best_single_tile(some))
        ),
    )
    active = entries[0].rival
    print_libraries(summary.library_speedups((entry.others for entry in entries), active), active)


def _padded_by(padding: int, entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.problem.padding == padding]
