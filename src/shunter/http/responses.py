"""The two forms that a reply takes: one JSON document, or server-sent events."""

import logging
from collections.abc import AsyncIterator, Callable
from functools import lru_cache
from typing import Any

from sse_starlette import EventSourceResponse
from sse_starlette.sse import AppStatus
from starlette.responses import JSONResponse, Response, StreamingResponse

from shunter.http.encoding import PIECE_BYTES, dump, pieces
from shunter.http.errors import ApiError, Envelope

log = logging.getLogger("shunter.requests")

EVENT_STREAM = "text/event-stream; charset=utf-8"
"""Without the charset, `requests` reads Latin-1, in which a byte of "Å" or "公" ends a line."""

# It would cut every stream at the first signal. They get `--drain-seconds` to finish instead.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return dump(content)


async def long_response(content: object) -> Response:
    """JSON that is sent while it is written, if it turns out to be long."""
    rest = pieces(content)
    first = await anext(rest)
    if len(first) < PIECE_BYTES:
        return Response(first, media_type="application/json")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for piece in rest:
            yield piece

    return StreamingResponse(whole(), media_type="application/json")


def event_stream(
    chunks: AsyncIterator[bytes], seconds: float, keep_alive: Callable[[], Any]
) -> Response:
    """Clients and proxies give up on a silent stream, so it gets a `keep_alive` every so often."""
    headers = {"cache-control": "no-cache"}
    return EventSourceResponse(
        chunks, 200, headers, EVENT_STREAM, ping=seconds, ping_message_factory=keep_alive
    )


def error_response(error: ApiError, envelope: Envelope | None = None) -> Response:
    status, content = envelope(error) if envelope else (error.status, error.body)
    return JsonResponse(content, status, error.headers)


def logged_response(error: ApiError) -> Response:
    """For advice on setting a client up: browsers and many applications hide a refusal's text."""
    _log_once(error.status, str(error))
    return error_response(error)


@lru_cache(maxsize=256)
def _log_once(status: int, message: str) -> None:
    log.warning("Refused with %d: %s", status, message)
