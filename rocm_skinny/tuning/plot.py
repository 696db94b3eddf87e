"""Draw a benchmark's results against the size of the weight."""

from pathlib import Path

from matplotlib.figure import Figure

from rocm_skinny.tuning.results import Results


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    speedups, rates = figure.subplots(1, 2, sharex=True)
    for tokens in sorted({cell.problem.tokens for cell in results.cells}):
        cells = [cell for cell in results.cells if cell.problem.tokens == tokens]
        sizes = [cell.problem.weight_bytes / 1e6 for cell in cells]
        speedups.plot(sizes, [c.times["chained"].speedup for c in cells], "o", ms=4, label=tokens)
        rates.plot(sizes, [cell.gb_per_s for cell in cells], "o", ms=4)
    speedups.axhline(1, color="grey", linewidth=1)
    rates.axhline(results.bandwidth_gb_per_s, color="grey", linewidth=1, label="measured bandwidth")
    speedups.set(xscale="log", xlabel="Weight, MB", ylabel=f"Speed-up over {results.library}")
    rates.set(xlabel="Weight, MB", ylabel="GB/s")
    speedups.legend(title="Tokens")
    rates.legend(loc="lower right")
    figure.suptitle(f"{results.stamp.gpu}, back-to-back calls on cold weights", parse_math=False)
    figure.savefig(path, dpi=120)
