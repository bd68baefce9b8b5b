"""Takes one request to an engine and its answer back, through as many engines as it needs."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shunter.chat.dialects import DIALECTS
from shunter.router.backend import Backend, Flight
from shunter.router.fleet import Fleet
from shunter.router.parcel import Parcel
from shunter.router.policies import Choice, choose
from shunter.router.pool import Pool
from shunter.router.reading import Reading
from shunter.router.replay import DivergedError, Replay, Transcript
from shunter.router.sse import Event, split_at_failure, whole_events
from shunter.server.encoding import escape_line_breaks
from shunter.server.errors import ApiError
from shunter.server.replies import DONE, EVENT_STREAM, event

ROUTE_HEADER = "x-shunter-route"

_ELSEWHERE_MAY_WORK = (500, 502, 503, 504)
_OUR_OWN_HEADERS = (
    "access-control-",
    "connection",
    "content-encoding",
    "content-length",
    "date",
    "keep-alive",
    "server",
    "set-cookie",
    "transfer-encoding",
    "vary",
    "x-request-id",
)
"""How the names begin of the engine's headers that the client does not get."""
# Neither can match inside a JSON string, where quotation marks are escaped.
_OUTPUT = re.compile(rb'"(?:content|text|delta|reasoning_content|thinking|arguments)": ?"[^"]')
_CACHED = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d{1,9})')

log = logging.getLogger(__name__)


