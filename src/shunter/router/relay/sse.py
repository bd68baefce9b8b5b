"""Server-sent events, as any make of engine writes them."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

import aiohttp
import orjson

from shunter.http.encoding import dump

MAX_EVENT_BYTES = 64 << 20

_SERVER_FAULTS = ("server_error", "api_error")


class Event(NamedTuple):
    preamble: bytes
    """Its lines other than `data:`."""
    data: Any
    """Parsed JSON, or else the bytes."""

    def serialise(self) -> bytes:
        data = self.data if isinstance(self.data, bytes) else dump(self.data)
        return self.preamble + (b"data: %b\n\n" % data if data else b"\n")


async def whole_events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Each as soon as its last byte is in. Half an event could not be taken back."""
    pending = bytearray()
    async for chunk in content.iter_any():
        searched = max(0, len(pending) - 3)
        pending += chunk
        ends = [
            at + len(gap)
            for gap in (b"\n\n", b"\r\n\r\n")
            if (at := pending.rfind(gap, searched)) >= 0
        ]
        if ends:
            yield bytes(pending[: max(ends)])
            del pending[: max(ends)]
        elif len(pending) > MAX_EVENT_BYTES:
            raise aiohttp.ClientPayloadError("an event is too large")
    if pending:
        yield bytes(pending)


def parse_events(events: bytes) -> Iterator[Event]:
    for block in filter(None, events.replace(b"\r\n", b"\n").split(b"\n\n")):
        lines = block.split(b"\n")
        preamble = b"".join(line + b"\n" for line in lines if not line.startswith(b"data:"))
        data = b"\n".join(line[5:].strip() for line in lines if line.startswith(b"data:"))
        try:
            yield Event(preamble, orjson.loads(data))
        except orjson.JSONDecodeError:
            yield Event(preamble, data)


def split_at_failure(events: bytes) -> tuple[bytes, bytes]:
    """The events before one that reports a fault of the server, and those from it on."""
    if any(fault.encode() in events for fault in _SERVER_FAULTS):
        parsed = list(parse_events(events))
        for at, event in enumerate(parsed):
            match event.data:
                case {"error": dict(error)} | {"response": {"error": dict(error)}}:
                    if error.get("type") in _SERVER_FAULTS or error.get("code") in _SERVER_FAULTS:
                        pieces = [each.serialise() for each in parsed]
                        return b"".join(pieces[:at]), b"".join(pieces[at:])
    return events, b""
