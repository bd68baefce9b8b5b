"""Bounds the connections that have no request in hand, in time and in number.

Each holds a file descriptor, and needs no key to do so. Those that have never shown the key are
counted apart, so that however many come, they push out only each other.
"""

import asyncio
import resource
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shunter.http.encoding import dump
from shunter.http.errors import ApiError
from shunter.http.guards import identify, is_authorised
from shunter.http.heads import HeadFilter
from shunter.http.settings import ServerSettings

FIRST_REQUEST_SECONDS = 30
IDLE_SECONDS = 120
"""Longer than clients and proxies keep theirs, so that they are the ones to close."""
OPEN_FILES = 16_384
"""A quarter of them is for each kind of waiting connection, and half for everything else."""

_STATE_KEY = "shunter.connection"


class _Waiting:
    """Connections of one kind, the longest waiting first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._deadlines: OrderedDict[Connection, asyncio.TimerHandle] = OrderedDict()

    def add(self, connection: "Connection", seconds: float) -> None:
        self._deadlines[connection] = asyncio.get_running_loop().call_later(
            seconds, connection.close
        )
        if len(self._deadlines) > self._limit:
            next(iter(self._deadlines)).close()

    def discard(self, connection: "Connection") -> None:
        if deadline := self._deadlines.pop(connection, None):
            deadline.cancel()


class Connection:
    """Only a whole request line with its headers puts off the deadline, so dribbling does not."""

    def __init__(self, transport: asyncio.Transport, anonymous: _Waiting, idle: _Waiting) -> None:
        self.heads = HeadFilter()
        self._transport = transport
        self._idle = idle
        self._kind = anonymous
        self._requests = 0
        """The next can begin between one's last byte and the end of its handler."""
        self.wait(FIRST_REQUEST_SECONDS)

    def wait(self, seconds: float) -> None:
        self.forget()
        if not (self._requests or self._transport.is_closing()):
            self._kind.add(self, seconds)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """For a caller who has the key, or needs none."""
        self.forget()
        self._kind = self._idle
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self.wait(IDLE_SECONDS)

    def refuse(self, error: ApiError) -> None:
        """Answers what never became a request."""
        body = dump(error.body)
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._transport.write(head.encode() + body)
        self.close()

    def close(self) -> None:
        self.forget()
        if self._kind is self._idle:
            self._transport.close()  # It first sends what remains of the last reply.
        else:
            self._transport.abort()

    def forget(self) -> None:
        self._kind.discard(self)


class Connections:
    """An application's outermost layer. The server must be given `protocol` too."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings
        limit = _raise_file_limit() // 4
        self.protocol = _protocol(_Waiting(limit), _Waiting(limit))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        connection: Connection = scope["state"][_STATE_KEY]
        connection.heads.unstarted -= 1
        if is_authorised(identify(Headers(scope=scope)), self._settings):
            with connection.serving():
                await self._app(scope, receive, send)
        else:
            connection.wait(IDLE_SECONDS)
            await self._app(scope, receive, send)


def _protocol(anonymous: _Waiting, idle: _Waiting) -> type[asyncio.Protocol]:
    class Protocol(HttpToolsProtocol):
        """Only asyncio's callbacks are overridden. After an upgrade to a WebSocket they stop."""

        def __init__(self, *, app_state: dict[str, Any], **options: Any) -> None:
            self._request_state = dict(app_state)
            super().__init__(app_state=self._request_state, **options)

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._connection = Connection(transport, anonymous, idle)
            self._request_state[_STATE_KEY] = self._connection

        def data_received(self, data: bytes) -> None:
            try:
                if passed := self._connection.heads.feed(data):
                    super().data_received(passed)
            except ApiError as error:
                self._connection.refuse(error)

        def connection_lost(self, exc: Exception | None) -> None:
            self._connection.forget()
            super().connection_lost(exc)

    return Protocol


def _raise_file_limit() -> int:
    """Shells start programs with 1,024, or 256 on macOS. Returns how many files can be had."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        return wanted
    return soft
