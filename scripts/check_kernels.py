"""Compile every tile that a rule can select, and check the machine code.

Needs no GPU. The binaries come from the function that the launcher uses.
"""

import argparse
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import triton

from rocm_skinny.arch import ARCHITECTURES, Gpu, triton_release
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.kernels.code import Code, read_code, weight_bytes_loaded
from rocm_skinny.kernels.problem import DTYPES, SKINNY_TOKENS, VECTOR_BYTES, Problem
from rocm_skinny.kernels.variant import Variant

REPORTS = Path(__file__).parents[1] / "kernels"
MOST_RDNA_REGISTERS = 128
# Instructions per 16 weight bytes on gfx1151 in bf16, by token count.
STRIX_HALO_BUDGET = {1: 12, 5: 40}
# On both sides of every threshold in the rules; rows are multiples of the compute units.
ROWS_PER_UNIT = 1, 4, 5, 32, 33, 36, 48, 49, 96
IN_FEATURES = 64, 128, 256, 512, 1000, 1001, 1024, 2048, 4096, 2**17


def selectable(gpu: Gpu, token_counts: Sequence[int]) -> list[Variant]:
    assert gpu.arch is not None
    variants = set()
    for tokens, dtype, has_bias, aligned in itertools.product(
        token_counts, DTYPES, (False, True), (False, True)
    ):
        for rows, extra, in_features in itertools.product(ROWS_PER_UNIT, (0, 1), IN_FEATURES):
            shape = rows * gpu.compute_units + extra, in_features
            problem = Problem(tokens, *shape, dtype, has_bias, aligned)
            if tile := rule_tile(problem, gpu):
                variants.add(Variant.of(tile, problem, gpu.arch))
    return sorted(variants, key=lambda variant: tuple(vars(variant).values()))


def requirements(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    yield "no spills", code.spilled_bytes == 0
    if variant.body == "matrix":
        yield "matrix cores", count("v_wmma|v_mfma|HMMA", code.loop) > 0
    if variant.vectorised:
        narrow = count(r"_load_(u16|d16|ushort|short)|LDG\S*\.U16", code.loop)
        yield "only 16-byte loads in the loop", narrow == 0
    yield from (_amd if variant.backend == "hip" else _nvidia)(variant, code)


def _nvidia(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    if variant.dependent_launch:
        yield "no load before the wait", count("LDG", before("ACQBULK", code.instructions)) == 0
    if variant.vectorised:
        yield "no shared memory in the loop", count(r"\b(STS|LDS|BAR)", code.loop) == 0


def _amd(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    if variant.body != "wave":
        return
    step_bytes = variant.rows * variant.unroll * variant.vectors * VECTOR_BYTES
    if variant.vectorised:
        in_flight = weight_bytes_loaded(before("vmcnt|s_wait_loadcnt", code.loop))
        yield "all weight loads non-temporal and before the first wait", in_flight == step_bytes
    if variant.has_dot2:
        # One dot2 takes four weight bytes, and a dual instruction holds two.
        wanted = weight_bytes_loaded(code.loop) // 4 * variant.token_slots
        yield "every product through dot2", count(r"v_(dual_)?dot2", code.loop) == wanted > 0
    if variant.arch_name != "gfx1030":
        yield "a DPP reduction", count("row_shr", code.instructions) > 0
    if variant.arch_name.startswith(("gfx11", "gfx12")):
        yield "no LDS", count("^ds_", code.instructions) == code.shared_bytes == 0
        yield f"at most {MOST_RDNA_REGISTERS} VGPRs", code.registers <= MOST_RDNA_REGISTERS
    budget = STRIX_HALO_BUDGET.get(variant.token_slots)
    if (
        budget
        and variant.vectorised
        and (variant.arch_name, variant.dtype) == ("gfx1151", "bfloat16")
    ):
        yield f"at most {budget} instructions", code.instructions_per_vector <= budget


def count(pattern: str, instructions: list[str]) -> int:
    return sum(len(re.findall(pattern, instruction)) for instruction in instructions)


def before(pattern: str, instructions: list[str]) -> list[str]:
    return list(itertools.takewhile(lambda line: not re.search(pattern, line), instructions))


def check(variant: Variant) -> tuple[dict[str, object], list[str]]:
    """The variant's row of the report, and the requirements that it breaks."""
    code = read_code(variant)
    row = {
        "body": variant.body,
        "dtype": variant.dtype,
        "aligned": int(variant.vectorised),
        "tokens": variant.token_slots,
        "rows": variant.rows,
        "unroll": variant.unroll,
        "chunk": variant.vectors * 8,
        "waves": variant.teams * variant.split,
        "split": variant.split,
        "registers": code.registers,
        "lds_bytes": code.shared_bytes,
        "instructions_per_16_bytes": round(code.instructions_per_vector, 1),
        "triton": triton.__version__,
    }
    return row, [name for name, holds in requirements(variant, code) if not holds]


def main() -> None:
    names = [name for name, arch in ARCHITECTURES.items() if arch.backend != "interpreter"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=names, default=names)
    parser.add_argument("--tokens", nargs="+", type=int, default=range(1, SKINNY_TOKENS + 1))
    parser.add_argument("--write", action="store_true", help=f"rewrite the files in {REPORTS}")
    args = parser.parse_args()
    failures = 0
    with ProcessPoolExecutor() as pool:
        for name in args.arch:
            gpu = Gpu(name, ARCHITECTURES[name].usual_compute_units, triton_release())
            if gpu.refusal:
                print(f"{name}: skipped, as {gpu.refusal}")
                continue
            variants = selectable(gpu, args.tokens)
            results = list(zip(variants, pool.map(check, variants), strict=True))
            for variant, (row, broken) in results:
                if broken:
                    failures += 1
                    print(f"{name}: fails {broken}: bias={variant.has_bias} {row}")
            print(f"{name}: {len(variants)} binaries checked", flush=True)
            if args.write:
                write_report(name, [row for variant, (row, _) in results if not variant.has_bias])
    raise SystemExit(f"{failures} binaries failed" if failures else 0)


def write_report(name: str, rows: list[dict[str, object]]) -> None:
    with (REPORTS / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
