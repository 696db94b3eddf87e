"""Compile the tiles that the rules select, and check the machine code.

Needs no GPU. The binaries come from the function that the launcher uses.
"""

import argparse
import fnmatch
import itertools
from concurrent.futures import Executor, ProcessPoolExecutor

from code_check.report import REPORTS, Row, is_reported, row_of, write_report
from code_check.requirements import broken, left_to_the_race, requirements
from code_check.untiled import check_norm, check_rotary, check_unpack
from code_check.variants import FORMATS, FUSIONS, UNFUSED, variants_of

from rocm_skinny.arch import ARCHITECTURES, Gpu, triton_release
from rocm_skinny.kernels.code import (
    read_code,
)
from rocm_skinny.kernels.format import PACKED12
from rocm_skinny.kernels.variant import Variant


def check(variant: Variant) -> tuple[Row, list[str]]:
    """The variant's row of the report, and the requirements that it breaks."""
    code = read_code(variant)
    return row_of(variant, code), broken(requirements(variant, code))


def check_untiled(name: str, args: argparse.Namespace) -> int:
    """Returns how many kernels failed."""
    faults = {}
    if any("norm" in fusion for fusion in args.fusion):
        faults["the norm's kernel"] = check_norm(name)
        if ARCHITECTURES[name].dependent_launch:
            faults["the rotary kernel"] = check_rotary(name)
    if PACKED12 in args.format and UNFUSED in args.fusion:
        faults["the unpacking kernel"] = check_unpack(name)
    failed = [kernel for kernel in faults if faults[kernel]]
    for kernel in failed:
        print(f"{name}: {kernel} fails {faults[kernel]}")
    return len(failed)


def check_tiles(gpu: Gpu, args: argparse.Namespace, pool: Executor) -> int:
    """Returns how many binaries failed."""
    name, variants = gpu.arch_name, dict[Variant, bool]()
    for form, fusion in itertools.product(args.format, args.fusion):
        variants |= variants_of(gpu, form, fusion, args.tokens, args.all)
    failures, rows = 0, []
    for variant, (row, faults) in zip(variants, pool.map(check, variants), strict=True):
        if is_reported(variant):
            rows.append(row)
        if not faults:
            continue
        verdict = f"fails {faults}: {row | {'fusion': variant.fusion}}"
        if left_to_the_race(variant, variants[variant], faults):
            print(f"{name}: a race is left to judge a candidate that {verdict}")
        else:
            failures += 1
            print(f"{name}: {verdict}")
    print(f"{name}: {len(variants)} binaries checked", flush=True)
    if args.write:
        write_report(REPORTS / f"{name}.csv", rows, args.format)
    return failures


def arguments() -> argparse.Namespace:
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
        choices=[
            UNFUSED,
            *FUSIONS,
            "norm",
            "halves",
            "gate",
            "norm+gate",
            "stacked",
            "norm+stacked",
        ],
        default=[UNFUSED, *FUSIONS],
        help="the neighbours. A norm also stands for its own kernel and the rotary one",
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
    args.format = [f for f in FORMATS if any(fnmatch.fnmatch(f, p) for p in args.format)]
    if args.write and UNFUSED not in args.fusion:
        parser.error(f"the reports are of --fusion {UNFUSED}")
    return args


def main() -> None:
    args, failures = arguments(), 0
    with ProcessPoolExecutor() as pool:
        for name in args.arch:
            gpu = Gpu(name, ARCHITECTURES[name].usual_compute_units, triton_release())
            if gpu.refusal:
                print(f"{name}: skipped, as {gpu.refusal}")
            else:
                failures += check_untiled(name, args) + check_tiles(gpu, args, pool)
    raise SystemExit(f"{failures} binaries failed" if failures else 0)


if __name__ == "__main__":
    main()
