"""A `shunter serve` process that never outlives its parent, however the parent ends.

It is started before it is told what to serve, so that its imports can be done ahead of need.
`cli/supervised.py` is the other end of its standard input.
"""

import asyncio
import json
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from yarl import URL

_LONGEST_LINE = 1 << 24


@dataclass(frozen=True, slots=True)
class EngineProcess:
    process: asyncio.subprocess.Process
    url: str
    """It takes connections at once, and answers them when the model has loaded."""
    _descriptor: int

    @classmethod
    async def start(cls, host: str, variables: Mapping[str, str], *, piped: bool) -> Self:
        """If `piped`, the caller must read all that it logs, from `process.stdout`."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as listener:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "shunter.cli.supervised"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE if piped else None,
                stderr=asyncio.subprocess.STDOUT if piped else None,
                limit=_LONGEST_LINE,
                env=variables,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which still has work for it.
            )
            url = URL.build(scheme="http", host=host, port=listener.getsockname()[1])
            return cls(process, str(url), listener.fileno())

    @property
    def alive(self) -> bool:
        return self.process.returncode is None

    def serve(self, arguments: Sequence[str]) -> None:
        """They are in no process listing, so they can hold a key."""
        self._tell(["serve", f"--fd={self._descriptor}", *arguments])

    def limit_threads(self, threads: int) -> None:
        """Zero lifts the limit."""
        self._tell(threads)

    async def ending(self) -> str:
        """Waits for it, and then says how it came about."""
        status = await self.process.wait()
        if status >= 0:
            return f"its process exited with status {status}"
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return f"its process was ended by a signal ({signal.strsignal(-status)}){hint}"

    async def stop(self, seconds: float) -> None:
        """It has so long to finish its requests, and to write its cache."""
        assert self.process.stdin
        self.process.stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), seconds)
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    def _tell(self, order: object) -> None:
        if (pipe := self.process.stdin) and not pipe.is_closing():
            pipe.write(json.dumps(order).encode() + b"\n")
