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
from typing import Any

import triton
from triton.compiler import ASTSource

from rocm_skinny.arch import ARCHITECTURES, Architecture, Gpu, triton_release
from rocm_skinny.calibration.candidates import around_the_rule
from rocm_skinny.dispatch.plan import refusal
from rocm_skinny.dispatch.rules import is_rdna, rule_tile
from rocm_skinny.dispatch.table import steps_of
from rocm_skinny.kernels import norm, unpack
from rocm_skinny.kernels.build import target_of
from rocm_skinny.kernels.code import (
    Code,
    code_of,
    load_widths,
    read_code,
    weight_bytes_loaded,
    weight_load_widths,
)
from rocm_skinny.kernels.format import DENSE, PACKED12, format_of
from rocm_skinny.kernels.formats.packed12 import PLANES
from rocm_skinny.kernels.problem import DTYPES, ELEMENT_BYTES, SKINNY_TOKENS, VECTOR_BYTES, Problem
from rocm_skinny.kernels.variant import Variant

REPORTS = Path(__file__).parents[1] / "kernels"
MOST_RDNA_REGISTERS = 128
# Instructions per 16 weight bytes on gfx1151 in bf16, by token count.
STRIX_HALO_BUDGET = {1: 12, 5: 40}
STRIX_HALO_NORM_BUDGET = {1: 48, 5: 192}
# The same for a packed weight, in either dtype: what the GPU can issue while the bytes arrive.
DECODE_BUDGETS = {
    "gfx1151": dict.fromkeys(range(1, 6), 448),
    "gfx1150": dict.fromkeys(range(1, 6), 382),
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
FORMATS = DENSE, *ROW_FORMATS, *TILED_FORMATS, PACKED12
# Between them, these have the prologue and both ways to store. The others add one load.
FUSIONS = "norm+halves", "residual"
UNFUSED = "none"
FUSED_TOKENS = 1, 5, 8, 16
# A usual hidden size, and the longest row.
NORM_COLUMNS = 2560, norm.MOST_COLUMNS
# On both sides of every threshold in the rules; rows are multiples of the compute units.
ROWS_PER_UNIT = 1, 4, 5, 32, 33, 36, 48, 49, 96
IN_FEATURES = 64, 128, 256, 512, 1000, 1001, 1024, 2048, 4096, 2**17
# Long enough for every rule's most waves. No rule for packed12 looks at the number of rows.
LONG_ROW = 4096
# A prime, so that successive turns differ in dtype and bias too, and visit every variant.
_STRIDE = 13
_AMD_WAIT = "vmcnt|s_wait_loadcnt"
# Of x in packed12, for each run of the weight.
_MOST_BATCHES = 3


def selectable(gpu: Gpu, token_counts: Sequence[int], form: str, fusion: str = "") -> list[Variant]:
    assert gpu.arch is not None
    variants = set()
    for tokens, dtype, has_bias, aligned in itertools.product(
        token_counts, DTYPES, (False, True), (False, True)
    ):
        for rows, extra, in_features in itertools.product(ROWS_PER_UNIT, (0, 1), IN_FEATURES):
            shape = rows * gpu.compute_units + extra, in_features
            problem = Problem(tokens, *shape, dtype, has_bias, aligned, format=form, fusion=fusion)
            if not refusal(problem, gpu) and (tile := rule_tile(problem, gpu)):
                variants.add(Variant.of(tile, problem, gpu.arch))
    return sorted(variants, key=lambda variant: tuple(vars(variant).values()))


def fused_variants(
    gpu: Gpu, token_counts: Sequence[int], form: str, fusion: str, everything: bool
) -> list[Variant]:
    """The rule's tiles for a large weight in bf16, unless `everything` is wanted."""
    assert gpu.arch is not None
    if everything:
        return selectable(gpu, token_counts, form, fusion)
    shape = max(ROWS_PER_UNIT) * gpu.compute_units, LONG_ROW
    problems = [Problem(tokens, *shape, format=form, fusion=fusion) for tokens in token_counts]
    variants = [
        Variant.of(tile, problem, gpu.arch)
        for problem in problems
        if not refusal(problem, gpu) and (tile := rule_tile(problem, gpu))
    ]
    return list(dict.fromkeys(variants))


def packed12_variants(
    gpu: Gpu, token_counts: Sequence[int], everything: bool
) -> dict[Variant, bool]:
    """Each with whether a rule selects it. `everything` adds short rows and the rules' rivals."""
    assert gpu.arch is not None
    rules, rivals = [], []
    for tokens, has_bias, in_features in itertools.product(
        token_counts, (False, True), IN_FEATURES if everything else [LONG_ROW]
    ):
        problem = Problem(tokens, 4096, in_features, has_bias=has_bias, format=PACKED12)
        if not refusal(problem, gpu) and (tile := rule_tile(problem, gpu)):
            rules.append(Variant.of(tile, problem, gpu.arch))
            if everything and in_features == LONG_ROW:
                rivals += [Variant.of(t, problem, gpu.arch) for t in around_the_rule(problem, gpu)]
    return {variant: variant in rules for variant in rules + rivals}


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
    room = ARCHITECTURES[variant.arch_name].shared_kib
    yield f"at most {room} KiB of shared memory", code.shared_bytes <= room << 10
    if variant.body != "wave":
        yield "matrix cores", count(r"v_wmma|v_mfma|HG?MMA", code.loop) > 0
    if variant.format != DENSE:
        yield "subnormals kept", code.keeps_subnormals
    if variant.body == "wide":
        threads, sides = variant.split * variant.lanes, (variant.rows, variant.token_slots)
        widths = {min(VECTOR_BYTES, n * variant.step * ELEMENT_BYTES // threads) for n in sides}
        yield "16-byte loads, or a lane's whole share", set(load_widths(code.loop)) == widths
    elif variant.format == PACKED12:
        yield "16-byte weight loads", set(weight_load_widths(code.loop)) == {VECTOR_BYTES}
    elif variant.quantised:
        form = format_of(variant.format)
        # Four lanes of the matrix-core body share a group, which may be under 64 bytes.
        width = VECTOR_BYTES
        if variant.body == "matrix":
            width = min(width, (form.bits << len(form.lane_bits)) // 8)
        yield f"{width}-byte weight loads", set(weight_load_widths(code.loop)) == {width}
    elif variant.vectorised:
        narrow = count(r"_load_(u16|d16|ushort|short)|LDG\S*\.U16", code.loop)
        yield "only 16-byte loads in the loop", narrow == 0
    yield from (_amd if variant.backend == "hip" else _nvidia)(variant, code)


def _nvidia(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    if variant.dependent_launch:
        yield _waits_before_loading(code)
    if variant.vectorised and not variant.stages_x and variant.body != "wide":
        yield "no shared memory in the loop", count(r"\b(STS|LDS|BAR)", code.loop) == 0


def _waits_before_loading(code: Code) -> tuple[str, bool]:
    return "no load before the wait", count("LDG", before("ACQBULK", code.instructions)) == 0


def _amd(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    if variant.body != "wave":
        return
    step_bytes = variant.rows * variant.unroll * variant.vectors * VECTOR_BYTES
    if variant.format == PACKED12:
        step_bytes *= PLANES.value
        waits = [i for i, line in enumerate(code.loop) if re.search(_AMD_WAIT, line)]
        trips = sum(bool(load_widths(code.loop[a:b])) for a, b in itertools.pairwise(waits))
        most = _MOST_BATCHES + ("norm" in variant.fusion)  # whose weight is like another token
        yield "x loaded in batches", trips <= most * variant.unroll
    if variant.vectorised:
        early = before(_AMD_WAIT, code.loop)
        in_flight = weight_bytes_loaded(early)
        yield "all weight loads non-temporal and before the first wait", in_flight == step_bytes
        # LLVM may start converting floating zero points before it has loaded the last.
        if variant.quantised and format_of(variant.format).zeros != "floatzeros":
            late = count(r"_load_(?!b128|dwordx4)", code.loop[len(early) :])
            yield "no scale or zero point loaded after a wait", late == 0
    # One dot2 takes two weights, and a dual instruction holds two dot2.
    bits = Problem(1, 1, 1, format=variant.format).weight_bits
    wanted = weight_bytes_loaded(code.loop) * 4 // bits * variant.token_slots
    if "norm" in variant.fusion:  # the squares are like another row
        wanted += wanted // variant.rows
    dot2s = count(r"v_(dual_)?dot2", code.loop)
    if variant.has_dot2:
        yield "every product through dot2", dot2s == wanted > 0
    else:
        yield "no dot2", dot2s == 0  # gfx90a has one, which flushes subnormals
    if variant.arch_name != "gfx1030":
        yield "a DPP reduction", count("row_shr", code.instructions) > 0
    if variant.arch_name.startswith(("gfx11", "gfx12")):
        # After the loop, neighbours pass sums between lanes. That instruction takes no memory.
        lds = "^ds_(?!bpermute)" if variant.fusion else "^ds_"
        uses = count(lds, code.instructions) + count("^ds_", code.loop)
        yield "no LDS", uses == code.shared_bytes == 0
        yield f"at most {MOST_RDNA_REGISTERS} VGPRs", code.registers <= MOST_RDNA_REGISTERS
    if budget := _budgets(variant).get(variant.token_slots):
        yield f"at most {budget} instructions", code.instructions_per_vector <= budget


def _budgets(variant: Variant) -> dict[int, int]:
    if variant.format != DENSE:
        # Where a norm's arithmetic does not hide behind the loads, it loses its race.
        return {} if "norm" in variant.fusion else DECODE_BUDGETS.get(variant.arch_name, {})
    strix_halo = (variant.arch_name, variant.dtype) == ("gfx1151", "bfloat16")
    if not (strix_halo and variant.vectorised):
        return {}
    return STRIX_HALO_NORM_BUDGET if "norm" in variant.fusion else STRIX_HALO_BUDGET


def count(pattern: str, instructions: list[str]) -> int:
    return sum(len(re.findall(pattern, instruction)) for instruction in instructions)


def before(pattern: str, instructions: list[str]) -> list[str]:
    return list(itertools.takewhile(lambda line: not re.search(pattern, line), instructions))


def check(variant: Variant) -> tuple[dict[str, object], list[str]]:
    """The variant's row of the report, and the requirements that it breaks."""
    code, wide = read_code(variant), variant.body == "wide"
    row = {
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
    return row, [name for name, holds in requirements(variant, code) if not holds]


def _may_spill(variant: Variant) -> bool:
    """With a norm, gfx11's smallest matrix tile for 4-bit codes takes about all 256 VGPRs."""
    four_bits = variant.quantised and format_of(variant.format).bits == 4
    normed_matrix = variant.body == "matrix" and "norm" in variant.fusion
    return four_bits and normed_matrix and variant.arch_name.startswith("gfx11")


def _only_short_of_registers(broken: list[str]) -> bool:
    return all(re.search("spills|VGPRs", requirement) for requirement in broken)


def launched_codes(
    kernel: Any, arch_name: str, types: dict[str, str], aligned: Sequence[str], **settings: Any
) -> Iterator[Code]:
    """With the hints that Triton's own launch gives. `settings` are constexprs and options."""
    fixed = {name: settings.pop(name) for name in kernel.arg_names if name in settings}
    signature = dict.fromkeys(kernel.arg_names, "i32") | types | dict.fromkeys(fixed, "constexpr")
    # On AMD, tensors of under 2 GiB get buffer instructions.
    for small in (False, True) if ARCHITECTURES[arch_name].backend == "hip" else (False,):
        hints = {
            (index,): [["tt.divisibility", VECTOR_BYTES]] * (name in aligned)
            + [["tt.pointer_range", 32]] * (small and kind.startswith("*"))
            for index, (name, kind) in enumerate(signature.items())
        }
        source = ASTSource(kernel, signature, fixed, hints)
        options = settings | {"enable_fp_fusion": True}
        yield code_of(triton.compile(source, target=target_of(arch_name), options=options))


def check_unpack(arch_name: str) -> list[str]:
    """The requirements that the unpacking kernel breaks."""
    types, lanes = dict.fromkeys(["weight", "table", "out"], "*i32"), ARCHITECTURES[arch_name].lanes
    settings = {"WORDS": unpack.WORDS, "num_warps": unpack.WAVES}
    codes = launched_codes(unpack.skinny_unpack, arch_name, types, ["weight", "out"], **settings)
    return sorted(
        {n for code in codes for n, holds in unpack_requirements(code, lanes) if not holds}
    )


def check_norm(arch_name: str) -> list[str]:
    """The requirements that the norm's own kernel breaks."""
    arch, broken, tensors = ARCHITECTURES[arch_name], set(), ["x", "weight", "out"]
    for columns, pointer in itertools.product(NORM_COLUMNS, ("*bf16", "*fp16")):
        block = triton.next_power_of_2(columns)
        types = dict.fromkeys(tensors, pointer) | {"eps": "fp32"}
        settings = {"BLOCK": block, "DEPENDENT": arch.dependent_launch}
        settings |= {"num_warps": norm.waves_for(block)}
        aligned = [*tensors, "columns"]
        for code in launched_codes(norm.skinny_norm, arch_name, types, aligned, **settings):
            broken |= {name for name, holds in norm_requirements(code, arch) if not holds}
    return sorted(broken)


def norm_requirements(code: Code, arch: Architecture) -> Iterator[tuple[str, bool]]:
    yield "no spills", code.spilled_bytes == 0
    yield "16-byte loads", set(load_widths(code.instructions)) == {VECTOR_BYTES}
    if is_rdna(arch):
        yield f"at most {MOST_RDNA_REGISTERS} VGPRs", code.registers <= MOST_RDNA_REGISTERS
    if arch.dependent_launch:
        yield _waits_before_loading(code)


def unpack_requirements(code: Code, lanes: int) -> Iterator[tuple[str, bool]]:
    yield "no spills", code.spilled_bytes == 0
    yield "no shared memory", code.shared_bytes == 0
    width = 4 * unpack.WORDS // (unpack.WAVES * lanes)
    yield "one load for each plane", load_widths(code.instructions).count(width) == PLANES.value


def main() -> None:
    names = [name for name, arch in ARCHITECTURES.items() if arch.backend != "interpreter"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=int,
        help="by default 1 to 16, or steps for packed12 and fusions",
    )
    parser.add_argument(
        "--format", nargs="+", default=["*"], help=f"patterns for {', '.join(FORMATS)}"
    )
    parser.add_argument(
        "--fusion",
        nargs="+",
        choices=[UNFUSED, *FUSIONS, "norm", "halves", "gate", "norm+gate"],
        default=[UNFUSED, *FUSIONS],
        help="the neighbours. A norm also stands for its own kernel",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help="every tile of a packed format or a fusion, and packed12's race candidates",
    )
    parser.add_argument(
        "--write", action="store_true", help=f"rewrite these formats' rows in {REPORTS}"
    )
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.format if not fnmatch.filter(FORMATS, pattern)]:
        parser.error(f"no format matches {', '.join(unknown)}")
    formats = [f for f in FORMATS if any(fnmatch.fnmatch(f, pattern) for pattern in args.format)]
    if args.write and UNFUSED not in args.fusion:
        parser.error(f"the reports are of --fusion {UNFUSED}")
    fusions = [fusion for fusion in args.fusion if fusion != UNFUSED]
    failures = 0
    with ProcessPoolExecutor() as pool:
        for name in args.arch:
            gpu = Gpu(name, ARCHITECTURES[name].usual_compute_units, triton_release())
            if gpu.refusal:
                print(f"{name}: skipped, as {gpu.refusal}")
                continue
            variants: list[Variant] = []
            rivals = set()
            if any("norm" in fusion for fusion in fusions) and (broken := check_norm(name)):
                failures += 1
                print(f"{name}: the norm's kernel fails {broken}")
            for form in formats:
                if form in TILED_FORMATS and ARCHITECTURES[name].backend != "cuda":
                    continue
                for fusion in fusions:
                    counts = args.tokens or FUSED_TOKENS
                    variants += fused_variants(gpu, counts, form, fusion, args.all)
                if UNFUSED not in args.fusion:
                    continue
                if form == PACKED12:
                    ruled = packed12_variants(gpu, args.tokens or steps_of(form), args.all)
                    variants += ruled
                    rivals = {variant for variant in ruled if not ruled[variant]}
                    if broken := check_unpack(name):
                        failures += 1
                        print(f"{name}: the unpacking kernel fails {broken}")
                else:
                    every = selectable(gpu, args.tokens or range(1, SKINNY_TOKENS + 1), form)
                    variants += every if args.all or form == DENSE else sample(every)
            results = list(pool.map(check, variants))
            for variant, (row, broken) in zip(variants, results, strict=True):
                fault = f"fails {broken}: {row | {'fusion': variant.fusion}}"
                excused = variant in rivals or _may_spill(variant)
                if excused and broken and _only_short_of_registers(broken):
                    print(f"{name}: a race is left to judge a candidate that {fault}")
                elif broken:
                    failures += 1
                    print(f"{name}: {fault}")
            print(f"{name}: {len(variants)} binaries checked", flush=True)
            if args.write:
                # A tile that is checked with and without a bias is reported once.
                both = DENSE, PACKED12
                rows = [
                    row
                    for variant, (row, _) in zip(variants, results, strict=True)
                    if not (variant.fusion or (variant.format in both and variant.has_bias))
                ]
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
