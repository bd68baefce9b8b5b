"""The life of one request: guards, body, handler, reply, and a line in the log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Generic

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from shunter.server.errors import ApiError
from shunter.server.gate import Gate, identify
from shunter.server.intake import read_body
from shunter.server.replies import error_reply, json_reply
from shunter.server.routing import Call, Route, S, SocketHandler

log = logging.getLogger("shunter.requests")

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Endpoint(Generic[S]):
    route: Route[S]
    served: S
    gate: Gate
    wrong_method_status: int = 405

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        request = Request(scope, receive)
        call = Call(request, identify(request.headers), self.route.path, self.gate)
        given_id = request.headers.get("x-request-id", "")
        request_id = given_id if _REQUEST_ID.fullmatch(given_id) else secrets.token_hex(8)
        status: int | None = None

        async def send_identified(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = {"x-request-id": request_id, **call.headers}.items()
                message["headers"] = [
                    *message["headers"],
                    *((n.encode(), v.encode()) for n, v in added),
                ]
            await send(message)

        with call.held:
            try:
                await self._admit(request, call)
                async with until(lambda: _disconnection(receive)):
                    reply = await self.route.handler(self.served, call)
                    response: ASGIApp = reply if callable(reply) else json_reply(reply)
                    await response(scope, receive, send_identified)
            except ClientDisconnect:
                call.notes["disconnected"] = True
            except Exception as error:  # Whatever it is, the caller gets the error envelope.
                if status is not None:
                    raise
                await self.route.error_reply(error)(scope, receive, send_identified)
        elapsed = round((time.monotonic() - began) * 1000)
        self._log({"request": request_id, "status": status, "ms": elapsed, **call.notes})

    async def _admit(self, request: Request, call: Call) -> None:
        route = self.route
        if route.method != ("GET" if request.method == "HEAD" else request.method):
            message = f"This route takes {route.method} requests."
            allow = {"Allow": f"{route.method}, OPTIONS"}
            raise ApiError(self.wrong_method_status, message, code="not_found", headers=allow)
        if not route.public:
            self.gate.authenticate(call.caller)
        if route.method != "POST":
            return
        if route.path.startswith("/v1/"):
            self.gate.charge(call.address)
        if route.works:
            self.gate.check_room()
        call.body = await read_body(request, route.body_limit, call.held)
        # Only now does it take a place, or a slow upload could keep others out.
        if route.works:
            call.held.enter_context(self.gate.place())

    def _log(self, fields: dict[str, object]) -> None:
        # Monitors poll the GET routes many times a second.
        level = logging.DEBUG if self.route.method == "GET" else logging.INFO
        log.log(level, "%s %s", self.route.method, self.route.path, extra={"fields": fields})


@dataclass(frozen=True, slots=True)
class SocketEndpoint(Generic[S]):
    path: str
    handler: SocketHandler[S]
    served: S
    gate: Gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        socket = WebSocket(scope, receive, send)
        call = Call(socket, identify(socket.headers), self.path, self.gate)
        try:
            self.gate.authenticate(call.caller)
        except ApiError as error:
            await socket.send_denial_response(error_reply(error))
            return
        socket.state.keyed = bool(self.gate.settings.api_key)
        await socket.accept()
        await self.handler(self.served, call, socket)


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


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
