"""The SystemOne dialect: typed questions about a text, for a decision model."""

import json
import secrets
import time
from functools import partial
from typing import Any, Literal, NotRequired

from starlette.responses import Response
from typing_extensions import TypedDict

from shunter.chat import cache_scope
from shunter.chat.inputs import PromptInput
from shunter.decisions import Rejection, TooLong, parse_document
from shunter.errors import RequestError
from shunter.generation import Usage
from shunter.server.bodies import work_on
from shunter.server.errors import ApiError, explain
from shunter.server.replies import json_reply
from shunter.server.routing import Call, Reply, Router
from shunter.server.service import Service

router = Router[Service]()

MAX_BODY_BYTES = 8 << 20

_WORDING = {
    401: "Missing or invalid API key",
    413: f"request exceeds the {MAX_BODY_BYTES >> 20} MiB body limit",
}


class SystemOneQuestion(TypedDict):
    type: Literal["noul", "choice", "score", "span", "set"]
    instructions: NotRequired[Any]
    criteria: NotRequired[dict[str, Any] | list[Any] | None]
    over: NotRequired[str | list[str] | None]
    threshold: NotRequired[float | None]
    head: NotRequired[Literal["router", "broad"] | None]


class SystemOneQuery(TypedDict):
    model: str
    state: str | dict[str, Any] | list[Any]
    questions: dict[str, SystemOneQuestion]


class SystemOneReply(TypedDict):
    model: str
    answers: dict[str, dict[str, Any]]
    usage: dict[str, int]
    spans: NotRequired[dict[str, list[dict[str, Any]]]]
    span_heads: NotRequired[dict[str, str]]
    sets: NotRequired[dict[str, dict[str, Any]]]
    thresholds: NotRequired[dict[str, float]]


class SystemOneFault(TypedDict):
    loc: list[str | int]
    msg: str
    type: str | None


class SystemOneFailure(TypedDict):
    detail: str | list[SystemOneFault]


def _error_reply(error: Exception) -> Response:
    if isinstance(error, Rejection):
        fault = SystemOneFault(loc=["body", *error.location], msg=str(error), type=error.code)
        status = 413 if isinstance(error, TooLong) else 422
        return json_reply(SystemOneFailure(detail=[fault]), status)
    failure = explain(error)
    detail = _WORDING.get(failure.status, str(failure))
    return json_reply(SystemOneFailure(detail=detail), failure.status, failure.headers)


@router.post(
    "/v1/systemone",
    body=SystemOneQuery,
    reply=SystemOneReply,
    failures=dict.fromkeys((400, 401, 413, 415, 422, 429, 500, 503), SystemOneFailure),
    works=True,
    body_limit=MAX_BODY_BYTES,
    error_reply=_error_reply,
)
async def systemone(service: Service, call: Call) -> Reply:
    """Answers choice, noul, score, span and set questions about a state."""
    if service.decider is None:
        raise RequestError(f"{service.name} is not a decision model: use /v1/chat/completions")
    media_type = call.connection.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "Content-Type must be application/json")

    began = time.monotonic()
    query = await work_on(call.body, partial(parse_document, call.body))
    reply, truncated = await service.decider.decide(query, cache_scope(PromptInput(), call.caller))
    usage = Usage(reply["usage"]["input_tokens"], completion_tokens=0, cached_tokens=0)
    service.ledger.record_request(call.route, usage, (time.monotonic() - began) * 1000)
    reply_id = secrets.token_hex(12)
    call.notes.update(id=reply_id, prompt_tokens=usage.prompt_tokens)
    headers = {"x-typesafe-request-id": reply_id}
    if truncated:
        headers["x-shunter-truncated-state"] = call.notes["truncated_state"] = ",".join(truncated)
    # A score's levels come back as they were sent, and orjson stops at 64-bit integers.
    body = json.dumps(reply, ensure_ascii=False, separators=(",", ":"))
    return Response(body, 200, headers, "application/json")
