"""Takes one request to an engine and its answer back, through as many engines as it needs."""

import asyncio
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shunter.http.encoding import DONE, escape_line_breaks, event
from shunter.http.errors import ApiError
from shunter.http.responses import EVENT_STREAM
from shunter.protocols import AGENT_REQUESTS
from shunter.router.relay.replay import DivergedError, Replay, Transcript
from shunter.router.relay.sse import Event, split_at_failure, whole_events
from shunter.router.request import FRAMING, UpstreamRequest
from shunter.router.routing.backend import Backend, InFlightRequest
from shunter.router.routing.policies import RoutingDecision, choose
from shunter.router.routing.pool import BackendPool
from shunter.router.routing.prompts import HashedPrompt
from shunter.router.state import RouterState

ROUTE_HEADER = "x-shunter-route"

_ELSEWHERE_MAY_WORK = (500, 502, 503, 504)
_OURS_TO_SET = ("access-control-", "date", "server", "set-cookie", "vary", "x-request-id")
_NOT_RETURNED = (*FRAMING, *_OURS_TO_SET)
# Neither can match inside a JSON string, where quotation marks are escaped.
_OUTPUT = re.compile(rb'"(?:content|text|delta|reasoning_content|thinking|arguments)": ?"[^"]')
_CACHED = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d{1,9})')

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Relay(Response):
    """Cancelling it closes the engine's connection, which stops the work."""

    router: RouterState
    pool: BackendPool
    request: UpstreamRequest
    prompt: HashedPrompt

    background = None
    route: str = ""
    """The latest decision, as the header gives it."""
    _tried: list[Backend] = field(default_factory=list)
    _transcript: Transcript | None = None
    """Exists once the client has been sent a stream's headers."""
    _fingerprint: str | None = None
    _failure: bytes = b""
    """An engine's own last words in a stream, for the client if no other can do better."""
    _cached_tokens: int | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal: Response | None = None
        for decision in self._decisions():
            try:
                reply = await self._attempt(decision, send)
            except (aiohttp.ClientError, TimeoutError) as error:
                decision.backend.suspect.set()
                log.warning("A request to %s broke: %r", decision.backend.url, error)
                continue
            except DivergedError:
                log.warning("%s did not repeat the answer that it took over", decision.backend.url)
                continue
            if reply and reply.status_code in _ELSEWHERE_MAY_WORK:
                refusal = reply
                continue
            self._count_failovers(self._tried[:-1], "recovered")
            await (reply(scope, receive, send) if reply else send({"type": "http.response.body"}))
            return

        self._count_failovers(self._tried, "lost")
        if self._transcript:
            await send({"type": "http.response.body", "body": self._error_event()})
        elif refusal:
            await refusal(scope, receive, send)
        else:
            raise unavailable(self.pool)

    def _decisions(self) -> Iterator[RoutingDecision]:
        router, routing = self.router, self.router.config.routing
        session = self.request.session(routing.session_key)
        for failovers in range(1 + router.settings.failovers):
            candidates = self.pool.candidates(self._can_take_over if failovers else None)
            if router.closing or not candidates:
                return
            decision = choose(routing, self.pool, candidates, self.prompt, session)
            (backend, reason, cached), source = decision, self.prompt.source
            index = "events" if backend.event_keyspace is self.prompt.keyspace else "history"
            index = "unused" if source == "unread" else index
            router.metrics.decisions.labels(backend.url, reason, source, index).inc()
            self._tried.append(backend)
            self.route = (
                f"backend={backend.url}; reason={reason}; cached={cached}; "
                f"prompt={source}; index={index}; failovers={failovers}"
            )
            yield decision

    def _can_take_over(self, backend: Backend) -> bool:
        if backend in self._tried:
            return False
        if not self._transcript or not self._transcript.started:
            return True
        return self._transcript.complete and backend.fingerprint == self._fingerprint

    async def _attempt(self, decision: RoutingDecision, send: Send) -> Response | None:
        """A whole reply is returned unsent. A stream is sent, all but its ending."""
        backend, request = decision.backend, self.request
        url = backend.url + request.path + (request.query and f"?{request.query}")
        headers = backend.addressed(request.headers)
        in_flight, accepted = InFlightRequest(backend, self.prompt, decision.cached_tokens), False
        # An unstreamed request shows no first token, so the end of its prefill is a guess.
        pace = backend.token_seconds or self.pool.typical_token_seconds()
        seconds = pace * in_flight.tokens_ahead
        guess = asyncio.get_running_loop().call_later(seconds, in_flight.finish_prefill)
        if request.body.get("stream"):
            guess.cancel()
        try:
            async with (
                backend.abortable(),
                self.router.http.post(
                    url, data=request.payload, headers=headers, allow_redirects=False
                ) as response,
            ):
                accepted = response.status == 200
                if accepted and response.content_type == "text/event-stream":
                    await self._stream(response, in_flight, send)
                    reply = None
                else:
                    body = await response.read()
                    self._note_usage(body)
                    reply = Response(body, response.status, self._returned_headers(response))
        finally:
            guess.cancel()
            in_flight.finish(accepted=accepted)
        if reply and self._transcript and reply.status_code not in _ELSEWHERE_MAY_WORK:
            raise DivergedError
        if self._cached_tokens is not None:
            self.router.metrics.predicted.labels(backend.url).inc(decision.cached_tokens)
            self.router.metrics.actual.labels(backend.url).inc(self._cached_tokens)
        return reply

    async def _stream(
        self, response: aiohttp.ClientResponse, in_flight: InFlightRequest, send: Send
    ) -> None:
        replay: Replay | None = None
        if not self._transcript:
            named = self._returned_headers(response) | {"content-type": EVENT_STREAM}
            headers = [(name.encode(), value.encode()) for name, value in named.items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._transcript = Transcript()
        if self._transcript.started:
            replay = self._transcript.replay()
            self.router.replayed_ids[self] = replay.ids
        else:
            self._fingerprint = in_flight.backend.fingerprint

        try:
            async for received in whole_events(response.content):
                events, failure = split_at_failure(escape_line_breaks(received))
                if in_flight.prefilling and _OUTPUT.search(events):
                    in_flight.first_token()
                self._note_usage(events)
                if news := replay.feed(events) if replay else events:
                    await send({"type": "http.response.body", "body": news, "more_body": True})
                    self._transcript.record(news)
                if failure:
                    self._failure = failure
                    raise aiohttp.ClientPayloadError("the engine reported a fault")
        finally:
            self.router.replayed_ids.pop(self, None)
        if replay and not replay.caught_up:
            raise DivergedError

    def _returned_headers(self, response: aiohttp.ClientResponse) -> dict[str, str]:
        named = ((name.lower(), value) for name, value in response.headers.items())
        kept = {n: v for n, v in named if not n.startswith(_NOT_RETURNED) and v.isascii()}
        return {**kept, ROUTE_HEADER: self.route}

    def _note_usage(self, text: bytes) -> None:
        if found := _CACHED.search(text):
            self._cached_tokens = int(found[1])

    def _count_failovers(self, failed: list[Backend], outcome: str) -> None:
        for backend in failed:
            self.router.metrics.failovers.labels(backend.url, outcome).inc()

    def _error_event(self) -> bytes:
        if self._failure:
            return self._failure
        message = "The engine stopped in mid-answer, and no other could repeat what it had sent."
        if self.router.closing:
            message = "The router is shutting down."
        body = ApiError(502, message, kind="server_error", code="backend_lost").body
        if self.request.path not in AGENT_REQUESTS:
            return event(body) + DONE
        # Responses has the fields at the top, and Messages under `error`.
        return Event(b"event: error\n", {**body["error"], **body, "type": "error"}).serialise()


def unavailable(pool: BackendPool) -> ApiError:
    message = f"No back end of {pool.model} can be reached. /health says why."
    retry = {"Retry-After": "1"}
    return ApiError(503, message, kind="server_error", code="no_backend", headers=retry)
