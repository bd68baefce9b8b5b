"""Our engines behind the Rust `vllm-router` from PyPI, with nothing changed on either side."""

import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.router.support import chat, free_port
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.cluster

JSON = {"Content-Type": "application/json"}


@contextmanager
def vllm_router(engines, policy, log_path):
    port = free_port()
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", policy]
    command += ["--port", str(port), "--prometheus-port", str(free_port())]
    command += ["--worker-urls", *(each.url for each in engines)]
    with log_path.open("w") as log:
        router = Server(subprocess.Popen(command, stdout=log, stderr=log), port, log_path)

    def ready():
        assert router.process.poll() is None, router.log
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return router.get("/health").status == 200

    try:
        wait_for(ready)
        yield router
    finally:
        router.process.kill()
        router.process.wait()


@pytest.mark.parametrize("policy", ["cache_aware", "kv_aware"])
def test_answers_are_unchanged_and_prefixes_are_found(engines, policy, tmp_path):
    with vllm_router(engines, policy, tmp_path / "log") as router:
        client, direct = router.openai, engines[0].openai
        assert [model.id for model in client.models.list()] == ["wagon"]

        request = chat("Hello", model="wagon", seed=2, temperature=0.5, max_tokens=16)
        expected = direct.chat.completions.create(**request).choices[0].message.content
        assert client.chat.completions.create(**request).choices[0].message.content == expected
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        raw = {"model": "wagon", "prompt": "Once", "temperature": 0, "max_tokens": 8}
        answers = [each.post("/v1/completions", raw, JSON).json for each in (router, engines[0])]
        assert answers[0]["choices"] == answers[1]["choices"]

        for number in range(6):
            request = chat(f"{number} {policy} wagons wait at the signal. " * 8, model="wagon")
            _, again = (client.chat.completions.create(**request) for _ in range(2))
            assert again.usage.prompt_tokens_details.cached_tokens > again.usage.prompt_tokens - 17
        assert "WARN" not in router.log
