"""Run part of the suite again under the oldest supported Triton and vLLM."""

import pytest

from tests.support import OLDEST, python

pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.skipif(not OLDEST.is_dir(), reason="scripts/setup-tests installs these releases"),
]


def test_the_oldest_releases_come_first_on_that_path():
    code = "import triton, vllm; print(triton.__version__, vllm.__version__)"
    assert python("-c", code, PYTHONPATH=str(OLDEST)).stdout.endswith("3.6.0 0.26.0\n")


@pytest.mark.parametrize(
    "tests",
    [
        "kernels/test_results.py",
        "kernels/test_packed12.py",
        "integrations/vllm/test_layers.py",
        "integrations/vllm/test_packed.py",
        "integrations/vllm/test_quantised.py",
        "integrations/vllm/test_tensor_parallel.py::test_two_ranks",
    ],
)
def test_under_the_oldest_releases(tests):
    done = python("-m", "pytest", "-q", f"tests/{tests}", PYTHONPATH=str(OLDEST))
    assert " passed" in done.stdout