class Relay:
    """An ASGI response. Cancelling it closes the engine's connection, which stops the work."""

    def __init__(self, fleet: Fleet, pool: Pool, parcel: Parcel, reading: Reading) -> None:
        self.route = ""
        """The latest decision, as the header gives it."""
        self._fleet = fleet
        self._pool = pool
        self._parcel = parcel
        self._reading = reading
        self._tried: list[Backend] = []
        self._transcript: Transcript | None = None
        """Exists once the client has been sent a stream's headers."""
        self._fingerprint: str | None = None
        self._refusal: Response | None = None
        self._failure = b""
        """An engine's own last words in a stream, for the client if no other can do better."""
        self._cached_tokens: int | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for choice in self._choices():
            try:
                reply = await self._attempt(choice, send)
            except (aiohttp.ClientError, TimeoutError) as error:
                choice.backend.doubt.set()
                log.warning("A request to %s broke: %r", choice.backend.url, error)
                continue
            except DivergedError:
                log.warning("%s did not repeat the answer that it took over", choice.backend.url)
                continue
            if reply and reply.status_code in _ELSEWHERE_MAY_WORK:
                self._refusal = reply
                continue
            self._count_failovers(self._tried[:-1], "recovered")
            await (reply(scope, receive, send) if reply else send({"type": "http.response.body"}))
            return

        self._count_failovers(self._tried, "lost")
        if self._transcript:
            await send({"type": "http.response.body", "body": self._error_event()})
        elif self._refusal:
            await self._refusal(scope, receive, send)
        else:
            raise unavailable(self._pool)

    def _choices(self) -> Iterator[Choice]:
        fleet, routing = self._fleet, self._fleet.layout.routing
        session = self._parcel.session(routing.session_key)
        for failovers in range(1 + fleet.settings.failovers):
            candidates = self._pool.candidates(self._can_take_over if failovers else None)
            if fleet.closing or not candidates:
                return
            choice = choose(routing, self._pool, candidates, self._reading, session)
            backend, source = choice.backend, self._reading.source
            index = "events" if backend.reports is self._reading.keyspace else "history"
            index = "unused" if source == "unread" else index
            fleet.metrics.decisions.labels(backend.url, choice.reason, source, index).inc()
            self._tried.append(backend)
            self.route = (
                f"backend={backend.url}; reason={choice.reason}; cached={choice.cached_tokens}; "
                f"prompt={source}; index={index}; failovers={failovers}"
            )
            yield choice

    def _can_take_over(self, backend: Backend) -> bool:
        if backend in self._tried:
            return False
        if not self._transcript or not self._transcript.started:
            return True
        return self._transcript.complete and backend.fingerprint == self._fingerprint

    async def _attempt(self, choice: Choice, send: Send) -> Response | None:
        """A whole reply is returned unsent. A stream is sent, all but its ending."""
        backend, parcel = choice.backend, self._parcel
        flight, accepted = Flight(backend, self._reading, choice.cached_tokens), False
        # An unstreamed request shows no first token, so the end of its prefill is a guess.
        pace = backend.token_seconds or self._pool.typical_token_seconds()
        guess = asyncio.get_running_loop().call_later(
            pace * flight.tokens_ahead, flight.leave_queue
        )
        if parcel.body.get("stream"):
            guess.cancel()
        try:
            async with self._request(backend) as response:
                accepted = response.status == 200
                if accepted and response.content_type == "text/event-stream":
                    await self._stream(response, flight, send)
                    reply = None
                else:
                    body = await response.read()
                    self._note_usage(body)
                    reply = Response(body, response.status, self._headers(response))
        finally:
            guess.cancel()
            flight.land(accepted=accepted)
        if reply and self._transcript and reply.status_code not in _ELSEWHERE_MAY_WORK:
            raise DivergedError
        if self._cached_tokens is not None:
            self._fleet.metrics.predicted.labels(backend.url).inc(choice.cached_tokens)
            self._fleet.metrics.actual.labels(backend.url).inc(self._cached_tokens)
        return reply

    @asynccontextmanager
    async def _request(self, backend: Backend) -> AsyncIterator[aiohttp.ClientResponse]:
        parcel = self._parcel
        url = backend.url + parcel.path + (parcel.query and f"?{parcel.query}")
        headers = backend.addressed(parcel.headers)
        async with (
            backend.fuse(),
            self._fleet.http.post(
                url, data=parcel.payload, headers=headers, allow_redirects=False
            ) as response,
        ):
            yield response

    async def _stream(self, response: aiohttp.ClientResponse, flight: Flight, send: Send) -> None:
        replay: Replay | None = None
        if not self._transcript:
            named = self._headers(response) | {"content-type": EVENT_STREAM}
            headers = [(name.encode(), value.encode()) for name, value in named.items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._transcript = Transcript()
        if self._transcript.started:
            replay = self._transcript.replay()
            self._fleet.replays.add(replay)
        else:
            self._fingerprint = flight.backend.fingerprint

        try:
            async for received in whole_events(response.content):
                events, failure = split_at_failure(escape_line_breaks(received))
                if flight.prefilling and _OUTPUT.search(events):
                    flight.first_token()
                self._note_usage(events)
                if news := replay.feed(events) if replay else events:
                    await send({"type": "http.response.body", "body": news, "more_body": True})
                    self._transcript.record(news)
                if failure:
                    self._failure = failure
                    raise aiohttp.ClientPayloadError("the engine reported a fault")
        finally:
            self._fleet.replays.discard(replay)
        if replay and not replay.caught_up:
            raise DivergedError

    def _headers(self, response: aiohttp.ClientResponse) -> dict[str, str]:
        named = ((name.lower(), value) for name, value in response.headers.items())
        kept = {n: v for n, v in named if not n.startswith(_OUR_OWN_HEADERS) and v.isascii()}
        return {**kept, ROUTE_HEADER: self.route}

    def _note_usage(self, text: bytes) -> None:
        if found := _CACHED.search(text):
            self._cached_tokens = int(found[1])

    def _count_failovers(self, failed: list[Backend], outcome: str) -> None:
        for backend in failed:
            self._fleet.metrics.failovers.labels(backend.url, outcome).inc()

    def _error_event(self) -> bytes:
        if self._failure:
            return self._failure
        message = "The engine stopped in mid-answer, and no other could repeat what it had sent."
        if self._fleet.closing:
            message = "The router is shutting down."
        body = ApiError(502, message, kind="server_error", code="backend_lost").body
        if self._parcel.path not in DIALECTS:
            return event(body) + DONE
        # Responses has the fields at the top, and Messages under `error`.
        return Event(b"event: error\n", {**body["error"], **body, "type": "error"}).serialise()


def unavailable(pool: Pool) -> ApiError:
    message = f"No back end of {pool.model} can be reached. /health says why."
    retry = {"Retry-After": "1"}
    return ApiError(503, message, kind="server_error", code="no_backend", headers=retry)
