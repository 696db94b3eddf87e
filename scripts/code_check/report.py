"""The figures of each binary, as the files in kernels/ hold them."""

import csv
from pathlib import Path

import triton

from rocm_skinny.kernels.code import Code
from rocm_skinny.kernels.format import DENSE, PACKED12
from rocm_skinny.kernels.variant import Variant

from .variants import FORMATS

REPORTS = Path(__file__).parents[2] / "kernels"
Row = dict[str, object]


def row_of(variant: Variant, code: Code) -> Row:
    wide = variant.body == "wide"
    return {
        "format": variant.format,
        "body": variant.body,
        "dtype": variant.dtype,
        "bias": int(variant.has_bias),
        "aligned": int(variant.vectorised),
        "tokens": variant.token_slots,
        "rows": variant.rows,
        "unroll": variant.unroll,
        "chunk": variant.token_slots if wide else variant.vectors * 8,
        "waves": variant.teams * variant.split,
        "split": variant.split,
        "registers": code.registers,
        "lds_bytes": code.shared_bytes,
        "instructions_per_16_bytes": "" if wide else round(code.instructions_per_vector, 1),
        "triton": triton.__version__,
    }


def is_reported(variant: Variant) -> bool:
    """A tile that is checked with and without a bias is reported once."""
    return not (variant.fusion or (variant.has_bias and variant.format in (DENSE, PACKED12)))


def write_report(path: Path, rows: list[Row], formats: list[str]) -> None:
    """The rows of other formats stay."""
    old = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    rows = [*rows, *(dict(row) for row in old if row["format"] not in formats)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: FORMATS.index(str(row["format"]))))
