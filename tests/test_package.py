import importlib.metadata
import re
import sys

import pytest

import rocm_skinny
from tests.support import python

OPTIONAL = "vllm", "transformers", "matplotlib"


def imported_by(code):
    """The packages that a fresh process loads for `code`, apart from Python's own."""
    report = "print(*{name.partition('.')[0] for name in sys.modules.keys() - before})"
    out = python("-c", f"import sys; before = set(sys.modules)\n{code}\n{report}").stdout
    return set(out.splitlines()[-1].split()) - sys.stdlib_module_names


def test_the_import_loads_no_other_package():
    assert imported_by("import rocm_skinny") == {"rocm_skinny"}


def test_help_loads_nothing_slow():
    loaded = imported_by("from rocm_skinny.cli import app; app(['--help'], standalone_mode=False)")
    assert "typer" in loaded
    assert not loaded & {*OPTIONAL, "torch", "triton", "numpy", "huggingface_hub", "safetensors"}


def test_the_public_names_need_no_optional_package_and_touch_no_gpu():
    code = """
from rocm_skinny import *
import torch
assert patch(torch.nn.Linear(8, 8)).taken
assert not torch.cuda.is_initialized()
assert "torch._dynamo" not in sys.modules  # which takes longer than torch itself
"""
    loaded = imported_by(code)
    assert "triton" in loaded
    assert not loaded & {*OPTIONAL, "typer", "huggingface_hub"}


def test_unknown_names_are_attribute_errors():
    assert "linear" in dir(rocm_skinny)
    with pytest.raises(AttributeError, match="nothing"):
        _ = rocm_skinny.nothing


def test_installing_cannot_replace_the_users_builds():
    requirements = importlib.metadata.requires("rocm-skinny")
    names = {re.match(r"[\w-]+", line)[0] for line in requirements if '"dev"' not in line}
    assert "numpy" in names
    assert not names & {"torch", "triton", "vllm"}
