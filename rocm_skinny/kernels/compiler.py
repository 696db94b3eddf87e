"""Compile variants into Triton's cache, in child processes.

That uses every core, and a compiler that aborts takes only a child with it. multiprocessing will
not do: vLLM's workers may not use it, and it would import the user's main module again.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import psutil

from rocm_skinny.kernels.build import build
from rocm_skinny.kernels.variant import Variant

_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as compiler; compiler.serve()"
_CHILD_BYTES = 1 << 30
_MOST_CHILDREN = 32
# Marks an answer among whatever the compilers print.
_ANSWER = "rocm_skinny answers: "


def compile_apart(variants: Collection[Variant]) -> dict[Variant, str]:
    """The variants that did not compile, with the cause."""
    waiting, failures = deque(variants), dict[Variant, str]()
    room = psutil.virtual_memory().available // _CHILD_BYTES
    children = max(1, min(len(variants), len(os.sched_getaffinity(0)), room, _MOST_CHILDREN))

    def work(_: int) -> None:
        while waiting:
            _feed_one_child(waiting, failures)

    with ThreadPoolExecutor(children) as pool:
        try:
            list(pool.map(work, range(children)))
        except OSError as error:  # no process can be started
            failures |= dict.fromkeys(waiting, last_line(error))
        finally:
            waiting.clear()  # so that an interrupt does not wait for the rest
    return failures


def _feed_one_child(waiting: deque[Variant], failures: dict[Variant, str]) -> None:
    """Until no variant is left or the child dies."""
    command = [sys.executable, "-c", _CHILD, *map(str, sys.path)]
    pipe, merged = subprocess.PIPE, subprocess.STDOUT
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=merged) as child:
        assert child.stdin
        assert child.stdout
        while True:
            try:
                variant = waiting.popleft()
            except IndexError:
                return
            with contextlib.suppress(BrokenPipeError):  # its output tells why it has ended
                child.stdin.write(json.dumps(vars(variant)).encode() + b"\n")
            last_words = ""
            for line in (raw.decode(errors="replace").strip() for raw in child.stdout):
                if line.startswith(_ANSWER):
                    if cause := json.loads(line.removeprefix(_ANSWER)):
                        failures[variant] = cause
                    break
                last_words = line or last_words
            else:
                failures[variant] = f"the compiler died with status {child.wait()}: {last_words}"
                return


def serve() -> None:
    for line in sys.stdin:
        cause = None
        try:
            build(Variant(**json.loads(line)))
        except Exception as error:
            cause = last_line(error)
        print(f"\n{_ANSWER}{json.dumps(cause)}", flush=True)


def last_line(error: BaseException) -> str:
    """Triton's errors quote the kernel's source first."""
    return f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]
