"""Starts a server on loopback, and times its completions."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SHUNTER = [str(Path(sys.executable).with_name("shunter")), "serve"]
PATIENCE = 600
"""Seconds to wait for a server to start, or to answer."""


@dataclass(frozen=True)
class Timing:
    prefill: float
    """Tokens per second, as is `decode`."""
    decode: float


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    url: str

    def get(self, path: str) -> Any:
        with urllib.request.urlopen(self.url + path, timeout=PATIENCE) as response:
            return json.load(response)

    def complete(self, prompt: Sequence[int], tokens: int) -> Timing:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 1, "seed": prompt[0]}
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps({**body, "ignore_eos": True, "stream": True}).encode(),
            {"Content-Type": "application/json"},
        )
        sent = time.perf_counter()
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            events = [(time.perf_counter(), x) for x in response if x.startswith(b"data: {")]
        if b'"length"' not in events[-1][1]:
            raise SystemExit(f"the completion ended early: {events[-1][1]!r}")
        first, last = events[0][0], events[-1][0]
        return Timing(len(prompt) / (first - sent), (tokens - 1) / max(last - first, 1e-9))

    def peak_memory(self) -> int:
        words = Path(f"/proc/{self.process.pid}/status").read_text().split()
        return int(words[words.index("VmHWM:") + 1]) << 10


@contextmanager
def serving(command: Sequence[object]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, stdout=sys.stderr) as process:
        try:
            server = Server(process, f"http://127.0.0.1:{port}")
            _wait_for(server)
            yield server
        finally:
            process.terminate()


def _wait_for(server: Server) -> None:
    deadline = time.monotonic() + PATIENCE
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            server.get("/health")
            return
        except OSError:
            time.sleep(0.2)
    raise SystemExit("the server did not start")
