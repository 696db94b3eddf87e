"""Compile the tiles that the rules select, and check the machine code.

Needs no GPU. The binaries come from the function that the launcher uses.
"""

import argparse
import csv
import fnmatch
import itertools
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import triton

from rocm_skinny.arch import ARCHITECTURES, Gpu, triton_release
from rocm_skinny.dispatch.plan import refusal
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.kernels.code import Code, read_code, weight_bytes_loaded, weight_load_widths
from rocm_skinny.kernels.format import DENSE, format_of
from rocm_skinny.kernels.problem import DTYPES, ELEMENT_BYTES, SKINNY_TOKENS, VECTOR_BYTES, Problem
from rocm_skinny.kernels.variant import Variant

REPORTS = Path(__file__).parents[1] / "kernels"
MOST_RDNA_REGISTERS = 128
# Instructions per 16 weight bytes on gfx1151 in bf16, by token count.
STRIX_HALO_BUDGET = {1: 12, 5: 40}
# The same for a quantised weight, in either dtype: what the GPU can issue while the bytes arrive.
DECODE_BUDGETS = {
    "gfx1151": dict.fromkeys(range(1, 6), 448),
    "gfx1100": dict.fromkeys(range(1, 6), 256),
    "gfx942": {1: 128},
}
# Between them, these have each kind of code, group, zero point and scale.
ROW_FORMATS = (
    *("int4", "int4-zeros", "int4-g32-zeros", "int4-g64-floatzeros"),
    *("int4-g128", "int4-g128-zeros", "int8", "int8-f32"),
    *("fp8-f32", "fp8-block-f32", "fp8fnuz-f32", "fp8fnuz-block-f32"),
)
# vLLM uses these only on NVIDIA.
TILED_FORMATS = (
    *("int4-machete", "int4-g64-machete", "int4-g128-machete", "int4-g128-scaledzeros-machete"),
    *("int8-machete", "int4-g32-marlin", "int4-g64-zeros-marlin", "int4-g128-marlin"),
    *("int8-marlin", "fp8-marlin", "fp8-g128-marlin"),
)
FORMATS = DENSE, *ROW_FORMATS, *TILED_FORMATS
# On both sides of every threshold in the rules; rows are multiples of the compute units.
ROWS_PER_UNIT = 1, 4, 5, 32, 33, 36, 48, 49, 96
IN_FEATURES = 64, 128, 256, 512, 1000, 1001, 1024, 2048, 4096, 2**17
# A prime, so that successive turns differ in dtype and bias too, and visit every variant.
_STRIDE = 13


def selectable(gpu: Gpu, token_counts: Sequence[int], form: str) -> list[Variant]:
    assert gpu.arch is not None
    variants = set()
    for tokens, dtype, has_bias, aligned in itertools.product(
        token_counts, DTYPES, (False, True), (False, True)
    ):
        for rows, extra, in_features in itertools.product(ROWS_PER_UNIT, (0, 1), IN_FEATURES):
            shape = rows * gpu.compute_units + extra, in_features
            problem = Problem(tokens, *shape, dtype, has_bias, aligned, format=form)
            if not refusal(problem, gpu) and (tile := rule_tile(problem, gpu)):
                variants.add(Variant.of(tile, problem, gpu.arch))
    return sorted(variants, key=lambda variant: tuple(vars(variant).values()))


def sample(variants: list[Variant]) -> list[Variant]:
    """One of a format's variants for each body. Formats and architectures take them in turn."""
    chosen = []
    for body in sorted({variant.body for variant in variants}):
        alike = [variant for variant in variants if variant.body == body]
        first, most_waves = alike[0], max(variant.split for variant in alike)
        # Fewer waves than these serve only rows too short for a loop to matter.
        alike = [variant for variant in alike if variant.split >= min(4, most_waves)]
        turn = FORMATS.index(first.format) + list(ARCHITECTURES).index(first.arch_name)
        chosen.append(alike[turn * _STRIDE % len(alike)])
    return chosen


