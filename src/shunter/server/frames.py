"""A WebSocket whose frames are requests, answered in turn."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import orjson
from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocket, WebSocketDisconnect

from shunter.server.endpoint import until

_READ_AHEAD = 4
"""Frames taken off the socket before their turn. Reading on is how a disconnection is seen."""


@asynccontextmanager
async def incoming_frames(socket: WebSocket) -> AsyncIterator[asyncio.Queue[bytes]]:
    """Its body is ended, without an error, when the client goes."""
    frames: asyncio.Queue[bytes] = asyncio.Queue(_READ_AHEAD)

    async def read() -> None:
        while (message := await socket.receive())["type"] != "websocket.disconnect":
            await frames.put(message.get("bytes") or (message.get("text") or "").encode())

    with suppress(ClientDisconnect, WebSocketDisconnect):
        async with until(read):
            yield frames


async def send_frame(socket: WebSocket, frame: object) -> None:
    await socket.send_text(orjson.dumps(frame).decode())
