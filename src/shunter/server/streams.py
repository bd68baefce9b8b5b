"""Sends what a `Writer` spells, as one document or as server-sent events."""

from collections.abc import AsyncIterator, Iterable

from starlette.responses import Response

from shunter.generation import Generation
from shunter.http.calls import Call
from shunter.http.encoding import dump, dump_gradually, event
from shunter.http.responses import event_stream, long_response
from shunter.protocols.openai.common import WireRequest
from shunter.protocols.writer import Writer
from shunter.server.service import TextService
from shunter.validation import Json


async def reply(
    service: TextService, call: Call, generation: Generation, writer: Writer, request: WireRequest
) -> Response:
    """A generation that the engine refuses raises here, before any stream has begun."""
    call.held.enter_context(
        service.serving(
            generation,
            writer.id,
            call,
            streamed=request.stream,
            with_progress=request.return_progress,
        )
    )
    if not request.stream:
        await generation.finish()
        return await long_response(writer.document(generation))

    def keep_alive() -> bytes:
        generation.wake()  # A dialect's own event has to take its place among the others.
        return b"" if writer.names_events else b": keep-alive\n\n"

    chunks = (chunk async for chunk in _chunks(generation, writer) if chunk)
    return event_stream(chunks, call.guards.settings.sse_keep_alive, keep_alive)


def encode(writer: Writer, events: Iterable[Json]) -> bytes:
    if not writer.names_events:
        return b"".join(map(event, events))
    return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), dump(e)) for e in events)


async def _chunks(generation: Generation, writer: Writer) -> AsyncIterator[bytes]:
    yield encode(writer, writer.opening(generation))
    try:
        async for deltas in generation.deltas():
            events = writer.news(generation, deltas) if deltas else writer.keep_alive()
            # An echoed prompt brings the scores of all its tokens at once.
            if any(len(delta.scores) > 1 for delta in deltas):
                yield b"".join([b"data: %b\n\n" % await dump_gradually(each) for each in events])
            else:
                yield encode(writer, events)
        ending = encode(writer, writer.closing(generation))
    except Exception as error:  # The status has gone out, so only an event can tell.
        ending = encode(writer, [writer.failure(error)])
    yield ending + writer.stream_ending
