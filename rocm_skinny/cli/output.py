"""What the commands print. Names come from users and their files, and are shown only as text."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

import typer

from rocm_skinny.files import FileError
from rocm_skinny.tuning.summary import Spread


def say(message: object, err: bool = False) -> None:
    typer.echo("\n".join(map(_printable, str(message).split("\n"))), err=err)


def fail(message: str) -> NoReturn:
    say(f"rocm-skinny: {message}", err=True)
    raise typer.Exit(1)


@contextlib.contextmanager
def failing_on(*errors: type[BaseException]) -> Iterator[None]:
    """Turn these, and errors in the user's files, into a message."""
    expected: tuple[type[BaseException], ...] = FileError, *errors
    try:
        yield
    except expected as error:
        fail(str(error))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints nothing without rows. A narrow terminal wraps the lines, and no figure is cut."""
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    table, encoding = Table(*columns, box=None, pad_edge=False), console.encoding

    def shown(text: object) -> str:
        return _printable(str(text)).encode(encoding, "backslashreplace").decode(encoding)

    for row in rows:
        table.add_row(*map(shown, row))
    if table.rows:
        console.print(f"\n{shown(title)}", table)


def print_libraries(speedups: dict[str, Spread], active: str) -> None:
    title = f"torch's other libraries over {active}, which is active: geometric mean (range)"
    print_table(title, ["library", "speed-up"], speedups.items())


def _printable(text: str) -> str:
    """A terminal would obey control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
