"""A WebSocket whose messages are requests, answered in turn.

Messages share the bound on bodies from their first byte until they have been answered. A socket
that would pass it is closed, since a message cannot be refused before its turn.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Close, CloseCode, Frame, Opcode

from shunter.errors import OverloadedError, ShunterError
from shunter.http.calls import Call, log, until
from shunter.http.encoding import dump_gradually
from shunter.http.errors import explain
from shunter.http.uploads import MAX_BODY_BYTES, UPLOAD_SECONDS, Claim

IDLE_SOCKET_SECONDS = 600
"""For a socket that needed no key. Libraries answer pings unasked, so those never end it."""
MAX_FRAGMENTS = 16_384

_READ_AHEAD = 4
"""Messages taken off the socket before their turn. Reading on is how a disconnection is seen."""
_PASSED_ON = "shunter.passed_on"
_FINAL, _RESERVED, _OPCODE, _CONTROL, _MASKED = 0x80, 0x70, 0x0F, 0x08, 0x80


class SocketProtocol(WebSocketsSansIOProtocol):
    """Counts and times a message while it arrives, and hands uvicorn only whole ones.

    Only asyncio's callbacks are overridden.
    """

    def __init__(self, *, app_state: dict[str, Any], **options: Any) -> None:
        self._arriving, self._passed_on = Claim(), Claim()
        super().__init__(app_state={**app_state, _PASSED_ON: self._passed_on}, **options)
        self._unread: bytearray | None = None
        """None until the handshake has gone by."""
        self._fragments: list[bytearray] = []
        """The frames so far of a message that has more."""
        self._payload = 0
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wire: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        if self._unread is None:
            self._unread = bytearray()
            super().data_received(data)
            return
        try:
            self._arriving.resize(self._arriving.size + len(data))
        except OverloadedError as error:
            self._fail(CloseCode.TRY_AGAIN_LATER, str(error))
            return
        self._unread += data
        if ready := b"".join(self._ready_frames(self._unread)):
            self._arriving.resize(self._arriving.size - len(ready))
            super().data_received(ready)
        if self._arriving.size and not self._deadline:
            late = f"The frame did not arrive within {UPLOAD_SECONDS} seconds."
            self._deadline = asyncio.get_running_loop().call_later(
                UPLOAD_SECONDS, self._fail, CloseCode.POLICY_VIOLATION, late
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._unread, self._fragments = None, []
        self._arriving.close()
        self._passed_on.close()
        self._cancel_deadline()
        super().connection_lost(exc)

    def _ready_frames(self, unread: bytearray) -> Iterator[bytearray]:
        """Control frames and whole messages. RFC 6455, section 5.2, has a frame's layout."""
        while len(head := unread[:10]) >= 2:
            width = {126: 2, 127: 8}.get(size := head[1] & ~_MASKED, 0)
            size = int.from_bytes(head[2 : 2 + width]) if width else size
            opcode, end = head[0] & _OPCODE, 2 + width + 4 + size
            stray = not opcode & _CONTROL and (opcode == Opcode.CONT) != bool(self._fragments)
            if stray or head[0] & _RESERVED or not head[1] & _MASKED:
                return self._fail(CloseCode.PROTOCOL_ERROR, "That is not a client's next frame.")
            if self._payload + size > MAX_BODY_BYTES or len(self._fragments) >= MAX_FRAGMENTS:
                return self._fail(CloseCode.MESSAGE_TOO_BIG, "The message is over its limits.")
            if end > len(unread):
                return
            frame = unread[:end]
            del unread[:end]
            if opcode & _CONTROL:
                yield frame
            else:
                self._fragments.append(frame)
                self._payload += size
                if head[0] & _FINAL:
                    self._passed_on.resize(self._passed_on.size + self._payload, admitted=True)
                    yield from self._fragments
                    self._fragments, self._payload = [], 0
            if not self._fragments:
                self._cancel_deadline()

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _fail(self, code: CloseCode, reason: str) -> None:
        self._wire.write(Frame(Opcode.CLOSE, Close(code, reason).serialize()).serialize(mask=False))
        self._wire.close()


async def answer_in_turn(
    socket: WebSocket, call: Call, answer: Callable[[Call], Awaitable[None]]
) -> None:
    """Each message is guarded and logged as a request is. It returns when the client has gone."""
    messages: asyncio.Queue[bytes] = asyncio.Queue(_READ_AHEAD)
    idle_seconds = None if call.guards.settings.api_key else IDLE_SOCKET_SECONDS
    # Under Ray, whose proxy holds the connection, nothing has counted the message so far.
    passed_on: Claim = socket.scope.get("state", {}).get(_PASSED_ON) or Claim()

    async def read() -> None:
        while (message := await socket.receive())["type"] != "websocket.disconnect":
            data = message.get("bytes") or (message.get("text") or "").encode()
            passed_on.resize(max(0, passed_on.size - len(data)))
            claim.resize(claim.size + len(data), admitted=True)
            await messages.put(data)
            del message, data  # Or they would outlast their claim while the socket is idle.

    async def take_turn() -> None:
        try:
            async with asyncio.timeout(idle_seconds):
                turn = replace(call, body=await messages.get(), held=ExitStack(), log_fields={})
        except TimeoutError:
            await socket.close(CloseCode.GOING_AWAY, f"No request came for {idle_seconds} seconds.")
            raise WebSocketDisconnect from None
        try:
            call.guards.charge(call.address)
            with call.guards.place(), turn.held:
                await answer(turn)
        except ShunterError as error:
            await send_json(socket, explain(error).body)
        claim.resize(claim.size - len(turn.body))
        log.info("WebSocket %s", call.route, extra={"fields": turn.log_fields})

    with closing(Claim()) as claim, suppress(ClientDisconnect, WebSocketDisconnect):
        async with until(read):
            while True:
                await take_turn()


async def send_json(socket: WebSocket, content: object) -> None:
    await socket.send_text((await dump_gradually(content)).decode())
