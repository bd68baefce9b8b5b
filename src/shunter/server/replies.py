"""The two forms that a reply takes: one JSON document, or server-sent events."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from functools import lru_cache

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shunter.server.encoding import PIECE_BYTES, dump, dump_gradually, pieces
from shunter.server.errors import ApiError, explain

log = logging.getLogger("shunter.requests")

DONE = b"data: [DONE]\n\n"
EVENT_STREAM = "text/event-stream; charset=utf-8"
"""Without the charset, `requests` reads Latin-1, in which a byte of "Å" or "公" ends a line."""

_STREAM_HEADERS = (
    (b"content-type", EVENT_STREAM.encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def json_reply(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dump(body), status, headers, "application/json")


def error_reply(error: Exception) -> Response:
    explained = explain(error)
    return json_reply(explained.body, explained.status, explained.headers)


def logged_reply(error: ApiError) -> Response:
    """For advice on setting a client up: browsers and many applications hide a refusal's text."""
    _log_once(error.status, str(error))
    return error_reply(error)


@lru_cache(maxsize=256)
def _log_once(status: int, message: str) -> None:
    log.warning("Refused with %d: %s", status, message)


def event(data: object) -> bytes:
    return b"data: %b\n\n" % dump(data)


async def long_event(data: object) -> bytes:
    return b"data: %b\n\n" % await dump_gradually(data)


def _comment() -> bytes:
    return b": keep-alive\n\n"


def _error_event(error: Exception) -> bytes:
    return event(explain(error).body) + DONE


class LongReply:
    """JSON that is sent while it is written, if it turns out to be long."""

    def __init__(self, body: object) -> None:
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rest = pieces(self._body)
        first = await anext(rest)
        if len(first) < PIECE_BYTES:
            await Response(first, media_type="application/json")(scope, receive, send)
            return
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        async for piece in rest:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


class EventStream:
    """Sends its headers at once, then each chunk as it comes.

    While nothing comes it sends fillers, since clients and proxies give up on a silent stream.
    """

    def __init__(
        self,
        chunks: AsyncIterator[bytes],
        keep_alive: float,
        filler: Callable[[], bytes] = _comment,
        failure: Callable[[Exception], bytes] = _error_event,
    ) -> None:
        self._chunks = chunks
        self._keep_alive = keep_alive
        self._filler = filler
        self._failure = failure
        self._silent = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        fillers = asyncio.create_task(self._fill_silences(send))
        ending = b""
        try:
            async for chunk in self._chunks:
                self._silent = False
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except Exception as error:  # The status has gone out, so only an event can tell.
            ending = self._failure(error)
        finally:
            fillers.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _fill_silences(self, send: Send) -> None:
        while self._keep_alive:
            await asyncio.sleep(self._keep_alive)
            if self._silent:
                await send(
                    {"type": "http.response.body", "body": self._filler(), "more_body": True}
                )
            self._silent = True
