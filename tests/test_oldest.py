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


VLLM = "tests/integrations/vllm/test_{}.py".format
# These repeat the code paths of other tests, with other sizes.
REPEATS = "shipped_tiles or partial_waves"
PARTS = {
    "kernels": [
        *("tests/kernels/test_results.py", "tests/kernels/test_packed12.py"),
        *("-k", f"not ({REPEATS})"),
    ],
    "layers": list(map(VLLM, ["internals", "layers", "packed", "tensor_parallel"])),
    "rotation": [VLLM("rotary"), "-k", "take_one_kernel"],
    "quantised layers": [VLLM("quantised")],
}


@pytest.mark.parametrize("part", PARTS)
def test_under_the_oldest_releases(part):
    done = python("-m", "pytest", "-q", *PARTS[part], PYTHONPATH=str(OLDEST))
    assert " passed" in done.stdout
