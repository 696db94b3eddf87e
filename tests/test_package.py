import importlib.metadata
import re

import pytest

import rocm_skinny
from tests.support import python


def test_importing_loads_nothing_heavy_and_touches_no_gpu():
    code = """
import sys, rocm_skinny, rocm_skinny.cli
assert "torch" not in sys.modules
from rocm_skinny import *
import torch
print(torch.cuda.is_initialized(), {"vllm", "transformers"} & set(sys.modules))
"""
    assert python("-c", code).stdout == "False set()\n"


def test_unknown_names_are_attribute_errors():
    assert "linear" in dir(rocm_skinny)
    with pytest.raises(AttributeError, match="nothing"):
        _ = rocm_skinny.nothing


def test_installing_cannot_replace_the_users_builds():
    requirements = importlib.metadata.requires("rocm-skinny")
    names = {re.match(r"[\w-]+", line)[0] for line in requirements if '"dev"' not in line}
    assert "numpy" in names
    assert not names & {"torch", "triton", "vllm"}
