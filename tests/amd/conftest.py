"""Real builds, from processes of their own: this one may have Triton in its interpreter mode."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.amd.compiler import assembly_of, choose_triton


@pytest.fixture(scope="session")
def assemble(triton_path):
    """Variant -> assembly text."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, choose_triton, (triton_path,)) as process:
        yield functools.cache(lambda variant: process.submit(assembly_of, variant).result())