def requirements(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    yield "no spills", code.spilled_bytes == 0
    if variant.body == "matrix":
        yield "matrix cores", count("v_wmma|v_mfma|HMMA", code.loop) > 0
    if variant.format != DENSE:
        form = format_of(variant.format)
        # Four lanes of the matrix-core body share a group, which may be under 64 bytes.
        width = VECTOR_BYTES
        if variant.body == "matrix":
            width = min(width, (form.bits << len(form.lane_bits)) // 8)
        yield f"{width}-byte weight loads", set(weight_load_widths(code.loop)) == {width}
        yield "subnormals kept", code.keeps_subnormals
    elif variant.vectorised:
        narrow = count(r"_load_(u16|d16|ushort|short)|LDG\S*\.U16", code.loop)
        yield "only 16-byte loads in the loop", narrow == 0
    yield from (_amd if variant.backend == "hip" else _nvidia)(variant, code)


def _nvidia(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    if variant.dependent_launch:
        yield "no load before the wait", count("LDG", before("ACQBULK", code.instructions)) == 0
    if variant.vectorised and not variant.stages_x:
        yield "no shared memory in the loop", count(r"\b(STS|LDS|BAR)", code.loop) == 0


def _amd(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    if variant.body != "wave":
        return
    step_bytes = variant.rows * variant.unroll * variant.vectors * VECTOR_BYTES
    if variant.vectorised:
        early = before("vmcnt|s_wait_loadcnt", code.loop)
        in_flight = weight_bytes_loaded(early)
        yield "all weight loads non-temporal and before the first wait", in_flight == step_bytes
        # LLVM may start converting floating zero points before it has loaded the last.
        if variant.format != DENSE and format_of(variant.format).zeros != "floatzeros":
            late = count(r"_load_(?!b128|dwordx4)", code.loop[len(early) :])
            yield "no scale or zero point loaded after a wait", late == 0
    # One dot2 takes two weights, and a dual instruction holds two dot2.
    bits = 8 * ELEMENT_BYTES if variant.format == DENSE else format_of(variant.format).bits
    wanted = weight_bytes_loaded(code.loop) * 4 // bits * variant.token_slots
    dot2s = count(r"v_(dual_)?dot2", code.loop)
    if variant.has_dot2:
        yield "every product through dot2", dot2s == wanted > 0
    else:
        yield "no dot2", dot2s == 0  # gfx90a has one, which flushes subnormals
    if variant.arch_name != "gfx1030":
        yield "a DPP reduction", count("row_shr", code.instructions) > 0
    if variant.arch_name.startswith(("gfx11", "gfx12")):
        yield "no LDS", count("^ds_", code.instructions) == code.shared_bytes == 0
        yield f"at most {MOST_RDNA_REGISTERS} VGPRs", code.registers <= MOST_RDNA_REGISTERS
    if budget := _budgets(variant).get(variant.token_slots):
        yield f"at most {budget} instructions", code.instructions_per_vector <= budget


def _budgets(variant: Variant) -> dict[int, int]:
    if variant.format != DENSE:
        return DECODE_BUDGETS.get(variant.arch_name, {})
    strix_halo = (variant.arch_name, variant.dtype) == ("gfx1151", "bfloat16")
    return STRIX_HALO_BUDGET if strix_halo and variant.vectorised else {}


def count(pattern: str, instructions: list[str]) -> int:
    return sum(len(re.findall(pattern, instruction)) for instruction in instructions)


def before(pattern: str, instructions: list[str]) -> list[str]:
    return list(itertools.takewhile(lambda line: not re.search(pattern, line), instructions))


def check(variant: Variant) -> tuple[dict[str, object], list[str]]:
    """The variant's row of the report, and the requirements that it breaks."""
    code = read_code(variant)
    row = {
        "format": variant.format,
        "body": variant.body,
        "dtype": variant.dtype,
        "bias": int(variant.has_bias),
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
    parser.add_argument(
        "--format", nargs="+", default=["*"], help=f"patterns for {', '.join(FORMATS)}"
    )
    parser.add_argument(
        "--all", action="store_true", help="every tile of a quantised format, and not a sample"
    )
    parser.add_argument(
        "--write", action="store_true", help=f"rewrite these formats' rows in {REPORTS}"
    )
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.format if not fnmatch.filter(FORMATS, pattern)]:
        parser.error(f"no format matches {', '.join(unknown)}")
    formats = [f for f in FORMATS if any(fnmatch.fnmatch(f, pattern) for pattern in args.format)]
    failures = 0
    with ProcessPoolExecutor() as pool:
        for name in args.arch:
            gpu = Gpu(name, ARCHITECTURES[name].usual_compute_units, triton_release())
            if gpu.refusal:
                print(f"{name}: skipped, as {gpu.refusal}")
                continue
            variants = []
            for form in formats:
                if form not in TILED_FORMATS or ARCHITECTURES[name].backend == "cuda":
                    every = selectable(gpu, args.tokens, form)
                    variants += every if args.all or form == DENSE else sample(every)
            results = list(pool.map(check, variants))
            for row, broken in results:
                if broken:
                    failures += 1
                    print(f"{name}: fails {broken}: {row}")
            print(f"{name}: {len(variants)} binaries checked", flush=True)
            if args.write:
                # A dense tile is checked with and without a bias, and reported once.
                rows = [row for row, _ in results if row["format"] != DENSE or not row["bias"]]
                write_report(REPORTS / f"{name}.csv", rows, formats)
    raise SystemExit(f"{failures} binaries failed" if failures else 0)


def write_report(path: Path, rows: list[dict[str, object]], formats: list[str]) -> None:
    """The rows of other formats stay."""
    old = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    rows = [*rows, *(dict(row) for row in old if row["format"] not in formats)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: FORMATS.index(str(row["format"]))))


if __name__ == "__main__":
    main()
