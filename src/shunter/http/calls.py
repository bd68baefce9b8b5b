"""The life of one request: guards, body, reply, and a line in the log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shunter.chat import Caller
from shunter.http.errors import Envelope, explain
from shunter.http.guards import Guards, identify
from shunter.http.responses import error_response
from shunter.http.uploads import MAX_BODY_BYTES, read_body

log = logging.getLogger("shunter.requests")

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass(slots=True)
class Call:
    """One request, or one frame of a WebSocket."""

    connection: HTTPConnection
    caller: Caller
    guards: Guards
    id: str = ""
    body: bytes = b""
    held: ExitStack = field(default_factory=ExitStack)
    """Released when the reply has been sent, or the client has gone."""
    log_fields: dict[str, Any] = field(default_factory=dict)
    """Ids and counts, never a caller's text."""
    headers: dict[str, str] = field(default_factory=dict)
    """For its reply, whatever form that takes. Never a caller's text either."""
    logged_upstream: bool = False
    """It went to an engine that writes to this log, and has more to say of it."""

    @property
    def route(self) -> str:
        """As it was declared, without the caller's text. Empty if there is none."""
        return getattr(self.connection.scope.get("route"), "path_format", "")

    @property
    def address(self) -> str:
        return self.connection.client.host if self.connection.client else ""


class CallMiddleware:
    """Gives each request its `Call`, and answers whatever it raises in the route's envelope."""

    def __init__(self, app: ASGIApp, guards: Guards, envelopes: Mapping[str, Envelope]) -> None:
        self._app = app
        self._guards = guards
        self._envelopes = envelopes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if scope.get("method") == "HEAD":  # The server leaves out the body.
            scope = {**scope, "method": "GET"}
        connection, began = HTTPConnection(scope), time.monotonic()
        given_id = connection.headers.get("x-request-id", "")
        request_id = given_id if _REQUEST_ID.fullmatch(given_id) else secrets.token_hex(8)
        call = Call(connection, identify(connection.headers), self._guards, request_id)
        scope["shunter.call"] = call
        status, answered = None, False

        async def send_identified(message: Message) -> None:
            nonlocal status, answered
            if message["type"] in ("http.response.start", "websocket.accept"):
                status = message.get("status", 101)
                MutableHeaders(scope=message).update({"x-request-id": request_id, **call.headers})
            await send(message)
            answered = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            with call.held, suppress(ClientDisconnect):
                app = Response() if scope.get("method") == "OPTIONS" else self._app
                await app(scope, receive, send_identified)
        except Exception as error:
            if status is not None:
                raise
            response = error_response(explain(error), self._envelopes.get(scope["path"]))
            await response(scope, receive, send_identified)
        if scope["type"] == "http" and call.route:
            elapsed = round((time.monotonic() - began) * 1000)
            fields = {"request": request_id, "status": status, "ms": elapsed, **call.log_fields}
            fields |= {} if answered else {"disconnected": True}
            # Monitors poll the GET routes many times a second.
            news = scope["method"] == "POST" and not (call.logged_upstream and status == 200)
            level = logging.INFO if news else logging.DEBUG
            log.log(level, "%s %s", scope["method"], call.route, extra={"fields": fields})


async def _current_call(connection: HTTPConnection) -> Call:
    call: Call = connection.scope["shunter.call"]
    return call


CurrentCall = Annotated[Call, Depends(_current_call)]


async def _authenticate(call: CurrentCall) -> None:
    call.guards.authenticate(call.caller)


KEYED = Depends(_authenticate)
"""For every router but those of the health routes and the page."""


@dataclass(frozen=True, slots=True)
class JsonBody:
    """A POST route's dependency: admits the request and reads its bytes into `Call.body`.

    FastAPI would parse and validate a body on the event loop, where a long one stalls every
    stream. Routes do both in a thread, so `models` only describe the body.
    """

    models: tuple[object, ...]
    events: object
    """The type of each event, if the reply can be a stream."""
    limit: int
    pending: bool
    """It gives the engine work, so it counts as pending and can be refused under load."""

    async def __call__(self, request: Request, call: CurrentCall) -> AsyncIterator[None]:
        if self.pending or call.route.startswith("/v1/"):
            call.guards.charge(call.address)
        if self.pending:
            call.guards.check_room()
        call.body = await read_body(request, self.limit, call.held)
        # Only now does it take a place, or a slow upload could keep others out.
        if self.pending:
            call.held.enter_context(call.guards.place())

        async def disconnection() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        async with until(disconnection):
            yield


def body(
    *models: object,
    events: object = None,
    limit: int = MAX_BODY_BYTES,
    pending: bool = False,
) -> list[Any]:
    """The `dependencies` of a POST route."""
    return [Depends(JsonBody(models, events, limit, pending))]


@asynccontextmanager
async def until(gone: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Interrupts its body with `ClientDisconnect` as soon as `gone` returns."""

    async def watch() -> None:
        await gone()
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        raise ClientDisconnect from None
