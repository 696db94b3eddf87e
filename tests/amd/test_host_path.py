import json
import re

from tests.support import ROOT, python


def test_launches_reach_the_hip_runtime_with_their_arguments(triton_path, tmp_path):
    command = "-m", "tests.amd.rocm_machine", tmp_path
    done = python(*command, TRITON_INTERPRET=None, PYTHONPATH=triton_path)
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert len(lines) == 20
    assert lines[::2] == lines[1::2]


def test_nothing_nvidia_only_is_imported():
    nvidia_only = re.compile(
        r"^\s*(from|import) .*(nvidia|extra\.cuda|\bcuda\b|nvml)", re.MULTILINE
    )
    sources = list((ROOT / "rocm_skinny").rglob("*.py"))
    assert sources
    assert not [path for path in sources if nvidia_only.search(path.read_text())]
