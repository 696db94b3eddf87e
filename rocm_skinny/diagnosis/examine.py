"""Check the installation, then the kernels. Nothing that may be broken is imported unguarded."""

import importlib
import os
import platform
import re
from collections.abc import Iterator

from rocm_skinny import __version__, settings
from rocm_skinny.diagnosis.finding import REPORT_IT, Finding, fault
from rocm_skinny.diagnosis.plugin import check_plugin
from rocm_skinny.dispatch.table import read_named_table
from rocm_skinny.files import FileError

_OLDEST = {"torch": (2, 11), "triton": (3, 6)}
# The variables that change which matmul runs. Never all of them: this is pasted into bug reports.
_VARIABLES = re.compile(
    r"ROCM_SKINNY\w*|TRITON_INTERPRET|HSA_OVERRIDE_GFX_VERSION|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
    r"|TORCH_BLAS_PREFER_\w+|PYTORCH_TUNABLEOP_ENABLED|CUDA_LAUNCH_BLOCKING"
    r"|VLLM_(PLUGINS|BATCH_INVARIANT|ROCM_USE_SKINNY_GEMM|ROCM_USE_AITER)"
)


def examine() -> Iterator[Finding]:
    system = f"Python {platform.python_version()} on {platform.system()} {platform.release()}"
    yield Finding("rocm_skinny", f"{__version__}, {system}")
    variables = [f"{k}={v}" for k, v in sorted(os.environ.items()) if _VARIABLES.fullmatch(k)]
    yield Finding("Environment", " ".join(variables) or "no switch is set")
    for name in sorted(os.environ.keys() - settings.VARIABLES):
        if name.startswith(settings.SWITCH):
            advice = f"Rename it to one of {', '.join(settings.VARIABLES)}."
            yield Finding("Settings", f"{name} means nothing to this release", advice)
    faults = list(_check_settings())
    yield from faults
    for package in _OLDEST:  # torch first, which settles how Triton is imported
        finding = _check_package(package)
        faults += [finding] if finding.is_fault else []
        yield finding
    if faults:
        return
    yield check_plugin()
    try:
        from rocm_skinny.diagnosis.gpu import check_gpus

        yield from check_gpus()
    except Exception as error:  # after a fault, any call into the driver may raise
        yield fault("GPU", f"the checks ended early: {type(error).__name__}: {error}", REPORT_IT)


def _check_settings() -> Iterator[Finding]:
    try:
        settings.check()
        read_named_table()
    except settings.SettingError as error:
        yield fault("Settings", str(error), "Set it to 0 or 1, or unset it.")
    except FileError as error:
        yield fault("Settings", str(error), f"Mend that file, or unset {settings.TABLE}.")


def _check_package(name: str) -> Finding:
    oldest = "{}.{}".format(*_OLDEST[name])
    advice = f"Install the build of {name} {oldest} or later for your GPU."
    try:
        module = importlib.import_module(name)
    except Exception as error:
        return fault(name, f"cannot be imported: {error}", advice)
    text = str(module.__version__)
    if name == "torch":
        build = module.version
        text += (
            f" for ROCm {build.hip}" if build.hip else f" for CUDA {build.cuda}" * bool(build.cuda)
        )
        if not module.cuda.is_available():
            settings.use_interpreter()
    if tuple(map(int, re.findall(r"\d+", text)[:2])) < _OLDEST[name]:
        return fault(name, f"{text} is older than {oldest}", advice)
    return Finding(name, text)
