"""Carries a stream on from a second engine's answer, once that has matched all that was sent."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

MAX_TRANSCRIPT_BYTES = 16 << 20

_LABELS = frozenset({"id", "item_id", "call_id", "created", "created_at"})
"""Made up by each engine. The client goes on seeing the first one's."""
_ACCOUNTS = frozenset({"usage", "engine_metrics", "timings", "sequence_number"})
"""About the engine's work, not the answer."""
_KEEP_ALIVES = ("ping", "response.in_progress")
_SERVER_FAULTS = ("server_error", "api_error")


class DivergedError(Exception):
    """The replay is not the answer that the client has begun to read."""


class _Event(NamedTuple):
    preamble: bytes
    """Its lines other than `data:`."""
    data: Any
    """Parsed JSON, or else the bytes."""

    @property
    def channel(self) -> str:
        """Each choice's events have a fixed order, but choices may interleave in any way."""
        match self.data:
            case {"choices": [{"index": index}]}:
                return str(index)
        return ""

    @property
    def is_keep_alive(self) -> bool:
        return not self.data or (
            isinstance(self.data, dict) and self.data.get("type") in _KEEP_ALIVES
        )


class Transcript:
    """What a client has been sent. It is parsed only if it comes to a replay."""

    def __init__(self) -> None:
        self.started = False
        """Whether there is more than comments."""
        self.complete = True
        """False once it has outgrown its limit."""
        self._sent = bytearray()

    def record(self, events: bytes) -> None:
        self.started = self.started or b"data:" in events
        self.complete = self.complete and len(self._sent) + len(events) <= MAX_TRANSCRIPT_BYTES
        if self.complete:
            self._sent += events

    def replay(self) -> "Replay":
        return Replay(bytes(self._sent))


class Replay:
    def __init__(self, sent: bytes) -> None:
        self.ids: dict[str, str] = {}
        """The replay's ids, by those that the client knows."""
        self._awaited: defaultdict[str, deque[_Event]] = defaultdict(deque)
        self._held: list[_Event] = []
        self._originals: dict[str | int | float, Any] = {}
        self._last_sequence_number = -1
        for event in _parse(sent):
            match event.data:
                case {"sequence_number": int(number)}:
                    self._last_sequence_number = number
            if not event.is_keep_alive:
                self._awaited[event.channel].append(event)

    @property
    def caught_up(self) -> bool:
        return not any(self._awaited.values())

    def feed(self, events: bytes) -> bytes:
        """What to send the client. Nothing new is let out before all the old has matched."""
        waiting = b""
        for event in _parse(events):
            if not event.data:
                waiting += _serialise(event)
            elif event.is_keep_alive and not self.caught_up:
                continue
            elif awaited := self._awaited[event.channel]:
                if not self._same(awaited.popleft().data, event.data):
                    raise DivergedError
            else:
                self._held.append(event)
        if not self.caught_up:
            return waiting
        held, self._held = self._held, []
        return waiting + b"".join(_serialise(self._continuing(event)) for event in held)

    def _same(self, sent: Any, replayed: Any, name: str = "") -> bool:
        if name in _LABELS and isinstance(replayed, str | int | float):
            if isinstance(sent, str) and isinstance(replayed, str):
                self.ids[sent] = replayed
            self._originals.setdefault(replayed, sent)
            return True
        if isinstance(sent, dict) and isinstance(replayed, dict):
            names = (sent.keys() | replayed.keys()) - _ACCOUNTS
            return all(self._same(sent.get(name), replayed.get(name), name) for name in names)
        if isinstance(sent, list) and isinstance(replayed, list):
            return len(sent) == len(replayed) and all(map(self._same, sent, replayed))
        return bool(sent == replayed)

    def _continuing(self, event: _Event) -> _Event:
        data = self._relabelled(event.data)
        if isinstance(data, dict) and "sequence_number" in data:
            self._last_sequence_number += 1
            data["sequence_number"] = self._last_sequence_number
        return _Event(event.preamble, data)

    def _relabelled(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self._relabelled(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._relabelled(item) for item in value]
        return self._originals.get(value, value) if name in _LABELS else value


def split_at_failure(events: bytes) -> tuple[bytes, bytes]:
    """The events before one that reports a fault of the server, and those from it on."""
    if any(fault.encode() in events for fault in _SERVER_FAULTS):
        parsed = list(_parse(events))
        for at, event in enumerate(parsed):
            match event.data:
                case {"error": dict(error)} | {"response": {"error": dict(error)}}:
                    if error.get("type") in _SERVER_FAULTS or error.get("code") in _SERVER_FAULTS:
                        pieces = list(map(_serialise, parsed))
                        return b"".join(pieces[:at]), b"".join(pieces[at:])
    return events, b""


def _parse(events: bytes) -> Iterator[_Event]:
    for block in filter(None, events.replace(b"\r\n", b"\n").split(b"\n\n")):
        lines = block.split(b"\n")
        preamble = b"".join(line + b"\n" for line in lines if not line.startswith(b"data:"))
        data = b"\n".join(line[5:].strip() for line in lines if line.startswith(b"data:"))
        try:
            yield _Event(preamble, orjson.loads(data))
        except orjson.JSONDecodeError:
            yield _Event(preamble, data)


def _serialise(event: _Event) -> bytes:
    data = event.data if isinstance(event.data, bytes) else orjson.dumps(event.data)
    return event.preamble + (b"data: %b\n\n" % data if data else b"\n")
