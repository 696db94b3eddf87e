"""Draw the README's plot from the H100's sweeps."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from rocm_skinny.dispatch.table import read_table
from rocm_skinny.kernels.format import DENSE, PACKED12
from rocm_skinny.tuning.cases import UNCOMMON_SHAPES

ROOT = Path(__file__).parents[1]
SERIES = {
    "1 token": (DENSE, 1, "o"),
    "16 tokens": (DENSE, 16, "x"),
    "1 token, packed without loss": (PACKED12, 1, "D"),
}


def main() -> None:
    tables = (read_table(ROOT / "dispatch" / f"sm90{name}.json") for name in ("", "-packed12"))
    duels = {
        (problem.format, problem.tokens, problem.shape): entry.times["chained"]
        for table in tables
        for entry in table.entries
        if (problem := entry.problem).shape not in UNCOMMON_SHAPES  # which would flatter us
    }
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, (form, tokens, marker) in SERIES.items():
        shapes = [key[2] for key in duels if key[:2] == (form, tokens)]
        shapes = [shape for shape in shapes if (DENSE, tokens, shape) in duels]
        sizes = [2 * rows * columns / 1e6 for rows, columns in shapes]
        speedups = [
            duels[DENSE, tokens, shape].stock_us / duels[form, tokens, shape].ours_us
            for shape in shapes
        ]
        axes.plot(sizes, speedups, marker, markersize=4, label=label)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="The layer's weight in bf16, MB", ylabel="Speed-up over cuBLAS")
    axes.set_title("H100: the tuned shapes, back to back on cold weights")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
