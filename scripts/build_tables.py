"""Build the shipped tables from the sweeps in dispatch/, which `rocm-skinny tune` writes."""

from pathlib import Path

from rocm_skinny.dispatch.plan import SHIPPED
from rocm_skinny.dispatch.table import Table, read_table
from rocm_skinny.files import write_json

SWEEPS = Path(__file__).parents[1] / "dispatch"


def table_of(sweep: Path) -> Table:
    """The winners and runners-up alone. A tile rejected on one machine says nothing of the next."""
    table = read_table(sweep)
    if sweep.stem.split("-")[0] != table.stamp.arch:
        raise SystemExit(f"the name of {sweep} has to start with {table.stamp.arch}")
    return Table.empty(table.stamp).plus(entry.without_detail() for entry in table.entries)


if __name__ == "__main__":
    for sweep in sorted(SWEEPS.glob("*.json")):
        write_json(SHIPPED / sweep.name, table_of(sweep))
