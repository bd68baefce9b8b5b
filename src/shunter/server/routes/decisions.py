"""The route of a decision model."""

import json
import secrets
import time
from functools import partial

from fastapi import APIRouter, Response

from shunter.chat import cache_scope
from shunter.chat.inputs import PromptInput
from shunter.decisions import Rejection, TooLong, parse_document
from shunter.http.bodies import WORKERS
from shunter.http.calls import KEYED, CurrentCall, body
from shunter.http.errors import ApiError
from shunter.http.responses import JsonResponse
from shunter.protocols.systemone import (
    MAX_BODY_BYTES,
    SystemOneFailure,
    SystemOneFault,
    SystemOneQuery,
    SystemOneReply,
)
from shunter.server.service import DecisionModel

router = APIRouter(dependencies=[KEYED])


@router.post(
    "/v1/systemone",
    dependencies=body(SystemOneQuery, limit=MAX_BODY_BYTES, pending=True),
    response_model=SystemOneReply,
    responses={422: {"model": SystemOneFailure, "description": "The query is faulty."}},
)
async def systemone(service: DecisionModel, call: CurrentCall) -> Response:
    """Answers choice, noul, score, span and set questions about a state.

    With `--truncate-state`, the header `X-Shunter-Truncated-State` names any parts that were cut.
    """
    media_type = call.connection.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "Content-Type must be application/json")

    began, scope = time.monotonic(), cache_scope(PromptInput(), call.caller)
    try:
        query = await WORKERS.run(call.body, partial(parse_document, call.body))
        reply, truncated = await service.decider.decide(query, scope)
    except Rejection as error:
        fault = SystemOneFault(loc=["body", *error.location], msg=str(error), type=error.code)
        return JsonResponse({"detail": [fault]}, 413 if isinstance(error, TooLong) else 422)
    tokens = reply["usage"]["input_tokens"]
    service.record(call, tokens, time.monotonic() - began)
    call.headers["x-typesafe-request-id"] = reply_id = secrets.token_hex(12)
    call.log_fields.update(id=reply_id, prompt_tokens=tokens)
    if parts := ",".join(truncated):
        call.headers["x-shunter-truncated-state"] = call.log_fields["truncated_state"] = parts
    # A score's levels come back as they were sent, and orjson stops at 64-bit integers.
    text = json.dumps(reply, ensure_ascii=False, separators=(",", ":"))
    return Response(text, media_type="application/json")
