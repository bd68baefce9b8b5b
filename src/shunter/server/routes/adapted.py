"""What the Responses and Messages routes share: a chat request in, and named events out."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator

from starlette.responses import Response

from shunter.chat.dialects import RestatedChat
from shunter.chat.markup import Kind, Part
from shunter.server.bodies import Json
from shunter.server.encoding import dump
from shunter.server.replies import EventStream
from shunter.server.routes.chat import ChatRequest
from shunter.server.routing import Call
from shunter.server.runs import Run


class RestatedRequest(RestatedChat, ChatRequest):
    pass


class Narrator(ABC):
    """Tells a reply as blocks that open, grow and close.

    A reply that is not streamed is told too, and only the finished document is sent, so the two
    cannot differ.
    """

    def __init__(self) -> None:
        self._kind: Kind | None = None
        self._pieces: list[str] = []

    async def whole(self, run: Run) -> Json:
        await run.finish()
        for _ in (*self._tell(run.job.choices[0].parts), *self._end(run)):
            pass
        return self.document(run)

    def stream(self, run: Run, call: Call) -> EventStream:
        async def chunks() -> AsyncIterator[bytes]:
            yield self._encode(self.opening())
            async for deltas in run.deltas():
                yield self._encode(self.progress(run))
                yield self._encode(self._tell(Part(d.kind, d.text) for d in deltas if d.text))
            yield self._encode(self._end(run))

        return EventStream(
            (chunk async for chunk in chunks() if chunk),
            call.gate.settings.sse_keep_alive,
            filler=lambda: self._encode([self.filler()]),
            failure=lambda error: self._encode([self.failure(error)]),
        )

    def refusal(self, error: Exception) -> Response:
        """A stream that fails as soon as it has begun."""
        events = self._encode([*self.opening(), self.failure(error)])
        return Response(events, media_type="text/event-stream")

    def opening(self) -> Iterable[Json]:
        """Sent at once."""
        return ()

    def progress(self, run: Run) -> Iterable[Json]:
        """Sent before each batch of the model's output."""
        return ()

    def stamped(self, event: Json) -> Json:
        return event

    @abstractmethod
    def open(self, kind: Kind, name: str) -> Iterable[Json]:
        """`name` is the tool's, if the block is a call."""

    @abstractmethod
    def grow(self, kind: Kind, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def close(self, kind: Kind, text: str, *, complete: bool) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self, run: Run) -> Iterable[Json]: ...

    @abstractmethod
    def document(self, run: Run) -> Json: ...

    @abstractmethod
    def filler(self) -> Json:
        """Sent during a silence."""

    @abstractmethod
    def failure(self, error: Exception) -> Json: ...

    def _tell(self, parts: Iterable[Part]) -> Iterator[Json]:
        for kind, text in parts:
            if kind is Kind.CALL:
                yield from self._turn_to(kind)
                yield from self.open(kind, text)
                continue
            if kind is Kind.ARGUMENTS:
                kind = Kind.CALL
            elif kind is not self._kind:
                yield from self._turn_to(kind)
                yield from self.open(kind, "")
            self._pieces.append(text)
            yield from self.grow(kind, text)

    def _turn_to(self, kind: Kind | None, *, complete: bool = True) -> Iterator[Json]:
        if self._kind:
            yield from self.close(self._kind, "".join(self._pieces), complete=complete)
        self._kind, self._pieces = kind, []

    def _end(self, run: Run) -> Iterator[Json]:
        yield from self._turn_to(None, complete=not run.job.choices[0].was_cut)
        yield from self.closing(run)

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), dump(self.stamped(event)))
            for event in events
        )
