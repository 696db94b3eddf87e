"""`vllm serve` on loopback, which finds the plugin by its entry point alone."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch

from tests.integrations.checkpoints import tiny_model
from tests.support import DEVICE, ROOT

# It passes without a GPU too, where the mark saves a minute.
pytestmark = [pytest.mark.engine, pytest.mark.gpu]
HOST, START_SECONDS = "127.0.0.1", 600
# Each of two blocks has four matmuls, and a short prompt takes them too. Then comes the head.
STEPS, STEP_MATMULS = 4, 9
OPTIONS = [
    *("--skip-tokenizer-init", "--max-num-seqs=8", "--no-enable-prefix-caching"),
    *("--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={2**26}"),
    "--worker-extension-cls=tests.integrations.vllm.engine.Probe",
]
if DEVICE.type == "cpu":
    OPTIONS += ["--enforce-eager", "--distributed-executor-backend=uni"]
    OPTIONS += ['--kernel-config={"enable_jit_warmup": false}']
    OPTIONS += ['--compilation-config={"custom_ops": ["none"]}']


@contextlib.contextmanager
def serving(folder, log):
    """Gives a function that posts to the server."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]

    def post(route, **body):
        headers = {"Content-Type": "application/json"}
        request = Request(f"http://{HOST}:{port}/{route}", json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    # A socket's path has a length limit that pytest's folders exceed.
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        command = "-m", "tests.integrations.vllm.command", "serve", folder, *OPTIONS
        variables = dict.fromkeys(["VLLM_CACHE_ROOT", "VLLM_RPC_BASE_PATH"], scratch)
        server = subprocess.Popen(
            [sys.executable, *command, f"--host={HOST}", f"--port={port}"],
            cwd=ROOT,
            env=os.environ | variables | {"VLLM_SERVER_DEV_MODE": "1"},  # for the probe's route
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-6000:]
                assert time.monotonic() < deadline, log.read_text()[-6000:]
                time.sleep(0.2)
            yield post
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def test_requests_run_our_kernels_and_get_the_models_answers(tmp_path):
    model, log = tiny_model(), tmp_path / "log"
    model.save_pretrained(tmp_path / "model")
    prompts = [list(range(first, first + 3)) for first in (1, 50, 100, 200)]
    with serving(tmp_path / "model", log) as post:

        def complete(prompt):
            sampling = {"temperature": 0, "max_tokens": STEPS, "logprobs": 0}
            ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
            return post("v1/completions", prompt=prompt, **sampling, **ids)["choices"][0]

        def counted(some):
            post("collective_rpc", method="start_counting")
            with ThreadPoolExecutor() as pool:
                answers = list(pool.map(complete, some))
            (counts,) = post("collective_rpc", method="stop_counting")["results"]
            assert counts["kernels"] >= STEPS * STEP_MATMULS
            assert (counts["builds"], counts["fallbacks"]) == (0, 0)
            return answers

        answers = counted(prompts[:1]) + counted(prompts[1:])
    assert re.search(r"rocm_skinny \S+: took (\d+) of \1 linear", log.read_text())
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer["token_ids"][:-1]])).logits[0, -STEPS:]
        best = logits.float().log_softmax(-1).max(-1)
        assert answer["token_ids"] == best.indices.tolist()
        logprobs = torch.tensor(answer["logprobs"]["token_logprobs"])
        torch.testing.assert_close(logprobs, best.values, rtol=0, atol=0.1)
