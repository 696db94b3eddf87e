"""What the commands need from the machine. Each check stops with a message that names the lack."""

import contextlib
import importlib.util
import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_skinny import settings
from rocm_skinny.arch import detect
from rocm_skinny.cli.output import fail, failing_on
from rocm_skinny.dispatch.table import read_named_table

if TYPE_CHECKING:
    import torch

# pip's default build of these may not be the one for the user's GPU.
_BUILT_FOR_A_GPU = "torch", "triton"


def check_packages(user: str, *packages: str) -> None:
    if missing := [
        f"{name} ({'the build for your GPU' if name in _BUILT_FOR_A_GPU else 'from pip'})"
        for name in packages
        if importlib.util.find_spec(name) is None
    ]:
        fail(f"{user} needs {' and '.join(missing)}")


def check_environment(command: str, *further_packages: str) -> None:
    check_packages(command, *_BUILT_FOR_A_GPU, *further_packages)
    with failing_on(settings.SettingError):
        settings.check()
        read_named_table()


def check_writable(path: Path | None) -> None:
    """Before minutes of measuring, not after."""
    if path is None:
        return
    try:
        is_folder = stat.S_ISDIR(path.stat().st_mode)
    except FileNotFoundError:
        is_folder = False
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    if is_folder or not os.access(path if path.exists() else path.parent, os.W_OK):
        fail(f"cannot write {path}: it is a folder, or its folder is missing or read-only")


def measuring_device(command: str) -> "torch.device":
    check_environment(command)
    import torch

    from rocm_skinny.kernels.build import INTERPRETED

    if INTERPRETED or not torch.cuda.is_available():
        fail(f"{command} needs a GPU that torch can see, and TRITON_INTERPRET unset")
    if reason := detect(torch.cuda.current_device()).refusal:
        fail(reason)
    return torch.device("cuda", torch.cuda.current_device())


def failing_on_the_gpus_errors() -> contextlib.AbstractContextManager[None]:
    from rocm_skinny.calibration.race import TileFault

    # torch raises a RuntimeError for a lost GPU and for a lack of memory.
    return failing_on(ArithmeticError, OSError, RuntimeError, TileFault)
