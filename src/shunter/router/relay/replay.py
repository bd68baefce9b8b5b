"""Carries a stream on from a second engine's answer, once that has matched all that was sent."""

from collections import defaultdict, deque
from typing import Any

from shunter.router.relay.sse import Event, parse_events

MAX_TRANSCRIPT_BYTES = 16 << 20

_LABELS = frozenset({"id", "item_id", "call_id", "created", "created_at"})
"""Made up by each engine. The client goes on seeing the first one's."""
_ACCOUNTS = frozenset({"usage", "engine_metrics", "timings", "sequence_number"})
"""About the engine's work, not the answer."""
_KEEP_ALIVES = ("ping", "response.in_progress")


class DivergedError(Exception):
    """The replay is not the answer that the client has begun to read."""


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
        self._awaited: defaultdict[str, deque[Event]] = defaultdict(deque)
        self._held: list[Event] = []
        self._originals: dict[str | int | float, Any] = {}
        self._last_sequence_number = -1
        for event in parse_events(sent):
            match event.data:
                case {"sequence_number": int(number)}:
                    self._last_sequence_number = number
            if not _is_keep_alive(event):
                self._awaited[_channel(event)].append(event)

    @property
    def caught_up(self) -> bool:
        return not any(self._awaited.values())

    def feed(self, events: bytes) -> bytes:
        """What to send the client. Nothing new is let out before all the old has matched."""
        waiting = b""
        for event in parse_events(events):
            if not event.data:
                waiting += event.serialise()
            elif _is_keep_alive(event) and not self.caught_up:
                continue
            elif awaited := self._awaited[_channel(event)]:
                if not self._same(awaited.popleft().data, event.data):
                    raise DivergedError
            else:
                self._held.append(event)
        if not self.caught_up:
            return waiting
        held, self._held = self._held, []
        return waiting + b"".join(self._continuing(event).serialise() for event in held)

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

    def _continuing(self, event: Event) -> Event:
        data = self._relabelled(event.data)
        if isinstance(data, dict) and "sequence_number" in data:
            self._last_sequence_number += 1
            data["sequence_number"] = self._last_sequence_number
        return Event(event.preamble, data)

    def _relabelled(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self._relabelled(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._relabelled(item) for item in value]
        return self._originals.get(value, value) if name in _LABELS else value


def _channel(event: Event) -> str:
    """Each choice's events have a fixed order, but choices may interleave in any way."""
    match event.data:
        case {"choices": [{"index": index}]}:
            return str(index)
    return ""


def _is_keep_alive(event: Event) -> bool:
    """Progress counts as one, since each engine reads a prompt in chunks of its own."""
    fields = event.data if isinstance(event.data, dict) else {}
    return not event.data or fields.get("type") in _KEEP_ALIVES or "prompt_progress" in fields
