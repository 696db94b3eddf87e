"""One line of a diagnosis."""

from typing import NamedTuple

REPORT_IT = "Report this output as a bug."


class Finding(NamedTuple):
    topic: str
    text: str
    advice: str = ""
    is_fault: bool = False


def fault(topic: str, text: str, advice: str) -> Finding:
    return Finding(topic, text, advice, is_fault=True)
