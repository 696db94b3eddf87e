"""The environment variables that rocm_skinny reads."""

import os
from pathlib import Path

SWITCH = "ROCM_SKINNY"
PACK = "ROCM_SKINNY_PACK"
FUSE = "ROCM_SKINNY_FUSE"
CACHE = "ROCM_SKINNY_CACHE"
TABLE = "ROCM_SKINNY_TABLE"
VARIABLES = SWITCH, PACK, FUSE, CACHE, TABLE
SWITCHED_OFF = f"switched off by {SWITCH}"
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


class SettingError(ValueError):
    """An environment variable holds a value that means nothing."""


def enabled() -> bool:
    """False when the user has sent every call to the stock path."""
    return _switch(SWITCH, default=True)


def packs() -> bool:
    """Whether vLLM is to hold its bf16 weights as packed12."""
    return _switch(PACK, default=False)


def fuses() -> bool:
    """Whether vLLM is to move a matmul's neighbours into its kernel."""
    return _switch(FUSE, default=True)


def check() -> None:
    """Raises SettingError if a switch holds a value that means nothing."""
    for switch in enabled, packs, fuses:
        switch()


def _switch(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "").strip()
    if value.lower() not in ("", *_ON, *_OFF):
        raise SettingError(
            f"{variable}={value!r} is neither on ({', '.join(_ON)}) nor off ({', '.join(_OFF)})"
        )
    return value.lower() in _ON if value else default


def cache_folder() -> Path:
    """Where this machine's measurements are kept."""
    from platformdirs import user_cache_path

    return _path(CACHE) or user_cache_path("rocm_skinny", appauthor=False)


def named_table() -> Path | None:
    return _path(TABLE)


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable, "").strip()
    return Path(os.path.expanduser(value)).absolute() if value else None


def use_interpreter() -> None:
    """Run the kernels on the CPU. Triton reads this once, when it is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
