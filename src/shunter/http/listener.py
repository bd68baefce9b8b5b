"""Serves an application on a socket until a signal says to stop."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from shunter.errors import ShunterError
from shunter.http.connections import IDLE_SECONDS, Connections
from shunter.http.origins import listens_on_loopback
from shunter.http.settings import ServerSettings
from shunter.http.uploads import MAX_BODY_BYTES
from shunter.http.websocket import SocketProtocol

log = logging.getLogger(__name__)

DEFAULT_PORT = 8000
STALLED_READER_SECONDS = 60


def bind(settings: ServerSettings) -> socket.socket:
    """Takes the address. Connections are refused until `serve` is ready for them."""
    host, port = settings.host, DEFAULT_PORT if settings.port is None else settings.port
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise _cannot_listen(host, port, error) from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit this: the kernel drops a peer that takes no data for so long.
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_SECONDS * 1000
        )
    return listener


def inherit(descriptor: int) -> socket.socket:
    """A parent's socket. Its address is for the parent alone, and so is word of stopping."""
    log.setLevel(logging.WARNING)
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    return listener


def serve(
    app: ASGIApp,
    listener: socket.socket,
    settings: ServerSettings,
    abort: Callable[[], None],
) -> None:
    """`abort` should end, with errors, the requests that outlast the drain."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:
        raise _cannot_listen(host, port, error) from error
    if not settings.api_key and not listens_on_loopback(settings):
        log.warning("Anyone who can reach this port can use the server: consider --api-key")
    connections = Connections(app, settings)
    config = uvicorn.Config(
        connections,
        http=connections.protocol,
        interface="asgi3",
        lifespan="on",
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=int(settings.drain_seconds) + 2,
        ws=SocketProtocol,
        ws_max_size=MAX_BODY_BYTES,
        ws_per_message_deflate=False,
    )
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    _Server(config, url, settings.drain_seconds, abort).run([listener])


class _Server(uvicorn.Server):
    """The first signal lets requests finish for a while, and the second ends the process."""

    def __init__(
        self, config: uvicorn.Config, url: str, drain_seconds: float, abort: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._url = url
        self._drain_seconds = drain_seconds
        self._abort = abort

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if not self.should_exit:
            log.info("Listening on %s", self._url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Finishing running requests. A second signal stops at once.")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._abort)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True
        if not self.started:  # There is no request to finish, and the start can be a long one.
            asyncio.get_running_loop().call_soon_threadsafe(self._abort)


def _cannot_listen(host: str, port: int, error: OSError) -> ShunterError:
    return ShunterError(
        f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
    )
