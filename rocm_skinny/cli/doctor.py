"""`rocm-skinny doctor`"""

import textwrap

import typer

from rocm_skinny.cli.output import say
from rocm_skinny.diagnosis.examine import examine


def doctor() -> None:
    """Say what was found, whether the kernels are right and fast here, and what to do if not."""
    to_do, faults = [], 0
    # Line by line, so that a crash in a kernel leaves what came before it.
    for finding in examine():
        label = finding.topic + (" (!)" if finding.is_fault else "")
        say(f"{label:16}{textwrap.indent(finding.text, ' ' * 16).lstrip()}")
        to_do += [finding.advice] if finding.advice else []
        faults += finding.is_fault
    say("\n" + ("\n".join(f"To do: {line}" for line in to_do) or "Nothing to do."))
    raise typer.Exit(1 if faults else 0)
