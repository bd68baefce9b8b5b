"""`/v1/ws/completions`: each WebSocket stays with the back end that was idlest when it opened."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import orjson
from starlette.websockets import WebSocket

from shunter.errors import ShunterError
from shunter.http.calls import Call
from shunter.http.encoding import escape_line_breaks
from shunter.http.errors import explain
from shunter.http.websocket import answer_in_turn, send_json
from shunter.router.discovery.registry import BackendRegistry
from shunter.router.relay.response import unavailable
from shunter.router.request import forwarded_headers
from shunter.router.routing.backend import Backend, InFlightRequest
from shunter.router.routing.pool import BackendPool
from shunter.router.routing.prompts import HashedPrompt
from shunter.router.state import RouterState

_BAD_GATEWAY = 1014

_EngineSocket = aiohttp.ClientWebSocketResponse


async def relay_websocket(registry: BackendRegistry, call: Call, socket: WebSocket) -> None:
    await socket.accept()
    try:
        await _converse(registry, call, socket)
    except ShunterError as error:
        await send_json(socket, explain(error).body)
        await socket.close(_BAD_GATEWAY)


async def _converse(registry: BackendRegistry, call: Call, socket: WebSocket) -> None:
    pool = registry.pool(socket.query_params.get("model"))
    backend = min(pool.candidates(), key=lambda each: each.load, default=None)
    if backend is None:
        raise unavailable(pool)
    async with engine_socket(registry, pool, backend, call, pool.model) as engine:
        await answer_in_turn(socket, call, partial(answer_frame, backend, engine, socket))


@asynccontextmanager
async def engine_socket(
    router: RouterState, pool: BackendPool, backend: Backend, call: Call, model: str
) -> AsyncIterator[_EngineSocket]:
    url, query = backend.url + call.route, {"model": model}
    headers = backend.addressed(forwarded_headers(call, router.settings.backend_api_key))
    try:
        async with (
            backend.abortable(),
            router.http.ws_connect(url, params=query, headers=headers, max_msg_size=0) as engine,
        ):
            yield engine
    except (aiohttp.ClientError, TimeoutError):
        backend.suspect.set()
        raise unavailable(pool) from None


async def answer_frame(
    backend: Backend, engine: _EngineSocket, socket: WebSocket, turn: Call
) -> None:
    in_flight = InFlightRequest(backend, HashedPrompt(0), 0)
    try:
        await engine.send_str(turn.body.decode(errors="replace"))
        while (message := await engine.receive()).type is aiohttp.WSMsgType.TEXT:
            await socket.send_text(escape_line_breaks(message.data.encode()).decode())
            if orjson.loads(message.data).keys() & {"done", "error"}:
                return
        raise aiohttp.ServerDisconnectedError
    finally:
        in_flight.finish(accepted=False)
