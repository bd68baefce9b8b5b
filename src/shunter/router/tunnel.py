"""`/v1/ws/completions`: each WebSocket stays with the back end that was idlest when it opened."""

import aiohttp
import orjson
from starlette.websockets import WebSocket

from shunter.errors import ShunterError
from shunter.router.backend import Backend, Flight
from shunter.router.fleet import Fleet
from shunter.router.parcel import forwarded_headers
from shunter.router.reading import Reading
from shunter.router.relay import unavailable
from shunter.server.encoding import escape_line_breaks
from shunter.server.errors import explain
from shunter.server.frames import Frames, incoming_frames, send_frame
from shunter.server.routing import Call

_BAD_GATEWAY = 1014

_EngineSocket = aiohttp.ClientWebSocketResponse


async def tunnel(fleet: Fleet, call: Call, socket: WebSocket) -> None:
    async with incoming_frames(socket) as frames:
        try:
            await _converse(fleet, call, socket, frames)
        except ShunterError as error:
            await send_frame(socket, explain(error).body)
            await socket.close(_BAD_GATEWAY)


async def _converse(fleet: Fleet, call: Call, socket: WebSocket, frames: Frames) -> None:
    pool = fleet.pool(socket.query_params.get("model"))
    backend = min(pool.candidates(), key=lambda each: each.load, default=None)
    if backend is None:
        raise unavailable(pool)
    headers = backend.addressed(forwarded_headers(call, fleet.settings.backend_api_key))
    try:
        async with (
            backend.fuse(),
            fleet.http.ws_connect(
                backend.url + call.route, headers=headers, max_msg_size=0
            ) as engine,
        ):
            while True:
                await _take_turn(call, backend, engine, socket, await frames.get())
    except (aiohttp.ClientError, TimeoutError):
        backend.doubt.set()
        raise unavailable(pool) from None


async def _take_turn(
    call: Call, backend: Backend, engine: _EngineSocket, socket: WebSocket, frame: bytes
) -> None:
    try:
        call.gate.charge(call.address)
        with call.gate.place():
            await _answer(backend, engine, socket, frame)
    except ShunterError as error:
        await send_frame(socket, explain(error).body)


async def _answer(backend: Backend, engine: _EngineSocket, socket: WebSocket, frame: bytes) -> None:
    flight = Flight(backend, Reading(0), 0)
    try:
        await engine.send_str(frame.decode(errors="replace"))
        while (message := await engine.receive()).type is aiohttp.WSMsgType.TEXT:
            await socket.send_text(escape_line_breaks(message.data.encode()).decode())
            if orjson.loads(message.data).keys() & {"done", "error"}:
                return
        raise aiohttp.ServerDisconnectedError
    finally:
        flight.land(accepted=False)
