"""A `shunter serve` process that never outlives its parent, however the parent ends."""

import json
import socket
import subprocess
import sys
from collections.abc import Sequence

from yarl import URL

from shunter import environment
from shunter.errors import EngineError


class EngineProcess:
    def __init__(self, arguments: Sequence[str], host: str, key: str) -> None:
        port = _free_port(host)
        url = URL.build(scheme="http", host=host, port=port)
        self.url = str(url)
        anywhere = f"tcp://{url.host_subcomponent}:*"
        events = {"enable_kv_cache_events": True, "endpoint": anywhere, "replay_endpoint": anywhere}
        own = ["--host", host, "--port", str(port), "--kv-events-config", json.dumps(events)]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "shunter.cli.supervised", "serve", *arguments, *own],
            stdin=subprocess.PIPE,
            env=environment.for_child(SHUNTER_API_KEY=key),
        )

    def require_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            raise EngineError(f"shunter serve exited with status {status}; see the replica's log")

    def stop(self) -> None:
        """Waits for it to finish its requests."""
        self._process.terminate()
        self._process.communicate()


def _free_port(host: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.bind((host, 0))
        return int(listener.getsockname()[1])
