"""From a line of assembly to its operations."""

import re
from typing import NamedTuple

_NAMED = {"vcc_lo": 106, "exec_lo": 126}
_FIRST_TTMP = 108
_MODIFIERS = {
    *("offset", "offen", "op_sel", "op_sel_hi", "row_shr", "row_mask", "bank_mask", "bound_ctrl"),
    *("slc", "dlc", "th"),  # cache hints
}
# These only wait or advise.
_NO_EFFECT = re.compile(r"s_(wait|delay_alu|clause|nop|sendmsg|set_inst_prefetch_distance)")
# Encodings, and gfx12's longer spellings, of the same operation.
_SPELLING = re.compile(r"_(e32|e64|dpp|dual|nc)(?=_|$)|(?<=s_add|s_sub|v_mad)_co|(?<=s_addk)_co")


class Fault(Exception):
    pass


class Operand(NamedTuple):
    kind: str  # "s", "v", "constant", "float", "null" or "label"
    value: int | str  # the first register, or the value
    words: int = 1
    half: str | None = None
    negated: bool = False


class Operation(NamedTuple):
    name: str
    operands: list[Operand]
    modifiers: dict[str, str]


def operand(text):
    if text in ("null", "off"):
        return Operand("null", 0)
    if text in _NAMED:
        return Operand("s", _NAMED[text])
    if match := re.fullmatch(r"(s|v|ttmp)\[?(\d+)(?::(\d+)\])?(?:\.([lh]))?", text):
        bank, first, last, half = match.groups()
        base = _FIRST_TTMP if bank == "ttmp" else 0
        words = int(last or first) - int(first) + 1
        return Operand("v" if bank == "v" else "s", base + int(first), words, half)
    if re.fullmatch(r"-v\d+", text):
        return operand(text[1:])._replace(negated=True)
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand("float", float(text))
    if text == "neg(0)":
        return Operand("float", -0.0)
    if re.fullmatch(r"-?(0x[\da-f]+|\d+)", text):
        return Operand("constant", int(text, 0))
    if text.startswith(".LBB"):
        return Operand("label", text)
    raise Fault(f"unknown operand {text}")


def parse(line):
    """No operation for a hint, and two for a dual instruction."""
    operations = []
    for part in [] if _NO_EFFECT.match(line) else line.split(" :: "):
        name, *words = re.split(r",?\s+", part)
        pairs = [word.partition(":") for word in words]
        modifiers = {key: value for key, _, value in pairs if key in _MODIFIERS}
        operands = [operand("".join(pair)) for pair in pairs if pair[0] not in _MODIFIERS]
        operations.append(Operation(_SPELLING.sub("", name), operands, modifiers))
    return operations
