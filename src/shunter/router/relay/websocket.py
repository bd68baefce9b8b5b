"""`/v1/ws/completions`: each WebSocket stays with the back end that was idlest when it opened."""

import aiohttp
import orjson
from starlette.websockets import WebSocket

from shunter.errors import ShunterError
from shunter.router.discovery.registry import BackendRegistry
from shunter.router.relay.response import unavailable
from shunter.router.request import forwarded_headers
from shunter.router.routing.backend import Backend, InFlightRequest
from shunter.router.routing.prompts import HashedPrompt
from shunter.server.encoding import escape_line_breaks
from shunter.server.errors import explain
from shunter.server.frames import Frames, incoming_frames, send_frame
from shunter.server.routing import Call

_BAD_GATEWAY = 1014

_EngineSocket = aiohttp.ClientWebSocketResponse


async def relay_websocket(registry: BackendRegistry, call: Call, socket: WebSocket) -> None:
    async with incoming_frames(socket) as frames:
        try:
            await _converse(registry, call, socket, frames)
        except ShunterError as error:
            await send_frame(socket, explain(error).body)
            await socket.close(_BAD_GATEWAY)


async def _converse(
    registry: BackendRegistry, call: Call, socket: WebSocket, frames: Frames
) -> None:
    pool = registry.pool(socket.query_params.get("model"))
    backend = min(pool.candidates(), key=lambda each: each.load, default=None)
    if backend is None:
        raise unavailable(pool)
    url = backend.url + call.route
    headers = backend.addressed(forwarded_headers(call, registry.settings.backend_api_key))
    try:
        async with (
            backend.abortable(),
            registry.http.ws_connect(url, headers=headers, max_msg_size=0) as engine,
        ):
            while True:
                frame = await frames.get()
                try:
                    call.gate.charge(call.address)
                    with call.gate.place():
                        await _answer(backend, engine, socket, frame)
                except ShunterError as error:
                    await send_frame(socket, explain(error).body)
    except (aiohttp.ClientError, TimeoutError):
        backend.suspect.set()
        raise unavailable(pool) from None


async def _answer(backend: Backend, engine: _EngineSocket, socket: WebSocket, frame: bytes) -> None:
    in_flight = InFlightRequest(backend, HashedPrompt(0), 0)
    try:
        await engine.send_str(frame.decode(errors="replace"))
        while (message := await engine.receive()).type is aiohttp.WSMsgType.TEXT:
            await socket.send_text(escape_line_breaks(message.data.encode()).decode())
            if orjson.loads(message.data).keys() & {"done", "error"}:
                return
        raise aiohttp.ServerDisconnectedError
    finally:
        in_flight.finish(accepted=False)
