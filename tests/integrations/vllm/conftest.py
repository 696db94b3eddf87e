"""vLLM's real layers, outside an engine."""

import pytest

from tests.integrations.vllm.layers import distributed


@pytest.fixture(scope="session")
def vllm_config(tmp_path_factory):
    with distributed(tmp_path_factory.mktemp("gloo") / "store") as config:
        yield config


@pytest.fixture(autouse=True)
def _no_kinds_yet(monkeypatch):
    monkeypatch.setattr("rocm_skinny.integrations.vllm.op.kinds", {})
    monkeypatch.setattr("rocm_skinny.integrations.vllm.op.packed_layers", set())
    monkeypatch.setattr("rocm_skinny.integrations.vllm.op.rotated_heads", set())
