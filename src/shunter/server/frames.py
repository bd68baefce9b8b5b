"""A WebSocket whose frames are requests, answered in turn.

Frames share the bound on bodies from their first byte until they have been answered. A socket
that would pass it is closed, since a frame cannot be refused before its turn.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode

from shunter.errors import OverloadedError
from shunter.server.encoding import dump_gradually
from shunter.server.endpoint import until
from shunter.server.intake import MAX_BODY_BYTES, UPLOAD_SECONDS, Claim

IDLE_SOCKET_SECONDS = 600
"""For a socket that needed no key. Libraries answer pings unasked, so those never end it."""

_READ_AHEAD = 4
"""Frames taken off the socket before their turn. Reading on is how a disconnection is seen."""


class SocketProtocol(WebSocketsSansIOProtocol):
    """Counts and times a frame while it arrives. An application sees it only when it is whole."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._claim = Claim()
        self._deadline: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        try:
            self._claim.resize(self._claim.size + len(data))
        except OverloadedError as error:
            self._fail(CloseCode.TRY_AGAIN_LATER, str(error))
            return
        super().data_received(data)
        whole = not self.queue.empty()
        if not (whole or self.frames):  # Whatever has been parsed was pings and pongs.
            self._claim.resize(len(self.conn.reader.buffer), admitted=True)
        if whole or not self._claim.size:
            self._cancel_deadline()
        elif self._claim.size > 2 * MAX_BODY_BYTES:
            self._fail(CloseCode.MESSAGE_TOO_BIG, "Too much came between the parts of a frame.")
        elif self._deadline is None:
            late = f"The frame did not arrive within {UPLOAD_SECONDS} seconds."
            self._deadline = self.loop.call_later(
                UPLOAD_SECONDS, self._fail, CloseCode.POLICY_VIOLATION, late
            )

    async def receive(self) -> Any:
        message = await super().receive()
        # Reading pauses at a whole frame, so little of the next can have come.
        self._release()
        return message

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        # The parser is part of a cycle, so half a frame would stay until a full collection.
        self.conn.reader.discard()
        super().connection_lost(exc)

    def _release(self) -> None:
        self._claim.resize(0)
        self._cancel_deadline()

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _fail(self, code: CloseCode, reason: str) -> None:
        self.conn.fail(code, reason)
        self.transport.writelines(self.conn.data_to_send())
        self.transport.close()


class Frames(asyncio.Queue[bytes]):
    """A frame counts until the next one is asked for, so its reader must let go of it first."""

    def __init__(self, claim: Claim, socket: WebSocket) -> None:
        super().__init__(_READ_AHEAD)
        self._socket = socket
        self._claim = claim
        self._in_hand = 0

    async def put(self, item: bytes) -> None:
        self._claim.resize(self._claim.size + len(item), admitted=True)
        await super().put(item)

    async def get(self) -> bytes:
        self._claim.resize(self._claim.size - self._in_hand)
        try:
            async with asyncio.timeout(None if self._socket.state.keyed else IDLE_SOCKET_SECONDS):
                frame = await super().get()
        except TimeoutError:
            reason = f"No request came for {IDLE_SOCKET_SECONDS} seconds."
            await self._socket.close(CloseCode.GOING_AWAY, reason)
            raise WebSocketDisconnect from None
        self._in_hand = len(frame)
        return frame


@asynccontextmanager
async def incoming_frames(socket: WebSocket) -> AsyncIterator[Frames]:
    """Its body is ended, without an error, when the client goes."""

    async def read() -> None:
        with suppress(WebSocketDisconnect):
            while True:
                await frames.put(await _receive(socket))

    with closing(Claim()) as claim, suppress(ClientDisconnect, WebSocketDisconnect):
        frames = Frames(claim, socket)
        async with until(read):
            yield frames


async def send_frame(socket: WebSocket, frame: object) -> None:
    await socket.send_text((await dump_gradually(frame)).decode())


async def _receive(socket: WebSocket) -> bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return message.get("bytes") or (message.get("text") or "").encode()
