"""What the commands accept from the user and need from the machine."""

import enum
import importlib.util
import re
from typing import NoReturn

import typer

from rocm_skinny import settings
from rocm_skinny.tuning.cases import Shape


class Dtype(str, enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"


def fail(message: str) -> NoReturn:
    typer.echo(f"rocm-skinny: {message}", err=True)
    raise typer.Exit(1)


def check_environment(*packages: str) -> None:
    """Stop with a message if a package is missing or a switch means nothing."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        fail(f"this command needs {' and '.join(missing)}; install the build for your GPU")
    try:
        settings.enabled()
    except settings.SettingError as error:
        fail(str(error))


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(
        r"\s*([1-9]\d{0,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*([1-9]\d{0,9})\s*", text
    )
    if match is None:
        raise typer.BadParameter(
            f"{text!r} is not OUTxIN, such as 4096x14336", param_hint="--shape"
        )
    return int(match[1]), int(match[2])


def parse_token_counts(texts: list[str]) -> list[int]:
    counts = [part for text in texts for part in text.replace(",", " ").split()]
    if not counts or not all(re.fullmatch(r"[1-9]\d{0,5}", count) for count in counts):
        raise typer.BadParameter(
            f"{' '.join(texts)!r} is not a list of counts, such as 1,4,8", param_hint="--tokens"
        )
    return list(dict.fromkeys(map(int, counts)))
