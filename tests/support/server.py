"""A real `shunter` process on loopback, and small clients for it."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

TINY = Path(__file__).parents[1] / "data/token-routed/tiny-tr-hash"
SHUNTER = [sys.executable, "-c", "from shunter.cli import main; main()"]

GREEDY = {"temperature": 0, "repetition_penalty": 1}
"""Plain arg-max, which is how the reference continuations were made."""
ENDLESS = {"prompt": "sea", "max_tokens": 2000, "ignore_eos": True, "n": 128}
"""A completion that keeps the tiny model busy for far longer than any test."""


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """The JSON events of a stream, which must be well formed and end with [DONE]."""
        *blocks, done, end = (b for b in self.text.split("\n\n") if not b.startswith(":"))
        assert (done, end) == ("data: [DONE]", "")
        assert all(block.startswith("data: {") and "\n" not in block for block in blocks)
        return [json.loads(block.removeprefix("data: ")) for block in blocks]


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log_path: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text()

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, timeout=120)

    def send(self, method, path, body=None, headers=None):
        """Sends a request and leaves its connection open. A body of bytes goes as it is."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        payload = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method, path, payload, headers or {})
        return connection

    def request(self, method, path, body=None, headers=None):
        with closing(self.send(method, path, body, headers)) as connection:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def socket(self, **options):
        from websockets.sync.client import connect

        return connect(f"ws://127.0.0.1:{self.port}/v1/ws/completions", proxy=None, **options)

    def engine(self):
        return self.get("/health").json["engine"]

    def wait_until_idle(self):
        wait_for(lambda: self.engine()["active_requests"] == 0)


def wait_for(condition, seconds=60):
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return result


@contextmanager
def launch(*arguments, env=None, prelude=""):
    """Runs `shunter ARGUMENTS`, and yields once it says where it is listening.

    `prelude` is Python for the process to run first.
    """
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        path = Path(log.name)
        command = [*SHUNTER[:-1], f"{prelude}\n{SHUNTER[-1]}", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))

        def address():
            assert process.poll() is None, path.read_text()
            return re.search(r"Listening on http://\S+:(\d+)", path.read_text())

        try:
            yield Server(process, int(wait_for(address, seconds=600)[1]), path)
        finally:
            process.kill()
            process.wait()


def serve(model=TINY, *flags, **options):
    """`shunter serve` on a free port."""
    return launch("serve", model, "--port", "0", *flags, **options)
