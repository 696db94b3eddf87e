"""Print tables. Names come from users and their files, so nothing in them is read as markup."""

from collections.abc import Iterable, Sequence

from rocm_skinny.tuning.summary import Spread


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints nothing without rows. A narrow terminal wraps the lines, and no figure is cut."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    if table.rows:
        Console(markup=False, emoji=False, highlight=False, width=1000).print(f"\n{title}", table)


def print_libraries(speedups: dict[str, Spread], active: str) -> None:
    title = f"torch's other libraries over {active}, which is active: geometric mean (range)"
    print_table(title, ["library", "speed-up"], speedups.items())
