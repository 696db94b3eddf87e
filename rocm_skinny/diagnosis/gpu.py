"""The GPUs, whether the kernels are right on the current one, and how they compare with stock."""

import itertools
import os
from collections.abc import Iterator

import torch

from rocm_skinny import settings
from rocm_skinny.arch import detect
from rocm_skinny.calibration.race import TileFault
from rocm_skinny.calibration.timer import TimingError
from rocm_skinny.diagnosis.finding import REPORT_IT, Finding, fault
from rocm_skinny.dispatch.database import Database, database_of
from rocm_skinny.dispatch.operands import describe
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.kernels.build import INTERPRETED
from rocm_skinny.kernels.launcher import BuildError, Launch, prepare
from rocm_skinny.kernels.problem import DTYPES, Problem
from rocm_skinny.kernels.reference import error_ratio
from rocm_skinny.kernels.variant import Variant
from rocm_skinny.tuning.bench import bench
from rocm_skinny.tuning.results import Results
from rocm_skinny.tuning.summary import Spread, library_speedups

_CHECKED_TOKENS, _CHECKED_SHAPES = (1, 5, 16), ((67, 1096), (67, 101))
_TIMED_TOKENS, _TIMED_SHAPES = (1, 4, 16), ((1024, 2048), (4096, 4096), (4096, 14336))
_WORTH_A_SWITCH = 1.03


def check_gpus() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        built_for_gpu = torch.version.cuda or torch.version.hip
        advice = (
            "check the driver and your access to it"
            if built_for_gpu
            else "install torch's build for it"
        )
        yield Finding("GPU", "no GPU: torch sees none", f"If this machine has a GPU, {advice}.")
        yield check_kernels(torch.device("cpu"))
        return
    for gpu, equal in itertools.groupby(map(detect, range(torch.cuda.device_count()))):
        text = (
            f"{len(list(equal))} x {gpu.name}, {gpu.arch_name}, {gpu.compute_units} compute units"
        )
        if gpu.refusal:
            advice = (
                "Every call on that GPU takes the stock path; docs/gpus.md lists the known ones."
            )
            yield fault("GPU", f"{text}: {gpu.refusal}", advice)
        else:
            yield Finding("GPU", text)
    device = torch.device("cuda", torch.cuda.current_device())
    if INTERPRETED:
        yield fault("Kernels", "would run in Triton's interpreter", "Unset TRITON_INTERPRET.")
    elif not detect(device.index).refusal:
        yield check_cache(database_of(device))
        yield (kernels := check_kernels(device))
        if not kernels.is_fault:
            yield from _check_speed(device)


def check_kernels(device: torch.device) -> Finding:
    """The rule's tiles for both bodies and dtypes, on ragged shapes, with no dispatch between."""
    database = database_of(device)
    cases = itertools.product(_CHECKED_TOKENS, _CHECKED_SHAPES, DTYPES)
    problems = (Problem(tokens, *shape, dtype, has_bias=True) for tokens, shape, dtype in cases)
    tiles = {p: tile for p in problems if (tile := rule_tile(p, database.gpu))}
    prepare([Variant.of(tile, p, database.arch) for p, tile in tiles.items()], device)
    for problem, tile in tiles.items():
        shapes = (problem.tokens, problem.in_features), problem.shape, problem.shape[:1]
        x, weight, bias = (torch.randn(s).to(device, getattr(torch, problem.dtype)) for s in shapes)
        out = x.new_full((problem.tokens, problem.out_features), torch.nan)
        try:
            Launch(tile, *describe(x, weight, bias), device)(x, weight, bias, out)
            ratio = error_ratio(out, x, weight, bias)  # waits for the kernel
        except BuildError as error:
            advice = "Triton needs a C compiler, Python's headers and a writable TRITON_CACHE_DIR."
            return fault("Kernels", str(error), advice)
        except RuntimeError as error:
            return fault("Kernels", f"{tile} faulted for {problem}: {error}", REPORT_IT)
        if not ratio <= 1:
            advice = f"Calibration keeps a wrong tile out. {REPORT_IT}"
            return fault("Kernels", f"{tile} is wrong for {problem}", advice)
    where = "in Triton's interpreter, which shows no speed" if INTERPRETED else "on this GPU"
    return Finding("Kernels", f"correct in {len(tiles)} of {len(tiles)} cases {where}")


def check_cache(database: Database) -> Finding:
    path = database.cache.path
    with database.cache.locked():
        writable = database.cache.writable
    text = f"{len(database.entries())} hold for this GPU and software; the cache is {path}"
    text = text.replace(os.path.expanduser("~/"), "~/", 1)
    if not writable:
        advice = f"Set {settings.CACHE} to a writable folder, or each start calibrates anew."
        return fault("Measurements", f"{text}, which cannot be written", advice)
    if rejected := database.cache.table.rejected:
        lines = [text, *(f"rejected {r.tile.label}: {r.reason}" for r in rejected[:5])]
        advice = f"{REPORT_IT} Delete the cache file to give rejected tiles another try."
        return fault("Measurements", "\n".join(lines), advice)
    return Finding("Measurements", text)


def _check_speed(device: torch.device) -> Iterator[Finding]:
    if not settings.enabled():
        yield Finding("Speed", "not timed", f"Unset {settings.SWITCH} to use the kernels.")
        return
    problems = [Problem(tokens, *shape) for shape in _TIMED_SHAPES for tokens in _TIMED_TOKENS]
    try:
        results = bench(problems, device, ["chained", "spaced"])
    except TileFault as error:
        yield fault("Speed", f"could not be timed: {error}", REPORT_IT)
        return
    except (ArithmeticError, TimingError, torch.OutOfMemoryError) as error:
        yield fault("Speed", f"could not be timed: {error}", "Run this again on an idle GPU.")
        return
    yield _speed(results)
    yield library_finding(results)


def _speed(results: Results) -> Finding:
    lines = [f"over {results.library}, in a graph with other kernels: geometric mean (range)"]
    for tokens in _TIMED_TOKENS:
        cells = [cell for cell in results.cells if cell.problem.tokens == tokens]
        taken = sum(cell.kernel != "stock" for cell in cells)
        spread = Spread.of(cell.times["spaced"].speedup for cell in cells)
        lines.append(f"{tokens:2} tokens {spread}; {taken} of {len(cells)} shapes take a kernel")
    rate, limit = max(cell.gb_per_s for cell in results.cells), results.bandwidth_gb_per_s
    lines.append(f"up to {rate:.0f} of a measured {limit:.0f} GB/s")
    if any(cell.kernel != "stock" and cell.times["spaced"].lost for cell in results.cells):
        advice = "A kernel lost to stock. Run `rocm-skinny tune` on an idle GPU."
        return fault("Speed", "\n".join(lines), advice)
    return Finding("Speed", "\n".join(lines))


def library_finding(results: Results) -> Finding:
    speedups = library_speedups((cell.libraries for cell in results.cells), results.library)
    others = (f"{name} runs at {spread} times its speed" for name, spread in speedups.items())
    text = "; ".join([f"{results.library} is active", *others])
    fastest = max(speedups, key=lambda name: speedups[name].mean, default=None)
    if fastest is None or speedups[fastest].mean < _WORTH_A_SWITCH:
        return Finding("Fallback", text)
    switch = f'call torch.backends.cuda.preferred_blas_library("{fastest}")'
    if fastest.endswith("lt"):
        switch = f"set TORCH_BLAS_PREFER_{fastest.upper()}=1, or {switch}"
    return Finding("Fallback", text, f"For a faster fallback at few tokens, {switch}.")
