"""The environment variables that rocm_skinny reads."""

import os

SWITCH = "ROCM_SKINNY"
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


class SettingError(ValueError):
    """An environment variable holds a value that means nothing."""


def enabled() -> bool:
    """False when the user has sent every call to the stock path."""
    value = os.environ.get(SWITCH, "").strip()
    if value.lower() not in ("", *_ON, *_OFF):
        raise SettingError(
            f"{SWITCH}={value!r} is neither on ({', '.join(_ON)}) nor off ({', '.join(_OFF)})"
        )
    return value.lower() not in _OFF


def use_interpreter() -> None:
    """Run the kernels on the CPU. Triton reads this once, when it is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
