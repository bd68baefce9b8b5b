"""A client's request, made ready to be sent to any back end."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

import orjson
from starlette.datastructures import Headers

from shunter.chat import Caller, cache_scope
from shunter.chat.inputs import PromptInput
from shunter.generation.options import RANDOM_SEEDS
from shunter.http.calls import Call
from shunter.http.guards import CALLER_HEADER, identify
from shunter.validation import Json, validate

FRAMING = ("connection", "content-encoding", "content-length", "keep-alive", "transfer-encoding")
"""Headers that describe one hop. Here and below, an entry is the start of a name."""
_NEGOTIATION = ("accept-encoding", "expect", "http2-settings", "proxy-", "trailer", "upgrade")
_BROWSER = ("cookie", "host", "origin", "sec-")
_NOT_FORWARDED = (*FRAMING, *_NEGOTIATION, *_BROWSER)


@dataclass(frozen=True, slots=True)
class UpstreamRequest:
    path: str
    query: str
    headers: Mapping[str, str]
    body: Json
    payload: bytes
    """The body, serialised."""
    caller: Caller
    """As the engine will see it."""

    def scope(self) -> bytes:
        """Its cache scope in one of our engines. Raises `RequestError` for an invalid body."""
        return cache_scope(validate(PromptInput, self.body), self.caller)

    def session(self, key: str | None) -> str:
        return str(self.headers.get(key.lower()) or self.body.get(key) or "") if key else ""


def upstream_request(
    call: Call,
    body: Json,
    model: object,
    backend_key: str | None,
    *,
    is_adapter: bool,
    seeds: bool = True,
) -> UpstreamRequest:
    """If it `seeds`, a stream without a seed is given one, so that another engine can repeat it."""
    changes: Json = {}
    if body.get("model") != model and (is_adapter or body.get("model") is not None):
        changes["model"] = model
    if seeds and body.get("stream") and body.get("seed") in (None, *RANDOM_SEEDS):
        changes["seed"] = secrets.randbits(31)
    body = body | changes
    headers = forwarded_headers(call, backend_key)
    payload = orjson.dumps(body) if changes else call.body
    query = call.connection.scope["query_string"].decode("latin-1")
    return UpstreamRequest(call.route, query, headers, body, payload, identify(Headers(headers)))


def forwarded_headers(call: Call, backend_key: str | None) -> dict[str, str]:
    received = call.connection.headers.items()
    headers = {name: value for name, value in received if not name.startswith(_NOT_FORWARDED)}
    headers.setdefault("content-type", "application/json")
    headers["x-request-id"] = call.id
    # An engine believes this header from a router on its own machine, so it must end in the truth.
    forwarded = [*call.connection.headers.getlist("x-forwarded-for"), call.address]
    headers["x-forwarded-for"] = ", ".join(forwarded)
    if backend_key:
        headers.pop("x-api-key", None)
        if call.caller.api_key not in ("", backend_key):
            headers[CALLER_HEADER] = sha256(call.caller.api_key.encode()).hexdigest()
        headers["authorization"] = f"Bearer {backend_key}"
    return headers
